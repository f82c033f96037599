/* The start of the backward pass: each id's term, and the gradient of its weight. */
#include "tbe/cuda/jobs.cuh"
#include "tbe/cuda/kernels.cuh"
#include "tbe/cuda/quad.cuh"

static __device__ const float *gradient_of(const feature_view *feature, placement place)
{
    return feature->values + (uint64_t)place.line * feature->stride;
}

/* Thread i takes id i, and checks the ith quad of the pooled gradient. That cannot wait for the
 * sums, since the line of an empty bag is in none. */
KERNEL list_terms(const feature_view *features, const placement *places, uint32_t count,
                  float scale, gradient_checks checks, gradient_term *terms)
{
    uint64_t i = thread_index(), first = QUAD * i;
    if (first < checks.pooled_len &&
        !is_finite(load_floats(checks.pooled + first, 0,
                               (uint32_t)MIN(checks.pooled_len - first, (uint64_t)QUAD))))
        atomicMax(checks.not_finite, 1U);
    if (i >= count) return;
    placement place = places[i];
    const feature_view *feature = &features[place.feature];
    terms[i] = {gradient_of(feature, place), place.weight * place.share * scale,
                checks.not_finite && feature->pool == POOLING_NONE ? feature->dim : 0};
}

status make_terms(const kernel_context *context, const feature_view *features,
                  const placement *places, uint32_t count, float scale, gradient_checks checks,
                  gradient_term *terms)
{
    return LAUNCH(list_terms, context->queue->stream,
                  MAX(count, divide_up(checks.pooled_len, QUAD)), features, places, count, scale,
                  checks, terms);
}

KERNEL list_whole_terms(char *const *gradients, uint32_t count, float factor, gradient_term *terms)
{
    uint64_t i = thread_index();
    if (i < count) terms[i] = {reinterpret_cast<const float *>(gradients[i]), factor, 0};
}

status make_whole_terms(work_queue *queue, char *const *gradients, uint32_t count, float factor,
                        gradient_term *terms)
{
    return LAUNCH(list_whole_terms, queue->stream, count, gradients, count, factor, terms);
}

struct dot_job {
    const float *gradient;
    const char *row;
    float share;
    uint32_t position, dim;
    dtype type;
};

KERNEL dot_with_rows(const feature_view *features, const placement *places, tiling tiles,
                     id_rows rows, float scale, float *out, const uint32_t *not_finite)
{
    auto plan = [&](uint32_t position, dot_job *job) {
        placement place = places[position];
        const feature_view *feature = &features[place.feature];
        *job = {gradient_of(feature, place),
                rows.at(position),
                place.share,
                position,
                feature->dim,
                feature->type};
        return !not_finite || !*not_finite;
    };
    run_jobs<dot_job>(tiles, blockIdx.x, plan, [&](const team &us, dot_job job) {
        float sum = 0;
        FOR_COLUMNS(column, us, job.dim)
        {
            quad gradient = load_floats(job.gradient, column, job.dim);
            quad weights = widen(load_packed(job.row, job.type, column), job.type);
            FOR_QUAD(i) if (column + i < job.dim) sum = fmaf(gradient.at[i], weights.at[i], sum);
        }
        sum = us.sum(sum);
        if (us.lane == 0) out[job.position] = sum * job.share * scale;
    });
}

status weight_gradients(const kernel_context *context, const feature_view *features,
                        const placement *places, uint32_t count, id_rows rows, float scale,
                        float *out, const uint32_t *not_finite)
{
    tiling tiles = tiling_for(count, context->team_size);
    return LAUNCH(dot_with_rows, context->queue->stream, tiles.threads(), features, places, tiles,
                  rows, scale, out, not_finite);
}
