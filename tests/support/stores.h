/* Opens stores and drives them through the public API. Any unexpected failure fails the test. */
#pragma once

#include "tests/support/testing.h"

#include <ebbkv.h>

/* The config is YAML, formatted as by printf. `options` may be NULL, and needs no `size`. */
__attribute__((format(printf, 3, 4))) ebb_status
try_open(ebb_store **store, const ebb_open_options *options, const char *format, ...);

#define open_store(...) open_store_with(NULL, __VA_ARGS__)
#define open_store_with(options, ...)                                                              \
    __extension__({                                                                                \
        ebb_store *opened_;                                                                        \
        assert_ok(try_open(&opened_, options, __VA_ARGS__));                                       \
        opened_;                                                                                   \
    })

/* Takes no checkpoint. */
void close_store(ebb_store *store);

/* first, first + 1, ... The caller frees it. */
uint64_t *id_range(uint64_t first, size_t count);

/* A call on one pooled feature, with a bag for each id. Fields may be changed before it runs. */
typedef struct simple_call {
    ebb_input input;
    ebb_output output;
    ebb_gradient gradient;
    uint64_t digest; /* of the output of call_train */
} simple_call;

/* Copies the ids. */
simple_call call_of(ebb_store *store, const char *feature, const uint64_t *ids, size_t count);
simple_call call_of_range(ebb_store *store, const char *feature, uint64_t first, size_t count);
void call_free(simple_call *call);

/* Forward, which also sets a gradient that depends on the output and on the ids. */
ebb_status call_forward(simple_call *call, ebb_store *store);

/* call_forward, and then backward. */
ebb_status call_train(simple_call *call, ebb_store *store);

/* Each makes a call and trains it, and returns a digest of the output. The step does not end. */
uint64_t train_ids(ebb_store *store, const char *feature, const uint64_t *ids, size_t count);
uint64_t train_range(ebb_store *store, const char *feature, uint64_t first, size_t count);

/* Ends a step with the clock at `now`, and says whether a round starts. */
bool step_at(ebb_store *store, double now);
void step_until_a_round_starts(ebb_store *store);

ebb_store_stats stats_of(ebb_store *store);
ebb_table_stats stats_of_table(ebb_store *store, const char *table);
ebb_round_stats stats_of_round(ebb_store *store, size_t index);

/* Erases those of the ids that this rank owns under `routing: auto`. */
void erase_own(ebb_store *store, const char *table, const uint64_t *ids, size_t count);

/* How many of these ids have a row, in any tier. */
size_t count_found(ebb_store *store, const char *table, uint64_t first, size_t count);

/* Of all this rank's rows: ids, values, state and metadata. The digest is a sum over the rows, so
 * those of several ranks add up. */
typedef struct table_contents {
    uint64_t rows, digest;
} table_contents;

table_contents contents_of(ebb_store *store, const char *table);

uint64_t digest_bytes(uint64_t digest, const void *bytes, size_t size);
