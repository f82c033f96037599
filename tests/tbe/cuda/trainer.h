/* A store on the CPU or a GPU behind one set of calls, which note every result in a trace. */
#pragma once

#include "kvstore/base/alloc.h"
#include "tests/support/testing.h"

#include <cuda_runtime_api.h>
#include <ebbkv.h>

#define assert_cuda(call) assert_int_equal(call, cudaSuccess)

/* Leaves CUDA unstarted in this process, which may therefore still fork. */
int gpu_count(void);

/* Ends the process with the status that skips a test, unless there is one. */
void require_gpu(void);

/* A log callback. */
void keep_last_warning(void *context, int level, const char *message);
extern char last_warning[STATUS_MESSAGE_SIZE];

typedef struct trace {
    buffer values; /* float */
    size_t count;
} trace;

void trace_add(trace *results, const float *values, size_t count);
void trace_free(trace *results);
bool traces_are_identical(const trace *a, const trace *b);

/* Within fp32's rounding. With `has_halves`, a few values may differ by 16-bit rounding. */
bool traces_agree(const trace *a, const trace *b, bool has_halves);

enum { MOST_FEATURES = 1000, MOST_ARRAYS = 2048 };

typedef struct trainer {
    ebb_store *store;
    int gpu; /* -1: the CPU */
    cudaStream_t streams[2];
    trace results;
    uint64_t seed;

    /* What has been handed to the store since the last trainer_settle. */
    struct lent_array {
        void *host, *device;
        size_t result_floats;
        cudaStream_t stream;
    } arrays[MOST_ARRAYS];
    size_t array_count;
} trainer;

/* A cache's size, such as "1MiB", or ON_CPU. */
#define ON_CPU NULL

ebb_status trainer_try_open(trainer *self, const char *config, const char *cache, int gpu,
                            const ebb_open_options *options);
void trainer_open(trainer *self, const char *config, const char *cache);

/* Keeps the trace. */
void trainer_close(trainer *self, bool checkpoint);

/* Closes it with no checkpoint, and frees the trace. */
void trainer_discard(trainer *self);

/* A copy for the store, made on `stream`. It is valid until trainer_settle. */
void *trainer_lend(trainer *self, const void *values, size_t bytes, cudaStream_t stream);

/* Overwrites part of an array that is lent to a GPU. */
void poke(const void *address, const void *value, size_t bytes);

/* Waits for the GPU, adds the outputs so far to the trace, and frees all lent arrays. */
void trainer_settle(trainer *self);

/* How to draw a batch. */
typedef struct batch_recipe {
    uint32_t samples, longest_bag;
    uint64_t first_id, id_count;
    uint32_t hot_percent;   /* of ids that are `first_id` */
    uint64_t late_id_shift; /* added to the second half of the ids */
    bool weights, scores, no_touch;
    bool misaligned; /* outputs and gradients start 4 bytes into their arrays */
} batch_recipe;

/* A call's arguments, which point into it. */
typedef struct drawn_batch {
    ebb_input input;
    ebb_output output;
    ebb_gradient gradient;
    float *rows[MOST_FEATURES];
    const float *row_grads[MOST_FEATURES];
    size_t row_floats[MOST_FEATURES];
    bool misaligned;
} drawn_batch;

/* The arrays are made on one of the two streams. Outputs join the trace. */
void trainer_draw(trainer *self, const batch_recipe *recipe, int stream, drawn_batch *batch);
void trainer_draw_gradient(trainer *self, int stream, drawn_batch *batch);

/* Draws a batch and its gradient, and runs forward. */
void trainer_forward(trainer *self, const batch_recipe *recipe, drawn_batch *batch);

/* Whole steps on fresh batches. */
void trainer_run(trainer *self, const batch_recipe *recipe, int steps);

/* Adds the norm of the gradients to the trace. */
void trainer_note_norm(trainer *self, const ebb_gradient *gradients, size_t count);

/* Adds all that ebb_read gives for these ids of every table to the trace. */
void trainer_note_rows(trainer *self, uint64_t first_id, size_t count);

/* Settles, and gives the same for the ids below `count` as a trace of its own. */
trace trainer_rows(trainer *self, size_t count);

ebb_table_stats trainer_table_stats(trainer *self, const char *table);

trace trace_of(const char *config, void (*script)(trainer *self), const char *cache);

/* Runs `script` on the CPU and then with each of the caches, which end with NULL. The GPU's traces
 * must agree with the CPU's, and be identical to each other. */
void assert_matches_cpu(const char *config, void (*script)(trainer *self),
                        const char *const *caches);
