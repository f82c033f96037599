/* A cut: the instant that a checkpoint holds, kept while the rows on disk go on changing.
 *
 * Each cut starts a new epoch. Until it is closed, a write of the epoch before still counts as made
 * before the cut. A key's writes before the cut must all come before its writes after it.
 *
 *                   before the cut             after it
 *     addresses     go to `earlier`            go to `recent`, which is asked first
 *     old copies    die in the checkpoint too  are noted in their runs' was_live
 *     new files     are the checkpoint's too   are left out of it
 *
 * While a cut is open no run is removed, and the collector starts no collection or merge. */
#pragma once

#include "kvstore/disk/run_set.h"

status cut_open(run_set *set);

/* Does nothing if no cut is open. */
void cut_close(run_set *set);

/* The runs and segments as they were at the cut. Zero it to start. */
typedef struct cut_files {
    listed_run *runs; /* they borrow their arrays from the set's, until the cut is closed */
    uint32_t run_count;
    segment_list *index; /* retained. It also has segments from after the cut */
    uint64_t next_address;
    run *copies;
} cut_files;

/* Call it with `flushing` held until the cut is closed, once the writes before the cut are all
 * applied. Free the result even after a failure. */
status cut_list_files(run_set *set, cut_files *files);
void cut_files_free(run_set *set, cut_files *files);
