/* The backward pass. One team sums a row's gradient and applies the optimizer, so the sum never
 * reaches memory. A hot id's terms are first summed in chunks, a block to each. Chunks count from
 * the row's own first term, so its bits do not depend on the other rows of the batch. */
#include "tbe/cuda/kernels.cuh"
#include "tbe/cuda/quad.cuh"

enum { CHUNK_TERMS = BLOCK_THREADS };

static __device__ const float *gradient_of(const feature_view *feature, placement place)
{
    return feature->values + (uint64_t)place.line * feature->stride;
}

static __device__ void check_quad(quad values, uint32_t *not_finite)
{
    bool finite = true;
    FOR_QUAD(i) finite &= is_finite(values.at[i]);
    if (!finite) atomicMax(not_finite, 1U);
}

/* Thread i checks the ith quad of the pooled gradient. Team i takes id i. */
KERNEL list_terms(const feature_view *features, const placement *places, uint32_t count,
                  uint32_t team_size, float scale, gradient_checks checks, gradient_term *terms)
{
    uint64_t first = QUAD * thread_index();
    if (first < checks.pooled_len)
        check_quad(load_floats(checks.pooled + first, 0,
                               (uint32_t)MIN(checks.pooled_len - first, (uint64_t)QUAD)),
                   checks.not_finite);
    team us(team_size);
    if (us.index >= count) return;
    placement place = places[us.index];
    const feature_view *feature = &features[place.feature];
    const float *values = gradient_of(feature, place);
    if (us.lane == 0) terms[us.index] = {values, place.weight * place.share * scale};
    if (!checks.has_unpooled || feature->pool != POOLING_NONE) return;
    FOR_COLUMNS(column, us, feature->dim)
    {
        check_quad(load_floats(values, column, feature->dim), checks.not_finite);
    }
}

status make_terms(const kernel_context *context, const feature_view *features,
                  const placement *places, uint32_t count, float scale, gradient_checks checks,
                  gradient_term *terms)
{
    uint32_t team_size = checks.has_unpooled ? context->team_size : 1;
    uint64_t threads = MAX((uint64_t)count * team_size, divide_up(checks.pooled_len, QUAD));
    return LAUNCH(list_terms, context->queue->stream, threads, features, places, count, team_size,
                  scale, checks, terms);
}

KERNEL list_whole_terms(char *const *gradients, uint32_t count, float factor, gradient_term *terms)
{
    uint64_t i = thread_index();
    if (i < count) terms[i] = {reinterpret_cast<const float *>(gradients[i]), factor};
}

status make_whole_terms(work_queue *queue, char *const *gradients, uint32_t count, float factor,
                        gradient_term *terms)
{
    return LAUNCH(list_whole_terms, queue->stream, count, gradients, count, factor, terms);
}

KERNEL dot_with_rows(const feature_view *features, const placement *places, uint32_t count,
                     id_rows rows, uint32_t team_size, float scale, float *out,
                     const uint32_t *not_finite)
{
    team us(team_size);
    if (us.index >= count || (not_finite && *not_finite)) return;
    placement place = places[us.index];
    feature_view feature = features[place.feature];
    float sum = 0;
    FOR_COLUMNS(column, us, feature.dim)
    {
        quad gradient = load_floats(gradient_of(&feature, place), column, feature.dim);
        quad weights = load_weights(rows.at(us.index), feature.type, column);
        FOR_QUAD(i) if (column + i < feature.dim) sum = fmaf(gradient.at[i], weights.at[i], sum);
    }
    sum = us.sum(sum);
    if (us.lane == 0) out[us.index] = sum * place.share * scale;
}

status weight_gradients(const kernel_context *context, const feature_view *features,
                        const placement *places, uint32_t count, id_rows rows, float scale,
                        float *out, const uint32_t *not_finite)
{
    return LAUNCH(dot_with_rows, context->queue->stream, (uint64_t)count * context->team_size,
                  features, places, count, rows, context->team_size, scale, out, not_finite);
}

struct gradient_sums {
    group_view groups;
    const gradient_term *terms;
    float *chunk_sums;
    uint32_t chunk_stride;
};

static __device__ void add_terms(quad *sum, const gradient_sums &sums, uint32_t first, uint32_t end,
                                 uint32_t column, uint32_t dim)
{
#pragma unroll 4
    for (uint32_t i = first; i < end; i++) {
        gradient_term term = sums.terms[sums.groups.order[i]];
        add_scaled(sum, load_floats(term.values, column, dim), term.factor);
    }
}

/* A whole chunk contains exactly one multiple of CHUNK_TERMS, which gives it a number. */
static __device__ uint64_t chunk_offset(const gradient_sums &sums, uint32_t first_term)
{
    return divide_up(first_term, CHUNK_TERMS) * sums.chunk_stride;
}

static __device__ quad sum_of_group(const gradient_sums &sums, uint64_t group, uint32_t column,
                                    uint32_t dim)
{
    uint32_t first = sums.groups.starts[group], end = sums.groups.starts[group + 1];
    quad sum = {};
#pragma unroll 4
    for (; end - first >= CHUNK_TERMS; first += CHUNK_TERMS)
        add_scaled(&sum, load_aligned(sums.chunk_sums + chunk_offset(sums, first) + column), 1);
    add_terms(&sum, sums, first, end, column, dim);
    return sum;
}

KERNEL sum_chunks(kernel_context context, gradient_sums sums)
{
    __shared__ quad parts[BLOCK_THREADS];
    uint32_t inside = blockIdx.x * CHUNK_TERMS;
    uint32_t group = sums.groups.group_of[sums.groups.order[inside]];
    uint32_t first = inside - (inside - sums.groups.starts[group]) % CHUNK_TERMS;
    if (group >= sums.groups.count() || first + CHUNK_TERMS > sums.groups.starts[group + 1]) return;

    team us(context.team_size);
    uint32_t dim = context.tables[sums.groups.segments[group] % context.table_count].shape.dim;
    uint32_t our_first = first + threadIdx.x - us.lane;
    for (uint32_t pass = 0; pass < dim; pass += QUAD * us.size) {
        uint32_t column = pass + QUAD * us.lane;
        quad sum = {};
        if (column < dim) add_terms(&sum, sums, our_first, our_first + us.size, column, dim);
        parts[threadIdx.x] = sum;
        __syncthreads();
        if (threadIdx.x < us.size && column < dim) {
            for (uint32_t i = threadIdx.x + us.size; i < BLOCK_THREADS; i += us.size)
                add_scaled(&sum, parts[i], 1);
            store_aligned(sums.chunk_sums + chunk_offset(sums, first) + column, sum);
        }
        __syncthreads();
    }
}

static uint32_t chunk_stride(const kernel_context *context)
{
    return (uint32_t)round_up(context->widest_dim, QUAD);
}

status reserve_chunks(const kernel_context *context, uint32_t count, device_array<float> *chunks)
{
    return chunks->reserve(context->queue, divide_up(count, CHUNK_TERMS) * chunk_stride(context));
}

/* Sums the hot ids' chunks. Call this before any kernel that has a team sum each group. */
static status begin_sums(const kernel_context *context, const grouping *groups,
                         const gradient_term *terms, float *chunks, gradient_sums *sums)
{
    *sums = {groups->view(), terms, chunks, chunk_stride(context)};
    return LAUNCH(sum_chunks, context->queue->stream, groups->keys, *context, *sums);
}

static uint64_t group_threads(const kernel_context *context, const grouping *groups)
{
    return MAX((uint64_t)groups->keys * context->team_size, 1);
}

KERNEL reduce(kernel_context context, gradient_sums sums, char *const *out)
{
    team us(context.team_size);
    if (us.index >= sums.groups.count()) return;
    uint32_t dim = context.tables[sums.groups.segments[us.index] % context.table_count].shape.dim;
    FOR_COLUMNS(column, us, dim)
    {
        store_aligned(out[us.index] + column * sizeof(float),
                      sum_of_group(sums, us.index, column, dim));
    }
}

status reduce_gradients(const kernel_context *context, const grouping *groups,
                        const gradient_term *terms, float *chunks, char *const *out)
{
    gradient_sums sums;
    TRY(begin_sums(context, groups, terms, chunks, &sums));
    return LAUNCH(reduce, context->queue->stream, group_threads(context, groups), *context, sums,
                  out);
}

KERNEL square_sums(kernel_context context, gradient_sums sums, float *squares)
{
    team us(context.team_size);
    if (us.index >= sums.groups.count()) return;
    uint32_t dim = context.tables[sums.groups.segments[us.index]].shape.dim;
    float total = 0;
    FOR_COLUMNS(column, us, dim)
    {
        quad sum = sum_of_group(sums, us.index, column, dim);
        FOR_QUAD(i) total = fmaf(sum.at[i], sum.at[i], total);
    }
    total = us.sum(total);
    if (us.lane == 0) squares[us.index] = total;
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
                        double *partial_sums)
{
    cudaStream_t stream = context->queue->stream;
    gradient_sums sums;
    TRY(begin_sums(context, groups, terms, chunks, &sums));
    TRY(LAUNCH(square_sums, stream, group_threads(context, groups), *context, sums, squares));
    return LAUNCH(add_up_squares, stream, divide_up(groups->keys, GROUPS_PER_PARTIAL_SUM),
                  groups->view(), squares, partial_sums);
}

/* Returns the sum of the squares of the weights' changes. */
static __device__ float update_quad(char *row, const row_shape *shape, const update_rule *rule,
                                    float rate, uint64_t noise_key, uint32_t column, quad gradient)
{
    uint32_t parts = record_state_parts(shape);
    char *first_at = row + record_state_offset(shape, 0) + column * sizeof(float);
    char *second_at = first_at + padded_float_bytes(shape);
    quad first = parts > 0 ? load_aligned(first_at) : quad{};
    quad second = parts > 1 ? load_aligned(second_at) : quad{};
    quad weights = load_weights(row, shape->type, column);
    float squares = 0;
    FOR_QUAD(i)
    {
        float old = weights.at[i];
        weights.at[i] = optimizer_step(rule->type, rule, rate, old, gradient.at[i], &first.at[i],
                                       &second.at[i]);
        if (column + i < shape->dim)
            squares = fmaf(weights.at[i] - old, weights.at[i] - old, squares);
    }
    if (parts > 0) store_aligned(first_at, first);
    if (parts > 1) store_aligned(second_at, second);
    store_weights(row, shape->type, column, weights, [&](float value, uint32_t element) {
        return round_stochastically(shape->type, value, random_words(noise_key, element));
    });
    return squares;
}

static __device__ bool is_sampled(const group_view &groups, uint32_t table, uint64_t group,
                                  uint64_t key)
{
    uint32_t first = groups.segment_starts[table];
    return group == first + multiply_high(key, groups.segment_starts[table + 1] - first);
}

/* Left to itself, ptxas spills registers to fit a fourth block on each multiprocessor. */
static __global__
__launch_bounds__(BLOCK_THREADS, 3) void update(kernel_context context, gradient_sums sums,
                                                char *const *rows, const update_rule *rules,
                                                const uint32_t *not_finite, device_verdict *verdict)
{
    team us(context.team_size);
    if (thread_index() == 0 && *not_finite) verdict->skipped_update = 1;
    if (us.index >= sums.groups.count() || *not_finite || !rows[us.index]) return;
    char *row = rows[us.index];
    uint32_t table = sums.groups.segments[us.index];
    row_shape shape = context.tables[table].shape;
    const update_rule *rule = &rules[table];

    /* A row-wise optimizer needs the whole gradient first. Each thread keeps one quad of the
     * gradient, which covers dims up to 128. Further columns are summed twice. */
    bool is_rowwise = optimizer_is_rowwise(rule->type);
    quad kept = {};
    float rate = 0;
    if (is_rowwise) {
        float *rowwise = &header_of(row)->rowwise;
        float squares = 0;
        FOR_COLUMNS(column, us, shape.dim)
        {
            quad gradient = sum_of_group(sums, us.index, column, shape.dim);
            if (column == QUAD * us.lane) kept = gradient;
            FOR_QUAD(i) squares = fmaf(gradient.at[i], gradient.at[i], squares);
        }
        squares = us.sum(squares);
        if (us.lane == 0) rate = rowwise_step(rule->type, rule, rowwise, squares, shape.dim);
        rate = us.from_leader(rate);
    }
    uint64_t noise_key = row_key(rule->rounding_key, sums.groups.hashes[us.index]);
    float change = 0;
    FOR_COLUMNS(column, us, shape.dim)
    {
        bool is_kept = is_rowwise && column == QUAD * us.lane;
        change += update_quad(row, &shape, rule, rate, noise_key, column,
                              is_kept ? kept : sum_of_group(sums, us.index, column, shape.dim));
    }
    if (!context.sampled_changes || !is_sampled(sums.groups, table, us.index, rule->rounding_key))
        return;
    change = us.sum(change);
    if (us.lane == 0) context.sampled_changes[table] = change;
}

status update_rows(const kernel_context *context, const grouping *groups,
                   const gradient_term *terms, float *chunks, char *const *rows,
                   const update_rule *rules, const uint32_t *not_finite, device_verdict *verdict)
{
    gradient_sums sums;
    TRY(begin_sums(context, groups, terms, chunks, &sums));
    return LAUNCH(update, context->queue->stream, group_threads(context, groups), *context, sums,
                  rows, rules, not_finite, verdict);
}
