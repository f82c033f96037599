/* A shard's tables: creating and measuring them, and the steps that its calls share. */
#include "kvstore/memory/table.h"

#include <stdlib.h>

enum { FIND_BLOCK = 1024 };

status shard_create(uint32_t table_count, uint32_t ranks, hash_range owned, row_shard **created)
{
    TRY(ALLOC(*created, 1));
    row_shard *shard = *created;
    *shard = (row_shard){.ranks = ranks, .owned = owned};
    pthread_mutex_init(&shard->fill_lock, NULL);
    TRY(ALLOC(shard->tables, table_count));
    shard->table_count = table_count;
    return STATUS_OK;
}

status shard_define_table(row_shard *shard, uint32_t table, const row_shape *shape,
                          decay_rule decay, uint32_t admit_after)
{
    row_table *rows = &shard->tables[table];
    *rows =
        (row_table){.number = table, .shape = *shape, .decay = decay, .admit_after = admit_after};
    TRY(row_set_init(&rows->sets[SET_ADMITTED], shape, shard->ranks));
    return row_set_init(&rows->sets[SET_UNADMITTED], &(row_shape){0}, shard->ranks);
}

/* ---- The upper cache. A reader's rows never change, so it has nothing to bring back ---- */

void shard_attach_upper_cache(row_shard *shard, upper_cache *cache, void *context)
{
    shard->upper = cache;
    shard->upper_context = context;
}

static status bring_back(const row_shard *shard, upper_request request)
{
    if (!shard->upper || shard_is_cache(shard)) return STATUS_OK;
    return shard->upper(shard->upper_context, &request);
}

status shard_flush(row_shard *shard, const sweep_range *ranges, bool usage_only)
{
    for (uint32_t t = 0; t < shard->table_count; t++) shard_apply_uses(shard, t);
    return bring_back(shard,
                      (upper_request){UPPER_FLUSH, .ranges = ranges, .usage_only = usage_only});
}

status shard_recall(row_shard *shard, const sweep_slice *slices)
{
    for (uint32_t t = 0; t < shard->table_count; t++) shard_apply_uses(shard, t);
    for (uint32_t t = 0; t < shard->table_count; t++)
        if (expiry_is_set(&slices[t].ranking.rule.limits))
            shard->tables[t].pending_rule = slices[t].ranking.rule;
    return bring_back(shard, (upper_request){UPPER_RECALL, .slices = slices});
}

status shard_take_back(row_shard *shard, uint32_t table, const uint64_t *hashes, size_t count,
                       bool only_to_read)
{
    shard_apply_uses(shard, table);
    if (!count) return STATUS_OK;
    return bring_back(shard, (upper_request){only_to_read ? UPPER_READ : UPPER_TAKE_BACK,
                                             .table = table, .hashes = hashes, .count = count});
}

/* The rows stay only if the CUDA context is broken, and then every lookup fails too. */
void shard_clear_upper_cache(row_shard *shard)
{
    if (shard->upper)
        (void)shard->upper(shard->upper_context, &(upper_request){.action = UPPER_FORGET});
}

/* ---- Measuring ---- */

uint32_t shard_table_count(const row_shard *shard)
{
    return shard->table_count;
}

uint32_t shard_table_number(const row_shard *shard, uint32_t table)
{
    return shard->tables[table].number;
}

uint64_t shard_hash_scale(const row_shard *shard)
{
    return shard->ranks;
}

bool shard_is_cache(const row_shard *shard)
{
    return shard->fill_limit != 0;
}

bool shard_has_upper_cache(const row_shard *shard)
{
    return shard->upper != NULL;
}

bool shard_uses_disk(const row_shard *shard)
{
    return shard->reader || !tier_is_empty(shard->tier);
}

table_counters *shard_counters(const row_shard *shard, uint32_t table)
{
    return &shard->tables[table].counters;
}

table_usage shard_table_usage(const row_shard *shard, uint32_t table)
{
    const row_table *rows = &shard->tables[table];
    table_usage usage = {.rows = table_rows(rows),
                         .rows_unadmitted = rows->sets[SET_UNADMITTED].count,
                         .rows_added = rows->rows_added,
                         .bytes_added = rows->bytes_added,
                         .bytes_created =
                             rows->counters.inserts * row_set_row_bytes(&rows->sets[SET_ADMITTED])};
    for (const row_set *set = rows->sets; set < rows->sets + SETS; set++) {
        usage.row_bytes += set->count * row_set_row_bytes(set);
        usage.slab_bytes += row_set_bytes(set);
    }
    return usage;
}

disk_usage shard_disk_usage(const row_shard *shard)
{
    if (shard->reader) return reader_measure(shard->reader);
    disk_usage usage = tier_measure(shard->tier);
    usage.memory_bytes += shard->probation_bytes;
    return usage;
}

disk_rows shard_disk_rows(const row_shard *shard, uint32_t table)
{
    uint32_t number = shard->tables[table].number;
    return shard->reader ? reader_count(shard->reader, number) : tier_count(shard->tier, number);
}

status shard_drain(row_shard *shard)
{
    if (shard->reader) reader_drain(shard->reader);
    return shard->reader ? STATUS_OK : tier_drain(shard->tier);
}

status shard_shrink_locator(row_shard *shard)
{
    return shard->reader ? STATUS_OK : tier_bound_memory(shard->tier);
}

void shard_settle(row_shard *shard)
{
    tier_settle(shard->tier);
}

status shard_compact(row_shard *shard)
{
    return tier_compact(shard->tier);
}

status shard_take_failure(row_shard *shard)
{
    return tier_take_failure(shard->tier);
}

/* ---- Single rows ---- */

uint32_t table_add(row_table *table, row_set *set, uint64_t hash)
{
    table->rows_added++;
    table->bytes_added += row_set_row_bytes(set);
    return row_set_add(set, hash);
}

status table_load(row_table *table, uint64_t hash, const row_record *record, row_meta **meta)
{
    row_set *set = table_set_of(table, record);
    TRY(row_set_reserve(set, 1));
    uint32_t slot = table_add(table, set, hash);
    row_set_load(set, slot, record);
    *meta = &row_set_meta(set)[slot];
    (*meta)->dirty = false;
    return STATUS_OK;
}

void table_refresh_slots(const row_table *table, row_batch *batch)
{
    const row_set *admitted = &table->sets[SET_ADMITTED];
    if (batch->moves == admitted->moves) return;
    batch->moves = admitted->moves;
    for (size_t first = 0; first < batch->count; first += FIND_BLOCK) {
        uint32_t found[FIND_BLOCK];
        uint32_t *slots = batch->slots + first;
        size_t count = MIN(batch->count - first, FIND_BLOCK);
        row_set_find(admitted, batch->hashes + first, count, found);
        for (size_t i = 0; i < count; i++)
            if (slots[i] != NO_SLOT) slots[i] = found[i];
    }
}

status shard_read_disk(row_shard *shard, uint32_t table, const uint64_t *hashes, size_t count,
                       row_visitor visit, void *context)
{
    uint32_t number = shard->tables[table].number;
    return shard->reader ? reader_fetch(shard->reader, number, hashes, count, visit, context)
                         : tier_fetch(shard->tier, number, hashes, count, visit, context);
}
