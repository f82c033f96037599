/* The GPU kernels of the embedding bags. Each launch covers every table, and none uses
 * floating-point atomics. They know a row by the address of its weights, so cached rows,
 * uncached rows and rows from other ranks are all alike. Pointers are to device memory, unless
 * they are said to be pinned. */
#pragma once

#include "kvstore/cuda/grouping.cuh"
#include "kvstore/cuda/sets.cuh"
#include "tbe/kernels/model.h"

#define NO_CHANGE_SAMPLED (-1.0F)

struct kernel_context {
    work_queue *queue;
    const cached_table *tables;
    uint32_t table_count, team_size, widest_dim;
    /* Pinned, or null. For each table, an update writes the squared length of one row's change. */
    float *sampled_changes;
    uint32_t dtypes, optimizers; /* a bit for each that some table has */

    /* Call this for each of `tables`, on a context that starts as zeros. */
    void add_table(const row_shape &shape, optimizer_type optimizer)
    {
        table_count++;
        widest_dim = MAX(widest_dim, shape.dim);
        team_size = team_size_for(widest_dim);
        dtypes |= 1U << shape.type;
        optimizers |= 1U << optimizer;
    }
};

/* One feature of a call, and where its output or gradient lies. */
struct feature_view {
    float *values;   /* its first column */
    uint32_t stride; /* in floats */
    uint32_t table, dim;
    dtype type;
    pooling pool;
};

struct bag_view {
    const feature_view *features;
    uint32_t feature_count, samples, id_count;
    const uint64_t *ids;
    const int64_t *offsets;
    const float *weights; /* or null */
};

/* What the backward pass needs to know of an id, once the caller's arrays are gone. */
struct alignas(16) placement {
    uint32_t feature;
    uint32_t line; /* of the feature's output */
    float share;   /* 1, or 1 over a mean bag's length */
    float weight;
};

/* Faults that only kernels can detect. Kernels write them straight to pinned memory, which spares a
 * copy. */
struct device_verdict {
    uint32_t skipped_update; /* stays set until a later call reports it */
    uint32_t not_finite;     /* a copy of the flag, for an update that waits for it */
};

/* ---- input.cu ---- */

/* Each field is the number of the last call in which it was so. */
struct input_report {
    counter faulty;     /* the offsets are bad, or a value is not finite */
    counter other_keys; /* the keys are not the expected ones */
};

struct input_checks {
    volatile input_report *report; /* pinned. Null: no checks */
    counter call;
    int64_t *feature_starts;       /* pinned. Gets each feature's first id, then the id count */
    const float *weights, *scores; /* must be finite, unless null */
    group_view expected;           /* of as many keys, or of none */
};

/* Checks the input, and gives each id its key and placement. Safe even if the offsets are bad. The
 * segment is the table plus `table_count` times the id's owner among `ranks`. */
status place_ids(const kernel_context *context, bag_view bags, input_checks checks, uint32_t ranks,
                 grouper *keys, placement *places);

/* `scores` may be null. */
status count_uses(work_queue *queue, const grouping *groups, const float *scores, row_use *uses);

/* Writes the keys that were grouped into `keys` again, from `first` on. Keys that are not updatable
 * go to an extra, last segment. */
status restore_keys(work_queue *queue, const grouping *groups, const uint8_t *updatable,
                    grouper *keys, uint32_t first);

/* ---- forward.cu ---- */

struct row_recipe {
    initializer init;
    uint64_t key;
};

/* Fills the records of the rows that are not null, given their headers. */
status initialize_rows(const kernel_context *context, const row_recipe *recipes, char *const *rows,
                       uint32_t count);

/* An id's row is rows[group_of[its position]]. */
struct id_rows {
    char *const *rows;
    const uint32_t *group_of;

    __device__ const char *at(uint64_t position) const
    {
        return rows[group_of[position]];
    }
};

/* Writes the output. `unpooled` is the number of features with `pooling: none`. */
status write_features(const kernel_context *context, bag_view bags, uint32_t unpooled,
                      const placement *places, id_rows rows);

/* ---- backward.cu ---- */

/* One id's part in its row's gradient. */
struct alignas(16) gradient_term {
    const float *values;
    float factor;
    uint32_t unchecked_floats; /* the row's dim, or 0 if `values` need no further check */
};

struct gradient_checks {
    uint32_t *not_finite; /* a flag to set. Null: no checks */
    const float *pooled;
    uint64_t pooled_len;
};

/* Makes each id's term, and checks the pooled gradient. The unpooled ones are checked as they are
 * summed, so the flag is final only after reduce_gradients, square_gradients or update_rows. */
status make_terms(const kernel_context *context, const feature_view *features,
                  const placement *places, uint32_t count, float scale, gradient_checks checks,
                  gradient_term *terms);

/* Does nothing if `not_finite` is a flag that is set. */
status weight_gradients(const kernel_context *context, const feature_view *features,
                        const placement *places, uint32_t count, id_rows rows, float scale,
                        float *out, const uint32_t *not_finite);

/* Makes each of `gradients` a term. */
status make_whole_terms(work_queue *queue, char *const *gradients, uint32_t count, float factor,
                        gradient_term *terms);

/* ---- sums.cu. `terms` are by position. `not_finite` is the flag that make_terms was given ---- */

/* Reserves the `chunks` that the calls below need for `count` terms. */
status reserve_chunks(const kernel_context *context, uint32_t count, device_array<float> *chunks);

/* Writes the sum of group g's terms to out[g], which is aligned and padded. */
status reduce_gradients(const kernel_context *context, const grouping *groups,
                        const gradient_term *terms, float *chunks, char *const *out,
                        uint32_t *not_finite);

enum { GROUPS_PER_PARTIAL_SUM = 256 };

/* Writes the squared norm of each group's sum to `squares`. Each of the pinned `partial_sums` then
 * gets the total of GROUPS_PER_PARTIAL_SUM of those. Both arrays are sized by the groups' keys. */
status square_gradients(const kernel_context *context, const grouping *groups,
                        const gradient_term *terms, float *chunks, float *squares,
                        double *partial_sums, uint32_t *not_finite);

/* ---- optimize.cu ---- */

/* Applies the sum of group g's terms to rows[g], and skips null rows. If the gradient is not
 * finite, changes no row and records the skipped update in the pinned `verdict`. */
status update_rows(const kernel_context *context, const grouping *groups,
                   const gradient_term *terms, float *chunks, char *const *rows,
                   const update_rule *rules, uint32_t *not_finite, device_verdict *verdict);
