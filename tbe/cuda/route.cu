/* Keys, rows and gradients on their way between ranks. A buffer holds its items by rank and then by
 * table, in the order of the sender's groups, and each item is padded to 16 bytes. */
#include "tbe/cuda/engine.cuh"

struct alignas(16) sent_key {
    uint64_t hash;
    row_use use;
};

static __device__ uint32_t span_of(const span *spans, uint32_t span_count, uint64_t item)
{
    return count_while(span_count, [&](uint32_t i) { return spans[i].first <= item; }) - 1;
}

struct packing_view {
    const span *spans;
    uint32_t span_count, count;
    char *start;
    char **items;

    __device__ char *address(uint64_t item) const
    {
        span within = spans[span_of(spans, span_count, item)];
        return start + within.offset + (item - within.first) * within.item_bytes;
    }
};

KERNEL address_items(packing_view packed)
{
    uint64_t item = thread_index();
    if (item < packed.count) packed.items[item] = packed.address(item);
}

static uint32_t item_bytes(item_kind kind, const row_shape *shape)
{
    if (kind == ITEM_KEY) return sizeof(sent_key);
    return kind == ITEM_WEIGHTS ? padded_weight_bytes(shape) : padded_float_bytes(shape);
}

static bool stages_on_host(const gpu_engine *engine)
{
    return engine->ranks > 1 && !engine->exchanges_device_memory;
}

static status reserve_items(gpu_engine *engine, packing *packed, uint64_t bytes)
{
    if (stages_on_host(engine)) {
        TRY(engine->staged_send.reserve(bytes));
        TRY(engine->staged_receive.reserve(bytes));
    }
    TRY(packed->rank_bytes.reserve(engine->ranks));
    TRY(packed->spans.reserve(engine->queue, segment_count(engine)));
    return packed->buffer.reserve(engine->queue, bytes);
}

status pack_items(gpu_engine *engine, packing *packed, item_kind kind, const uint32_t *starts)
{
    uint32_t segments = segment_count(engine), tables = engine->kernels.table_count;
    TRY(engine->spans.reserve(segments));
    TRY(packed->rank_bytes.reserve(engine->ranks));
    memset(packed->rank_bytes.data(), 0, engine->ranks * sizeof(uint64_t));
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < segments; i++) {
        uint32_t size = item_bytes(kind, &engine->cache.tables.data()[i % tables].shape);
        uint64_t part = (uint64_t)(starts[i + 1] - starts[i]) * size;
        engine->spans.data()[i] = {bytes, starts[i], size};
        packed->rank_bytes.data()[i / tables] += part;
        bytes += part;
    }
    work_queue *queue = engine->queue;
    packed->count = starts[segments];
    packed->bytes = bytes;
    TRY(reserve_items(engine, packed, bytes));
    if (kind != ITEM_KEY) TRY(packed->items.reserve(queue, packed->count));
    return packed->spans.assign(queue, engine->spans.data(), segments);
}

static packing_view view_of(const gpu_engine *engine, const packing *packed)
{
    return {packed->spans.data(), segment_count(engine), packed->count, packed->buffer.data(),
            packed->items.data()};
}

status list_items(gpu_engine *engine, packing *packed)
{
    return LAUNCH(address_items, engine->queue->stream, packed->count, view_of(engine, packed));
}

static status exchange_through_host(gpu_engine *engine, exchange *both)
{
    work_queue *queue = engine->queue;
    TRY(queue_read(queue, engine->staged_send.data(), both->sent.buffer.data(), both->sent.bytes));
    TRY(queue_wait(queue));
    status result = engine->all_to_all(queue->context, engine->staged_send.data(),
                                       both->sent.rank_bytes.data(), engine->staged_receive.data(),
                                       both->received.rank_bytes.data(), nullptr);
    if (result != STATUS_OK) {
        /* Leaks the staging buffers, since an abandoned operation may still use them. */
        engine->staged_send.start = engine->staged_receive.start = nullptr;
        return result;
    }
    return queue_send(queue, both->received.buffer.data(), engine->staged_receive.data(),
                      both->received.bytes);
}

status run_exchange(gpu_engine *engine, exchange *both)
{
    if (stages_on_host(engine)) return exchange_through_host(engine, both);
    void *stream = engine->queue->stream;
    return engine->all_to_all(engine->queue->context, both->sent.buffer.data(),
                              both->sent.rank_bytes.data(), both->received.buffer.data(),
                              both->received.rank_bytes.data(), &stream);
}

/* ---- Keys ---- */

KERNEL write_keys(group_view groups, const row_use *uses, sent_key *keys)
{
    uint64_t group = thread_index();
    if (group < groups.count()) keys[group] = {groups.hashes[group], uses[group]};
}

KERNEL unpack_keys(const sent_key *keys, uint32_t count, const span *spans, uint32_t span_count,
                   uint32_t table_count, uint64_t *hashes, uint32_t *segments)
{
    uint64_t item = thread_index();
    if (item >= count) return;
    hashes[item] = keys[item].hash;
    segments[item] = span_of(spans, span_count, item) % table_count;
}

/* A group's keys are in rank order. */
KERNEL add_up_uses(group_view groups, const sent_key *keys, row_use *uses)
{
    uint64_t group = thread_index();
    if (group >= groups.count()) return;
    row_use sum = {};
    for (uint32_t i = groups.starts[group]; i < groups.starts[group + 1]; i++) {
        row_use use = keys[groups.order[i]].use;
        sum = {sum.count + use.count, sum.score + use.score};
    }
    uses[group] = sum;
}

status pack_keys(gpu_engine *engine, gpu_batch *batch)
{
    uint32_t segments = segment_count(engine);
    TRY(batch->sent_starts.reserve(segments + 1));
    TRY(batch->received_starts.reserve(segments + 1));
    memcpy(batch->sent_starts.data(), engine->key_starts.data(), (segments + 1) * sizeof(uint32_t));
    packing *sent = &engine->key_exchange.sent;
    TRY(pack_items(engine, sent, ITEM_KEY, batch->sent_starts.data()));
    return LAUNCH(write_keys, engine->queue->stream, batch->groups.keys, batch->groups.view(),
                  batch->uses.data(), reinterpret_cast<sent_key *>(sent->buffer.data()));
}

status engine_reserve_keys(gpu_engine *engine, uint32_t count)
{
    return reserve_items(engine, &engine->key_exchange.received,
                         (uint64_t)count * engine->ranks * sizeof(sent_key));
}

static status group_received(gpu_engine *engine, gpu_batch *batch, uint64_t count)
{
    work_queue *queue = engine->queue;
    grouper *work = &engine->current->keys;
    uint32_t tables = engine->kernels.table_count;
    const packing *received = &engine->key_exchange.received;
    const sent_key *keys = reinterpret_cast<sent_key *>(received->buffer.data());
    TRY(grouper_reserve(work, queue, count));
    TRY(LAUNCH(unpack_keys, queue->stream, count, keys, (uint32_t)count, received->spans.data(),
               segment_count(engine), tables, work->hashes.data(), work->segments.data()));
    TRY(group_keys(work, queue, (uint32_t)count, tables, &batch->asked));
    TRY(engine->asked_uses.reserve(queue, count));
    return LAUNCH(add_up_uses, queue->stream, count, batch->asked.view(), keys,
                  engine->asked_uses.data());
}

status engine_send_keys(gpu_engine *engine, const uint32_t *counts)
{
    gpu_batch *batch = engine->call.batch;
    uint32_t *starts = batch->received_starts.data();
    uint64_t total = starts[0] = 0;
    for (uint32_t i = 0; i < segment_count(engine); i++)
        starts[i + 1] = (uint32_t)(total += counts[i]);
    TRY(pack_items(engine, &engine->key_exchange.received, ITEM_KEY, starts));
    TRY(run_exchange(engine, &engine->key_exchange));
    TRY(group_received(engine, batch, total));
    TRY(cache_probe(&engine->cache, engine->queue, batch->asked.view(), engine->call.input->purpose,
                    engine->asked_uses.data(), &batch->found));
    TRY(pack_items(engine, &batch->rows.sent, ITEM_WEIGHTS, starts));
    TRY(pack_items(engine, &batch->rows.received, ITEM_WEIGHTS, batch->sent_starts.data()));
    return list_items(engine, &batch->rows.received);
}

/* ---- Rows ---- */

KERNEL copy_rows(kernel_context context, const uint32_t *tables, const uint32_t *group_of,
                 char *const *rows, packing_view packed)
{
    team us(context.team_size);
    if (us.index >= packed.count) return;
    uint64_t group = group_of ? group_of[us.index] : us.index;
    char *item = packed.address(us.index);
    us.copy(item, rows[group], padded_weight_bytes(&context.tables[tables[group]].shape));
    if (us.lane == 0) packed.items[us.index] = item;
}

status copy_weights(gpu_engine *engine, const grouping *groups, const uint32_t *group_of,
                    char *const *rows, packing *packed)
{
    return LAUNCH(copy_rows, engine->queue->stream,
                  (uint64_t)packed->count * engine->kernels.team_size, engine->kernels,
                  groups->segments, group_of, rows, view_of(engine, packed));
}
