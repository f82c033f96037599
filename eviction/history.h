/* What the latest rounds were, and counts of all. */
#pragma once

#include "eviction/policy.h"
#include "kvstore/base/status.h"

enum { HISTORY_ROUNDS = 1024, ROUND_TABLES = 8 };

typedef struct round_report {
    uint32_t triggers;
    int cause_rank;
    uint64_t start_step, end_step;
    uint64_t rows, bytes_freed;
    double time;    /* at its start, by the wall clock */
    double started; /* the same, by the monotonic clock */
    double duration, seconds_at_work;
    uint32_t table_count;          /* of the tables that caused it */
    uint32_t tables[ROUND_TABLES]; /* the first of them */
} round_report;

typedef struct round_history {
    round_report *ring;
    uint64_t rounds;
    uint64_t by_trigger[TRIGGER_KINDS];
    double seconds;     /* in checks and rounds */
    uint64_t *by_table; /* the rounds that each was a cause of */
} round_history;

/* After a failure the history can still be freed. */
status history_init(round_history *self, uint32_t table_count);
void history_free(round_history *self);

/* Adds a round that starts now. */
round_report *history_add(round_history *self, uint32_t triggers, int cause_rank, uint64_t step);

/* Names a table as a cause of the latest round. */
void history_blame(round_history *self, uint32_t table);

round_report *history_latest(const round_history *self);
size_t history_length(const round_history *self);

/* Oldest first. */
const round_report *history_at(const round_history *self, size_t index);
