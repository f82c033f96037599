/* The CPU kernels. Each works through a whole list of rows on the calling thread, prefetches ahead
 * by itself, and cannot fail. No result depends on a row's slot, or on how a list is split between
 * calls. Arrays need only their elements' alignment. */
#pragma once

#include "tbe/kernels/model.h"

/* Bag b is slots[offsets[b] .. offsets[b + 1]), and `weights` is indexed like `slots`. */
typedef struct bag_list {
    const uint32_t *slots;
    const float *weights; /* or NULL */
    const int64_t *offsets;
    size_t count;
    bool mean; /* divide by the bag's length */
    bool adds; /* go on from the sum that is in the output */
} bag_list;

/* Gradients grouped by the row that they belong to. Group g is the sum, in order, of
 * weights[t] * (row terms[t] of `gradients`), for t in [starts[g], starts[g + 1]). None is empty.
 */
typedef struct gradient_groups {
    const float *gradients; /* rows of dim floats */
    const uint32_t *terms;
    const float *weights; /* or NULL */
    const uint32_t *starts;
    size_t count;
    size_t grain; /* as in a row_view */
} gradient_groups;

typedef struct cpu_kernels {
    const char *name;

    /* Writes bag b's sum to out + b * out_stride. An empty bag gives zeros. */
    void (*pool)(const row_view *rows, const bag_list *bags, float *out, size_t out_stride);

    /* Writes each slot's row as fp32, end to end, times its weight if `weights` is not NULL. */
    void (*gather)(const row_view *rows, const uint32_t *slots, const float *weights, size_t count,
                   float *out);

    /* Writes the weights of new rows: a pure function of `table_key` and the row's hash, with the
     * same bits on every instruction set and device. */
    void (*initialize)(const row_view *rows, const uint32_t *slots, const uint64_t *hashes,
                       size_t count, const initializer *init, uint64_t table_key);

    /* Applies group g to the row in slots[g], whose hash is hashes[g]. Skips NO_SLOT. The rule's
     * type is not OPTIMIZER_NONE. */
    void (*update)(const row_view *rows, const uint32_t *slots, const uint64_t *hashes,
                   const gradient_groups *groups, const update_rule *rule);

    /* Writes group g's sum to the fp32 row in slots[g] of `out`. */
    void (*reduce)(const gradient_groups *groups, const row_view *out, const uint32_t *slots);

    /* Copies `count` rows, `in_stride` floats apart, end to end, times `scale`. */
    void (*pack)(const float *in, size_t in_stride, size_t count, uint32_t dim, float scale,
                 float *out);

    float (*dot)(const float *a, const float *b, uint32_t dim);
    bool (*all_finite)(const float *values, size_t count);
} cpu_kernels;

/* The variants that this CPU can run, best first. NULL past the last. */
const cpu_kernels *cpu_kernels_at(size_t index);

/* The best variant, or the one that EBBKV_KERNELS names. NULL if this CPU has no such variant. */
const cpu_kernels *cpu_kernels_choose(void);

/* Stores fp32 values as a row's weights and their padding, rounding to nearest. widen_weights, in
 * kvstore/row/half.h, reads them. */
void store_weights(void *weights, const row_shape *shape, const float *values);

/* fp32 rows that lie end to end or, with a grain, start at its multiples. */
static inline row_view float_view(float *rows, uint32_t dim, size_t grain)
{
    return (row_view){{dim, DTYPE_FP32, 0}, (char *)rows, NULL, NULL, 0, grain};
}
