/* Batches of examples, from logs or generated. Rank 0 reads them, and every rank gets them whole.
 */
#pragma once

#include "bench/base/flags.h"
#include "bench/base/zipf.h"
#include "bench/logs/clicks.h"
#include "bench/train/histories.h"

typedef struct source_options {
    word_list files; /* none: generate */
    click_options clicks;
    uint64_t samples; /* the most to give */
    uint64_t batch;
    bool retrieval; /* gives only the clicks, with the fields of retrieval.h */
} source_options;

/* The values of these flags go in a click_options. */
extern const flag log_flags[];

typedef struct example_batch {
    size_t count; /* 0 at the end */
    double time;  /* the latest */
    uint8_t *labels;
    uint64_t *ids; /* example by example */
} example_batch;

typedef struct example_source {
    const source_options *options;
    log_schema schema; /* format_name is valid on rank 0 only */
    click_log clicks;
    histories seen;
    zipf popularity;
    uint64_t seed, random, given;
    bool failed; /* on every rank */
} example_source;

/* Collective. Zero `source` first, and close it even if this fails. */
status source_open(example_source *source, const source_options *options, uint64_t seed);
void source_close(example_source *source);

/* Collective. `batch` has room for options->batch examples. */
status source_next(example_source *source, example_batch *batch);
