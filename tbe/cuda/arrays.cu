/* The caller's arrays: whether the GPU can reach them, and where each feature's part lies. */
#include "tbe/cuda/engine.cuh"

/* A kernel that read host memory could break the whole CUDA context. */
status check_reachable(const gpu_engine *engine, const void *array, const char *name)
{
    if (!array) return STATUS_OK;
    cudaPointerAttributes where;
    CUDA_TRY(cudaPointerGetAttributes(&where, array));
    if (where.type != cudaMemoryTypeDevice && where.type != cudaMemoryTypeManaged)
        return FAIL(STATUS_INVALID_ARGUMENT,
                    "`%s` is in host memory, but the store's device is cuda:%d", name,
                    engine->device);
    if (where.type == cudaMemoryTypeDevice && where.device != engine->device)
        return FAIL(STATUS_INVALID_ARGUMENT,
                    "`%s` is on cuda:%d, but the store's device is cuda:%d", name, where.device,
                    engine->device);
    return STATUS_OK;
}

status view_features(gpu_engine *engine, gpu_batch *batch, const float *pooled,
                     const float *const *rows)
{
    TRY(engine->views.reserve(batch->feature_count));
    feature_view *views = engine->views.data();
    uint32_t width = 0;
    for (uint32_t i = 0; i < batch->feature_count; i++) {
        const device_feature *feature = &batch->features.data()[i];
        const row_shape *shape = &engine->cache.tables.data()[feature->table].shape;
        const float *values;
        if (feature->pool == POOLING_NONE) {
            values = rows ? rows[i] : nullptr;
            TRY(check_reachable(engine, values, "rows"));
        } else {
            values = pooled ? pooled + width : nullptr;
            width += shape->dim;
        }
        views[i] = {const_cast<float *>(values),
                    shape->dim,
                    feature->table,
                    shape->dim,
                    shape->type,
                    feature->pool};
    }
    for (uint32_t i = 0; i < batch->feature_count; i++)
        if (views[i].pool != POOLING_NONE) views[i].stride = width;
    if (width > 0 && batch->samples > 0) TRY(check_reachable(engine, pooled, "pooled"));
    return batch->views.assign(engine->queue, views, batch->feature_count);
}
