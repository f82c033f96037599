/* Collection: finding the expired rows of row files, and copying their live rows into a new one.
 * One thread at a time may collect in a state. */
#pragma once

#include "kvstore/disk/state.h"

/* Kills a file's expired rows. Unless `thoroughly`, only if a sample finds enough of them. */
status collect_expired(disk_state *state, const surveyed_file *surveyed, bool thoroughly);

/* Replaces files by one with their live rows, and the age of the first. A damaged row stays where
 * it is, and so does its file. After a failure, each row is in one file or the other. */
status collect_files(disk_state *state, const surveyed_file *inputs, size_t count);

/* The ids whose rows have been erased. */
typedef struct erasures {
    key_filter keys;
    bool of_all; /* as if it had every id */
} erasures;

/* The filter must have been made. */
void erasures_add(erasures *self, uint32_t table, uint64_t hash);

/* Rewrites every file that is damaged, or has a dead row or key of those ids. Fails with
 * STATUS_CORRUPT if a damaged row is live, after it has done the rest. */
status collect_purge(disk_state *state, const erasures *erased, size_t budget);
