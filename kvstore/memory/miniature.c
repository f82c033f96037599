#include "kvstore/memory/miniature.h"

#include "kvstore/base/sort.h"
#include "kvstore/row/half.h"

enum { LAST_WAY = MINIATURE_WAYS - 1, ABSENT = MINIATURE_WAYS };

void miniatures_scale(miniatures *self, uint32_t table_rows)
{
    /* Rounds move a table's size a little all the time, and the sample must not follow that. */
    if (table_rows < 1.5 * self->table_rows && self->table_rows < 1.5 * table_rows) return;
    self->table_rows = table_rows;
    self->sampled_below = (uint32_t)((uint64_t)UINT32_MAX * MINIATURE_ROWS / table_rows);
}

static unsigned way_of(const miniature_row *set, uint32_t tag)
{
    unsigned way = 0;
    while (way < ABSENT && !(set[way].tag == tag && set[way].last_step)) way++;
    return way;
}

/* The row in that way is replaced. */
static void put_first(miniature_row *set, unsigned way, miniature_row row)
{
    memmove(set + 1, set, way * sizeof *set);
    set[0] = row;
}

static weakest_row weakest_of(const miniature_row *guarded_set, uint32_t step)
{
    const miniature_row *row = &guarded_set[LAST_WAY - 1];
    return (weakest_row){step - row->last_step, row->count};
}

/* These two return whether the row was absent. */
static bool play_plain(miniature_row *set, miniature_row row)
{
    unsigned way = way_of(set, row.tag);
    put_first(set, MIN(way, LAST_WAY), row);
    return way == ABSENT;
}

static bool play_guarded(miniature_row *set, miniature_row row, const row_usage *before)
{
    unsigned way = way_of(set, row.tag);
    if (way == LAST_WAY) set[LAST_WAY] = (miniature_row){0};
    bool displaces = way == ABSENT && set[LAST_WAY - 1].last_step;
    if (displaces && before && !outranks(before, row.last_step, weakest_of(set, row.last_step)))
        set[LAST_WAY] = row;
    else
        put_first(set, MIN(way, LAST_WAY - 1), row);
    return way == ABSENT;
}

void miniatures_play(miniatures *self, uint64_t hash, const row_usage *before, uint32_t step)
{
    size_t set = (hash >> 32) % MINIATURE_SETS;
    miniature_row row = {(uint32_t)(hash ^ hash >> 32), step,
                         1 + (before ? usage_count(before) : 0)};
    self->plain_reads += play_plain(self->plain[set], row) && before;
    self->guarded_reads += play_guarded(self->guarded[set], row, before) && before;
    if (self->plain_reads > REMEMBERED_READS) {
        self->plain_reads /= 2;
        self->guarded_reads /= 2;
    }
    /* Between the two thresholds, a difference is only chance. */
    if (self->guarded_reads > self->plain_reads + CHANCE_READS) self->probation_wins = false;
    if (self->guarded_reads + CHANCE_READS + self->plain_reads / WINNING_DIVISOR <
        self->plain_reads)
        self->probation_wins = true;
}

weakest_row miniatures_weakest(const miniatures *self, uint32_t step)
{
    sort_item steps[2 * MINIATURE_SETS], counts[2 * MINIATURE_SETS];
    for (size_t set = 0; set < MINIATURE_SETS; set++) {
        weakest_row row = weakest_of(self->guarded[set], step);
        steps[set] = (sort_item){row.idle_steps, 0};
        counts[set] = (sort_item){bits_of_float(row.count), 0};
    }
    sort_items(steps, MINIATURE_SETS);
    sort_items(counts, MINIATURE_SETS);
    return (weakest_row){(uint32_t)steps[MINIATURE_SETS / 2].key,
                         float_of_bits((uint32_t)counts[MINIATURE_SETS / 2].key)};
}
