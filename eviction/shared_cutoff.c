#include "eviction/shared_cutoff.h"

enum { ORDERS = ORDER_SCORE + 1, ORDER_BITS = 2, ROWS_PER_STRATUM = 64, MOST_STRATA = 32 };

/* Items have a key that all tables share, and as their value the bytes that the row stands for,
 * with the table's order in the low bits. */
typedef struct drawing {
    const shared_sample *sample;
    double bytes;       /* that the drawn rows stand for, before any floor */
    double table_bytes; /* what those tables really hold */
} drawing;

typedef struct amounts {
    double leave, drop;
} amounts;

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

/* Strata all over the hash range, as a round that was taken over has thinned only a part of it. */
static sweep_range range_for(const shared_sample *sample, uint32_t t, double share)
{
    double rows = (double)shard_table_usage(sample->shard, t).rows;
    /* A floor needs a cut-off of the table's own. */
    if (sample->tables[t].floor)
        share = fmax(share, (double)sample->rows / shard_table_count(sample->shard) / rows);
    sweep_range range = {shard_hash_scale(sample->shard), 0, UINT64_MAX, UINT64_MAX};
    if (share > 0.99) return range;
    for (int strata = 2; strata <= MOST_STRATA && strata * ROWS_PER_STRATUM <= share * rows;
         strata *= 2)
        range.period_mask >>= 1;
    range.extent = (uint64_t)(share * (double)range.period_mask);
    range.first = multiply_high(hash_combine(sample->seed, t), range.period_mask - range.extent);
    return range;
}

/* Leaves out the table's highest keys, which its floor keeps. */
static void apply_floor(sample_space *space, contender *table, table_sample own, uint64_t rows)
{
    sort_item *items = sample_items(space) + own.first;
    size_t free_to_go =
        (size_t)ceil((double)own.count * (double)(rows - table->floor) / (double)rows);
    table->floor_key = KEY_STAYS;
    if (free_to_go >= own.count) return;
    sort_items(items, own.count);
    table->floor_key = items[free_to_go].key;
    space->count = own.first + free_to_go;
}

static status draw_table(drawing *drawn, uint32_t t, eviction_order order)
{
    const shared_sample *sample = drawn->sample;
    contender *table = &sample->tables[t];
    table_usage usage = shard_table_usage(sample->shard, t);
    row_ranking ranking = table->ranking;
    ranking.order = order;
    table_sample own;
    TRY(sample_draw(sample->shard, t, &ranking, &sample->ranges[t], sample->space, &own));
    table->crowding = own.crowding;
    drawn->table_bytes += (double)usage.row_bytes;
    sort_item *items = sample_items(sample->space);
    for (size_t i = own.first; i < sample->space->count; i++) {
        uint64_t bytes = (uint64_t)(own.weight * (double)items[i].value);
        items[i].value = bytes << ORDER_BITS | table->ranking.order;
        drawn->bytes += (double)bytes;
    }
    apply_floor(sample->space, table, own, usage.rows);
    float bytes = bytes_per_row(sample->shard, t);
    for (size_t i = own.first; i < sample->space->count; i++)
        items[i].key = shared_key(items[i].key, order, bytes);
    return STATUS_OK;
}

/* Draws from the tables of those orders, ranked by `order`, and sorts the rows. */
static status draw(drawing *drawn, unsigned orders, eviction_order order)
{
    const shared_sample *sample = drawn->sample;
    sample->space->count = 0;
    for (uint32_t t = 0; t < shard_table_count(sample->shard); t++)
        if (sample->tables[t].takes_part && orders >> sample->tables[t].ranking.order & 1)
            TRY(draw_table(drawn, t, order));
    sort_items(sample_items(sample->space), sample->space->count);
    return STATUS_OK;
}

/* The key just above that many bytes of the sample, as a hot table that the sample has missed may
 * lie anywhere beyond. Adds the bytes up by order, if `by_order` is not NULL. */
static uint64_t key_above(const drawing *drawn, double scale, double bytes, double *by_order)
{
    const sort_item *items = sample_items(drawn->sample->space);
    uint64_t key = KEY_EXPIRED;
    for (size_t at = 0; bytes > 0.5 && at < drawn->sample->space->count; at++) {
        double weight = (double)(items[at].value >> ORDER_BITS) * scale;
        if (by_order) by_order[items[at].value % (1 << ORDER_BITS)] += fmin(weight, bytes);
        bytes -= weight;
        key = MIN(items[at].key, KEY_STAYS - 1) + 1;
    }
    if (bytes <= 0.5) return key;
    for (int order = 0; by_order && order < ORDERS; order++) by_order[order] = INFINITY;
    return KEY_STAYS;
}

static double scale_of(const drawing *drawn)
{
    return drawn->table_bytes / fmax(drawn->bytes, 1);
}

/* ---- The cut-offs ---- */

/* A `scale` of 0 asks for the sample's own. */
static status cut_order(const shared_sample *sample, eviction_order order, amounts wanted,
                        double scale)
{
    drawing drawn = {.sample = sample};
    TRY(draw(&drawn, 1U << order, order));
    if (scale == 0) scale = scale_of(&drawn);
    uint64_t leave = key_above(&drawn, scale, wanted.leave, NULL);
    uint64_t drop = key_above(&drawn, scale, wanted.drop, NULL);
    for (uint32_t t = 0; t < shard_table_count(sample->shard); t++) {
        contender *table = &sample->tables[t];
        if (!table->takes_part || table->ranking.order != order) continue;
        float bytes = bytes_per_row(sample->shard, t);
        table->leave_below = MIN(table_key(leave, order, bytes), table->floor_key);
        table->drop_below = MIN(table_key(drop, order, bytes), table->floor_key);
    }
    return STATUS_OK;
}

/* A count cannot be compared with a score or a step, but every row has a last use. */
static status cut_orders(const shared_sample *sample, unsigned orders, amounts wanted)
{
    drawing drawn = {.sample = sample};
    double leave[ORDERS] = {0}, drop[ORDERS] = {0};
    TRY(draw(&drawn, orders, ORDER_LRU));
    double scale = scale_of(&drawn);
    key_above(&drawn, scale, wanted.leave, leave);
    key_above(&drawn, scale, wanted.drop, drop);
    for (int order = 0; order < ORDERS; order++)
        if (leave[order] > 0)
            TRY(cut_order(sample, order, (amounts){leave[order], drop[order]}, scale));
    return STATUS_OK;
}

status shared_cutoffs_find(const shared_sample *sample, double leave_bytes, double drop_bytes,
                           bool usage_only)
{
    uint32_t table_count = shard_table_count(sample->shard);
    uint64_t rows = 0;
    unsigned orders = 0;
    for (uint32_t t = 0; t < table_count; t++) {
        contender *table = &sample->tables[t];
        uint64_t own = shard_table_usage(sample->shard, t).rows;
        table->leave_below = table->drop_below = KEY_EXPIRED;
        table->takes_part &= own > table->floor;
        if (!table->takes_part) continue;
        rows += own;
        orders |= 1U << table->ranking.order;
    }
    if (!rows || leave_bytes <= 0) return STATUS_OK;
    for (uint32_t t = 0; t < table_count; t++)
        sample->ranges[t] = sample->tables[t].takes_part
                                ? range_for(sample, t, (double)sample->rows / (double)rows)
                                : (sweep_range){0};
    TRY(shard_flush(sample->shard, sample->ranges, usage_only));
    amounts wanted = {leave_bytes, drop_bytes};
    if (orders & (orders - 1)) return cut_orders(sample, orders, wanted);
    return cut_order(sample, __builtin_ctz(orders), wanted, 0);
}
