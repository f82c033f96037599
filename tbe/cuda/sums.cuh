/* The sum of each row's gradient, from its terms.
 *
 * A long group would keep one team busy long after the others, so a first pass sums its parts:
 *
 *     | chunks of 256 terms | pieces of 8 terms | loose terms | the last term |
 *       a block to each       a team to each
 *
 * The team that has the row then adds up those sums and the other terms. Parts count from the
 * group's own first term, so a row's bits do not depend on the other rows of the batch. */
#pragma once

#include "tbe/cuda/jobs.cuh"
#include "tbe/cuda/kernels.cuh"
#include "tbe/cuda/quad.cuh"

enum { CHUNK_TERMS = BLOCK_THREADS, PIECE_TERMS = 8, MOST_SLOT_FLOATS = QUAD * WARP_THREADS };
static_assert(ROW_MAX_DIM <= CHUNK_TERMS / PIECE_TERMS * MOST_SLOT_FLOATS, "a chunk's sum fits");

/* Terms are numbered in the order of `groups.order`. */
struct gradient_sums {
    group_view groups;
    const gradient_term *terms;
    float *slots; /* one for every PIECE_TERMS terms */
    uint32_t slot_floats;

    __device__ gradient_term term(uint32_t number) const
    {
        return terms[groups.order[number]];
    }

    __device__ float *sum_of_part(uint32_t first_term) const
    {
        return slots + (uint64_t)((first_term + PIECE_TERMS - 1) / PIECE_TERMS) * slot_floats;
    }
};

/* Starts the first pass. Unless `not_finite` is null, the pass reads every term that is unchecked,
 * and sets that flag if one is not finite. */
status sum_parts(const kernel_context *context, const grouping *groups, const gradient_term *terms,
                 float *chunks, uint32_t *not_finite, gradient_sums *sums);

struct group_parts {
    uint32_t piece_terms; /* a row that is wider than a slot takes longer pieces */
    uint32_t first_piece, first_loose;

    __device__ group_parts(uint32_t first, uint32_t last, uint32_t dim)
    {
        piece_terms = PIECE_TERMS * ((dim + MOST_SLOT_FLOATS - 1) / MOST_SLOT_FLOATS);
        first_piece = last - (last - first) % CHUNK_TERMS;
        first_loose = last - (last - first_piece) % piece_terms;
    }
};

/* One row's gradient. Most groups have only their last term, so the job brings that along. */
struct group_job {
    const float *last_values;
    float last_factor;
    uint32_t first, last;
    uint32_t group, table, dim;
};

/* Each group is the job of its last term, so that a tile of terms is a fair share of the work. */
static inline __device__ bool plan_group(const kernel_context &context, const gradient_sums &sums,
                                         uint32_t number, group_job *job)
{
    uint32_t position = sums.groups.order[number], count = sums.groups.count();
    uint32_t group = sums.groups.group_of[position];
    gradient_term term = sums.terms[position];
    uint32_t first = sums.groups.starts[group], end = sums.groups.starts[group + 1];
    uint32_t table = sums.groups.segments[group] % context.table_count;
    *job = {term.values, term.factor, first, number, group, table, context.tables[table].shape.dim};
    return group < count && number + 1 == end;
}

template <uint32_t batch>
__device__ void add_terms(quad *sum, const gradient_sums &sums, uint32_t first, uint32_t end,
                          uint32_t column, uint32_t dim)
{
    load_in_batches<batch>(
        first, end, [&](uint32_t number) { return sums.term(number); },
        [&](gradient_term term) { return load_floats(term.values, column, dim); },
        [&](gradient_term term, quad values) { add_scaled(sum, values, term.factor); });
}

/* Returns the first loose term. */
static inline __device__ uint32_t add_parts(quad *sum, const gradient_sums &sums,
                                            const group_job &job, uint32_t column)
{
    group_parts parts(job.first, job.last, job.dim);
    uint32_t chunks = (parts.first_piece - job.first) / CHUNK_TERMS;
    uint32_t pieces = (parts.first_loose - parts.first_piece) / parts.piece_terms;
    load_in_batches<4>(
        0, chunks + pieces,
        [&](uint32_t i) {
            return i < chunks ? job.first + i * CHUNK_TERMS
                              : parts.first_piece + (i - chunks) * parts.piece_terms;
        },
        [&](uint32_t first) { return load_aligned(sums.sum_of_part(first) + column); },
        [&](uint32_t, quad values) { add_scaled(sum, values, 1); });
    return parts.first_loose;
}

static inline __device__ quad sum_of_group(const gradient_sums &sums, const group_job &job,
                                           uint32_t column)
{
    quad sum = {}, last = load_floats(job.last_values, column, job.dim);
    uint32_t loose = job.first;
    if (job.last - job.first >= PIECE_TERMS) loose = add_parts(&sum, sums, job, column);
    add_terms<2>(&sum, sums, loose, job.last, column, job.dim);
    add_scaled(&sum, last, job.last_factor);
    return sum;
}
