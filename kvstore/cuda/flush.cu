/* Writes dirty rows back to the host, through buffers of bounded size. */
#include "kvstore/cuda/cache.cuh"

enum { SLOTS_PER_SCAN = 1 << 22, BYTES_PER_TRANSFER = 16 << 20 };

KERNEL pack_writebacks(const writeback_entry *writebacks, uint32_t count, uint32_t team_size,
                       uint64_t first_offset, char *out)
{
    team us(team_size);
    if (us.index >= count) return;
    writeback_entry entry = writebacks[us.index];
    us.copy(out + (entry.offset - first_offset), entry.record, entry.bytes);
}

KERNEL clear_dirty_flags(const writeback_entry *writebacks, uint32_t count, uint8_t kept,
                         uint8_t *dirty_flags)
{
    if (thread_index() < count) dirty_flags[writebacks[thread_index()].slot] &= kept;
}

/* Writeback entries whose records have one size, and lie end to end. */
struct writeback_list {
    writeback_entry *items;
    cache_tally *tally;
    uint32_t bytes;

    __device__ void add(const cached_table *table, uint32_t slot) const
    {
        uint32_t index = atomicAdd(&tally->writebacks, 1U);
        items[index] = {table->record(slot), (uint64_t)index * bytes, slot, bytes};
    }
};

KERNEL list_changed(cache_view cache, uint32_t table, uint32_t first_slot, uint32_t count,
                    uint8_t wanted, const sweep_range *ranges, writeback_list list)
{
    if (thread_index() >= count) return;
    uint32_t slot = first_slot + (uint32_t)thread_index();
    if (!(cache.dirty_flags[slot] & wanted)) return;
    const record_header *header = cache.tables[table].record(slot);
    if (!ranges || range_holds(&ranges[header->table], header->hash))
        list.add(&cache.tables[table], slot);
}

KERNEL list_named(cache_view cache, uint32_t table, const uint64_t *hashes, uint32_t count,
                  writeback_list list)
{
    if (thread_index() >= count) return;
    uint32_t slot = cache.find(table, hashes[thread_index()]);
    if (slot != NOT_CACHED && cache.dirty_flags[slot]) list.add(&cache.tables[table], slot);
}

/* Threads may meet in a set, but each only ever writes zeros to the slot of its own row. */
KERNEL vacate_named(cache_view cache, uint32_t table, const uint64_t *hashes, uint32_t count)
{
    if (thread_index() >= count) return;
    uint32_t slot = cache.find(table, hashes[thread_index()]);
    if (slot == NOT_CACHED) return;
    cache.tags[slot] = 0;
    cache.dirty_flags[slot] = 0;
    cache.stamps[slot] = 0;
}

status cache_write_back(row_cache *cache, work_queue *queue, uint32_t first, uint32_t count,
                        size_t bytes, bool usage_only)
{
    if (count == 0) return queue_wait(queue);
    TRY(cache->writeback_records.reserve(queue, bytes));
    TRY(cache->host_writeback_records.reserve(bytes));
    const writeback_entry *writebacks = cache->writebacks.data() + first;
    uint32_t team_size = usage_only ? 2 : cache->team_size;
    TRY(launch(queue->stream, (uint64_t)count * team_size, pack_writebacks, writebacks, count,
               team_size, (uint64_t)first * (bytes / count), cache->writeback_records.data()));
    TRY(queue_transfer(queue, cache->host_writeback_records.data(), cache->writeback_records.data(),
                       bytes, cudaMemcpyDeviceToHost));
    TRY(queue_wait(queue));
    cache->host->check_in(cache->context, cache->host_writeback_records.data(), bytes, usage_only);
    /* The dirty flags are cleared last, so that a failure above loses nothing. */
    return launch(queue->stream, count, clear_dirty_flags, writebacks, count,
                  (uint8_t)(usage_only ? DIRTY_VALUES : 0), cache->sets.dirty_flags);
}

static status start_list(row_cache *cache, work_queue *queue, uint32_t capacity, uint32_t bytes,
                         writeback_list *list)
{
    TRY(cache->writebacks.reserve(queue, capacity));
    *list = {cache->writebacks.data(), cache->tally.data(), bytes};
    return queue_fill(queue, list->tally, 0, sizeof *list->tally);
}

static status write_back_list(row_cache *cache, work_queue *queue, const writeback_list *list,
                              bool usage_only)
{
    TRY(cache->host_tally.read(queue, list->tally, 1));
    TRY(queue_wait(queue));
    uint32_t count = cache->host_tally.data()->writebacks, most = BYTES_PER_TRANSFER / list->bytes;
    for (uint32_t first = 0; first < count; first += most) {
        uint32_t part = MIN(most, count - first);
        TRY(cache_write_back(cache, queue, first, part, (size_t)part * list->bytes, usage_only));
    }
    return STATUS_OK;
}

status cache_flush(row_cache *cache, work_queue *queue, const sweep_range *ranges, bool usage_only)
{
    uint8_t wanted = usage_only ? DIRTY_USAGE : DIRTY_USAGE | DIRTY_VALUES;
    if (!(cache->dirty_flags & wanted)) return STATUS_OK;
    if (ranges) TRY(cache->ranges.assign(queue, ranges, cache->table_count));
    /* Pools lie in the order of their first tables, so a later table's pool is done already. */
    uint32_t slot = 0;
    for (uint32_t index = 0; index < cache->table_count; index++) {
        const cached_table *table = &cache->tables.data()[index];
        uint32_t end = table->first_slot + table->sets * SET_WAYS;
        while (slot < end) {
            uint32_t count = MIN(end - slot, (uint32_t)SLOTS_PER_SCAN);
            writeback_list list;
            TRY(start_list(cache, queue, count,
                           usage_only ? sizeof(record_header) : table->record_size, &list));
            TRY(launch(queue->stream, count, list_changed, cache->sets, index, slot, count, wanted,
                       ranges ? cache->ranges.data() : nullptr, list));
            TRY(write_back_list(cache, queue, &list, usage_only));
            slot += count;
        }
    }
    if (!ranges) cache->dirty_flags &= (uint8_t)~wanted;
    return STATUS_OK;
}

static status take_back_part(row_cache *cache, work_queue *queue, uint32_t table,
                             const uint64_t *hashes, uint32_t count, bool only_to_read)
{
    TRY(cache->named.assign(queue, hashes, count));
    if (cache->dirty_flags) {
        writeback_list list;
        TRY(start_list(cache, queue, count, cache->tables.data()[table].record_size, &list));
        TRY(launch(queue->stream, count, list_named, cache->sets, table, cache->named.data(), count,
                   list));
        TRY(write_back_list(cache, queue, &list, false));
    }
    if (only_to_read) return STATUS_OK;
    cache->last_loss = cache->clock;
    return launch(queue->stream, count, vacate_named, cache->sets, table, cache->named.data(),
                  count);
}

status cache_take_back(row_cache *cache, work_queue *queue, uint32_t table, const uint64_t *hashes,
                       size_t count, bool only_to_read)
{
    if (only_to_read && !cache->dirty_flags) return STATUS_OK;
    for (size_t first = 0; first < count; first += SLOTS_PER_SCAN)
        TRY(take_back_part(cache, queue, table, hashes + first,
                           (uint32_t)MIN(count - first, (size_t)SLOTS_PER_SCAN), only_to_read));
    return STATUS_OK;
}
