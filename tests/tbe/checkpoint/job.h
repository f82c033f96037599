/* A small training job whose batches depend only on the step and the rank, so that it can resume.
 */
#pragma once

#include "kvstore/base/files.h"
#include "tests/support/process.h"
#include "tests/support/stores.h"

#include <string.h>

#define USER_TABLE "{name: user, dim: 16}"
#define ITEM_TABLE "{name: item, dim: 5, dtype: fp16, optimizer: {type: adam}}"
#define TAG_TABLE                                                                                  \
    "{name: tag, dim: 8, dtype: bf16, optimizer: {type: adagrad}, eviction: {admit_after: 2}}"
#define JOB_TABLES "threads: 1\ntables: [" USER_TABLE ", " ITEM_TABLE ", " TAG_TABLE "]\n"

/* Rounds every few steps, each over three. `more` continues the map. */
#define EVICTING(more)                                                                             \
    "eviction: {check_interval: 4, spread: 3, triggers: {ID_COUNT: {above: 400, target: "          \
    "200}}" more "}\n"
#define SPILLING EVICTING("")

/* Those of the stored samples, as a list that can be continued. */
#define FIXTURE_TABLES                                                                             \
    "tables:\n"                                                                                    \
    "- {name: t0, dim: 3, optimizer: {type: sgd}, eviction: {expire: {ttl: 10 steps}}}\n"          \
    "- {name: t1, dim: 3, dtype: fp16, optimizer: {type: adagrad}}\n"                              \
    "- {name: t2, dim: 3, dtype: bf16, optimizer: {type: rowwise_adagrad}, pooling: mean}\n"       \
    "- {name: t3, dim: 3, optimizer: {type: adam}, features: [a, {name: b, pooling: none}]}\n"     \
    "- {name: t4, dim: 3, dtype: fp16, optimizer: {type: partial_rowwise_adam}}\n"

enum { FIXTURE_STEP = 12 };

#define AT(...) (&(ebb_open_options){__VA_ARGS__})

enum { JOB_BATCH = 150, JOB_IDS = 3000 };

/* The next step's call on a table, with scores. Free it with job_call_free. */
simple_call job_call(ebb_store *store, const char *table);
void job_call_free(simple_call *call);

/* The clock for the end of the next step. */
double job_clock(ebb_store *store);

/* Trains every table in each of that many steps. */
void job_train(ebb_store *store, uint64_t steps);

/* Of all this rank's tables, in any order; and of all ranks', which is collective. */
table_contents job_contents(ebb_store *store);
table_contents job_total(ebb_store *store);

/* Those of a store that ran the job without ever touching a disk. */
table_contents job_reference(uint64_t steps);

#define assert_contents(found, expected)                                                           \
    do {                                                                                           \
        table_contents found_ = (found), expected_ = (expected);                                   \
        assert_int_equal(found_.rows, expected_.rows);                                             \
        assert_int_equal(found_.digest, expected_.digest);                                         \
    } while (0)

uint64_t job_rows_in_memory(ebb_store *store);

/* Checkpoints under the store's path, and returns the step. */
uint64_t checkpoint(ebb_store *store);

/* The steps that ebb_checkpoints gives, such as "5 10". Use it in place. */
file_path listed_steps(ebb_store *store);

/* Formats a path. Use it in place. */
__attribute__((format(printf, 1, 2))) file_path path_of(const char *format, ...);

/* Sets every weight of these rows to `value`, but for those that other ranks own. */
void fill_rows(ebb_store *store, const char *table, uint32_t dim, uint64_t first, size_t count,
               float value);

size_t count_entries(const char *folder);

/* Copies a folder with all in it. */
void copy_tree(const char *from, const char *to);

/* Every file under `original` has the same bytes under `copy`. */
void assert_same_files(const char *original, const char *copy);

/* A test whose *state is a new folder. */
int folder_setup(void **state);
int folder_teardown(void **state);
#define FOLDER_TEST(test) cmocka_unit_test_setup_teardown(test, folder_setup, folder_teardown)
