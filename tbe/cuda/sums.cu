/* The first pass over the terms, and the sums that update no row. No row may change before the
 * whole gradient is known to be finite. The first pass therefore checks the terms as it sums them,
 * and only those in no part are read twice. */
#include "tbe/cuda/sums.cuh"

/* A term that is not finite always shows in a sum, but finite terms can overflow too. */
static __device__ void check_sum(quad sum, const gradient_sums &sums, uint32_t first, uint32_t end,
                                 uint32_t column, uint32_t *not_finite)
{
    if (!not_finite || is_finite(sum)) return;
#pragma unroll 1
    for (uint32_t number = first; number < end; number++) {
        gradient_term term = sums.term(number);
        if (is_finite(load_floats(term.values, column, term.unchecked_floats))) continue;
        atomicMax(not_finite, 1U);
        return;
    }
}

static __device__ quad sum_and_check(const gradient_sums &sums, uint32_t first, uint32_t count,
                                     uint32_t column, uint32_t dim, uint32_t *not_finite)
{
    quad sum = {};
    add_terms<4>(&sum, sums, first, first + count, column, dim);
    check_sum(sum, sums, first, first + count, column, not_finite);
    return sum;
}

/* What the first pass needs to know of the group that a term is in. */
struct term_group {
    uint32_t first, last, dim;

    /* Terms that get no update are in no group, and so each is its own last. */
    __device__ term_group(const kernel_context &context, const group_view &groups, uint32_t number)
    {
        uint32_t count = groups.count(), group = groups.group_of[groups.order[number]];
        first = groups.starts[group];
        last = groups.starts[group + 1] - 1;
        dim = context.tables[groups.segments[group] % context.table_count].shape.dim;
        if (group >= count) first = last = number;
    }
};

/* A chunk contains exactly one multiple of CHUNK_TERMS, which gives it its block. */
static __device__ void sum_chunk(const kernel_context &context, const gradient_sums &sums,
                                 uint32_t *not_finite)
{
    __shared__ quad shares[BLOCK_THREADS];
    uint32_t inside = blockIdx.x * CHUNK_TERMS;
    term_group group(context, sums.groups, inside);
    uint32_t first = inside - (inside - group.first) % CHUNK_TERMS;
    if (first + CHUNK_TERMS > group.last) return;

    team us(team_size_for(group.dim));
    for (uint32_t pass = 0; pass < group.dim; pass += QUAD * us.size) {
        uint32_t column = pass + QUAD * us.lane;
        quad sum = {};
        if (column < group.dim)
            sum = sum_and_check(sums, first + threadIdx.x - us.lane, us.size, column, group.dim,
                                not_finite);
        shares[threadIdx.x] = sum;
        __syncthreads();
        if (threadIdx.x < us.size && column < group.dim) {
            for (uint32_t i = threadIdx.x + us.size; i < BLOCK_THREADS; i += us.size)
                add_scaled(&sum, shares[i], 1);
            store_aligned(sums.sum_of_part(first) + column, sum);
        }
        __syncthreads();
    }
}

/* A piece to sum or, if it has no terms, values that only need their check. */
struct piece_job {
    const float *values;
    uint32_t first, terms, dim;
};

static __device__ void sum_pieces(const kernel_context &context, const gradient_sums &sums,
                                  tiling tiles, uint32_t block, uint32_t *not_finite)
{
    auto plan = [&](uint32_t number, piece_job *job) {
        gradient_term term = sums.term(number);
        term_group group(context, sums.groups, number);
        group_parts parts(group.first, group.last, group.dim);
        if (number >= parts.first_loose) {
            *job = {term.values, number, 0, term.unchecked_floats};
            return not_finite && term.unchecked_floats > 0;
        }
        *job = {nullptr, number, parts.piece_terms, group.dim};
        return number >= parts.first_piece && (number - parts.first_piece) % parts.piece_terms == 0;
    };
    run_jobs<piece_job>(tiles, block, plan, [&](const team &us, piece_job job) {
        FOR_COLUMNS(column, us, job.dim)
        {
            if (job.terms > 0)
                store_aligned(
                    sums.sum_of_part(job.first) + column,
                    sum_and_check(sums, job.first, job.terms, column, job.dim, not_finite));
            else if (!is_finite(load_floats(job.values, column, job.dim)))
                atomicMax(not_finite, 1U);
        }
    });
}

KERNEL sum_chunks_and_pieces(kernel_context context, gradient_sums sums, uint32_t chunk_blocks,
                             tiling tiles, uint32_t *not_finite)
{
    if (blockIdx.x < chunk_blocks) return sum_chunk(context, sums, not_finite);
    sum_pieces(context, sums, tiles, blockIdx.x - chunk_blocks, not_finite);
}

static uint32_t slot_floats(const kernel_context *context)
{
    return (uint32_t)round_up(MIN(context->widest_dim, (uint32_t)MOST_SLOT_FLOATS), QUAD);
}

status reserve_chunks(const kernel_context *context, uint32_t count, device_array<float> *chunks)
{
    return chunks->reserve(context->queue, divide_up(count, PIECE_TERMS) * slot_floats(context));
}

status sum_parts(const kernel_context *context, const grouping *groups, const gradient_term *terms,
                 float *chunks, uint32_t *not_finite, gradient_sums *sums)
{
    *sums = {groups->view(), terms, chunks, slot_floats(context)};
    uint32_t chunk_blocks = (uint32_t)divide_up(groups->keys, CHUNK_TERMS);
    /* It takes a piece's worth of terms to give each team a job. */
    tiling tiles = tiling_for(groups->keys, MAX(context->team_size / PIECE_TERMS, 1));
    return LAUNCH(sum_chunks_and_pieces, context->queue->stream,
                  (uint64_t)chunk_blocks * BLOCK_THREADS + tiles.threads(), *context, *sums,
                  chunk_blocks, tiles, not_finite);
}

/* ---- Whole sums ---- */

template <typename Work>
static __device__ void for_each_group(const kernel_context &context, const gradient_sums &sums,
                                      tiling tiles, Work work)
{
    auto plan = [&](uint32_t number, group_job *job) {
        return plan_group(context, sums, number, job);
    };
    run_jobs<group_job>(tiles, blockIdx.x, plan, work);
}

KERNEL reduce(kernel_context context, gradient_sums sums, tiling tiles, char *const *out,
              uint32_t *not_finite)
{
    for_each_group(context, sums, tiles, [&](const team &us, const group_job &job) {
        char *row = out[job.group];
        FOR_COLUMNS(column, us, job.dim)
        {
            quad sum = sum_of_group(sums, job, column);
            store_aligned(row + column * sizeof(float), sum);
            check_sum(sum, sums, job.first, job.last + 1, column, not_finite);
        }
    });
}

/* Every term is in some sum and no row changes, so the first pass need check nothing. */
status reduce_gradients(const kernel_context *context, const grouping *groups,
                        const gradient_term *terms, float *chunks, char *const *out,
                        uint32_t *not_finite)
{
    gradient_sums sums;
    TRY(sum_parts(context, groups, terms, chunks, nullptr, &sums));
    tiling tiles = tiling_for(groups->keys, context->team_size);
    return LAUNCH(reduce, context->queue->stream, tiles.threads(), *context, sums, tiles, out,
                  not_finite);
}

KERNEL square_sums(kernel_context context, gradient_sums sums, tiling tiles, float *squares)
{
    for_each_group(context, sums, tiles, [&](const team &us, const group_job &job) {
        float total = 0;
        FOR_COLUMNS(column, us, job.dim) add_squares(&total, sum_of_group(sums, job, column));
        total = us.sum(total);
        if (us.lane == 0) squares[job.group] = total;
    });
}

KERNEL add_up_squares(group_view groups, const float *squares, double *partial_sums)
{
    uint64_t first = thread_index() * GROUPS_PER_PARTIAL_SUM;
    if (first >= groups.keys) return;
    uint64_t end = MIN(first + GROUPS_PER_PARTIAL_SUM, groups.count());
    double total = 0;
    for (uint64_t group = first; group < end; group++) total += squares[group];
    partial_sums[thread_index()] = total;
}

status square_gradients(const kernel_context *context, const grouping *groups,
                        const gradient_term *terms, float *chunks, float *squares,
                        double *partial_sums, uint32_t *not_finite)
{
    cudaStream_t stream = context->queue->stream;
    gradient_sums sums;
    TRY(sum_parts(context, groups, terms, chunks, not_finite, &sums));
    tiling tiles = tiling_for(groups->keys, context->team_size);
    TRY(LAUNCH(square_sums, stream, tiles.threads(), *context, sums, tiles, squares));
    return LAUNCH(add_up_squares, stream, divide_up(groups->keys, GROUPS_PER_PARTIAL_SUM),
                  groups->view(), squares, partial_sums);
}
