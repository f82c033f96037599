/* A plain model of a store: dense arrays of doubles, with no tiers, no threads and no ranks. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { REFERENCE_ROWS = 700, REFERENCE_MAX_DIM = 130 };
enum { SGD, ADAGRAD, ROWWISE_ADAGRAD, ADAM, PARTIAL_ROWWISE_ADAM, OPTIMIZERS };

/* Far above the default, which turns the rounding of a gradient near zero into a whole step. */
#define REFERENCE_EPS 0.05

typedef struct reference_row {
    bool exists, admitted;
    double values[REFERENCE_MAX_DIM];
    double state[2 * REFERENCE_MAX_DIM]; /* laid out as in ebb_rows */
    double count, score;
    uint64_t last_step;
    double last_time;
    bool has_gradient;
    double gradient[REFERENCE_MAX_DIM];
} reference_row;

typedef struct reference_table {
    uint32_t dim;
    int optimizer;
    double lr, weight_decay;
    double admit_after;
    double half_life; /* in steps. 0: never */
    float *initial;   /* each row's first values */
    reference_row rows[REFERENCE_ROWS];
    unsigned erasures[REFERENCE_ROWS];
} reference_table;

typedef struct reference_clock {
    uint64_t step; /* under way */
    double time;
} reference_clock;

/* One occurrence of an id in a call. */
typedef struct reference_term {
    reference_table *table;
    size_t row;
    size_t at;    /* in the output, and in its gradient */
    double share; /* 1, or one over the bag's length */
    double weight, score;
    /* As of the forward call. */
    bool admitted;
    unsigned erasures;
} reference_term;

size_t reference_state_dim(const reference_table *table);

/* Creates the row if need be, and brings its count and score up to now. */
reference_row *reference_use(reference_table *table, size_t row, reference_clock now);
void reference_erase(reference_table *table, size_t row);

/* Forward: count every rank's terms, and then note which of them will get a gradient. */
void reference_count(const reference_term *terms, size_t count, reference_clock now);
void reference_pin(reference_term *terms, size_t count);

/* Adds to `output`. */
void reference_pool(const reference_term *terms, size_t count, double *output);
double reference_weight_grad(const reference_term *term, const float *gradient);

/* Backward: collect for each batch, then update each table. */
void reference_collect(const reference_term *terms, size_t count, const float *gradient,
                       double scale);
void reference_update(reference_table *table, reference_clock now);
