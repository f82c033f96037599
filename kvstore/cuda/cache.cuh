/* The cache of rows in GPU memory. A call resolves its distinct rows in three steps:
 *
 *     cache_probe    finds the hits, and picks a victim for each miss. Then the caller waits
 *     cache_locate   writes dirty victims back, and has the host find the misses. May fail
 *     cache_commit   brings the misses in, and counts the uses
 *
 * Only cache_commit changes anything that a user can see. A miss whose whole set is wanted by the
 * same call is an uncached row: it stays in the transfer buffer until the next probe. */
#pragma once

#include "kvstore/cuda/grouping.cuh"
#include "kvstore/cuda/sets.cuh"
#include "kvstore/row/sweep_range.h"

/* A record on its way to the host. */
struct writeback_entry {
    const record_header *record;
    uint64_t offset;
    uint32_t slot, bytes;
};

struct cache_tally {
    uint32_t misses, writebacks;
    counter writeback_bytes;
    counter newest_victim; /* the latest stamp among the victims */
};

struct row_cache {
    const host_calls *host;
    void *context; /* for the host's calls */
    uint32_t table_count;
    uint32_t team_size; /* suits the widest row */
    host_array<cached_table> tables;
    device_array<cached_table> device_tables;
    device_block memory;
    cache_view sets;
    uint64_t slot_count;

    counter clock;       /* the stamp of the latest probe */
    counter last_loss;   /* no row with a later stamp has left */
    uint8_t dirty_flags; /* every dirty flag that some slot may have set */

    /* The call under way. */
    group_view groups;
    row_purpose purpose;
    const row_use *uses;
    uint32_t misses, uncached, absent;
    device_array<char *> rows; /* by group, after cache_commit. Null: no vector */
    device_array<uint32_t> slots, misses_so_far, miss_groups;
    device_array<row_request> requests;
    device_array<char> arrivals;   /* the replies, and then their records */
    device_array<char *> new_rows; /* by miss: a row to initialize, or null */
    size_t arrival_bytes;
    pinned_array<row_request> host_requests;
    pinned_array<char> host_arrivals;
    pinned_array<uint32_t> table_starts; /* the first group of each table */
    device_block scratch;

    /* Write-back, which may also happen in the middle of cache_locate. */
    device_array<cache_tally> tally;
    pinned_array<cache_tally> host_tally;
    device_array<writeback_entry> writebacks;
    device_array<char> writeback_records;
    pinned_array<char> host_writeback_records;
    device_array<uint64_t> named;
    device_array<sweep_range> ranges;
};

/* The caller has set `host`, and each of `table_count` tables' shape and decay. */
status cache_open(row_cache *cache, work_queue *queue, double budget, bool is_fraction);

/* The segments of `groups` are tables. `uses` is by group, FOR_TRAINING. */
status cache_probe(row_cache *cache, work_queue *queue, const grouping *groups, row_purpose purpose,
                   const row_use *uses);
status cache_locate(row_cache *cache, work_queue *queue);
status cache_commit(row_cache *cache, work_queue *queue, moment now);

/* Resolves rows FOR_UPDATE without the host, and so with no wait. Misses get no row. */
status cache_resolve_hits(row_cache *cache, work_queue *queue, const grouping *groups);

/* After an update, writes the uncached rows back to the host. */
status cache_return_uncached(row_cache *cache, work_queue *queue);

/* ---- Bringing the host's copies up to date: flush.cu ---- */

/* Writes back the dirty rows in each table's sweep range. `ranges` is host memory; null is all. */
status cache_flush(row_cache *cache, work_queue *queue, const sweep_range *ranges, bool usage_only);

/* Writes back the named rows that are cached. Unless `only_to_read`, they leave the cache.
 * `hashes` is host memory. */
status cache_take_back(row_cache *cache, work_queue *queue, uint32_t table, const uint64_t *hashes,
                       size_t count, bool only_to_read);

/* Forgets every row, dirty or not. */
status cache_clear(row_cache *cache, work_queue *queue);

/* Checks in `count` writeback entries from `first` on, whose records take `bytes`. Waits. */
status cache_write_back(row_cache *cache, work_queue *queue, uint32_t first, uint32_t count,
                        size_t bytes, bool usage_only);
