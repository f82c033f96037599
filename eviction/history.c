#include "eviction/history.h"

#include "kvstore/base/alloc.h"
#include "kvstore/base/clock.h"

#include <stdlib.h>

status history_init(round_history *self, uint32_t table_count)
{
    *self = (round_history){0};
    TRY(ALLOC(self->ring, HISTORY_ROUNDS));
    return ALLOC(self->by_table, table_count);
}

void history_free(round_history *self)
{
    free(self->ring);
    free(self->by_table);
}

round_report *history_add(round_history *self, uint32_t triggers, int cause_rank, uint64_t step)
{
    self->rounds++;
    for (int bit = 0; bit < TRIGGER_KINDS; bit++) self->by_trigger[bit] += triggers >> bit & 1;
    *history_latest(self) = (round_report){.triggers = triggers,
                                           .cause_rank = cause_rank,
                                           .start_step = step,
                                           .end_step = step,
                                           .time = wall_seconds(),
                                           .started = monotonic_seconds()};
    return history_latest(self);
}

void history_blame(round_history *self, uint32_t table)
{
    round_report *report = history_latest(self);
    if (report->table_count < ROUND_TABLES) report->tables[report->table_count] = table;
    report->table_count++;
    self->by_table[table]++;
}

round_report *history_latest(const round_history *self)
{
    return &self->ring[(self->rounds - 1) % HISTORY_ROUNDS];
}

size_t history_length(const round_history *self)
{
    return MIN(self->rounds, HISTORY_ROUNDS);
}

const round_report *history_at(const round_history *self, size_t index)
{
    return &self->ring[(self->rounds - history_length(self) + index) % HISTORY_ROUNDS];
}
