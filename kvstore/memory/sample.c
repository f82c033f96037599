/* What estimates of memory need: a row's size, and a sample that is fair however hashes lie. */
#include "kvstore/memory/table.h"

size_t shard_row_bytes(const row_shape *shape)
{
    return row_set_row_bytes(&(row_set){.shape = *shape});
}

status shard_sample(const row_shard *shard, uint32_t table, const row_ranking *ranking,
                    double rows_apart, row_scan *scan)
{
    const row_table *rows = &shard->tables[table];
    size_t most = (size_t)((double)table_rows(rows) / rows_apart) + SETS;
    TRY(buffer_reserve(&scan->memory, most * sizeof(scanned_row)));
    scan->rows = scan->memory.data;
    scan->count = 0;
    for (const row_set *set = rows->sets; set < rows->sets + SETS; set++) {
        for (size_t i = 0; ((double)i + 0.5) * rows_apart < set->count; i++) {
            uint32_t slot = 1 + (uint32_t)(((double)i + 0.5) * rows_apart);
            const row_meta *meta = &row_set_meta(set)[slot];
            scan->rows[scan->count++] =
                (scanned_row){.hash = meta->hash,
                              .key = ranking_key(ranking, &set->shape, meta->hash, &meta->usage,
                                                 row_set_weights(set, slot)),
                              .bytes = (uint32_t)row_set_row_bytes(set)};
        }
    }
    return STATUS_OK;
}
