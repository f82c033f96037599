/* The shard: all of one rank's rows, in memory and on disk. It alone knows whether a row is dirty,
 * pinned or admitted. A training call takes each table's rows through these steps:
 *
 *     find, fetch      change nothing, and may fail
 *     pin, reserve     keep the rows in memory and make room; may fail
 *     commit           inserts, admits and counts; cannot fail
 *     mark written     comes before a kernel updates the rows
 *     unpin
 *
 * Calls that only read may run side by side, and so may commits to different tables. A trainer's
 * shard owns its disk tier. A reader's shard is a cache over a checkpoint. */
#pragma once

#include "kvstore/base/alloc.h"
#include "kvstore/disk/settings.h"
#include "kvstore/row/hash.h"
#include "kvstore/row/upper_request.h"

typedef struct row_shard row_shard;

/* ---- Creating and measuring: table.c ---- */

/* `owned` has the hashes that may be stored here. Destroy the shard even after a failure. */
status shard_create(uint32_t table_count, uint32_t ranks, hash_range owned, row_shard **created);
status shard_define_table(row_shard *shard, uint32_t table, const row_shape *shape,
                          decay_rule decay, uint32_t admit_after);

/* The cache above the shard, in a GPU. Before rows may be removed, it pins those of open batches.
 */
typedef status upper_cache(void *context, const upper_request *request);
void shard_attach_upper_cache(row_shard *shard, upper_cache *cache, void *context);

uint32_t shard_table_count(const row_shard *shard);
/* The number that names a table on disk and in checkpoints. */
uint32_t shard_table_number(const row_shard *shard, uint32_t table);
uint64_t shard_hash_scale(const row_shard *shard);
bool shard_is_cache(const row_shard *shard);
bool shard_has_upper_cache(const row_shard *shard);
bool shard_uses_disk(const row_shard *shard);

/* Lookups run side by side, so they add to these atomically. */
typedef struct table_counters {
    uint64_t inserts, device_hits, memory_hits, disk_reads, unknown, spilled, dropped, expired;
    uint64_t zero_reads;
} table_counters;

table_counters *shard_counters(const row_shard *shard, uint32_t table);

typedef struct table_usage {
    uint64_t rows, row_bytes;         /* in memory now */
    uint64_t rows_unadmitted;         /* the part of `rows` that has no vector */
    uint64_t slab_bytes;              /* row_bytes, and the room to grow into */
    uint64_t rows_added, bytes_added; /* to memory since open, by any route */
    uint64_t bytes_created;           /* the part of bytes_added that did not come from disk */
} table_usage;

table_usage shard_table_usage(const row_shard *shard, uint32_t table);

disk_usage shard_disk_usage(const row_shard *shard);
disk_rows shard_disk_rows(const row_shard *shard, uint32_t table);

/* Writes out the disk tier's buffers, and frees them. */
status shard_drain(row_shard *shard);

/* Moves the tier's locator into the index on disk, if it has more than its least share. */
status shard_shrink_locator(row_shard *shard);

/* A trainer's only. shard_settle waits a bounded time for the disk space of forgotten rows.
 * shard_compact removes all of their bytes. shard_take_failure gives the last failure of the work
 * that goes on behind the steps, once. */
void shard_settle(row_shard *shard);
status shard_compact(row_shard *shard);
status shard_take_failure(row_shard *shard);

/* ---- A change of policy, for a trainer: policy.c ---- */

void shard_set_usage_rules(row_shard *shard, uint32_t table, decay_rule decay,
                           uint32_t admit_after);
void shard_resize_disk(row_shard *shard, size_t budget, uint64_t limit);

/* While it applies, rows that training fetches may take the place of others: see probation.h. */
void shard_set_probation(row_shard *shard, uint32_t table, bool applies);

/* ---- Probation under an upper cache, which alone sees its hits: probation.c ---- */

/* The table wants to hear of the uses of hashes whose low half is below this. */
uint32_t shard_sampled_below(const row_shard *shard, uint32_t table);
void shard_observe_hit(row_shard *shard, uint32_t table, uint64_t hash, const row_usage *before,
                       uint32_t step);

/* Spills as many rows whose probation has run out as have come from disk since the last call. */
status shard_end_probations(row_shard *shard, uint32_t table, uint32_t step);

/* ---- Starting over, and ending: reset.c ---- */

/* Forgets every row, and closes the disk tier. Only database_create or shard_destroy may follow. */
void shard_reset(row_shard *shard);
void shard_destroy(row_shard *shard);

/* ---- Batches: row_batch.c ---- */

/* A call's rows in one table. Zero it to start. It keeps its buffers from one use to the next. */
typedef struct row_batch {
    const uint64_t *hashes;
    size_t count;
    uint32_t *slots; /* by hash: the row in shard_view, or NO_SLOT if no vector is in memory */
    size_t fetched;  /* rows that shard_fetch read and that are not committed */
    row_shard *shard;
    uint32_t table;

    /* The shard's own. */
    uint64_t moves; /* the admitted set's, when `slots` was right */
    uint64_t saves; /* the table's, when the rows were marked dirty */
    bool *was_hit;  /* by hash, while its uses are deferred */
    size_t miss_count, unadmitted_count;
    buffer slot_memory, misses, miss_hashes, miss_slots, records;
    bool pinned;
    struct row_batch *next_pinned;
} row_batch;

void row_batch_free(row_batch *batch);
size_t row_batch_bytes(const row_batch *batch);

/* Valid until the next shard_reserve. */
row_view shard_view(const row_shard *shard, uint32_t table);

/* A lookup's fast path, which takes repeated hashes too. Gives each one's slot. If the disk can
 * have none of the absent ones, it counts them all and returns true. */
bool shard_find_all(row_shard *shard, uint32_t table, const uint64_t *hashes, size_t count,
                    uint32_t *slots);

/* Start to bring into the CPU's cache what finding these hashes reads, or these rows' weights. */
void shard_expect_hashes(const row_shard *shard, uint32_t table, const uint64_t *hashes,
                         size_t count);
void shard_expect_slots(const row_shard *shard, uint32_t table, const uint32_t *slots,
                        size_t count);

/* How many rows may be fetched at once without making room for them first. */
size_t shard_fetch_limit(const row_shard *shard, uint32_t table);

/* The most that fetching that many of a table's rows can take. */
size_t shard_fetch_bytes(const row_shard *shard, uint32_t table, size_t count);

/* Finds distinct hashes in memory. They must outlive the batch's use. */
status shard_find(row_shard *shard, uint32_t table, const uint64_t *hashes, size_t count,
                  row_batch *batch);

/* Reads the rows that are not in memory from disk, into the batch. */
status shard_fetch(row_batch *batch);

/* The same for a trainer's prefetched rows, for which no call waits. */
status shard_fetch_early(row_batch *batch);

/* Finds and fetches the newest version of each row, for shard_get. `to_change` also takes the rows
 * out of the upper cache; without it, hashes may repeat. */
status shard_fetch_newest(row_shard *shard, uint32_t table, const uint64_t *hashes, size_t count,
                          bool to_change, row_batch *batch);

/* Adds a fetched batch to the counters. Absent rows count as inserts, or else as unknown. */
void shard_count(const row_batch *batch, bool inserting);

/* The same for a lookup, in shard_find_all's unit. `occurrences` go by hash, and sum to `total`. */
void shard_count_occurrences(const row_batch *batch, const uint32_t *occurrences, size_t total);

/* Pinned rows are not evicted. Unpinning a batch that is not pinned does nothing. */
void shard_pin(row_batch *batch);
void shard_unpin(row_batch *batch);

/* shard_growth is the memory that shard_reserve will take. `overrides_admission` says that the
 * commit will have row_uses.admitted. */
size_t shard_growth(const row_batch *batch, bool overrides_admission);
status shard_reserve(const row_batch *batch, bool overrides_admission);

/* The arrays go by the batch's hashes, and each may be NULL. */
typedef struct row_uses {
    moment now;
    const uint32_t *counts;
    const float *scores;
    const uint8_t *admitted; /* decides in place of `admit_after` */
    bool no_touch;           /* only brings in the fetched vectors, and leaves all usage as it is */
    bool is_early;           /* see shard_commit_early */
    bool may_defer;          /* the arrays last until the batch is unpinned: see shard_apply_uses */
} row_uses;

/* Rows that have just got a vector, whose weights the caller must write. */
typedef struct new_rows {
    const uint32_t *slots;
    const uint64_t *hashes;
    size_t count;
} new_rows;

new_rows shard_commit(row_batch *batch, const row_uses *uses);

/* Moves prefetched rows into memory as they are, before the forward pass that will use them. The
 * batch is not pinned, and is reserved with `overrides_admission`. */
void shard_commit_early(row_batch *batch, moment now);

/* Brings a pinned batch's slots up to date, and marks its rows dirty. An erased row has NO_SLOT. */
void shard_mark_written(row_batch *batch);

/* Writes the uses that the table's last commit has deferred. That is cheapest just after an update,
 * which has fetched the same metadata. Unpinning, flushing and the next commit do it too. */
void shard_apply_uses(row_shard *shard, uint32_t table);

/* One row, wherever it lies. */
typedef struct row_contents {
    row_usage usage;
    float rowwise;
    char *weights; /* NULL if the row is not admitted */
    float *state;
} row_contents;

/* Gives the row of batch->hashes[place], in memory or fetched. False if there is none. */
bool shard_get(const row_batch *batch, size_t place, row_contents *row);

/* Sets a committed row's usage and row-wise state. Its arrays are written in place. */
void shard_put(row_batch *batch, size_t place, const row_contents *row);

/* ---- Demoting: demote.c ---- */

/* As shard_growth and shard_reserve, for the room that shard_demote needs after the commit. */
size_t shard_demotion_growth(const row_batch *batch);
status shard_reserve_demotion(const row_batch *batch);

/* Takes the vector from each row of a committed batch whose entry is 0. Its usage stays. */
void shard_demote(row_batch *batch, const uint8_t *admitted);

/* ---- Whole tables: scan.c ---- */

/* Reads ahead those of the rows that are not in memory. */
status shard_prefetch(row_shard *shard, uint32_t table, const uint64_t *hashes, size_t count);

/* For a trainer. Returns false while the table's next prefetched rows are being read. Then it lists
 * their distinct hashes, if it has listed none in this step. */
bool shard_list_prefetched(row_shard *shard, uint32_t table, moment now, buffer *hashes,
                           size_t *count);

/* Adds to *found how many of the distinct hashes have a row in any tier, damaged or not. */
status shard_count_rows(row_shard *shard, uint32_t table, const uint64_t *hashes, size_t count,
                        uint64_t *found);

/* Forgets rows in every tier, all or none. `hashes` are distinct. With `purge`, their bytes are in
 * no later checkpoint. */
status shard_erase(row_shard *shard, uint32_t table, const uint64_t *hashes, size_t count,
                   bool purge);

typedef struct scanned_row {
    uint64_t hash, key;
    uint32_t bytes; /* that the row takes in memory */
    bool spills;    /* the caller's to set, for shard_evict */
    uint8_t set;    /* this and the slot are the shard's own */
    uint32_t slot;
} scanned_row;

/* Zero it to start. */
typedef struct row_scan {
    scanned_row *rows;
    size_t count;
    buffer memory, scratch;
} row_scan;

void row_scan_free(row_scan *scan);

/* Lists in order the hashes from range->first on that may have a row in any tier. It picks
 * range->last so that there are about `wanted`. */
status shard_list(row_shard *shard, uint32_t table, hash_range *range, size_t wanted,
                  row_scan *scan);

/* Comes before scans of each table's range: takes in the upper cache's changes. */
status shard_flush(row_shard *shard, const sweep_range *ranges, bool usage_only);

/* Call this in place of shard_flush before evicting. Only rows that the slices allow may go. */
status shard_recall(row_shard *shard, const sweep_slice *slices);

/* Between these two, call only shard_scan and shard_evict for the table. */
void shard_sweep_begin(row_shard *shard, uint32_t table);
void shard_sweep_end(row_shard *shard, uint32_t table);

/* How many positions one scan should cover, so that its rows fit the write buffers. */
uint64_t shard_scan_span(const row_shard *shard, uint32_t table);

/* Lists the rows in memory whose positions lie in [first, last] and whose key is at most
 * `highest_key`, by position, admitted ones first. A pinned row has KEY_STAYS. */
status shard_scan(const row_shard *shard, uint32_t table, const row_ranking *ranking,
                  uint64_t first, uint64_t last, uint64_t highest_key, row_scan *scan);

/* Removes the rows that the caller has left in the scan, all or none. Those that do not spill are
 * forgotten. A cache only discards rows. Unless `exactly`, slabs keep some room to grow into. */
status shard_evict(row_shard *shard, uint32_t table, row_scan *victims, bool exactly);
void shard_trim(row_shard *shard, uint32_t table, bool exactly);

/* From now on, the rows on disk that their table's rule expires do not exist. A rule with no
 * limits is skipped. */
status shard_expire_on_disk(row_shard *shard, const expiry_rule *rules);

/* ---- Estimates: sample.c ---- */

/* What a row of that shape takes in memory, with its metadata and its share of the index. */
size_t shard_row_bytes(const row_shape *shape);

/* Lists one in every `rows_apart` rows, by slot. They are not for shard_evict, and have no pins. */
status shard_sample(const row_shard *shard, uint32_t table, const row_ranking *ranking,
                    double rows_apart, row_scan *scan);

/* ---- A reader's cache: fill.c. Lookups cannot insert, so shard_fetch queues their rows ---- */

/* Makes a table that has just been defined hold no optimizer state. */
status shard_drop_state(row_shard *shard, uint32_t table);

/* Thread-safe. From 0 to 1. */
double shard_fill_queue_share(row_shard *shard);

/* Moves the queue into memory. A failure only leaves rows out. */
void shard_fill(row_shard *shard);
