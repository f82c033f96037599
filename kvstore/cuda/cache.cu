#include "kvstore/cuda/cache.cuh"

static constexpr uint32_t HIT = UINT32_MAX;

/* The call under way, by group. */
struct resolution {
    group_view groups;
    counter now;
    const row_use *uses;
    char **rows;
    uint32_t *slots;
    uint32_t *miss_numbers; /* among its table's misses, in no fixed order; or HIT */

    __device__ row_use use(uint64_t group) const
    {
        return uses ? uses[group] : row_use{groups.starts[group + 1] - groups.starts[group], 0};
    }
};

static resolution resolution_of(const row_cache *cache)
{
    return {cache->groups,      cache->clock,        cache->uses,
            cache->rows.data(), cache->slots.data(), cache->miss_numbers.data()};
}

/* ---- Probing ---- */

static __device__ uint32_t probe_group(const cache_view &cache, const resolution &call,
                                       uint64_t group)
{
    uint32_t table = call.groups.segments[group];
    uint32_t slot = call.slots[group] = cache.find(table, call.groups.hashes[group]);
    if (slot != NOT_CACHED) cache.stamps[slot] = call.now;
    call.rows[group] = slot != NOT_CACHED ? row_of(cache.tables[table].record(slot)) : nullptr;
    return slot;
}

KERNEL probe_sets(cache_view cache, resolution call, uint32_t *table_starts, uint32_t *table_misses)
{
    uint64_t i = thread_index();
    if (i <= call.groups.segment_count) table_starts[i] = call.groups.segment_starts[i];
    if (i >= call.groups.count()) return;
    call.miss_numbers[i] = probe_group(cache, call, i) != NOT_CACHED
                               ? HIT
                               : atomicAdd(&table_misses[call.groups.segments[i]], 1U);
}

KERNEL probe_for_update(cache_view cache, resolution call)
{
    if (thread_index() >= call.groups.count()) return;
    uint32_t slot = probe_group(cache, call, thread_index());
    if (slot != NOT_CACHED) cache.dirty_flags[slot] |= DIRTY_VALUES;
}

static status begin_call(row_cache *cache, work_queue *queue, const grouping *groups)
{
    cache->groups = groups->view();
    cache->clock += 2;
    cache->marked = false;
    cache->misses = 0;
    cache->replies = {};
    TRY(cache->rows.reserve(queue, groups->keys));
    TRY(cache->slots.reserve(queue, groups->keys));
    return cache->miss_numbers.reserve(queue, groups->keys);
}

status cache_probe(row_cache *cache, work_queue *queue, const grouping *groups, row_purpose purpose,
                   const row_use *uses)
{
    uint32_t tables = cache->table_count, census_size = 2 * tables + 1;
    cache->purpose = purpose;
    cache->uses = uses;
    TRY(begin_call(cache, queue, groups));
    TRY(cache->census.reserve(queue, census_size));
    uint32_t *census = cache->census.data();
    TRY(queue_fill(queue, census, 0, census_size * sizeof *census));
    TRY(LAUNCH(probe_sets, queue->stream, MAX(groups->keys, tables + 1), cache->sets,
               resolution_of(cache), census, census + tables + 1));
    TRY(cache->host_census.read(queue, census, census_size));
    /* A call with the same purpose as the last that missed will likely miss too. So take in the
     * pending victims now, while the host is idle and the GPU finishes the previous step. */
    return purpose == cache->victims_purpose ? cache_settle(cache, queue) : STATUS_OK;
}

status cache_resolve_hits(row_cache *cache, work_queue *queue, const grouping *groups)
{
    TRY(begin_call(cache, queue, groups));
    cache->dirty_flags |= DIRTY_VALUES;
    return LAUNCH(probe_for_update, queue->stream, groups->keys, cache->sets, resolution_of(cache));
}

/* ---- Locating ---- */

/* The arrays of row_requests, end to end in one buffer. */
struct request_arrays {
    uint64_t *hashes;
    uint32_t *counts;
    float *scores;
    uint8_t *has_slot;

    static constexpr size_t BYTES_EACH = sizeof *hashes + sizeof *counts + sizeof *scores + 1;

    request_arrays(char *start, uint32_t count)
        : hashes(reinterpret_cast<uint64_t *>(start)),
          counts(reinterpret_cast<uint32_t *>(hashes + count)),
          scores(reinterpret_cast<float *>(counts + count)),
          has_slot(reinterpret_cast<uint8_t *>(scores + count))
    {
    }
};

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
        if (oldest == NOT_CACHED || atomicCAS(&stamps[oldest], *stamp, now + 1) == *stamp)
            return oldest;
    }
}

KERNEL list_misses(cache_view cache, resolution call, const uint32_t *miss_starts,
                   missed_row *missed, request_arrays requests, counter *newest_victim)
{
    uint64_t group = thread_index();
    if (group >= call.groups.count() || call.miss_numbers[group] == HIT) return;
    uint32_t table = call.groups.segments[group], slot = NOT_CACHED;
    uint64_t hash = call.groups.hashes[group];
    counter stamp;
    if (cache.tables[table].sets > 0)
        slot = claim_slot(cache.stamps, cache.set_of(table, hash).first_slot, call.now, &stamp);
    if (slot != NOT_CACHED && cache.tags[slot] != 0) atomicMax(newest_victim, stamp);

    uint32_t miss = miss_starts[table] + call.miss_numbers[group];
    row_use use = call.use(group);
    missed[miss] = {(uint32_t)group, slot};
    requests.hashes[miss] = hash;
    requests.counts[miss] = use.count;
    requests.scores[miss] = use.score;
    requests.has_slot[miss] = slot != NOT_CACHED;
}

/* The arrays of the host's answer lie end to end, with the records on a cache line of the host. */
static size_t reply_bytes(const row_cache *cache)
{
    return round_up(cache->misses * sizeof(row_reply) + cache->table_count * sizeof(uint32_t),
                    2 * SECTOR_BYTES);
}

static reply_arrays replies_in(const row_cache *cache, char *start)
{
    row_reply *replies = reinterpret_cast<row_reply *>(start);
    return {replies, reinterpret_cast<uint32_t *>(replies + cache->misses),
            start + reply_bytes(cache)};
}

static status count_misses(row_cache *cache)
{
    TRY(cache->miss_starts.reserve(cache->table_count + 1));
    uint32_t *starts = cache->miss_starts.data();
    starts[0] = 0;
    for (uint32_t i = 0; i < cache->table_count; i++)
        starts[i + 1] = starts[i] + cache->table_misses()[i];
    cache->misses = starts[cache->table_count];
    return STATUS_OK;
}

/* Reserves all that cache_commit needs too, so that cache_commit cannot run out of memory. */
static status reserve_for_misses(row_cache *cache, work_queue *queue)
{
    size_t bytes = reply_bytes(cache);
    for (uint32_t i = 0; i < cache->table_count; i++)
        bytes += (size_t)cache->table_misses()[i] * cache->tables.data()[i].record_size;
    if (bytes / SECTOR_BYTES > UINT32_MAX)
        return FAIL(STATUS_NO_MEMORY, "the rows that one call misses must fit in 128 GiB");
    TRY(cache->missed.reserve(queue, cache->misses));
    TRY(cache->requests.reserve(queue, cache->misses * request_arrays::BYTES_EACH));
    TRY(cache->new_rows.reserve(queue, cache->misses));
    TRY(cache->host_arrivals.reserve(bytes));
    return cache->arrivals.reserve(queue, bytes);
}

status cache_locate(row_cache *cache, work_queue *queue)
{
    TRY(count_misses(cache));
    if (cache->misses == 0) return STATUS_OK;
    TRY(cache_settle(cache, queue));
    TRY(reserve_for_misses(cache, queue));
    TRY(cache->device_miss_starts.assign(queue, cache->miss_starts.data(), cache->table_count));
    TRY(writeback_start(&cache->victims, queue, cache->table_count));
    TRY(LAUNCH(list_misses, queue->stream, cache->table_starts()[cache->table_count], cache->sets,
               resolution_of(cache), cache->device_miss_starts.data(), cache->missed.data(),
               request_arrays(cache->requests.data(), cache->misses), cache->victims.tally.data()));
    TRY(cache->host_requests.read(queue, cache->requests.data(),
                                  cache->misses * request_arrays::BYTES_EACH));
    TRY(cache_count_victims(cache, queue));
    TRY(queue_wait(queue));
    TRY(cache_send_victims(cache, queue));

    request_arrays arrays(cache->host_requests.data(), cache->misses);
    row_requests requests = {cache->purpose, cache->miss_starts.data(),
                             arrays.hashes,  arrays.counts,
                             arrays.scores,  arrays.has_slot};
    cache->locating = true;
    status result = profiled("host: locate", queue->stream,
                             [&] { return cache->host->locate(cache->context, &requests); });
    cache->locating = false;
    return result;
}

/* ---- Committing ---- */

KERNEL install_rows(cache_view cache, resolution call, uint32_t team_size, uint32_t misses,
                    const missed_row *missed, reply_arrays arrivals, char **new_rows)
{
    team us(team_size);
    if (us.index >= misses) return;
    row_reply reply = arrivals.replies[us.index];
    uint32_t group = missed[us.index].group, slot = missed[us.index].slot;
    uint32_t index = call.groups.segments[group];
    const cached_table *table = &cache.tables[index];

    uint64_t sector = arrivals.table_sectors[index] + reply.sector;
    record_header *record =
        reinterpret_cast<record_header *>(arrivals.records + sector * SECTOR_BYTES);
    bool stays = reply.kind == REPLY_RECORD || reply.kind == REPLY_NEW;
    if (stays) {
        us.copy(table->record(slot), record,
                reply.kind == REPLY_NEW ? (uint32_t)sizeof *record : table->record_size);
        record = table->record(slot);
    }
    if (us.lane != 0) return;
    call.rows[group] = reply.kind == REPLY_NONE ? nullptr : row_of(record);
    new_rows[us.index] = reply.kind == REPLY_NEW ? row_of(record) : nullptr;
    if (slot != NOT_CACHED) cache.stamps[slot] = stays ? call.now : 0;
    if (!stays) return;
    cache.tags[slot] = cache.set_of(index, call.groups.hashes[group]).tag;
    call.slots[group] = slot;
}

/* Marks the rows that an update is to change. With `touches`, also counts the hits' uses. The host
 * has already counted the misses' uses. */
KERNEL mark_used(cache_view cache, resolution call, bool touches, moment now, uint8_t *has_row)
{
    uint64_t group = thread_index();
    if (group >= call.groups.count()) return;
    if (has_row) has_row[group] = call.rows[group] != nullptr;
    if (call.slots[group] == NOT_CACHED) return;
    touches &= call.miss_numbers[group] == HIT;
    cache.dirty_flags[call.slots[group]] |=
        touches ? DIRTY_USAGE | DIRTY_VALUES : (int)DIRTY_VALUES;
    if (!touches) return;
    row_use use = call.use(group);
    usage_touch(&header_of(call.rows[group])->usage,
                &cache.tables[call.groups.segments[group]].decay, now, (float)use.count, use.score);
}

static size_t arrival_bytes(const row_cache *cache)
{
    return reply_bytes(cache) + cache->replies.bytes;
}

static status bring_in_misses(row_cache *cache, work_queue *queue)
{
    char *staged = cache->host_arrivals.data();
    cache->holds_rows = true;
    cache->replies = profiled("host: check out", queue->stream, [&] {
        return cache->host->check_out(cache->context, replies_in(cache, staged));
    });
    TRY(profiled("copy misses to the GPU", queue->stream, [&] {
        return queue_send(queue, cache->arrivals.data(), staged, arrival_bytes(cache));
    }));
    return LAUNCH(install_rows, queue->stream, (uint64_t)cache->misses * cache->team_size,
                  cache->sets, resolution_of(cache), cache->team_size, cache->misses,
                  cache->missed.data(), replies_in(cache, cache->arrivals.data()),
                  cache->new_rows.data());
}

status cache_commit(row_cache *cache, work_queue *queue, const moment *now, uint8_t *has_row)
{
    if (cache->misses > 0) TRY(bring_in_misses(cache, queue));
    if (cache->purpose != FOR_TRAINING && cache->purpose != FOR_UPDATE) return STATUS_OK;
    cache->dirty_flags |= now ? DIRTY_USAGE | DIRTY_VALUES : (int)DIRTY_VALUES;
    cache->marked = true;
    return LAUNCH(mark_used, queue->stream, cache->table_starts()[cache->table_count], cache->sets,
                  resolution_of(cache), now != nullptr, now ? *now : moment{}, has_row);
}

status cache_return_uncached(row_cache *cache, work_queue *queue)
{
    if (cache->replies.uncached == 0) return STATUS_OK;
    char *staged = cache->host_arrivals.data();
    TRY(queue_read(queue, staged, cache->arrivals.data(), arrival_bytes(cache)));
    TRY(queue_wait(queue));

    /* All records go back to the host. Cached rows' records are unchanged, so returning them does
     * no harm. The requests' arrays are no longer needed, and are reused. */
    reply_arrays returned = replies_in(cache, staged);
    request_arrays room(cache->host_requests.data(), cache->misses);
    const uint32_t *starts = cache->miss_starts.data();
    for (uint32_t table = 0; table < cache->table_count; table++) {
        const char *records =
            returned.records + (size_t)returned.table_sectors[table] * SECTOR_BYTES;
        record_span span = {0, 0, 0, table, cache->tables.data()[table].record_size};
        for (uint32_t i = starts[table]; i < starts[table + 1]; i++)
            span.count += returned.replies[i].kind != REPLY_NONE;
        for (size_t i = 0; i < span.count; i++)
            room.hashes[i] =
                reinterpret_cast<const record_header *>(records + i * span.record_bytes)->hash;
        returned_rows rows = {&span, 1, span.count, room.hashes, records, room.counts, false};
        cache->host->check_in(cache->context, &rows);
    }
    return STATUS_OK;
}
