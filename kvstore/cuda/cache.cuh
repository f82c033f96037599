/* The cache of rows in GPU memory. A call resolves its distinct rows in three steps:
 *
 *     cache_probe    finds the hits. Then the caller waits
 *     cache_locate   picks a victim for each miss, and has the host find the misses. May fail
 *     cache_commit   brings the misses in, and counts the uses
 *
 * Only cache_commit changes anything that a user can see. A miss whose whole set is wanted by the
 * same call is an uncached row: it stays in the transfer buffer until the next probe.
 *
 * Dirty victims leave on a stream of their own, and the call does not wait for them. The host takes
 * them in while a later call waits for the GPU, and in any case before it next looks at a row. */
#pragma once

#include "kvstore/cuda/grouping.cuh"
#include "kvstore/cuda/writeback.cuh"

struct missed_row {
    uint32_t group, slot;
};

struct row_cache {
    const host_calls *host;
    void *context; /* for the host's calls */
    uint32_t table_count;
    uint32_t team_size; /* suits the widest row */
    host_array<cached_table> tables;
    device_array<cached_table> device_tables;
    device_array<uint32_t> pools;
    device_block memory;
    cache_view sets;
    uint64_t slot_count;

    counter clock;       /* the stamp of the latest probe's hits; its victims get clock + 1 */
    counter last_loss;   /* no row with a later stamp has left the cache */
    uint8_t dirty_flags; /* every dirty flag that some slot may have set */
    bool holds_rows;     /* false only if the cache is known to be empty */
    bool marked;         /* `rows` is still right, and its cached rows are still marked dirty */

    /* The call under way. */
    group_view groups;
    row_purpose purpose;
    const row_use *uses;
    bool locating;
    uint32_t misses;
    reply_totals replies;
    device_array<char *> rows; /* by group, after cache_commit. Null: no vector */
    device_array<uint32_t> slots, miss_numbers;
    device_array<uint32_t> census; /* see table_starts and table_misses */
    pinned_array<uint32_t> host_census;
    host_array<uint32_t> miss_starts; /* by table */
    device_array<uint32_t> device_miss_starts;
    device_array<missed_row> missed;
    device_array<char> requests;
    pinned_array<char> host_requests;
    device_array<char> arrivals; /* the replies, and then their records */
    pinned_array<char> host_arrivals;
    device_array<char *> new_rows; /* by miss: a row to initialize, or null */

    /* The last victims. */
    writeback victims;
    cudaStream_t outbound;
    cudaEvent_t victims_arrived;
    bool victims_pending; /* the host has not taken them in */
    row_purpose victims_purpose;

    /* Flushing, which may also happen in the middle of cache_locate. */
    writeback flushed;
    device_array<uint64_t> named;
    host_array<sweep_slice> slices;
    device_array<sweep_slice> device_slices;

    /* After the probe's wait: each table's first group, and last the number of groups. */
    const uint32_t *table_starts() const
    {
        return host_census.data();
    }
    const uint32_t *table_misses() const
    {
        return host_census.data() + table_count + 1;
    }
};

/* ---- layout.cu ---- */

/* The caller has set `host`, and each of `table_count` tables' shape and decay. Close the cache
 * even after a failure. */
status cache_open(row_cache *cache, work_queue *queue, double budget, bool is_fraction);
void cache_close(row_cache *cache);

/* Forgets every row, dirty or not. */
status cache_clear(row_cache *cache, work_queue *queue);

/* ---- cache.cu ---- */

/* The segments of `groups` are tables. `uses` is by group. Without `uses`, a key is one use.
 */
status cache_probe(row_cache *cache, work_queue *queue, const grouping *groups, row_purpose purpose,
                   const row_use *uses);
status cache_locate(row_cache *cache, work_queue *queue);

/* FOR_TRAINING, records a use of each hit at *now, unless `now` is null, and fills `has_row` by
 * group. */
status cache_commit(row_cache *cache, work_queue *queue, const moment *now, uint8_t *has_row);

/* Resolves rows FOR_UPDATE without the host, and so with no wait. Misses get no row. */
status cache_resolve_hits(row_cache *cache, work_queue *queue, const grouping *groups);

/* After an update, writes the uncached rows back to the host. */
status cache_return_uncached(row_cache *cache, work_queue *queue);

/* ---- Bringing the host's copies up to date: flush.cu ---- */

/* To send the dirty victims of the `missed` rows to the host, call cache_count_victims, then
 * queue_wait, then cache_send_victims. */
status cache_count_victims(row_cache *cache, work_queue *queue);
status cache_send_victims(row_cache *cache, work_queue *queue);

/* Has the host take in the last victims, if it has not yet. */
status cache_settle(row_cache *cache, work_queue *queue);

/* The calls below take arrays in host memory, and move at most `transfer_bytes` at a time. */

/* Writes back the dirty rows in each table's range. Null ranges are all rows. */
status cache_flush(row_cache *cache, work_queue *queue, const sweep_range *ranges, bool usage_only,
                   size_t transfer_bytes);

/* Writes back all that a sweep of each table's slice will look at. The rows that it may evict
 * leave the cache, except the hits of the call under way. */
status cache_recall(row_cache *cache, work_queue *queue, const sweep_slice *slices,
                    size_t transfer_bytes);

/* Writes back the named rows that are cached. Unless `only_to_read`, they leave the cache. */
status cache_take_back(row_cache *cache, work_queue *queue, uint32_t table, const uint64_t *hashes,
                       size_t count, bool only_to_read, size_t transfer_bytes);
