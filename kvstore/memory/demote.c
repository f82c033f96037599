/* Taking rows' vectors away, so that they count toward admission again. */
#include "kvstore/memory/capture.h"

enum { BLOCK = 1024 };

size_t shard_demotion_growth(const row_batch *batch)
{
    return row_set_growth(&batch->shard->tables[batch->table].sets[SET_UNADMITTED], batch->count);
}

status shard_reserve_demotion(const row_batch *batch)
{
    return row_set_reserve(&batch->shard->tables[batch->table].sets[SET_UNADMITTED], batch->count);
}

static void demote_block(row_shard *shard, uint32_t t, const uint64_t *hashes, size_t count)
{
    row_table *table = &shard->tables[t];
    row_set *from = &table->sets[SET_ADMITTED], *to = &table->sets[SET_UNADMITTED];
    uint32_t slots[BLOCK];
    if (shard->capture) capture_leaving(shard, t, hashes, count);
    row_set_find(from, hashes, count, slots);
    for (size_t i = 0; i < count; i++) {
        uint32_t slot = table_add(table, to, hashes[i]);
        row_set_meta(to)[slot].usage = row_set_meta(from)[slots[i]].usage;
    }
    row_set_remove(from, slots, count);
}

void shard_demote(row_batch *batch, const uint8_t *admitted)
{
    row_table *table = &batch->shard->tables[batch->table];
    ASSERT(batch->pinned);
    for (size_t place = 0; place < batch->count;) {
        uint64_t hashes[BLOCK];
        size_t count = 0;
        for (; place < batch->count && count < BLOCK; place++)
            if (!admitted[place] && batch->slots[place] != NO_SLOT)
                hashes[count++] = batch->hashes[place];
        if (count) demote_block(batch->shard, batch->table, hashes, count);
    }
    for (row_batch *each = table->pinned; each; each = each->next_pinned)
        table_refresh_slots(table, each);
}
