/* A call's input, checked and laid out by feature and by table. */
#pragma once

#include "kvstore/base/alloc.h"
#include "tbe/kernels/kernels.h"
#include "tbe/store/catalog.h"

/* So that places and slots fit 32 bits, with room to spare. */
enum { MAX_IDS_PER_CALL = 1 << 30 };

#define NOT_IN_PLAN UINT32_MAX

/* Refuses a NULL argument. */
status require(const void *argument, const char *name);

/* Refuses more ids than a call takes, and a NULL array of any. */
status require_ids(const uint64_t *ids, size_t count);

typedef struct plan_feature {
    const char *name;
    uint32_t table; /* among the plan's tables */
    uint32_t next;  /* the table's next feature, or NOT_IN_PLAN */
    pooling pool;
    size_t column;   /* in the pooled output */
    size_t first_id; /* in the input */
    size_t id_count;
    size_t first_bag, bag_count; /* all, unless plan_next_piece has cut it */
    size_t table_start;          /* of its ids, among those of its table */
} plan_feature;

typedef struct plan_table {
    uint32_t index; /* in the config */
    uint32_t dim;
    uint32_t first_feature;
    size_t id_count;
} plan_table;

/* Zero it to start. It keeps its memory from one use to the next. */
typedef struct call_plan {
    size_t samples, id_count, pooled_width;
    plan_feature *features; /* in the call's order */
    uint32_t feature_count;
    plan_table *tables; /* in the order of their first features */
    uint32_t table_count;
    uint32_t *place_of_table; /* by config index, or NOT_IN_PLAN */
    uint64_t signature;       /* of the features */
    buffer memory;
} call_plan;

static inline const plan_feature *plan_feature_at(const call_plan *plan, uint32_t f)
{
    return f == NOT_IN_PLAN ? NULL : &plan->features[f];
}

/* The features of the plan's table `t`, in the call's order. */
#define FOR_FEATURES_OF(feature, plan, t)                                                          \
    for (const plan_feature *(feature) = plan_feature_at(plan, (plan)->tables[t].first_feature);   \
         (feature); (feature) = plan_feature_at(plan, (feature)->next))

/* Checks and lays out all that needs none of the input's arrays to be read. */
status plan_features(call_plan *plan, const table_catalog *catalog, const ebb_input *input);

/* Finishes the plan, given offsets in host memory. */
status plan_offsets(call_plan *plan, const int64_t *offsets);

/* Replaces plan_offsets where a device has checked them. Feature f's ids start at starts[f *
 * stride].
 */
void plan_place_features(call_plan *plan, const int64_t *starts, size_t stride);

/* How far a call has been taken in pieces. Zero it to start. */
typedef struct plan_cursor {
    size_t bag, id; /* counted over all features */
    bool is_done;
} plan_cursor;

/* Cuts a finished plan's features and tables down to their next ids that take about `bytes`, at
 * `id_bytes` and `dim_bytes` for each element. A feature keeps whole bags, or a part of one. */
void plan_next_piece(call_plan *plan, const int64_t *offsets, size_t bytes, size_t id_bytes,
                     size_t dim_bytes, plan_cursor *cursor);

/* How many of `count` bags have `most` ids or fewer together, but at least one. */
size_t bags_that_fit(const int64_t *offsets, size_t count, size_t most);

/* Checks the arrays of an ebb_output or an ebb_gradient against a finished plan. */
status plan_check_arrays(const call_plan *plan, const char *what, const void *pooled,
                         size_t pooled_len, const float *const *rows);

/* Refuses a forward call that has ids but no scores for a table with `order: score`. */
status plan_check_scores(const call_plan *plan, const table_catalog *catalog,
                         const ebb_input *input);

/* Names the first value that is not finite, with `code`. NULL values pass. */
status check_finite(const cpu_kernels *kernels, status code, const char *what, const float *values,
                    size_t count);
