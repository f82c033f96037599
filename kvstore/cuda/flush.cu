/* Chooses the cached rows that go back to the host. However large the cache is, that takes one wait
 * for their number, and one for each transfer. */
#include "kvstore/cuda/cache.cuh"

enum { NAMES_AT_A_TIME = 1 << 20, ALL_DIRTY = DIRTY_USAGE | DIRTY_VALUES };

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
        return {slot, sent, leaves, header->table};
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
        return {slot, (uint8_t)(cache.dirty_flags[slot] ? ALL_DIRTY : 0), leaves, table};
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
        return {slot, ALL_DIRTY, false, cache.record_at(slot)->table};
    }
};

template <typename Chooser>
KERNEL count_chosen(cache_view cache, Chooser choose, counter *tally)
{
    if (thread_index() >= choose.count) return;
    choice row = choose(cache, (uint32_t)thread_index());
    if (row.leaves) atomicMax(&tally[0], cache.stamps[row.slot]);
    if (row.sent) atomicAdd(&tally[1 + row.segment()], counter{1});
}

template <typename Chooser>
KERNEL list_chosen(cache_view cache, Chooser choose, counter *cursors, uint32_t *list)
{
    if (thread_index() >= choose.count) return;
    choice row = choose(cache, (uint32_t)thread_index());
    if (row.sent) list[atomicAdd(&cursors[row.segment()], counter{1})] = row.slot;
}

/* Threads may meet in a set, but each only ever clears the slot of its own row. */
template <typename Chooser>
KERNEL clear_chosen(cache_view cache, Chooser choose)
{
    if (thread_index() >= choose.count) return;
    choice row = choose(cache, (uint32_t)thread_index());
    if (row.sent) cache.dirty_flags[row.slot] &= (uint8_t)~row.sent;
    if (!row.leaves) return;
    cache.tags[row.slot] = 0;
    cache.stamps[row.slot] = 0;
}

/* ---- The steps ---- */

template <typename Chooser>
static status count_rows(row_cache *cache, work_queue *queue, writeback *rows, Chooser choose)
{
    TRY(LAUNCH(count_chosen<Chooser>, queue->stream, choose.count, cache->sets, choose,
               rows->tally.data()));
    return rows->host_tally.read(queue, rows->tally.data(), 1 + rows->segments);
}

template <typename Chooser>
static status list_rows(row_cache *cache, work_queue *queue, writeback *rows, Chooser choose)
{
    cache->last_loss = MAX(cache->last_loss, rows->host_tally.data()[0]);
    TRY(writeback_place(rows, queue));
    return LAUNCH(list_chosen<Chooser>, queue->stream, rows->listed ? choose.count : 0, cache->sets,
                  choose, rows->tally.data() + 1, rows->list.data());
}

static status pack_rows(row_cache *cache, work_queue *queue, writeback *rows, size_t most_bytes)
{
    return writeback_pack(rows, queue, cache->tables.data(), cache->sets, cache->team_size,
                          most_bytes);
}

static void check_in(row_cache *cache, work_queue *queue, const writeback *rows, bool may_repeat)
{
    returned_rows received = writeback_received(rows, may_repeat);
    profiled("host: check in", queue->stream,
             [&] { cache->host->check_in(cache->context, &received); });
}

template <typename Chooser>
static status write_back(row_cache *cache, work_queue *queue, Chooser choose, size_t transfer_bytes,
                         bool may_repeat)
{
    writeback *rows = &cache->flushed;
    cache->marked = false;
    TRY(writeback_start(rows, queue, cache->table_count));
    TRY(count_rows(cache, queue, rows, choose));
    TRY(queue_wait(queue));
    TRY(list_rows(cache, queue, rows, choose));
    while (rows->first + rows->count < rows->listed) {
        TRY(pack_rows(cache, queue, rows, transfer_bytes));
        TRY(queue_read(queue, rows->host_buffer.data(), rows->buffer.data(), rows->bytes()));
        TRY(queue_wait(queue));
        check_in(cache, queue, rows, may_repeat);
    }
    /* The flags are cleared last, so that a failed transfer loses nothing. */
    return LAUNCH(clear_chosen<Chooser>, queue->stream, choose.count, cache->sets, choose);
}

/* ---- Victims ---- */

status cache_count_victims(row_cache *cache, work_queue *queue)
{
    return count_rows(cache, queue, &cache->victims,
                      victims_of{cache->misses, cache->missed.data()});
}

status cache_send_victims(row_cache *cache, work_queue *queue)
{
    writeback *rows = &cache->victims;
    victims_of choose = {cache->misses, cache->missed.data()};
    TRY(list_rows(cache, queue, rows, choose));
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
    cache->victims_purpose = cache->purpose;
    return LAUNCH(clear_chosen<victims_of>, queue->stream, choose.count, cache->sets, choose);
}

status cache_settle(row_cache *cache, work_queue *queue)
{
    if (!cache->victims_pending) return STATUS_OK;
    TRY(queue_wait_for(queue, cache->victims_arrived));
    check_in(cache, queue, &cache->victims, false);
    cache->victims_pending = false;
    return STATUS_OK;
}

/* ---- For the host's sweeps, checkpoints, reads and writes ---- */

static status write_back_slices(row_cache *cache, work_queue *queue, const sweep_slice *slices,
                                in_slices choose, size_t transfer_bytes)
{
    bool any = false;
    for (uint32_t i = 0; i < cache->table_count; i++) any |= slices[i].range.hash_scale != 0;
    if (!any) return STATUS_OK;
    TRY(cache->device_slices.assign(queue, slices, cache->table_count));
    choose.slices = cache->device_slices.data();
    return write_back(cache, queue, choose, transfer_bytes, false);
}

status cache_flush(row_cache *cache, work_queue *queue, const sweep_range *ranges, bool usage_only,
                   size_t transfer_bytes)
{
    TRY(cache_settle(cache, queue));
    uint8_t wanted = usage_only ? (int)DIRTY_USAGE : (int)ALL_DIRTY;
    if (!(cache->dirty_flags & wanted)) return STATUS_OK;
    in_slices choose = {cache->slot_count, nullptr, usage_only, false, 0};
    if (!ranges) {
        TRY(write_back(cache, queue, choose, transfer_bytes, false));
        cache->dirty_flags &= (uint8_t)~wanted;
        return STATUS_OK;
    }
    TRY(cache->slices.reserve(cache->table_count));
    for (uint32_t i = 0; i < cache->table_count; i++) cache->slices.data()[i] = {ranges[i], {}, 0};
    return write_back_slices(cache, queue, cache->slices.data(), choose, transfer_bytes);
}

status cache_recall(row_cache *cache, work_queue *queue, const sweep_slice *slices,
                    size_t transfer_bytes)
{
    TRY(cache_settle(cache, queue));
    if (!cache->holds_rows) return STATUS_OK;
    counter spared_stamp = cache->locating ? cache->clock : ~counter{0};
    return write_back_slices(cache, queue, slices,
                             {cache->slot_count, nullptr, false, true, spared_stamp},
                             transfer_bytes);
}

status cache_take_back(row_cache *cache, work_queue *queue, uint32_t table, const uint64_t *hashes,
                       size_t count, bool only_to_read, size_t transfer_bytes)
{
    TRY(cache_settle(cache, queue));
    if (only_to_read ? !cache->dirty_flags : !cache->holds_rows) return STATUS_OK;
    for (size_t first = 0; first < count; first += NAMES_AT_A_TIME) {
        size_t part = MIN(count - first, (size_t)NAMES_AT_A_TIME);
        TRY(cache->named.assign(queue, hashes + first, part));
        TRY(write_back(cache, queue, by_name{part, table, cache->named.data(), !only_to_read},
                       transfer_bytes, only_to_read));
    }
    return STATUS_OK;
}
