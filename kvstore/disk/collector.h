/* The thread that looks after a trainer's files, and its choice of what to do next:
 *
 *     flush the locator      when it outgrows its share of memory
 *     collect runs           while the files take more than 1.85 times the live rows
 *     forget the oldest      while the files are past the limit
 *     join small runs        so that the files stay few
 *     merge the index
 *     sample for expiry      after a new rule, for at most a tenth of the time
 *
 * Neither the writer nor a step ever waits for it. */
#pragma once

#include "kvstore/disk/run_set.h"

typedef struct collector collector;

/* `run_bytes` is the usual size of a spill. A `limit` of 0 is none. */
status collector_create(run_set *set, size_t run_bytes, uint64_t limit, collector **created);
void collector_destroy(collector *self);

/* Both wait for the job under way. Nothing may be writing to the set for the second. */
void collector_resize(collector *self, size_t run_bytes, uint64_t limit);
status collector_retire_rules(collector *self);

/* Says that there may be work, and whether a rule has changed. It starts the thread if need be. */
void collector_wake(collector *self, bool new_rule);

/* Does what is due on the caller's thread, for about `seconds` at most. */
void collector_settle(collector *self, double seconds);

/* Rewrites every file that has a dead or expired row or key. Nothing may be writing to the set. */
status collector_compact(collector *self);

/* Gives the last failure in the background, once. */
status collector_take_failure(collector *self);
