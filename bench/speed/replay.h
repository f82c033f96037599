/* This rank's batches of a log, in a temporary file. They can be read many times from there, and
 * take none of the memory that is being measured. */
#pragma once

#include "bench/train/source.h"

typedef struct replay {
    log_schema schema;
    uint64_t batch;   /* samples of each rank */
    uint64_t batches; /* whole ones; the samples after the last are left out */
    FILE *file;       /* each batch is its time, and then its ids, field by field */
} replay;

/* Collective. Reads all that `source` gives, in batches of `batch` samples for each rank. Zero
 * `log` first, and close it even if this fails. */
status replay_record(replay *log, example_source *source, uint64_t batch);
void replay_close(replay *log);

status replay_time(const replay *log, uint64_t index, double *time);
status replay_ids(const replay *log, uint64_t index, size_t field, uint64_t *ids);
