/* What libebbkv sees of libebbkv_cuda: opening and closing an engine, and its smaller calls. */
#include "kvstore/cuda/sort.cuh"
#include "tbe/comm/nccl.cuh"
#include "tbe/cuda/engine.cuh"

#include <array>
#include <stdarg.h>
#include <stdio.h>

/* ---- The little of kvstore/base that this library needs ---- */

static char *(*message_buffer)(void);

void status_set_message(const char *format, ...)
{
    char message[STATUS_MESSAGE_SIZE];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    memcpy(message_buffer(), message, strlen(message) + 1);
}

const char *status_message(void)
{
    return message_buffer();
}

status alloc_zeroed(void *pointer_address, size_t count, size_t item_size)
{
    void *memory = calloc(MAX(count, 1), item_size);
    memcpy(pointer_address, &memory, sizeof memory);
    if (memory) return STATUS_OK;
    return FAIL(STATUS_NO_MEMORY, "out of memory: could not allocate %zu bytes", count * item_size);
}

/* ---- Entering and leaving a call ---- */

static status join_lane(gpu_engine *engine, call_lane which)
{
    cudaStream_t stream = engine->queue->stream;
    if (which != LANE_OWN) TRY(check_not_capturing(engine->call.caller));
    if (which == LANE_AHEAD)
        return cuda_status(cudaStreamWaitEvent(stream, engine->last_change, 0), "a stream's wait");
    CUDA_TRY(cudaStreamWaitEvent(stream, engine->last_call, 0));
    if (engine->follows_ahead) CUDA_TRY(cudaStreamWaitEvent(stream, engine->last_ahead, 0));
    engine->follows_ahead = false;
    return STATUS_OK;
}

static status enter(gpu_engine *engine, call_lane which, void *stream)
{
    engine->call = {};
    engine->call.caller = static_cast<cudaStream_t>(stream);
    engine->current = which == LANE_AHEAD ? &engine->ahead : &engine->calls;
    engine->queue = engine->kernels.queue = &engine->current->queue;
    engine->queue->stream = which == LANE_CALLER ? engine->call.caller : engine->queue->side;
    TRY(engine->scope.enter(engine->device));
    status result = join_lane(engine, which);
    if (result != STATUS_OK) engine->scope.leave();
    return result;
}

static status record_end(gpu_engine *engine)
{
    cudaStream_t stream = engine->queue->stream;
    if (engine->current == &engine->ahead) {
        /* The next call need not wait for a prefetch that has only grouped its keys. */
        if (!engine->call.holds_up_calls) return STATUS_OK;
        engine->follows_ahead = true;
        return cuda_status(cudaEventRecord(engine->last_ahead, stream), "cudaEventRecord");
    }
    CUDA_TRY(cudaEventRecord(engine->last_call, stream));
    if (engine->call.only_updates) return STATUS_OK;
    CUDA_TRY(cudaEventRecord(engine->last_change, stream));
    engine->changes++;
    engine->locked_from = NOTHING_LOCKED;
    engine->written_by_last_change = engine->queue->written_end;
    return STATUS_OK;
}

static status leave(gpu_engine *engine)
{
    const call_state *call = &engine->call;
    engine->host_work.reset();
    if (call->batch && !call->is_prefetched) engine_release(engine, call->batch);
    status result = record_end(engine);
    engine->scope.leave();
    return result;
}

/* ---- Opening and closing ---- */

static void read_rules(row_cache *cache, const device_table *tables)
{
    cache->samples_hits = false;
    for (uint32_t t = 0; t < cache->table_count; t++) {
        cache->tables.data()[t].decay = tables[t].decay;
        cache->tables.data()[t].sampled_below = tables[t].sampled_below;
        cache->samples_hits |= tables[t].sampled_below != 0;
    }
}

static status open_cache(gpu_engine *engine, const device_setup *setup)
{
    row_cache *cache = &engine->cache;
    host_array<row_recipe> recipes;
    host_array<uint64_t> expected_rows;
    TRY(recipes.reserve(setup->table_count));
    TRY(expected_rows.reserve(setup->table_count));
    TRY(cache->tables.reserve(setup->table_count));
    TRY(engine->hit_counters.reserve(setup->table_count));
    TRY(engine->sampled_changes.reserve(setup->table_count));
    engine->kernels.sampled_changes = engine->sampled_changes.data();
    engine->update_norms = setup->update_norms;
    for (uint32_t i = 0; i < setup->table_count; i++) {
        const device_table *table = &setup->tables[i];
        cache->tables.data()[i] = {};
        cache->tables.data()[i].shape = table->shape;
        recipes.data()[i] = {table->init, table->init_key};
        expected_rows.data()[i] = table->expected_rows;
        engine->hit_counters.data()[i] = table->hits;
        engine->sampled_changes.data()[i] = NO_CHANGE_SAMPLED;
        engine->kernels.add_table(table->shape, table->optimizer);
    }
    cache->table_count = setup->table_count;
    read_rules(cache, setup->tables);
    TRY(engine->recipes.assign(engine->queue, recipes.data(), setup->table_count));
    return cache_open(cache, engine->queue, setup->budget.value, setup->budget.is_fraction,
                      expected_rows.data());
}

static status start_engine(gpu_engine *engine, const device_setup *setup)
{
    engine->device = setup->device;
    engine->rank = setup->rank;
    engine->ranks = setup->ranks;
    engine->exchanges_device_memory = setup->exchanges_device_memory;
    engine->all_to_all = setup->exchange;
    engine->changes = 1;
    engine->locked_from = NOTHING_LOCKED;
    for (lane *each : {&engine->calls, &engine->ahead}) {
        each->queue.context = setup->context;
        each->queue.keep_waiting = setup->keep_waiting;
        TRY(queue_open(&each->queue));
    }
    for (cudaEvent_t *event : {&engine->last_call, &engine->last_change, &engine->last_ahead})
        CUDA_TRY(cudaEventCreateWithFlags(event, cudaEventDisableTiming));
    work_queue *queue = engine->queue = &engine->calls.queue;
    TRY(kernels_load());
    TRY(sort_load(queue));
    TRY(open_cache(engine, setup));
    engine->kernels.tables = engine->cache.sets.tables;
    TRY(engine->not_finite.reserve(queue, 1));
    TRY(engine->verdict.reserve(1));
    *engine->verdict.data() = {};
    return queue_wait(queue);
}

static void free_engine(gpu_engine *engine)
{
    if (engine->calls.queue.side) (void)cudaStreamSynchronize(engine->calls.queue.side);
    for (gpu_batch **list : {&engine->spares, &engine->prefetched})
        while (gpu_batch *batch = *list) {
            *list = batch->next;
            destroy(batch);
        }
    for (cudaEvent_t event : {engine->last_call, engine->last_change, engine->last_ahead})
        if (event) (void)cudaEventDestroy(event);
    cache_close(&engine->cache);
    queue_close(&engine->calls.queue);
    queue_close(&engine->ahead.queue);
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

static status await_both_lanes(gpu_engine *engine)
{
    TRY(queue_wait(&engine->ahead.queue));
    return queue_wait(engine->queue);
}

static bool close_engine(gpu_engine *engine)
{
    device_scope scope;
    (void)scope.enter(engine->device);
    status result = enter(engine, LANE_OWN, nullptr);
    if (result == STATUS_OK) result = await_both_lanes(engine);
    bool skipped = result == STATUS_OK && engine->verdict.data()->skipped_update;
    /* Work that is stuck behind another rank may yet run, so its engine can never be freed. */
    if (result == STATUS_OK || result == STATUS_DEVICE_ERROR) free_engine(engine);
    profile_report();
    return skipped;
}

/* ---- The smaller calls ---- */

template <typename Engine>
static auto transfer_buffers(Engine *engine)
{
    auto *cache = &engine->cache;
    return std::array{&cache->host_requests,       &cache->host_arrivals,
                      &cache->early_arrivals,      &cache->victims.host_buffer,
                      &cache->flushed.host_buffer, &engine->listed,
                      &engine->staged_send,        &engine->staged_receive};
}

static device_usage usage(const gpu_engine *engine)
{
    size_t pinned = engine->calls.queue.written.held_bytes() +
                    engine->ahead.queue.written.held_bytes() + engine->cache.hits.held_bytes();
    for (const pinned_block *block : transfer_buffers(engine)) pinned += block->held_bytes();
    return {pinned, engine->cache.memory.capacity, cache_used_bytes(&engine->cache),
            engine->prefetched != nullptr};
}

static status free_pinned(gpu_engine *engine)
{
    TRY(await_both_lanes(engine));
    engine->cache.can_resume = false;
    for (pinned_block *block : transfer_buffers(engine)) block->release();
    return STATUS_OK;
}

static bool plan_division(gpu_engine *engine)
{
    return cache_plan_division(&engine->cache);
}

static status list_rows(gpu_engine *engine, gpu_batch *batch, batch_rows *rows)
{
    if (!batch) return list_groups(engine, engine->cache.groups, nullptr, rows);
    return list_groups(engine, own_groups(engine, batch)->view(), batch->updatable.data(), rows);
}

static status set_updatable(gpu_engine *engine, gpu_batch *batch, const uint8_t *updatable,
                            size_t count)
{
    batch->all_updatable = false;
    return queue_write(engine->queue, batch->updatable.data(), updatable, count);
}

static status hand_over(gpu_engine *engine, const returned_rows *rows)
{
    if (rows->count) engine->host_work.emplace("host: check in", engine->queue->stream);
    return STATUS_OK;
}

static status take_victims(gpu_engine *engine, returned_rows *rows)
{
    TRY(cache_take_victims(&engine->cache, engine->queue, rows));
    return hand_over(engine, rows);
}

static status write_back(gpu_engine *engine, const upper_request *request, bool spares_call,
                         size_t most_bytes, returned_rows *rows)
{
    engine->host_work.reset();
    if (request->action == UPPER_FORGET) return cache_clear(&engine->cache, engine->queue);
    TRY(cache_write_back(&engine->cache, engine->queue, request, spares_call, most_bytes, rows));
    return hand_over(engine, rows);
}

static status set_tables(gpu_engine *engine, const device_table *tables)
{
    row_cache *cache = &engine->cache;
    read_rules(cache, tables);
    return cache->device_tables.assign(engine->queue, cache->tables.data(), cache->table_count);
}

const device_library *ebb_cuda_library(char *(*buffer_of_thread)(void))
{
    // clang-format off
    static const device_library library = {
        EBB_VERSION, open_engine, close_engine, usage, plan_division, engine_release,
        enter, leave,
        engine_prefetch, engine_probe_prefetched,
        engine_take_input, engine_read_input, engine_reserve_keys, engine_send_keys,
        engine_take_gradients,
        take_victims, engine_list_misses, engine_commit, engine_update, engine_weight_grads,
        list_rows, set_updatable, write_back,
        set_tables, free_pinned,
        nccl_make_id, nccl_create, nccl_destroy};
    // clang-format on
    message_buffer = buffer_of_thread;
    return &library;
}
