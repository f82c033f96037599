#include "eviction/cutoff.h"

#include "kvstore/base/sort.h"

/* The sample comes from strata all over the hash range, as a round that was taken over has thinned
 * only a part of it. */
enum { SAMPLE_ROWS = 8192, STRATA = 32 };

/* Items are keys, with each row's bytes. */
typedef struct sample {
    buffer *items;
    size_t count;
    size_t expired;
    uint64_t bytes;
    uint64_t table_rows;
} sample;

sweep_range sampled_range(const row_shard *shard, uint32_t table)
{
    uint64_t stride = UINT64_MAX / STRATA + 1;
    uint64_t rows = shard_table_usage(shard, table).rows;
    uint64_t span = rows <= SAMPLE_ROWS ? stride : stride / rows * SAMPLE_ROWS;
    return (sweep_range){shard_hash_scale(shard), 0, span - 1, stride - 1};
}

static status draw_sample(sample *drawn, const row_shard *shard, uint32_t table,
                          const row_ranking *ranking, row_scan *scan)
{
    sweep_range range = sampled_range(shard, table);
    for (uint64_t stratum = 0; stratum < STRATA; stratum++) {
        uint64_t first = stratum * (range.period_mask + 1);
        TRY(shard_scan(shard, table, ranking, first, first + range.extent, KEY_STAYS, scan));
        TRY(buffer_extend(drawn->items, 2 * (drawn->count + scan->count) * sizeof(sort_item)));
        for (size_t i = 0; i < scan->count; i++) {
            const scanned_row *row = &scan->rows[i];
            ((sort_item *)drawn->items->data)[drawn->count++] = (sort_item){row->key, row->bytes};
            drawn->expired += row->key == KEY_EXPIRED;
            drawn->bytes += row->bytes;
        }
    }
    sort_items(drawn->items->data, drawn->count);
    return STATUS_OK;
}

static uint64_t key_at(const sample *drawn, double rank)
{
    if (rank >= (double)drawn->count) return KEY_STAYS;
    return rank < 0 ? KEY_EXPIRED : ((const sort_item *)drawn->items->data)[(size_t)rank].key;
}

static cutoff cutoff_for(const sample *drawn, demand wanted)
{
    const sort_item *items = drawn->items->data;
    size_t rank_by_bytes = 0;
    for (double left = wanted.byte_share * (double)drawn->bytes;
         left > 0 && rank_by_bytes < drawn->count; rank_by_bytes++)
        left -= (double)items[rank_by_bytes].value;

    double scale = (double)drawn->table_rows / (double)drawn->count;
    double rank = fmax((double)rank_by_bytes, (double)wanted.rows / scale);
    if (rank <= (double)drawn->expired) return (cutoff){0};
    double share = fmin(rank / (double)drawn->count, 1);
    bool is_census = drawn->count == drawn->table_rows;
    double error = is_census ? 0 : 4 * sqrt(rank * (1 - share)) + 1;
    /* The upper edge also allows for rows that a use saves before the sweep reaches them. */
    return (cutoff){.surely = key_at(drawn, share < 1 ? rank - error : rank),
                    .maybe = key_at(drawn, rank + error + (is_census ? 0 : rank / 32)),
                    .quota = (uint64_t)llround((rank - (double)drawn->expired) * scale)};
}

status cutoffs_find(row_shard *shard, uint32_t table, const row_ranking *ranking,
                    const demand *demands, cutoff *cutoffs, size_t count, row_scan *scan,
                    buffer *items)
{
    sample drawn = {.items = items, .table_rows = shard_table_usage(shard, table).rows};
    bool any_wanted = false;
    for (size_t i = 0; i < count; i++) any_wanted |= demands[i].rows || demands[i].byte_share > 0;
    shard_sweep_begin(shard, table);
    status result = any_wanted ? draw_sample(&drawn, shard, table, ranking, scan) : STATUS_OK;
    shard_sweep_end(shard, table);
    TRY(result);
    for (size_t i = 0; i < count; i++)
        cutoffs[i] = drawn.count ? cutoff_for(&drawn, demands[i]) : (cutoff){0};
    return STATUS_OK;
}
