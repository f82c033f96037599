/* The store's clock, which does not believe one wrong time.
 *
 * A `now` that jumps by more than the shortest `ttl` or `half_life` is left pending, and the rows
 * that are used meanwhile are listed. If the next step confirms the time, they get it. */
#pragma once

#include "kvstore/memory/shard.h"
#include "tbe/store/progress.h"

/* What a call added to a row's usage. A count of NAN says that this is not known. */
typedef struct late_use {
    uint64_t hash;
    float count, score;
} late_use;

typedef struct late_table {
    buffer uses; /* of late_use */
    size_t count;
} late_table;

typedef struct clock_guard {
    const table_catalog *catalog;
    training_progress *progress; /* whose `guard` points here while a time is pending */
    uint32_t rank;
    moment pending;         /* the step under way since then, and the time that it would have */
    uint32_t second_before; /* the time that it has instead */
    late_table *tables;
    bool doubts_origin;
    bool resumes;     /* the clock is a checkpoint's, and no step has ended since */
    double opened_at; /* by the wall clock */
    uint64_t warnings;
} clock_guard;

/* After a failure the clock can still be freed. */
status clock_init(clock_guard *self, const table_catalog *catalog, training_progress *progress,
                  uint32_t rank);
void clock_free(clock_guard *self);

/* Call this once the store has its progress, after opening or restoring. */
void clock_start(clock_guard *self);

/* `*given`, or if that is NULL the wall clock, which counts no time between jobs. */
double clock_time_of_step(clock_guard *self, const double *given);

/* Refuses a time in milliseconds if any of the config's durations is in time. */
status clock_check_unit(const settings *config, const char *what, double seconds);

/* Refuses a time, or a step, that a store cannot keep. */
status clock_check(const clock_guard *self, double seconds);

/* Whether a time is pending, and the step that ends at `seconds` bears it out. */
bool clock_confirms(const clock_guard *self, double seconds);

/* Ends a pending time, if there is one. With `believing`, the clock takes that time. */
void clock_release(clock_guard *self, bool believing);

/* Moves on to the next step, at the caller's time. A time that is still pending was wrong. */
void clock_end_step(clock_guard *self, double seconds);

/* Calls for different tables may run side by side. Without memory, the rows keep the old time. */
void clock_list_uses(clock_guard *self, uint32_t table, const uint64_t *hashes, size_t count,
                     const row_uses *uses);
