#include "eviction/cutoff.h"

#include "kvstore/base/budget.h"

enum { ORDERS = ORDER_SCORE + 1, ORDER_BITS = 2, ROWS_PER_STRATUM = 64, MOST_STRATA = 32 };

/* An item has a key that all tables share. Its value is the row's size in the group's unit, times
 * the rows that it stands for, in these parts of one, with the table's order in the low bits. */
static const double PARTS = 1024;

typedef struct drawing {
    const table_group *group;
    double drawn; /* what the drawn rows stand for, before any `min_rows` */
    double held;  /* what those tables really hold */
} drawing;

/* ---- Keys ---- */

static float bytes_per_row(const row_shard *shard, uint32_t table)
{
    table_usage usage = shard_table_usage(shard, table);
    return (float)usage.row_bytes / (float)usage.rows;
}

/* A shared key starts with a double's leading bits, enough that two floats never come to the same
 * quotient: many rows may have one count, and the rest of the key must split them. */
enum { TIE_BITS = 26 };

static uint64_t worth_per_byte(uint32_t worth, float bytes)
{
    double quotient = (double)float_of_bits(worth >> 31 ? worth & 0x7fffffffU : ~worth) / bytes;
    uint64_t bits;
    memcpy(&bits, &quotient, sizeof bits);
    return (bits >> 63 ? ~bits : bits | UINT64_C(1) << 63) >> TIE_BITS;
}

static uint64_t shared_key(uint64_t key, eviction_order order, float bytes)
{
    if (order == ORDER_LRU || key == KEY_EXPIRED || key == KEY_STAYS) return key;
    return worth_per_byte((uint32_t)(key >> 32), bytes) << TIE_BITS |
           (uint32_t)key >> (32 - TIE_BITS);
}

/* The lowest key of a table whose shared key is at least `shared`. */
static uint64_t table_key(uint64_t shared, eviction_order order, float bytes)
{
    if (order == ORDER_LRU || shared == KEY_EXPIRED || shared == KEY_STAYS) return shared;
    uint64_t wanted = shared >> TIE_BITS;
    uint32_t low = ordered_bits(-INFINITY), high = ordered_bits(INFINITY);
    while (low < high) {
        uint32_t middle = low + (high - low) / 2;
        if (worth_per_byte(middle, bytes) < wanted)
            low = middle + 1;
        else
            high = middle;
    }
    uint32_t tie = worth_per_byte(low, bytes) == wanted ? (uint32_t)shared << (32 - TIE_BITS) : 0;
    return (uint64_t)low << 32 | tie;
}

/* ---- The sample ---- */

#define FOR_MEMBERS(t, group)                                                                      \
    for (uint32_t t = (group)->first; (t) < (group)->first + (group)->count; (t)++)                \
        if ((group)->cutoffs[t].takes_part)

static double size_of_table(const table_group *group, uint32_t t)
{
    table_usage usage = shard_table_usage(group->shard, t);
    return (double)(group->counts_rows ? usage.rows : usage.row_bytes);
}

/* Strata all over the hash range, as a round that was taken over has thinned only a part of it. */
static sweep_range range_for(const table_group *group, uint32_t t, double share)
{
    double rows = (double)shard_table_usage(group->shard, t).rows;
    /* `min_rows` needs a cut-off of the table's own. */
    if (group->cutoffs[t].min_rows)
        share =
            fmax(share, fmin(CUTOFF_SAMPLE_ROWS, group->most_sample_rows) / group->count / rows);
    sweep_range range = {shard_hash_scale(group->shard), 0, UINT64_MAX, UINT64_MAX};
    if (share > 0.99) return range;
    for (int strata = 2; strata <= MOST_STRATA && strata * ROWS_PER_STRATUM <= share * rows;
         strata *= 2)
        range.period_mask >>= 1;
    range.extent = (uint64_t)(share * (double)range.period_mask);
    range.first = multiply_high(hash_combine(group->seed, t), range.period_mask - range.extent);
    return range;
}

void group_pick_sample(const table_group *group)
{
    double rows = 0, held = 0;
    FOR_MEMBERS (t, group) {
        uint64_t own = shard_table_usage(group->shard, t).rows;
        group->cutoffs[t].takes_part = own > group->cutoffs[t].min_rows && group->goal.leave > 0;
    }
    FOR_MEMBERS (t, group) {
        rows += (double)shard_table_usage(group->shard, t).rows;
        held += size_of_table(group, t);
    }
    double depth = fmax(held / fmax(held - group->goal.leave, 1) - 1, 1);
    FOR_MEMBERS (t, group)
        group->ranges[t] =
            range_for(group, t, fmin(CUTOFF_SAMPLE_ROWS * depth, group->most_sample_rows) / rows);
}

/* Leaves out the table's highest keys, which its `min_rows` keeps. */
static void keep_min_rows(sample_space *space, table_cutoff *table, table_sample own, uint64_t rows)
{
    sort_item *items = sample_items(space) + own.first;
    size_t free_to_go =
        (size_t)ceil((double)own.count * (double)(rows - table->min_rows) / (double)rows);
    table->min_rows_key = KEY_STAYS;
    if (free_to_go >= own.count) return;
    sort_items(items, own.count);
    table->min_rows_key = items[free_to_go].key;
    space->count = own.first + free_to_go;
}

static status draw_table(drawing *sample, uint32_t t, eviction_order order)
{
    const table_group *group = sample->group;
    table_cutoff *table = &group->cutoffs[t];
    row_ranking ranking = group->rankings[t];
    ranking.order = order;
    table_sample own;
    TRY(sample_draw(group->shard, t, &ranking, &group->ranges[t], group->space, &own));
    table->crowding = own.crowding;
    sample->held += size_of_table(group, t);
    sort_item *items = sample_items(group->space);
    for (size_t i = own.first; i < group->space->count; i++) {
        uint64_t size =
            (uint64_t)(PARTS * own.weight * (group->counts_rows ? 1 : (double)items[i].value));
        items[i].value = size << ORDER_BITS | group->rankings[t].order;
        sample->drawn += (double)size;
    }
    keep_min_rows(group->space, table, own, shard_table_usage(group->shard, t).rows);
    float bytes = bytes_per_row(group->shard, t);
    for (size_t i = own.first; i < group->space->count; i++)
        items[i].key = shared_key(items[i].key, order, bytes);
    return STATUS_OK;
}

/* Draws from the tables of those orders, ranked by `order`, and sorts the rows. Unless it is set
 * already, `scale` gets the factor that makes the items add up to what their tables hold. */
static status draw(const table_group *group, unsigned orders, eviction_order order, double *scale)
{
    drawing sample = {.group = group};
    group->space->count = 0;
    FOR_MEMBERS (t, group)
        if (orders >> group->rankings[t].order & 1) TRY(draw_table(&sample, t, order));
    sort_items(sample_items(group->space), group->space->count);
    if (*scale == 0) *scale = sample.held / fmax(sample.drawn, 1);
    return STATUS_OK;
}

/* The key just above that much of the sample, as a hot table that the sample has missed may lie
 * anywhere beyond. Adds the sizes up by order, if `by_order` is not NULL. */
static uint64_t key_above(const sample_space *space, double scale, double wanted, double *by_order)
{
    const sort_item *items = sample_items(space);
    uint64_t key = KEY_EXPIRED;
    size_t at = 0;
    for (; wanted > 0.5 && at < space->count; at++) {
        double size = (double)(items[at].value >> ORDER_BITS) * scale;
        if (by_order) by_order[items[at].value % (1 << ORDER_BITS)] += fmin(size, wanted);
        wanted -= size;
        key = MIN(items[at].key, KEY_STAYS - 1) + 1;
    }
    /* The sample's highest key is not the table's. */
    bool takes_all = wanted > 0.5 || (at && at == space->count);
    for (int order = 0; takes_all && by_order && order < ORDERS; order++)
        by_order[order] = INFINITY;
    return takes_all ? KEY_STAYS : key;
}

/* ---- The cut-offs ---- */

static status cut_order(const table_group *group, eviction_order order, amounts wanted,
                        double scale)
{
    TRY(draw(group, 1U << order, order, &scale));
    uint64_t leave = key_above(group->space, scale, wanted.leave, NULL);
    uint64_t drop = key_above(group->space, scale, wanted.drop, NULL);
    FOR_MEMBERS (t, group) {
        table_cutoff *table = &group->cutoffs[t];
        if (group->rankings[t].order != order) continue;
        float bytes = bytes_per_row(group->shard, t);
        table->leave_below = MIN(table_key(leave, order, bytes), table->min_rows_key);
        table->drop_below = MIN(table_key(drop, order, bytes), table->min_rows_key);
    }
    return STATUS_OK;
}

status group_set_cutoffs(const table_group *group)
{
    unsigned orders = 0;
    FOR_MEMBERS (t, group) orders |= 1U << group->rankings[t].order;
    if (!orders) return STATUS_OK;
    if (!(orders & (orders - 1))) return cut_order(group, __builtin_ctz(orders), group->goal, 0);

    /* A count cannot be compared with a score or a step, but every row has a last use. */
    double leave[ORDERS] = {0}, drop[ORDERS] = {0}, scale = 0;
    TRY(draw(group, orders, ORDER_LRU, &scale));
    key_above(group->space, scale, group->goal.leave, leave);
    key_above(group->space, scale, group->goal.drop, drop);
    for (int order = 0; order < ORDERS; order++)
        if (leave[order] > 0)
            TRY(cut_order(group, order, (amounts){leave[order], drop[order]}, scale));
    return STATUS_OK;
}
