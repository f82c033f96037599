#include "eviction/cutoff.h"

/* The sample comes from strata all over the hash range, as a round that was taken over has thinned
 * only a part of it. */
enum { SAMPLE_ROWS = 8192, STRATA = 32 };

typedef struct ranked_sample {
    const sort_item *items;
    size_t count;
    size_t expired;
    uint64_t table_rows;
} ranked_sample;

sweep_range sampled_range(const row_shard *shard, uint32_t table)
{
    uint64_t stride = UINT64_MAX / STRATA + 1;
    uint64_t rows = shard_table_usage(shard, table).rows;
    uint64_t span = rows <= SAMPLE_ROWS ? stride : stride / rows * SAMPLE_ROWS;
    return (sweep_range){shard_hash_scale(shard), 0, span - 1, stride - 1};
}

static uint64_t key_at(const ranked_sample *drawn, double rank)
{
    if (rank >= (double)drawn->count) return KEY_STAYS;
    return rank < 0 ? KEY_EXPIRED : drawn->items[(size_t)rank].key;
}

static cutoff cutoff_for(const ranked_sample *drawn, uint64_t rows)
{
    double scale = (double)drawn->table_rows / (double)drawn->count;
    double rank = (double)rows / scale;
    if (rank <= (double)drawn->expired) return (cutoff){0};
    double share = fmin(rank / (double)drawn->count, 1);
    bool is_census = drawn->count == drawn->table_rows;
    double error = is_census ? 0 : 4 * sqrt(rank * (1 - share)) + 1;
    /* The upper edge also allows for rows that a use saves before the sweep reaches them. */
    return (cutoff){.surely = key_at(drawn, share < 1 ? rank - error : rank),
                    .maybe = key_at(drawn, rank + error + (is_census ? 0 : rank / 32)),
                    .quota = (uint64_t)llround((rank - (double)drawn->expired) * scale)};
}

void cutoffs_find(sample_space *space, uint64_t table_rows, cutoff *cutoffs, size_t count)
{
    sort_items(sample_items(space), space->count);
    ranked_sample drawn = {sample_items(space), space->count, 0, table_rows};
    while (drawn.expired < drawn.count && drawn.items[drawn.expired].key == KEY_EXPIRED)
        drawn.expired++;
    for (size_t i = 0; i < count; i++)
        cutoffs[i] = drawn.count ? cutoff_for(&drawn, cutoffs[i].quota) : (cutoff){0};
}
