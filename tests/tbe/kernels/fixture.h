/* What the kernels' tests share: arrays beside guard pages, random tables, and float64 references.
 * They use only the part of cmocka that cross/cmocka.h has. */
#pragma once

#include "tbe/kernels/kernels.h"
#include "tests/support/testing.h"

enum { TABLE_ROWS = 24 };

typedef struct trial {
    const cpu_kernels *kernels;
    uint32_t dim;
    dtype type;
    uint64_t seed;
} trial;

/* Runs `check` for each dtype that trains, for common and awkward dims, and for each variant that
 * this CPU has or the one that EBBKV_KERNELS names. */
void for_each_trial(void (*check)(trial *run));
void for_each_quantized_trial(void (*check)(trial *run));

/* Zeroed memory that starts or ends, by chance, at a page that faults. It lasts for the trial. */
void *guarded(trial *run, size_t bytes);
void *guarded_copy(trial *run, const void *data, size_t bytes);
float *random_floats(trial *run, size_t count);
uint32_t *random_indices(trial *run, size_t count, uint32_t bound);

/* An array in which only rows 1 and `far` have memory. */
void *sparse_rows(size_t row_bytes, size_t far);

/* 0 to count - 1, in a random order. */
uint32_t *shuffled(trial *run, uint32_t count);

/* TABLE_ROWS rows with random weights, and no optimizer state. */
row_view random_table(trial *run);

/* `count` groups of random gradients, most of them of one term. */
gradient_groups random_groups(trial *run, size_t count, bool weighted);
gradient_groups groups_from(gradient_groups groups, size_t first, size_t count);
double group_sum(const gradient_groups *groups, uint32_t dim, size_t group, uint32_t column);

/* These decode by IEEE 754's definition, with none of the library's code. */
double half_value(dtype type, uint16_t half);
double weight_of(const row_view *rows, size_t slot, uint32_t column);

/* The most that a weight near `value` is from its neighbours. 0 for fp32. */
double spacing_at(dtype type, double value);

#define assert_near(run, actual, expected, tolerance)                                              \
    check_near(run, actual, expected, tolerance, #actual)
void check_near(const trial *run, double actual, double expected, double tolerance,
                const char *what);

#define assert_same_bytes(a, b, bytes)                                                             \
    assert_true(memcmp((const char *)(a), (const char *)(b), bytes) == 0)
