#include "eviction/cutoff.h"

/* The sample comes from strata all over the hash range, as a round that was taken over has thinned
 * only a part of it. */
enum { SAMPLE_ROWS = 8192, STRATA = 32, AHEAD = 16 };

/* Items are keys, with each row's bytes. */
typedef struct sample {
    buffer *items;
    size_t count;
    size_t expired;
    uint64_t bytes;
    uint64_t table_rows;
} sample;

static status sample_range(sample *drawn, const row_set *set, const row_ranking *ranking,
                           uint64_t first, uint64_t last, buffer *found)
{
    size_t count;
    TRY(index_scan(&set->index, row_set_meta(set), first, last, found, &count));
    TRY(buffer_extend(drawn->items, 2 * (drawn->count + count) * sizeof(sort_item)));
    const sort_item *rows = found->data;
    sort_item *items = drawn->items->data;
    size_t row_bytes = row_set_row_bytes(set);
    for (size_t i = 0; i < count; i++) {
        if (i + AHEAD < count) __builtin_prefetch(&row_set_meta(set)[rows[i + AHEAD].value]);
        uint64_t key = eviction_key(ranking, set, (uint32_t)rows[i].value);
        items[drawn->count++] = (sort_item){key, row_bytes};
        drawn->expired += key == KEY_EXPIRED;
    }
    drawn->bytes += count * row_bytes;
    return STATUS_OK;
}

sweep_range sample_range_of(const row_table *table)
{
    uint64_t stride = UINT64_MAX / STRATA + 1;
    uint64_t rows = table_rows(table);
    uint64_t span = rows <= SAMPLE_ROWS ? stride : stride / rows * SAMPLE_ROWS;
    return (sweep_range){table->sets[SET_ADMITTED].index.hash_scale, 0, span - 1, stride - 1};
}

static status draw_sample(sample *drawn, const row_table *table, const row_ranking *ranking,
                          buffer *found)
{
    sweep_range range = sample_range_of(table);
    uint64_t stride = range.period_mask + 1;
    for (int set = 0; set < SETS; set++)
        for (uint64_t i = 0; table->sets[set].count && i < STRATA; i++)
            TRY(sample_range(drawn, &table->sets[set], ranking, i * stride,
                             i * stride + range.extent, found));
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

status cutoffs_find(const row_table *table, const row_ranking *ranking, const demand *demands,
                    cutoff *cutoffs, size_t count, buffer *items, buffer *found)
{
    sample drawn = {.items = items, .table_rows = table_rows(table)};
    bool any_wanted = false;
    for (size_t i = 0; i < count; i++) any_wanted |= demands[i].rows || demands[i].byte_share > 0;
    if (any_wanted && drawn.table_rows) TRY(draw_sample(&drawn, table, ranking, found));
    for (size_t i = 0; i < count; i++)
        cutoffs[i] = drawn.count ? cutoff_for(&drawn, demands[i]) : (cutoff){0};
    return STATUS_OK;
}
