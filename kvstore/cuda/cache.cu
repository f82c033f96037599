#include "kvstore/cuda/cache.cuh"

static constexpr uint32_t HIT = UINT32_MAX;

/* Room for the samples of many tables. Hits beyond it go unreported. */
enum { MOST_SAMPLED_HITS = 1 << 15 };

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
    return {cache->groups,       cache->clock,
            cache->uses,         cache->found->rows.data(),
            cache->slots.data(), cache->miss_numbers.data()};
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

static status begin_call(row_cache *cache, work_queue *queue, group_view groups, found_rows *found)
{
    cache->groups = groups;
    cache->found = found;
    found->stamp = cache->clock += 2;
    found->all_cached = cache->can_resume = cache->resumed = false;
    cache->misses = 0;
    cache->replies = {};
    TRY(found->rows.reserve(queue, groups.keys));
    TRY(cache->slots.reserve(queue, groups.keys));
    return cache->miss_numbers.reserve(queue, groups.keys);
}

status cache_probe(row_cache *cache, work_queue *queue, group_view groups, row_purpose purpose,
                   const row_use *uses, found_rows *found)
{
    uint32_t tables = cache->table_count, census_size = 2 * tables + 1;
    cache->purpose = purpose;
    cache->uses = uses;
    TRY(begin_call(cache, queue, groups, found));
    TRY(cache->census.reserve(queue, census_size));
    uint32_t *census = cache->census.data();
    TRY(queue_fill(queue, census, 0, census_size * sizeof *census));
    TRY(LAUNCH(probe_sets, queue->stream, MAX(groups.keys, tables + 1), cache->sets,
               resolution_of(cache), census, census + tables + 1));
    cache->census_waits = queue->waits;
    return cache->host_census.read(queue, census, census_size);
}

void cache_resume(row_cache *cache, row_purpose purpose)
{
    cache->purpose = purpose;
    cache->can_resume = false;
    cache->resumed = true;
}

status cache_resolve_hits(row_cache *cache, work_queue *queue, group_view groups, found_rows *found)
{
    TRY(begin_call(cache, queue, groups, found));
    cache->dirty_flags |= DIRTY_VALUES;
    return LAUNCH(probe_for_update, queue->stream, groups.keys, cache->sets, resolution_of(cache));
}

/* ---- Listing the misses ---- */

enum { REQUEST_BYTES = sizeof(uint64_t) + sizeof(uint32_t) + sizeof(float) + sizeof(uint8_t) };

static request_arrays requests_in(char *start, uint32_t count)
{
    uint64_t *hashes = reinterpret_cast<uint64_t *>(start);
    uint32_t *counts = reinterpret_cast<uint32_t *>(hashes + count);
    float *scores = reinterpret_cast<float *>(counts + count);
    return {hashes, counts, scores, reinterpret_cast<uint8_t *>(scores + count)};
}

/* Takes the set's least recently wanted slot that is not locked. */
static __device__ uint32_t claim_slot(counter *stamps, uint32_t first_slot, counter locked_from,
                                      counter now, counter *stamp)
{
    for (;;) {
        uint32_t oldest = NOT_CACHED;
        *stamp = locked_from;
        for (uint32_t slot = first_slot; slot < first_slot + SET_WAYS; slot++) {
            counter seen = *(volatile counter *)&stamps[slot];
            if (seen < *stamp) *stamp = seen, oldest = slot;
        }
        if (oldest == NOT_CACHED || atomicCAS(&stamps[oldest], *stamp, now + 1) == *stamp)
            return oldest;
    }
}

KERNEL list_misses(cache_view cache, resolution call, counter locked_from,
                   const uint32_t *miss_starts, missed_row *missed, request_arrays requests,
                   counter *newest_victim)
{
    uint64_t group = thread_index();
    if (group >= call.groups.count() || call.miss_numbers[group] == HIT) return;
    uint32_t table = call.groups.segments[group], slot = NOT_CACHED;
    uint64_t hash = call.groups.hashes[group];
    counter stamp;
    if (cache.tables[table].sets > 0)
        slot = claim_slot(cache.stamps, cache.set_of(table, hash).first_slot, locked_from, call.now,
                          &stamp);
    if (slot != NOT_CACHED && cache.tags[slot] != 0) atomicMax(newest_victim, stamp);

    uint32_t miss = miss_starts[table] + call.miss_numbers[group];
    row_use use = call.use(group);
    missed[miss] = {(uint32_t)group, slot};
    requests.hashes[miss] = hash;
    requests.counts[miss] = use.count;
    requests.scores[miss] = use.score;
    requests.has_slot[miss] = slot != NOT_CACHED;
}

/* The host's answer: the replies, each table's sector, the origins of a resumed call's misses, and
 * then, on a cache line of the host, the records. */
static size_t reply_bytes(const row_cache *cache)
{
    size_t words = cache->table_count + (cache->resumed ? cache->misses : 0);
    return round_up(cache->misses * sizeof(row_reply) + words * sizeof(uint32_t), 2 * SECTOR_BYTES);
}

static reply_arrays replies_in(const row_cache *cache, char *start)
{
    row_reply *replies = reinterpret_cast<row_reply *>(start);
    return {replies, reinterpret_cast<uint32_t *>(replies + cache->misses),
            start + reply_bytes(cache)};
}

static uint32_t *origins_in(const row_cache *cache, char *start)
{
    return cache->resumed ? replies_in(cache, start).table_sectors + cache->table_count : nullptr;
}

static pinned_array<char> *staging_of(row_cache *cache)
{
    return cache->purpose == FOR_PREFETCH ? &cache->early_arrivals : &cache->host_arrivals;
}

static status read_census(row_cache *cache, work_queue *queue)
{
    if (queue->waits == cache->census_waits) TRY(queue_wait(queue));
    uint32_t tables = cache->table_count;
    TRY(cache->miss_starts.reserve(tables + 1));
    const uint32_t *groups = cache->table_starts(), *misses = groups + tables + 1;
    uint32_t *starts = cache->miss_starts.data();
    starts[0] = 0;
    for (uint32_t t = 0; t < tables; t++) {
        starts[t + 1] = starts[t] + misses[t];
        cache->pools.data()[cache->tables.data()[t].pool].probed += groups[t + 1] - groups[t];
    }
    cache->misses = starts[tables];
    return STATUS_OK;
}

static status ask_for_misses(row_cache *cache, work_queue *queue, counter locked_from)
{
    ASSERT(!cache->victims_pending);
    size_t bytes = (size_t)cache->misses * REQUEST_BYTES;
    TRY(cache->missed.reserve(queue, cache->misses));
    TRY(cache->requests.reserve(queue, bytes));
    TRY(cache->origins.reserve(cache->misses));
    TRY(cache->device_miss_starts.assign(queue, cache->miss_starts.data(), cache->table_count));
    TRY(writeback_reserve(&cache->victims, queue, cache->table_count, cache->misses));
    TRY(writeback_start(&cache->victims, queue));
    TRY(LAUNCH(list_misses, queue->stream, cache->table_starts()[cache->table_count], cache->sets,
               resolution_of(cache), MIN(locked_from, cache->clock),
               cache->device_miss_starts.data(), cache->missed.data(),
               requests_in(cache->requests.data(), cache->misses),
               cache->victims.tally.data() + NEWEST_LOSS));
    TRY(cache->host_requests.read(queue, cache->requests.data(), bytes));
    cache->asked = requests_in(cache->host_requests.data(), cache->misses);
    TRY(cache_choose_victims(cache, queue));
    TRY(queue_wait(queue));
    return cache_send_victims(cache, queue);
}

static status reserve_arrivals(row_cache *cache, work_queue *queue)
{
    size_t bytes = reply_bytes(cache);
    for (uint32_t t = 0; t < cache->table_count; t++)
        bytes += (size_t)cache->table_misses(t) * cache->tables.data()[t].record_size;
    if (bytes / SECTOR_BYTES > UINT32_MAX)
        return FAIL(STATUS_NO_MEMORY, "the rows that one call misses must fit in 128 GiB");
    TRY(cache->new_rows.reserve(queue, cache->misses));
    TRY(staging_of(cache)->reserve(bytes));
    return cache->arrivals.reserve(queue, bytes);
}

static status reserve_hits(row_cache *cache, work_queue *queue)
{
    TRY(cache->hit_count.reserve(queue, 1));
    TRY(cache->host_hit_count.reserve(1));
    return cache->hits.reserve(MOST_SAMPLED_HITS);
}

status cache_list_misses(row_cache *cache, work_queue *queue, counter locked_from, miss_list *list)
{
    *list = {};
    if (!cache->resumed) TRY(read_census(cache, queue));
    if (cache->samples_hits) TRY(reserve_hits(cache, queue));
    if (cache->has_hits)
        list->hits = {cache->hits.data(),
                      MIN(*cache->host_hit_count.data(), (uint32_t)MOST_SAMPLED_HITS),
                      cache->hit_step};
    cache->has_hits = false;
    if (cache->misses == 0) return STATUS_OK;
    TRY(reserve_arrivals(cache, queue));
    if (!cache->resumed) TRY(ask_for_misses(cache, queue, locked_from));
    const request_arrays *asked = &cache->asked;
    list->requests = {cache->purpose, cache->miss_starts.data(),
                      asked->hashes,  asked->counts,
                      asked->scores,  asked->has_slot};
    list->answers = replies_in(cache, staging_of(cache)->data());
    return STATUS_OK;
}

/* ---- Committing ---- */

struct arrivals_view {
    uint32_t count;
    reply_arrays arrays;
    const missed_row *missed;
    const uint32_t *origins; /* null: in the order of `missed` */
    bool are_early;          /* the forward pass will count them as hits */
};

struct arrival {
    missed_row miss;
    reply_kind kind;
    uint32_t table;
    record_header *record; /* in the transfer buffer */

    __device__ arrival(const arrivals_view &all, const group_view &groups, uint64_t i)
    {
        row_reply reply = all.arrays.replies[i];
        miss = all.missed[all.origins ? all.origins[i] : i];
        kind = reply.kind;
        table = groups.segments[miss.group];
        uint64_t sector = all.arrays.table_sectors[table] + reply.sector;
        record = reinterpret_cast<record_header *>(all.arrays.records + sector * SECTOR_BYTES);
    }

    __device__ bool stays() const
    {
        return kind == REPLY_RECORD || kind == REPLY_NEW;
    }
};

static __device__ void enter_row(const cache_view &cache, const resolution &call, arrival row,
                                 bool is_early, char **new_row)
{
    uint32_t group = row.miss.group, slot = row.miss.slot;
    const cached_table *table = &cache.tables[row.table];
    char *address = row_of(row.stays() ? table->record(slot) : row.record);
    call.rows[group] = row.kind == REPLY_NONE ? nullptr : address;
    *new_row = row.kind == REPLY_NEW ? address : nullptr;
    pool_counts *counts = &cache.counts[table->pool];
    if (slot == NOT_CACHED && row.kind != REPLY_NONE) atomicAdd(&counts->displaced, 1U);
    if (slot != NOT_CACHED) cache.stamps[slot] = row.stays() ? call.now : 0;
    if (!row.stays()) return;
    atomicAdd(cache.tags[slot] ? &counts->displaced : &counts->rows, 1U);
    cache.tags[slot] = cache.set_of(row.table, call.groups.hashes[group]).tag;
    call.slots[group] = slot;
    if (is_early) call.miss_numbers[group] = HIT;
}

/* A team copies each row's record, and one thread does the rest. */
KERNEL install_rows(cache_view cache, resolution call, uint32_t team_size, arrivals_view arrivals,
                    char **new_rows)
{
    uint64_t i = thread_index();
    if (i < arrivals.count)
        enter_row(cache, call, arrival(arrivals, call.groups, i), arrivals.are_early, &new_rows[i]);
    team us(team_size);
    if (us.index >= arrivals.count) return;
    arrival row(arrivals, call.groups, us.index);
    const cached_table *table = &cache.tables[row.table];
    if (row.stays())
        us.copy(table->record(row.miss.slot), row.record,
                row.kind == REPLY_NEW ? (uint32_t)sizeof(record_header) : table->record_size);
}

struct hit_log {
    uint32_t *count;
    record_header *rows; /* pinned */
};

/* Marks the rows that an update is to change. With `touches`, also counts the hits' uses. The host
 * has already counted the misses' uses. */
KERNEL mark_used(cache_view cache, resolution call, bool touches, moment now, uint8_t *has_row,
                 hit_log log)
{
    uint64_t group = thread_index();
    if (group >= call.groups.count()) return;
    if (has_row) has_row[group] = call.rows[group] != nullptr;
    if (call.slots[group] == NOT_CACHED) return;
    touches &= call.miss_numbers[group] == HIT;
    cache.dirty_flags[call.slots[group]] |=
        touches ? DIRTY_USAGE | DIRTY_VALUES : (int)DIRTY_VALUES;
    if (!touches) return;
    const cached_table *table = &cache.tables[call.groups.segments[group]];
    record_header *header = header_of(call.rows[group]);
    if (log.count && (uint32_t)header->hash < table->sampled_below) {
        uint32_t place = atomicAdd(log.count, 1U);
        if (place < MOST_SAMPLED_HITS) log.rows[place] = *header;
    }
    row_use use = call.use(group);
    usage_touch(&header->usage, &table->decay, now, (float)use.count, use.score);
}

static size_t arrival_bytes(const row_cache *cache)
{
    return reply_bytes(cache) + cache->replies.bytes;
}

static status bring_in_misses(row_cache *cache, work_queue *queue)
{
    char *staged = staging_of(cache)->data(), *arrived = cache->arrivals.data();
    cache->holds_rows = true;
    if (cache->resumed)
        memcpy(origins_in(cache, staged), cache->origins.data(), cache->misses * sizeof(uint32_t));
    TRY(profiled("copy misses to the GPU", queue->stream,
                 [&] { return queue_send(queue, arrived, staged, arrival_bytes(cache)); }));
    arrivals_view arrivals = {cache->misses, replies_in(cache, arrived), cache->missed.data(),
                              origins_in(cache, arrived), cache->purpose == FOR_PREFETCH};
    TRY(LAUNCH(install_rows, queue->stream, (uint64_t)cache->misses * cache->team_size, cache->sets,
               resolution_of(cache), cache->team_size, arrivals, cache->new_rows.data()));
    return cache_report_counts(cache, queue);
}

/* Keeps the requests that a prefetch got no row for. Returns whether each has a slot: one that has
 * none may get one later, when fewer are locked. */
static bool keep_unanswered(row_cache *cache)
{
    const row_reply *replies = replies_in(cache, cache->early_arrivals.data()).replies;
    const request_arrays *asked = &cache->asked;
    uint32_t *starts = cache->miss_starts.data(), kept = 0;
    bool have_slots = true;
    for (uint32_t table = 0, i = 0; table < cache->table_count; starts[++table] = kept)
        for (; i < starts[table + 1]; i++) {
            if (replies[i].kind != REPLY_NONE) continue;
            have_slots &= asked->has_slot[i] != 0;
            asked->hashes[kept] = asked->hashes[i];
            asked->counts[kept] = asked->counts[i];
            asked->scores[kept] = asked->scores[i];
            asked->has_slot[kept] = asked->has_slot[i];
            cache->origins.data()[kept++] = i;
        }
    cache->misses = kept;
    return have_slots;
}

static status mark_rows(row_cache *cache, work_queue *queue, const moment *now, uint8_t *has_row)
{
    cache->dirty_flags |= now ? DIRTY_USAGE | DIRTY_VALUES : (int)DIRTY_VALUES;
    cache->found->flushes = cache->flushes;
    cache->found->all_cached = cache->replies.uncached == 0;
    hit_log log = {};
    if (now && cache->samples_hits) log = {cache->hit_count.data(), cache->hits.data()};
    if (log.count) TRY(queue_fill(queue, log.count, 0, sizeof *log.count));
    TRY(LAUNCH(mark_used, queue->stream, cache->table_starts()[cache->table_count], cache->sets,
               resolution_of(cache), now != nullptr, now ? *now : moment{}, has_row, log));
    if (!log.count) return STATUS_OK;
    cache->has_hits = true;
    cache->hit_step = now->step;
    return cache->host_hit_count.read(queue, log.count, 1);
}

status cache_commit(row_cache *cache, work_queue *queue, reply_totals replies, const moment *now,
                    uint8_t *has_row)
{
    cache->replies = replies;
    if (cache->misses > 0) TRY(bring_in_misses(cache, queue));
    if (cache->purpose == FOR_PREFETCH)
        cache->can_resume = cache->misses == 0 || keep_unanswered(cache);
    if (cache->purpose != FOR_TRAINING && cache->purpose != FOR_UPDATE) return STATUS_OK;
    return mark_rows(cache, queue, now, has_row);
}

status cache_return_uncached(row_cache *cache, work_queue *queue, returned_rows *rows)
{
    *rows = {};
    if (cache->replies.uncached == 0) return STATUS_OK;
    char *staged = cache->host_arrivals.data();
    TRY(queue_read(queue, staged, cache->arrivals.data(), arrival_bytes(cache)));
    TRY(queue_wait(queue));

    /* All records go back to the host. Cached rows' records are unchanged, so returning them does
     * no harm. The requests' arrays and the spans of flushes are idle, and are reused. */
    reply_arrays returned = replies_in(cache, staged);
    record_span *spans = cache->flushed.spans.data();
    const uint32_t *starts = cache->miss_starts.data();
    uint32_t count = 0;
    for (uint32_t table = 0; table < cache->table_count; table++) {
        spans[table] = {(uint64_t)returned.table_sectors[table] * SECTOR_BYTES, count, 0, table,
                        cache->tables.data()[table].record_size};
        for (uint32_t i = starts[table]; i < starts[table + 1]; i++)
            if (returned.replies[i].kind != REPLY_NONE)
                cache->asked.hashes[count++] = cache->asked.hashes[i];
        spans[table].count = count - spans[table].first;
    }
    *rows = {spans,
             cache->table_count,
             count,
             cache->asked.hashes,
             returned.records,
             cache->asked.counts,
             false};
    return STATUS_OK;
}
