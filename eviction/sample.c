#include "eviction/sample.h"

/* Chance cannot take a sample this far from its expected size. */
enum { MOST_RATIO = 3, NOISE_ROWS = 32, STRATUM_RATIO = 6 };
enum { DENSITY_ROWS = 32, MOST_CROWDING = 1024 };

static status add_scan(sample_space *space)
{
    const row_scan *scan = &space->scan;
    TRY(buffer_extend(&space->items, 2 * (space->count + scan->count) * sizeof(sort_item)));
    for (size_t i = 0; i < scan->count; i++)
        sample_items(space)[space->count++] = (sort_item){scan->rows[i].key, scan->rows[i].bytes};
    return STATUS_OK;
}

/* Gives up at the first sign that the hashes are crowded. */
static status draw_by_hash(const row_shard *shard, uint32_t table, const row_ranking *ranking,
                           const sweep_range *range, sample_space *space, bool *is_even)
{
    double per_stratum =
        (double)shard_table_usage(shard, table).rows * ((double)range->extent + 1) * 0x1p-64;
    bool is_census = range->extent == range->period_mask;
    double expected = 0, found = 0;
    uint64_t start = 0;
    *is_even = false;
    do {
        uint64_t first = start + range->first;
        TRY(shard_scan(shard, table, ranking, first, first + range->extent, KEY_STAYS,
                       &space->scan));
        if (!is_census && (double)space->scan.count > STRATUM_RATIO * per_stratum + NOISE_ROWS)
            return STATUS_OK;
        TRY(add_scan(space));
        expected += per_stratum;
        found += (double)space->scan.count;
        start += range->period_mask + 1;
    } while (start);
    *is_even = fmax(found, expected) < MOST_RATIO * fmin(found, expected) + NOISE_ROWS;
    return STATUS_OK;
}

/* From the least distance that DENSITY_ROWS of the scan's rows span. */
static status measure_crowding(sample_space *space, uint64_t hash_scale, uint32_t *crowding)
{
    size_t count = space->scan.count;
    TRY(buffer_extend(&space->items, 2 * (space->count + count) * sizeof(sort_item)));
    sort_item *positions = sample_items(space) + space->count;
    for (size_t i = 0; i < count; i++)
        positions[i] = (sort_item){space->scan.rows[i].hash * hash_scale, 0};
    sort_items(positions, count);
    uint64_t least = UINT64_MAX;
    for (size_t i = DENSITY_ROWS; i < count; i++)
        least = MIN(least, positions[i].key - positions[i - DENSITY_ROWS].key);
    double even = 0x1p64 * DENSITY_ROWS / (double)MAX(count, DENSITY_ROWS);
    *crowding = (uint32_t)CLAMP(even / (double)least, 1, MOST_CROWDING);
    return STATUS_OK;
}

status sample_draw(row_shard *shard, uint32_t table, const row_ranking *ranking,
                   const sweep_range *range, sample_space *space, table_sample *drawn)
{
    *drawn = (table_sample){space->count, 0,
                            ((double)range->period_mask + 1) / ((double)range->extent + 1), 1};
    bool is_even;
    shard_sweep_begin(shard, table);
    status result = draw_by_hash(shard, table, ranking, range, space, &is_even);
    shard_sweep_end(shard, table);
    TRY(result);
    if (!is_even) {
        space->count = drawn->first;
        TRY(shard_sample(shard, table, ranking, drawn->weight, &space->scan));
        TRY(measure_crowding(space, shard_hash_scale(shard), &drawn->crowding));
        TRY(add_scan(space));
    }
    drawn->count = space->count - drawn->first;
    return STATUS_OK;
}
