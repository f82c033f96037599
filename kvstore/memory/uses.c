#include "kvstore/memory/uses.h"

enum { LEAD = 32, BURST = 128 };

/* The rule and the uses come by value, so that the loop keeps them in registers. */
static void add_uses(row_meta *meta, const row_batch *batch, decay_rule decay, row_uses uses)
{
    const uint32_t *slots = batch->slots;
    const bool *was_hit = batch->was_hit;
    for (size_t first = 0, fetched = 0, count = batch->count; first < count; first += BURST) {
        size_t end = MIN(first + BURST, count);
        for (; fetched < MIN(end + LEAD, count); fetched++)
            __builtin_prefetch(&meta[slots[fetched]]);
        for (size_t i = first; i < end; i++) {
            if (!was_hit[i] || slots[i] == NO_SLOT) continue;
            add_use(&meta[slots[i]].usage, &decay, &uses, i);
            meta[slots[i]].dirty = true;
        }
    }
}

void uses_apply(row_table *table)
{
    row_batch *batch = table->deferred.batch;
    if (!batch) return;
    table->deferred.batch = NULL;
    table_refresh_slots(table, batch);
    add_uses(row_set_meta(&table->sets[SET_ADMITTED]), batch, table->decay, table->deferred.uses);
}

void uses_commit(row_table *table, row_batch *batch, const row_uses *uses)
{
    uses_apply(table); /* decay makes the order of a row's uses matter */
    const uint32_t *slots = batch->slots;
    bool *was_hit = batch->was_hit;
    for (size_t i = 0, count = batch->count; i < count; i++) was_hit[i] = slots[i] != NO_SLOT;
    table->deferred = (deferred_uses){batch, *uses};
    if (!uses->may_defer) uses_apply(table);
}

void shard_apply_uses(row_shard *shard, uint32_t table)
{
    uses_apply(&shard->tables[table]);
}
