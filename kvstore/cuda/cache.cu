#include "kvstore/cuda/cache.cuh"

#include "kvstore/cuda/sort.cuh"

/* The call under way, by group. */
struct resolution {
    group_view groups;
    counter now;
    char **rows;
    uint32_t *slots;
    uint32_t *misses_so_far; /* at first 1 for a miss, else 0 */

    __device__ bool missed(uint64_t group) const
    {
        return misses_so_far[group] != (group ? misses_so_far[group - 1] : 0);
    }
};

static resolution resolution_of(const row_cache *cache)
{
    return {cache->groups, cache->clock, cache->rows.data(), cache->slots.data(),
            cache->misses_so_far.data()};
}

KERNEL probe_sets(cache_view cache, resolution call)
{
    uint64_t group = thread_index();
    if (group >= call.groups.keys) return;
    if (group >= call.groups.count()) {
        call.misses_so_far[group] = 0;
        return;
    }
    uint32_t table = call.groups.segments[group];
    uint32_t slot = cache.find(table, call.groups.hashes[group]);
    bool hit = slot != NOT_CACHED;
    if (hit) cache.stamps[slot] = call.now;
    call.slots[group] = slot;
    call.rows[group] = hit ? row_of(cache.tables[table].record(slot)) : nullptr;
    call.misses_so_far[group] = !hit;
}

/* Takes the set's least recently wanted slot that this call does not want. */
static __device__ uint32_t claim_slot(counter *stamps, uint32_t first_slot, counter now,
                                      counter *stamp)
{
    for (;;) {
        uint32_t oldest = NOT_CACHED;
        *stamp = now;
        for (uint32_t slot = first_slot; slot < first_slot + SET_WAYS; slot++) {
            counter seen = *(volatile counter *)&stamps[slot];
            if (seen < *stamp) *stamp = seen, oldest = slot;
        }
        if (oldest == NOT_CACHED || atomicCAS(&stamps[oldest], *stamp, now) == *stamp)
            return oldest;
    }
}

/* A victim stays valid until install_rows overwrites its slot, which may never happen. */
KERNEL choose_victims(cache_view cache, resolution call, writeback_entry *writebacks,
                      cache_tally *tally)
{
    uint64_t group = thread_index();
    if (group == 0) tally->misses = call.misses_so_far[call.groups.keys - 1];
    if (group >= call.groups.count() || !call.missed(group)) return;
    uint32_t index = call.groups.segments[group];
    const cached_table *table = &cache.tables[index];
    if (table->sets == 0) return;

    counter stamp;
    uint32_t first_slot = cache.set_of(index, call.groups.hashes[group]).first_slot;
    uint32_t slot = call.slots[group] = claim_slot(cache.stamps, first_slot, call.now, &stamp);
    if (slot == NOT_CACHED || cache.tags[slot] == 0) return;
    atomicMax(&tally->newest_victim, stamp);
    if (cache.dirty_flags[slot] == 0) return;
    counter offset = atomicAdd(&tally->writeback_bytes, (counter)table->record_size);
    writebacks[atomicAdd(&tally->writebacks, 1U)] = {table->record(slot), offset, slot,
                                                     table->record_size};
}

KERNEL list_misses(resolution call, const row_use *uses, row_request *requests,
                   uint32_t *miss_groups)
{
    uint64_t group = thread_index();
    if (group >= call.groups.count() || !call.missed(group)) return;
    uint32_t miss = call.misses_so_far[group] - 1;
    miss_groups[miss] = (uint32_t)group;
    requests[miss] = {call.groups.hashes[group], uses ? uses[group] : row_use{},
                      call.groups.segments[group], call.slots[group] != NOT_CACHED};
}

/* The replies come first in the buffer, padded to keep the records aligned. */
SHARED_INLINE size_t reply_bytes(uint32_t misses)
{
    return round_up(misses * sizeof(row_reply), 32);
}

KERNEL install_rows(cache_view cache, resolution call, uint32_t team_size, uint32_t misses,
                    const uint32_t *miss_groups, char *arrivals, char **new_rows)
{
    team us(team_size);
    if (us.index >= misses) return;
    row_reply reply = reinterpret_cast<const row_reply *>(arrivals)[us.index];
    uint32_t group = miss_groups[us.index], slot = call.slots[group];
    uint32_t index = call.groups.segments[group];
    const cached_table *table = &cache.tables[index];

    record_header *record =
        reinterpret_cast<record_header *>(arrivals + reply_bytes(misses) + reply.offset);
    bool stays = reply.kind == REPLY_RECORD || reply.kind == REPLY_NEW;
    if (stays) {
        us.copy(table->record(slot), record,
                reply.kind == REPLY_NEW ? (uint32_t)sizeof *record : table->record_size);
        record = table->record(slot);
    }
    if (us.lane != 0) return;
    call.rows[group] = reply.kind == REPLY_NONE ? nullptr : row_of(record);
    new_rows[us.index] = reply.kind == REPLY_NEW ? row_of(record) : nullptr;
    if (stays) cache.tags[slot] = cache.set_of(index, call.groups.hashes[group]).tag;
    if (slot != NOT_CACHED) cache.stamps[slot] = stays ? call.now : 0;
}

/* Counts the uses of the hits. The host has counted those of the misses. */
KERNEL count_hits(cache_view cache, resolution call, const row_use *uses, moment now)
{
    uint64_t group = thread_index();
    if (group >= call.groups.count() || call.missed(group)) return;
    usage_touch(&header_of(call.rows[group])->usage,
                &cache.tables[call.groups.segments[group]].decay, now, (float)uses[group].count,
                uses[group].score);
    cache.dirty_flags[call.slots[group]] |= DIRTY_USAGE;
}

KERNEL mark_updated(cache_view cache, resolution call)
{
    uint64_t group = thread_index();
    if (group >= call.groups.count() || call.slots[group] == NOT_CACHED) return;
    uint32_t slot = call.slots[group];
    if (call.rows[group] == row_of(cache.tables[call.groups.segments[group]].record(slot)))
        cache.dirty_flags[slot] |= DIRTY_VALUES;
}

static status find_hits(row_cache *cache, work_queue *queue, const grouping *groups)
{
    uint32_t keys = groups->keys;
    cache->groups = groups->view();
    cache->clock++;
    cache->misses = cache->uncached = cache->absent = 0;
    TRY(cache->rows.reserve(queue, keys));
    TRY(cache->slots.reserve(queue, keys));
    TRY(cache->misses_so_far.reserve(queue, keys));
    return launch(queue->stream, keys, probe_sets, cache->sets, resolution_of(cache));
}

status cache_probe(row_cache *cache, work_queue *queue, const grouping *groups, row_purpose purpose,
                   const row_use *uses)
{
    uint32_t keys = groups->keys;
    cache->purpose = purpose;
    cache->uses = uses;
    TRY(find_hits(cache, queue, groups));
    TRY(running_sums(queue, &cache->scratch, cache->misses_so_far.data(), keys));
    TRY(cache->writebacks.reserve(queue, keys));
    TRY(queue_fill(queue, cache->tally.data(), 0, sizeof(cache_tally)));
    TRY(launch(queue->stream, keys, choose_victims, cache->sets, resolution_of(cache),
               cache->writebacks.data(), cache->tally.data()));
    TRY(cache->table_starts.read(queue, cache->groups.segment_starts, cache->table_count + 1));
    return cache->host_tally.read(queue, cache->tally.data(), 1);
}

/* Reserves all that cache_commit needs, so that cache_commit cannot run out of memory. */
static status reserve_arrivals(row_cache *cache, work_queue *queue)
{
    size_t bytes = reply_bytes(cache->misses);
    for (uint32_t i = 0; i < cache->misses; i++)
        bytes += cache->tables.data()[cache->host_requests.data()[i].table].record_size;
    TRY(cache->new_rows.reserve(queue, cache->misses));
    TRY(cache->host_arrivals.reserve(bytes));
    return cache->arrivals.reserve(queue, bytes);
}

status cache_locate(row_cache *cache, work_queue *queue)
{
    cache_tally tally = *cache->host_tally.data();
    cache->misses = tally.misses;
    cache->last_loss = MAX(cache->last_loss, tally.newest_victim);
    if (tally.misses == 0) return STATUS_OK;

    TRY(cache->requests.reserve(queue, tally.misses));
    TRY(cache->miss_groups.reserve(queue, tally.misses));
    TRY(cache->host_requests.reserve(tally.misses));
    TRY(launch(queue->stream, cache->groups.keys, list_misses, resolution_of(cache), cache->uses,
               cache->requests.data(), cache->miss_groups.data()));
    TRY(queue_transfer(queue, cache->host_requests.data(), cache->requests.data(),
                       tally.misses * sizeof(row_request), cudaMemcpyDeviceToHost));
    TRY(cache_write_back(cache, queue, 0, tally.writebacks, tally.writeback_bytes, false));
    TRY(reserve_arrivals(cache, queue));
    return cache->host->locate(cache->context, cache->purpose, cache->host_requests.data(),
                               tally.misses);
}

static status bring_in_misses(row_cache *cache, work_queue *queue)
{
    char *staged = cache->host_arrivals.data();
    row_reply *replies = reinterpret_cast<row_reply *>(staged);
    size_t first_record = reply_bytes(cache->misses);
    cache->arrival_bytes =
        first_record + cache->host->check_out(cache->context, replies, staged + first_record);
    for (uint32_t i = 0; i < cache->misses; i++) {
        cache->uncached += replies[i].kind == REPLY_UNCACHED;
        cache->absent += replies[i].kind == REPLY_NONE;
    }
    TRY(queue_transfer(queue, cache->arrivals.data(), staged, cache->arrival_bytes,
                       cudaMemcpyHostToDevice));
    return launch(queue->stream, (uint64_t)cache->misses * cache->team_size, install_rows,
                  cache->sets, resolution_of(cache), cache->team_size, cache->misses,
                  cache->miss_groups.data(), cache->arrivals.data(), cache->new_rows.data());
}

static status note_update(row_cache *cache, work_queue *queue)
{
    cache->dirty_flags |= DIRTY_VALUES;
    return launch(queue->stream, cache->groups.keys, mark_updated, cache->sets,
                  resolution_of(cache));
}

status cache_commit(row_cache *cache, work_queue *queue, moment now)
{
    if (cache->purpose == FOR_TRAINING) {
        cache->dirty_flags |= DIRTY_USAGE;
        TRY(launch(queue->stream, cache->groups.keys, count_hits, cache->sets, resolution_of(cache),
                   cache->uses, now));
    }
    if (cache->misses > 0) TRY(bring_in_misses(cache, queue));
    return cache->purpose == FOR_UPDATE ? note_update(cache, queue) : STATUS_OK;
}

status cache_resolve_hits(row_cache *cache, work_queue *queue, const grouping *groups)
{
    TRY(find_hits(cache, queue, groups));
    return note_update(cache, queue);
}

status cache_return_uncached(row_cache *cache, work_queue *queue)
{
    if (cache->uncached == 0) return STATUS_OK;
    char *staged = cache->host_arrivals.data();
    TRY(queue_transfer(queue, staged, cache->arrivals.data(), cache->arrival_bytes,
                       cudaMemcpyDeviceToHost));
    TRY(queue_wait(queue));

    /* Moves the uncached records together, for one check-in. */
    const row_reply *replies = reinterpret_cast<const row_reply *>(staged);
    char *records = staged + reply_bytes(cache->misses);
    size_t bytes = 0;
    for (uint32_t i = 0; i < cache->misses; i++) {
        if (replies[i].kind != REPLY_UNCACHED) continue;
        size_t size = cache->tables.data()[cache->host_requests.data()[i].table].record_size;
        memmove(records + bytes, records + replies[i].offset, size);
        bytes += size;
    }
    cache->host->check_in(cache->context, records, bytes, false);
    return STATUS_OK;
}
