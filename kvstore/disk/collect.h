/* Collection: finding the expired rows of runs, and copying their live rows into a new one. One
 * thread at a time may do either. */
#pragma once

#include "kvstore/disk/run_set.h"

/* Kills a run's expired rows. Unless `thoroughly`, only if a sample finds enough of them. */
status run_expire(run_set *set, run *rows, bool thoroughly);

/* Replaces sealed runs by one with their live rows, and the age of the first. When `forgetting`, it
 * copies only the rows that are in memory too. After a failure, each row is in one or the other. */
status runs_collect(run_set *set, run *const *inputs, size_t count, bool forgetting);
