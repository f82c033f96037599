/* The cache of rows in GPU memory. A call resolves its distinct rows in three steps:
 *
 *     cache_probe        finds the hits
 *     cache_list_misses  waits, picks a victim for each miss, and lists the misses for the host
 *     cache_commit       brings the host's answers in, and counts the uses
 *
 * Only cache_commit changes anything that a user can see. A miss whose whole set is wanted by the
 * same call is an uncached row: it stays in the transfer buffer until the next probe.
 *
 * A prefetch takes those steps too, and leaves the misses that the host had no row for. Until any
 * other call uses the cache, cache_resume lets its forward pass go on from there, with no wait.
 *
 * Every cached row is also in host memory, where it may be stale. Dirty victims leave on a stream
 * of their own, and the call does not wait for them. The host must take them, through
 * cache_take_victims, before it next looks at a row or has the misses listed. */
#pragma once

#include "kvstore/cuda/grouping.cuh"
#include "kvstore/cuda/writeback.cuh"

struct missed_row {
    uint32_t group, slot;
};

/* The arrays of row_requests, end to end in one buffer. */
struct request_arrays {
    uint64_t *hashes;
    uint32_t *counts;
    float *scores;
    uint8_t *has_slot;
};

/* Where a call found its rows. A batch keeps this for its update. */
struct found_rows {
    device_array<char *> rows; /* by group, after cache_commit. Null: no vector */
    counter stamp;             /* that its slots got */
    counter flushes;           /* the cache's, when the rows were marked dirty */
    bool all_cached;
};

/* The tables of one record size. See layout.cu. */
struct pool_state {
    uint32_t record_size, sets, planned_sets;
    double demand; /* in bytes */
    /* Since the demand was last reviewed. */
    uint64_t probed;
    uint32_t displaced_before;
};

struct row_cache {
    uint32_t table_count;
    uint32_t team_size; /* suits the widest row */
    host_array<cached_table> tables;
    device_array<cached_table> device_tables;
    host_array<pool_state> pools;
    device_array<uint32_t> first_tables; /* by pool */
    device_array<pool_counts> counts;
    pinned_array<pool_counts> host_counts; /* as of the last change that the GPU has finished */
    device_block memory;
    cache_view sets;
    uint64_t slot_count;

    counter clock;       /* the stamp of the latest probe's hits; its victims get clock + 1 */
    counter last_loss;   /* no row with a later stamp has left the cache */
    counter flushes;     /* times that cached rows were marked clean */
    uint8_t dirty_flags; /* every dirty flag that some slot may have set */
    bool holds_rows;     /* false only if the cache is known to be empty */

    /* The call under way. */
    group_view groups;
    row_purpose purpose;
    const row_use *uses;
    found_rows *found;
    uint32_t misses;
    reply_totals replies;
    device_array<uint32_t> slots, miss_numbers; /* by group */
    device_array<uint32_t> census;              /* see table_starts and table_misses */
    pinned_array<uint32_t> host_census;
    counter census_waits;             /* the queue's `waits` when the census was asked for */
    host_array<uint32_t> miss_starts; /* by table */
    device_array<uint32_t> device_miss_starts;
    device_array<missed_row> missed;
    device_array<char> requests;
    pinned_array<char> host_requests;
    request_arrays asked;          /* in host_requests */
    device_array<char> arrivals;   /* the replies, and then their records */
    device_array<char *> new_rows; /* by miss: a row to initialize, or null */

    /* A prefetch has its own, as its copy may still be running when the forward pass is answered.
     */
    pinned_array<char> host_arrivals, early_arrivals;
    bool can_resume, resumed;
    host_array<uint32_t> origins; /* by miss that a prefetch has left: its place in `missed` */

    /* See sampled_hits. */
    bool samples_hits, has_hits;
    uint32_t hit_step;
    device_array<uint32_t> hit_count;
    pinned_array<uint32_t> host_hit_count;
    pinned_array<record_header> hits;

    /* The last victims. */
    writeback victims;
    cudaStream_t outbound;
    cudaEvent_t victims_arrived;
    bool victims_pending; /* the host has not taken them */

    /* Writing back, which may also happen while the host finds a call's misses. All of its GPU
     * memory is reserved at open. */
    writeback flushed;
    size_t names_done;
    host_array<sweep_slice> slices;
    device_array<sweep_slice> device_slices;

    /* Once the misses are listed: each table's first group, and last the number of groups. */
    const uint32_t *table_starts() const
    {
        return host_census.data();
    }
    uint32_t table_misses(uint32_t table) const
    {
        return miss_starts.data()[table + 1] - miss_starts.data()[table];
    }
};

/* ---- layout.cu ---- */

/* The caller has set each of `table_count` tables' shape and decay. `expected_rows` is by table,
 * and 0 where that is unknown. Close the cache even after a failure. */
status cache_open(row_cache *cache, work_queue *queue, double budget, bool is_fraction,
                  const uint64_t *expected_rows);
void cache_close(row_cache *cache);

/* Forgets every row, dirty or not, and divides the memory as planned. */
status cache_clear(row_cache *cache, work_queue *queue);

/* Returns whether it has planned a division of the memory that is worth a flush and a clear. */
bool cache_plan_division(row_cache *cache);

/* Has the GPU report the pools' counts, after work that has changed them. */
status cache_report_counts(row_cache *cache, work_queue *queue);
uint64_t cache_used_bytes(const row_cache *cache);

/* ---- cache.cu ---- */

/* The segments of `groups` are tables. `uses` is by group. Without `uses`, a key is one use. */
status cache_probe(row_cache *cache, work_queue *queue, group_view groups, row_purpose purpose,
                   const row_use *uses, found_rows *found);

/* Takes the place of cache_probe, if cache_can_resume. */
void cache_resume(row_cache *cache, row_purpose purpose);

static inline bool cache_can_resume(const row_cache *cache, const found_rows *found)
{
    return cache->can_resume && cache->found == found;
}

/* No slot with a stamp from `locked_from` on is a victim. After this call, cache_commit cannot run
 * out of memory. */
status cache_list_misses(row_cache *cache, work_queue *queue, counter locked_from, miss_list *list);

/* FOR_TRAINING, records a use of each hit at *now, unless `now` is null, and fills `has_row` by
 * group. */
status cache_commit(row_cache *cache, work_queue *queue, reply_totals replies, const moment *now,
                    uint8_t *has_row);

/* Whether all the rows are still cached; and whether they are also still marked dirty. */
static inline bool cache_has_all(const row_cache *cache, const found_rows *found)
{
    return found->all_cached && found->stamp > cache->last_loss;
}

static inline bool cache_has_all_dirty(const row_cache *cache, const found_rows *found)
{
    return cache_has_all(cache, found) && found->flushes == cache->flushes;
}

/* Resolves rows for an update without the host, and so with no wait. Misses get no row. */
status cache_resolve_hits(row_cache *cache, work_queue *queue, group_view groups,
                          found_rows *found);

/* After an update, gives the uncached rows for the host to take in. */
status cache_return_uncached(row_cache *cache, work_queue *queue, returned_rows *rows);

/* ---- Bringing the host's copies up to date: flush.cu ---- */

status cache_reserve_flushes(row_cache *cache, work_queue *queue);

/* To send the dirty victims of the `missed` rows to the host, call cache_choose_victims, then
 * queue_wait, then cache_send_victims. */
status cache_choose_victims(row_cache *cache, work_queue *queue);
status cache_send_victims(row_cache *cache, work_queue *queue);

/* Gives the last victims, if the host has not had them yet. */
status cache_take_victims(row_cache *cache, work_queue *queue, returned_rows *rows);

/* Gives the request's rows, at most `most_bytes` of them at a time. Zero *rows, and then call this
 * until it gives none. With `spares_call`, the hits of the call under way stay cached. */
status cache_write_back(row_cache *cache, work_queue *queue, const upper_request *request,
                        bool spares_call, size_t most_bytes, returned_rows *rows);
