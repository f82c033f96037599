/* Each rank's eviction rounds, and what they took from each table. */
#pragma once

#include "bench/base/setup.h"
#include "bench/logs/layout.h"

enum { MAX_LISTED_ROUNDS = 256 };

typedef struct listed_round {
    ebb_round_stats stats;
    uint64_t tables; /* how many tables had lost rows by the round's end */
} listed_round;

/* Zero it to start. It lists a run's first rounds. */
typedef struct round_log {
    listed_round listed[MAX_LISTED_ROUNDS];
    uint64_t count;
    uint64_t digest; /* of the start of every round, listed or not */
    bool active;
    uint64_t rows_gone[MAX_FIELDS]; /* from each table, before the last step that was observed */
    bool lost_rows[MAX_FIELDS];     /* in the active round */
} round_log;

/* Notes a round that started or ran. Call it after each step. */
status round_log_observe(round_log *rounds, ebb_store *store, bool round_started);

/* Collective. Adds the tables, summed over the ranks, and each rank's rounds. */
status round_log_report(const round_log *rounds, ebb_store *store, report *results);
