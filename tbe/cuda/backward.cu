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

KERNEL list_terms(const feature_view *features, const placement *places, uint32_t count,
                  float scale, gradient_term *terms)
{
    if (thread_index() >= count) return;
    placement place = places[thread_index()];
    terms[thread_index()] = {gradient_of(&features[place.feature], place),
                             place.weight * place.share * scale};
}

status make_terms(work_queue *queue, const feature_view *features, const placement *places,
                  uint32_t count, float scale, gradient_term *terms)
{
    return launch(queue->stream, count, list_terms, features, places, count, scale, terms);
}

KERNEL list_whole_terms(char *const *gradients, uint32_t count, float factor, gradient_term *terms)
{
    uint64_t i = thread_index();
    if (i < count) terms[i] = {reinterpret_cast<const float *>(gradients[i]), factor};
}

status make_whole_terms(work_queue *queue, char *const *gradients, uint32_t count, float factor,
                        gradient_term *terms)
{
    return launch(queue->stream, count, list_whole_terms, gradients, count, factor, terms);
}

KERNEL dot_with_rows(const feature_view *features, const placement *places, uint32_t count,
                     id_rows rows, uint32_t team_size, float scale, float *out,
                     const device_faults *faults)
{
    team us(team_size);
    if (us.index >= count || (faults && faults->found)) return;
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
                        float *out, const device_faults *faults)
{
    return launch(context->queue->stream, (uint64_t)count * context->team_size, dot_with_rows,
                  features, places, count, rows, context->team_size, scale, out, faults);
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

/* Runs a kernel with a team for each group, once the chunks are summed. */
template <typename Kernel, typename... Args>
static status launch_on_sums(const kernel_context *context, const grouping *groups,
                             const gradient_term *terms, float *chunks, Kernel kernel, Args... args)
{
    gradient_sums sums = {groups->view(), terms, chunks, chunk_stride(context)};
    cudaStream_t stream = context->queue->stream;
    TRY(launch(stream, groups->keys, sum_chunks, *context, sums));
    return launch(stream, MAX((uint64_t)groups->keys * context->team_size, 1), kernel, *context,
                  sums, args...);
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
    return launch_on_sums(context, groups, terms, chunks, reduce, out);
}

static __device__ void update_quad(char *row, const row_shape *shape, const update_rule *rule,
                                   float rate, uint64_t noise_key, uint32_t column, quad gradient)
{
    uint32_t parts = record_state_parts(shape);
    char *first_at = row + record_state_offset(shape, 0) + column * sizeof(float);
    char *second_at = first_at + padded_float_bytes(shape);
    quad first = parts > 0 ? load_aligned(first_at) : quad{};
    quad second = parts > 1 ? load_aligned(second_at) : quad{};
    quad weights = load_weights(row, shape->type, column);
    FOR_QUAD(i)
    {
        weights.at[i] = optimizer_step(rule->type, rule, rate, weights.at[i], gradient.at[i],
                                       &first.at[i], &second.at[i]);
    }
    if (parts > 0) store_aligned(first_at, first);
    if (parts > 1) store_aligned(second_at, second);
    store_weights(row, shape->type, column, weights, [&](float value, uint32_t element) {
        return round_stochastically(shape->type, value, random_words(noise_key, element));
    });
}

/* Left to itself, ptxas spills registers to fit a fourth block on each multiprocessor. */
static __global__ __launch_bounds__(BLOCK_THREADS,
                                    3) void update(kernel_context context, gradient_sums sums,
                                                   char *const *rows, const update_rule *rules,
                                                   device_faults *faults)
{
    team us(context.team_size);
    if (thread_index() == 0 && faults->found) faults->skipped_update = 1;
    if (us.index >= sums.groups.count() || faults->found || !rows[us.index]) return;
    char *row = rows[us.index];
    uint32_t table = sums.groups.segments[us.index];
    row_shape shape = context.tables[table].shape;
    const update_rule *rule = &rules[table];

    /* A row-wise optimizer needs the whole gradient first. Each member keeps one quad of it, which
     * is all of it up to dim 128. The rest is summed twice. */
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
    FOR_COLUMNS(column, us, shape.dim)
    {
        bool is_kept = is_rowwise && column == QUAD * us.lane;
        update_quad(row, &shape, rule, rate, noise_key, column,
                    is_kept ? kept : sum_of_group(sums, us.index, column, shape.dim));
    }
}

status update_rows(const kernel_context *context, const grouping *groups,
                   const gradient_term *terms, float *chunks, char *const *rows,
                   const update_rule *rules, device_faults *faults)
{
    return launch_on_sums(context, groups, terms, chunks, update, rows, rules, faults);
}
