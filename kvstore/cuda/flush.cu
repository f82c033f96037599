/* Chooses the cached rows that go back to the host. A pass looks at each candidate once, and takes
 * one wait for the number of rows and one for each transfer. */
#include "kvstore/cuda/cache.cuh"

enum { ALL_DIRTY = DIRTY_USAGE | DIRTY_VALUES };

/* The buffer for flushes is as large as the cache, within these limits. A pass has room for one row
 * for each BYTES_PER_CHOICE of the buffer. */
static constexpr size_t LEAST_FLUSH_BYTES = 1 * MIB, MOST_FLUSH_BYTES = 48 * MIB;
enum { BYTES_PER_CHOICE = 128 };

/* ---- Choosers. Each looks at `count` candidates ---- */

struct in_slices {
    uint64_t count;
    const sweep_slice *slices; /* or null, for all rows */
    bool usage_only, recalls;
    counter spared_stamp;

    __device__ choice operator()(const cache_view &cache, uint32_t slot) const
    {
        uint8_t dirty = cache.dirty_flags[slot];
        if (recalls ? cache.tags[slot] == 0 : dirty == 0) return {};
        record_header *header = cache.record_at(slot);
        const sweep_slice *slice = slices ? &slices[header->table] : nullptr;
        if (slice && !range_holds(&slice->range, header->hash)) return {};
        bool leaves = recalls && cache.stamps[slot] != spared_stamp &&
                      ranking_key(&slice->ranking, &cache.tables[header->table].shape, header->hash,
                                  &header->usage, row_of(header)) <= slice->highest_key;
        bool whole = recalls ? leaves || slice->ranking.rule.limits.min_l2 > 0 : !usage_only;
        uint8_t sent = whole && dirty ? ALL_DIRTY : dirty & DIRTY_USAGE;
        return {slot, (uint16_t)header->table, sent, leaves};
    }
};

struct by_name {
    uint64_t count;
    uint32_t table;
    const uint64_t *hashes;
    bool leaves;

    __device__ choice operator()(const cache_view &cache, uint32_t i) const
    {
        uint32_t slot = cache.find(table, hashes[i]);
        if (slot == NOT_CACHED) return {};
        return {slot, (uint16_t)table, (uint8_t)(cache.dirty_flags[slot] ? ALL_DIRTY : 0), leaves};
    }
};

/* A victim stays valid until install_rows overwrites its slot, which may never happen. */
struct victims_of {
    uint64_t count;
    const missed_row *missed;

    __device__ choice operator()(const cache_view &cache, uint32_t i) const
    {
        uint32_t slot = missed[i].slot;
        if (slot == NOT_CACHED || cache.dirty_flags[slot] == 0) return {};
        return {slot, (uint16_t)cache.record_at(slot)->table, ALL_DIRTY, false};
    }
};

template <typename Chooser>
KERNEL choose_rows(cache_view cache, Chooser choose, counter *tally, choice *choices, uint32_t room)
{
    if (thread_index() >= choose.count) return;
    choice row = choose(cache, (uint32_t)thread_index());
    if (!row.sent && !row.leaves) return;
    counter place = atomicAdd(&tally[CHOSEN], counter{1});
    if (place >= room) return;
    choices[place] = row;
    if (row.leaves) atomicMax(&tally[NEWEST_LOSS], cache.stamps[row.slot]);
    if (row.sent) atomicAdd(&tally[FIRST_SEGMENT + row.segment()], counter{1});
}

/* ---- The steps ---- */

template <typename Chooser>
static status start_choosing(row_cache *cache, work_queue *queue, writeback *rows, Chooser choose)
{
    TRY(LAUNCH(choose_rows<Chooser>, queue->stream, choose.count, cache->sets, choose,
               rows->tally.data(), rows->choices.data(), rows->room));
    return rows->host_tally.read(queue, rows->tally.data(), FIRST_SEGMENT + rows->segments);
}

static status list_rows(row_cache *cache, work_queue *queue, writeback *rows)
{
    cache->last_loss = MAX(cache->last_loss, rows->host_tally.data()[NEWEST_LOSS]);
    return writeback_list(rows, queue);
}

static status pack_rows(row_cache *cache, work_queue *queue, writeback *rows, size_t most_bytes)
{
    return writeback_pack(rows, queue, cache->tables.data(), cache->sets, cache->team_size,
                          most_bytes);
}

/* ---- Victims ---- */

status cache_choose_victims(row_cache *cache, work_queue *queue)
{
    return start_choosing(cache, queue, &cache->victims,
                          victims_of{cache->misses, cache->missed.data()});
}

status cache_send_victims(row_cache *cache, work_queue *queue)
{
    writeback *rows = &cache->victims;
    TRY(list_rows(cache, queue, rows));
    if (rows->listed == 0) return STATUS_OK;
    TRY(pack_rows(cache, queue, rows, SIZE_MAX));
    TRY(stream_follow(cache->outbound, queue->stream, queue->marker));
    TRY(profiled("copy victims to the host", cache->outbound, [&] {
        return cuda_status(cudaMemcpyAsync(rows->host_buffer.data(), rows->buffer.data(),
                                           rows->bytes(), cudaMemcpyDeviceToHost, cache->outbound),
                           "cudaMemcpyAsync");
    }));
    CUDA_TRY(cudaEventRecord(cache->victims_arrived, cache->outbound));
    cache->victims_pending = true;
    return writeback_finish(rows, queue, cache->sets);
}

status cache_take_victims(row_cache *cache, work_queue *queue, returned_rows *rows)
{
    *rows = {};
    if (!cache->victims_pending) return STATUS_OK;
    TRY(queue_wait_for(queue, cache->victims_arrived));
    *rows = writeback_received(&cache->victims, false);
    cache->victims_pending = false;
    return STATUS_OK;
}

/* ---- For the host's sweeps, checkpoints, reads and writes ---- */

status cache_reserve_flushes(row_cache *cache, work_queue *queue)
{
    size_t bytes = CLAMP(cache->memory.capacity, LEAST_FLUSH_BYTES, MOST_FLUSH_BYTES);
    for (uint32_t t = 0; t < cache->table_count; t++)
        bytes = MAX(bytes, cache->tables.data()[t].record_size + sizeof(uint64_t));
    TRY(cache->flushed.buffer.reserve(queue, bytes));
    TRY(cache->device_slices.reserve(queue, cache->table_count));
    TRY(cache->slices.reserve(cache->table_count));
    return writeback_reserve(&cache->flushed, queue, cache->table_count,
                             (uint32_t)(bytes / BYTES_PER_CHOICE));
}

static uint8_t flags_to_clear(const upper_request *request)
{
    return request->usage_only ? (int)DIRTY_USAGE : (int)ALL_DIRTY;
}

static bool has_work(const row_cache *cache, const upper_request *request)
{
    bool in_range = !request->ranges && !request->slices;
    for (uint32_t t = 0; t < cache->table_count && !in_range; t++)
        in_range = (request->ranges ? request->ranges[t] : request->slices[t].range).hash_scale;
    bool drops = request->action == UPPER_RECALL || request->action == UPPER_TAKE_BACK;
    return in_range && (drops ? cache->holds_rows : cache->dirty_flags & flags_to_clear(request));
}

/* The names lie in the transfer buffer, which is idle until the rows are packed. */
static status choose_named(row_cache *cache, work_queue *queue, const upper_request *request)
{
    writeback *rows = &cache->flushed;
    size_t count = MIN(request->count - cache->names_done, (size_t)rows->room);
    uint64_t *names = reinterpret_cast<uint64_t *>(rows->buffer.data());
    TRY(queue_write(queue, names, request->hashes + cache->names_done, count * sizeof *names));
    cache->names_done += count;
    return start_choosing(
        cache, queue, rows,
        by_name{count, request->table, names, request->action == UPPER_TAKE_BACK});
}

static status choose_in_slices(row_cache *cache, work_queue *queue, const upper_request *request,
                               bool spares_call)
{
    const sweep_slice *slices = request->ranges ? cache->slices.data() : request->slices;
    for (uint32_t t = 0; request->ranges && t < cache->table_count; t++)
        cache->slices.data()[t] = {request->ranges[t], {}, 0};
    if (slices) TRY(cache->device_slices.assign(queue, slices, cache->table_count));
    return start_choosing(cache, queue, &cache->flushed,
                          in_slices{cache->slot_count,
                                    slices ? cache->device_slices.data() : nullptr,
                                    request->usage_only, request->action == UPPER_RECALL,
                                    spares_call ? cache->clock : ~counter{0}});
}

static status start_pass(row_cache *cache, work_queue *queue, const upper_request *request,
                         bool spares_call)
{
    cache->flushes++;
    cache->can_resume = false;
    TRY(writeback_start(&cache->flushed, queue));
    TRY(request->hashes ? choose_named(cache, queue, request)
                        : choose_in_slices(cache, queue, request, spares_call));
    TRY(queue_wait(queue));
    return list_rows(cache, queue, &cache->flushed);
}

status cache_write_back(row_cache *cache, work_queue *queue, const upper_request *request,
                        bool spares_call, size_t most_bytes, returned_rows *out)
{
    ASSERT(!cache->victims_pending);
    writeback *rows = &cache->flushed;
    if (out->count == 0) {
        if (!has_work(cache, request)) return STATUS_OK;
        cache->names_done = 0;
        TRY(start_pass(cache, queue, request, spares_call));
    }
    *out = {};
    while (rows->first + rows->count == rows->listed) {
        /* The flags are cleared last, so that a failed transfer loses nothing. The next pass then
         * chooses only rows that this one had no room for. */
        TRY(writeback_finish(rows, queue, cache->sets));
        if (rows->host_tally.data()[CHOSEN] <= rows->room && cache->names_done == request->count) {
            if (request->action == UPPER_FLUSH && !request->ranges)
                cache->dirty_flags &= (uint8_t)~flags_to_clear(request);
            return cache_report_counts(cache, queue);
        }
        TRY(start_pass(cache, queue, request, spares_call));
    }
    TRY(pack_rows(cache, queue, rows, MIN(most_bytes, rows->buffer.capacity)));
    TRY(queue_read(queue, rows->host_buffer.data(), rows->buffer.data(), rows->bytes()));
    TRY(queue_wait(queue));
    *out = writeback_received(rows, request->action == UPPER_READ);
    return STATUS_OK;
}
