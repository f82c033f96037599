/* What libebbkv sees of libebbkv_cuda: opening and closing an engine, and its smaller calls. */
#include "kvstore/cuda/sort.cuh"
#include "tbe/comm/nccl.cuh"
#include "tbe/cuda/engine.cuh"

#include <stdarg.h>
#include <stdio.h>

/* ---- kvstore/base, by way of libebbkv ---- */

static const host_calls *host;

void status_set_message(const char *format, ...)
{
    char message[STATUS_MESSAGE_SIZE];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    host->set_message("%s", message);
}

const char *status_message(void)
{
    return host->message();
}

status alloc_zeroed(void *pointer_address, size_t count, size_t item_size)
{
    return host->alloc_zeroed(pointer_address, count, item_size);
}

status buffer_reserve(buffer *array, size_t bytes)
{
    return host->buffer_reserve(array, bytes);
}

void buffer_free(buffer *array)
{
    host->buffer_free(array);
}

/* ---- Opening and closing ---- */

static status describe_tables(gpu_engine *engine, const device_setup *setup)
{
    row_cache *cache = &engine->cache;
    host_array<row_recipe> recipes;
    TRY(recipes.reserve(setup->table_count));
    TRY(cache->tables.reserve(setup->table_count));
    TRY(engine->hit_counters.reserve(setup->table_count));
    TRY(engine->sampled_changes.reserve(setup->table_count));
    engine->kernels.sampled_changes = engine->sampled_changes.data();
    engine->update_norms = setup->update_norms;
    for (uint32_t i = 0; i < setup->table_count; i++) {
        const device_table *table = &setup->tables[i];
        cache->tables.data()[i] = {table->shape, table->decay, 0, 0, 0, nullptr};
        recipes.data()[i] = {table->init, table->init_key};
        engine->hit_counters.data()[i] = table->hits;
        engine->sampled_changes.data()[i] = NO_CHANGE_SAMPLED;
        engine->kernels.add_table(table->shape, table->optimizer);
    }
    cache->table_count = setup->table_count;
    return engine->recipes.assign(&engine->queue, recipes.data(), setup->table_count);
}

static status start_engine(gpu_engine *engine, const device_setup *setup)
{
    work_queue *queue = &engine->queue;
    engine->device = setup->device;
    engine->ranks = setup->ranks;
    engine->exchanges_device_memory = setup->exchanges_device_memory;
    engine->host = engine->cache.host = host;
    engine->context = engine->cache.context = queue->context = setup->context;
    queue->keep_waiting = host->keep_waiting;
    TRY(queue_open(queue));
    CUDA_TRY(cudaEventCreateWithFlags(&engine->last_call, cudaEventDisableTiming));
    TRY(kernels_load());
    TRY(sort_load(queue));
    TRY(describe_tables(engine, setup));
    TRY(cache_open(&engine->cache, queue, setup->budget.value, setup->budget.is_fraction));
    engine->kernels.queue = queue;
    engine->kernels.tables = engine->cache.sets.tables;
    TRY(engine->not_finite.reserve(queue, 1));
    TRY(engine->verdict.reserve(1));
    *engine->verdict.data() = {};
    return queue_wait(queue);
}

/* For the calls that come with no stream. */
template <typename Body>
static status on_side_stream(gpu_engine *engine, Body body)
{
    return as_call(engine, engine->queue.side, body);
}

static void free_engine(gpu_engine *engine)
{
    if (engine->queue.side) (void)cudaStreamSynchronize(engine->queue.side);
    while (gpu_batch *spare = engine->spares) {
        engine->spares = spare->next_spare;
        destroy(spare);
    }
    if (engine->last_call) (void)cudaEventDestroy(engine->last_call);
    cache_close(&engine->cache);
    queue_close(&engine->queue);
    destroy(engine);
}

static status open_engine(const device_setup *setup, gpu_engine **opened)
{
    TRY(device_exists(setup->device));
    if (setup->has_peers) never_wait_to_free();
    device_scope scope;
    TRY(scope.enter(setup->device));
    gpu_engine *engine;
    TRY(create(&engine));
    status result = start_engine(engine, setup);
    if (result == STATUS_OK)
        *opened = engine;
    else
        free_engine(engine);
    return result;
}

static bool close_engine(gpu_engine *engine)
{
    device_scope scope;
    (void)scope.enter(engine->device);
    status result = on_side_stream(engine, [&] { return queue_wait(&engine->queue); });
    bool skipped = result == STATUS_OK && engine->verdict.data()->skipped_update;
    /* Work that is stuck behind another rank may yet run, so its engine can never be freed. */
    if (result == STATUS_OK || result == STATUS_DEVICE_ERROR) free_engine(engine);
    profile_report();
    return skipped;
}

static size_t pinned_bytes(gpu_engine *engine, bool freeing)
{
    row_cache *cache = &engine->cache;
    pinned_block *blocks[] = {&cache->host_requests,       &cache->host_arrivals,
                              &cache->victims.host_buffer, &cache->flushed.host_buffer,
                              &engine->queue.written,      &engine->listed,
                              &engine->staged_send,        &engine->staged_receive};
    auto finish_using = [&] {
        TRY(cache_settle(cache, &engine->queue));
        return queue_wait(&engine->queue);
    };
    device_scope scope;
    freeing = freeing && !engine->in_call && scope.enter(engine->device) == STATUS_OK &&
              on_side_stream(engine, finish_using) == STATUS_OK;
    size_t bytes = 0;
    for (pinned_block *block : blocks) {
        if (freeing) block->release();
        bytes += block->held_bytes();
    }
    return bytes;
}

/* ---- For the host's sweeps, reads and writes ---- */

static status list_rows(gpu_engine *engine, gpu_batch *batch, batch_rows *rows)
{
    return on_side_stream(engine, [&] {
        work_queue *queue = &engine->queue;
        group_view groups = batch ? own_groups(engine, batch)->view() : engine->cache.groups;
        size_t start_bytes = round_up((groups.segment_count + 1) * sizeof(uint32_t), 8);
        TRY(engine->listed.reserve(start_bytes + (size_t)groups.keys * (sizeof(uint64_t) + 1)));
        uint32_t *starts = reinterpret_cast<uint32_t *>(engine->listed.data());
        TRY(queue_read(queue, starts, groups.segment_starts,
                       (groups.segment_count + 1) * sizeof *starts));
        TRY(queue_wait(queue));

        uint32_t count = starts[groups.segment_count];
        uint64_t *hashes = reinterpret_cast<uint64_t *>(engine->listed.data() + start_bytes);
        uint8_t *updatable = batch ? reinterpret_cast<uint8_t *>(hashes + count) : nullptr;
        TRY(queue_read(queue, hashes, groups.hashes, count * sizeof *hashes));
        if (batch) TRY(queue_read(queue, updatable, batch->updatable.data(), count));
        *rows = {starts, hashes, updatable};
        return queue_wait(queue);
    });
}

static status set_updatable(gpu_engine *engine, gpu_batch *batch, const uint8_t *updatable,
                            size_t count)
{
    return on_side_stream(engine, [&] {
        batch->all_updatable = false;
        return queue_write(&engine->queue, batch->updatable.data(), updatable, count);
    });
}

static status flush(gpu_engine *engine, const sweep_range *ranges, bool usage_only,
                    size_t transfer_bytes)
{
    return on_side_stream(engine, [&] {
        return cache_flush(&engine->cache, &engine->queue, ranges, usage_only, transfer_bytes);
    });
}

static status recall(gpu_engine *engine, const sweep_slice *slices, size_t transfer_bytes)
{
    return on_side_stream(engine, [&] {
        return cache_recall(&engine->cache, &engine->queue, slices, transfer_bytes);
    });
}

static status take_back(gpu_engine *engine, uint32_t table, const uint64_t *hashes, size_t count,
                        bool only_to_read, size_t transfer_bytes)
{
    return on_side_stream(engine, [&] {
        return cache_take_back(&engine->cache, &engine->queue, table, hashes, count, only_to_read,
                               transfer_bytes);
    });
}

static status clear(gpu_engine *engine)
{
    return on_side_stream(engine, [&] { return cache_clear(&engine->cache, &engine->queue); });
}

static status set_decay(gpu_engine *engine, const table_policy *policies)
{
    row_cache *cache = &engine->cache;
    for (uint32_t i = 0; i < cache->table_count; i++)
        cache->tables.data()[i].decay = policies[i].decay;
    return on_side_stream(engine, [&] {
        return cache->device_tables.assign(&engine->queue, cache->tables.data(),
                                           cache->table_count);
    });
}

const device_library *ebb_cuda_library(const host_calls *calls)
{
    static const device_library library = {EBB_VERSION,         open_engine,    close_engine,
                                           pinned_bytes,        engine_resolve, engine_backward,
                                           engine_weight_grads, engine_release, list_rows,
                                           set_updatable,       flush,          recall,
                                           take_back,           clear,          set_decay,
                                           nccl_make_id,        nccl_create,    nccl_destroy};
    host = calls;
    return &library;
}
