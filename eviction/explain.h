/* Tells the operator why a round started, what it did, and when it cannot do enough. */
#pragma once

#include "eviction/decide.h"
#include "eviction/history.h"
#include "eviction/round.h"

/* Zero it, and set the first three fields. */
typedef struct explainer {
    memory_monitor *monitor;
    round_history *history;
    uint32_t rank;
    char cause[768];          /* of the latest round */
    uint64_t expired_on_disk; /* so far, as far as the log has told */
    uint64_t shortfalls;      /* in this spell of pressure */
    uint64_t step_of_shortfall;
} explainer;

/* Call this when a round has just been added to the history. Names the tables that caused it. */
void explain_start(explainer *self, const decision *made, const check_records *records,
                   const double *keep_shares);

void explain_end(explainer *self, const eviction_round *ended);

/* Logs the rows on disk that have been found expired since the last line that told of them. */
void explain_expiry_on_disk(explainer *self);

/* Warns if a rank's goal is out of reach, or more than its growth and `loaded` bytes explain. */
void explain_shortfall(explainer *self, const rank_record *own, const bytes_to_free *to_free,
                       int64_t loaded);
