/* The thread that looks after a trainer's files, and its choice of what to do next:
 *
 *     flush the locator      when it outgrows its share of memory
 *     merge the index        or make it anew, if it is damaged
 *     forget the oldest      while the rows that are only on disk are past the limit
 *     collect row files      while the files take more than 1.85 times the live rows
 *     join small files       so that they stay few
 *     sample for expiry      after a new rule, for at most a tenth of the time
 *
 * Neither the writer nor a step ever waits for it, and a checkpoint does not stop it. */
#pragma once

#include "kvstore/disk/collect.h"

typedef struct collector collector;

status collector_create(disk_state *state, file_store *files, const disk_settings *settings,
                        collector **created);
void collector_destroy(collector *self);
void collector_resize(collector *self, const disk_settings *settings);

/* Says that there may be work, and whether a rule has changed. It starts the thread if need be. */
void collector_wake(collector *self, bool new_rule);

/* ---- These two work on the caller's thread, after the job under way ---- */

/* Does what is due, for about `seconds` at most. */
void collector_settle(collector *self, double seconds);

/* As collect_purge. If that is `of_all` ids, it first finds every expired row. */
status collector_purge(collector *self, const erasures *erased);

/* Gives the last failure in the background, once. */
status collector_take_failure(collector *self);
