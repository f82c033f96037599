/* The cold tier: every row that is not in memory.
 *
 *     write    put --> write buffers --> a run, in the background
 *     read     write buffers --> prefetched rows --> runs --> expiry rules
 *
 * A trainer's tier has one database of its own. A reader's has those of a checkpoint's shards, in
 * either format. Tables go by their stored numbers. */
#pragma once

#include "kvstore/base/alloc.h"
#include "kvstore/disk/settings.h"
#include "kvstore/disk/visitor.h"

typedef struct cold_tier cold_tier;

/* A trainer's tier. If `folder` then gets a checkpoint's database, call tier_adopt. */
status tier_create(const char *folder, const tier_options *options, cold_tier **created);
status tier_adopt(cold_tier *tier);

/* A reader's tier, to which tier_attach adds up to `shard_count` databases. */
status tier_create_readonly(const tier_options *options, uint32_t shard_count, cold_tier **created);
status tier_attach(cold_tier *tier, const stored_shard *stored);

/* Whether a reader has all its files open, and so survives their deletion. */
bool tier_holds_files(const cold_tier *tier);

void tier_destroy(cold_tier *tier);

/* ---- Reading: thread-safe among themselves ---- */

/* Visits those of the rows that exist, tagged by their place in `hashes`. */
status tier_fetch(cold_tier *tier, uint32_t table, const uint64_t *hashes, size_t count,
                  row_visitor visit, void *context);

/* Starts to read rows that a later fetch will want. */
status tier_prefetch(cold_tier *tier, uint32_t table, const uint64_t *hashes, size_t count);

/* Says that up to PIECE_ROWS fetched rows are now dirty in memory, so their copies are dead. */
void tier_release(cold_tier *tier, uint32_t table, const uint64_t *hashes,
                  const uint64_t *addresses, size_t count);

/* Appends to `items`, as keys, every hash in the range that may have a row, some more than once.
 * Lowers range->last if there are many more than `limit`. */
status tier_list(cold_tier *tier, uint32_t table, hash_range *range, size_t limit, buffer *items,
                 size_t *count);

bool tier_is_empty(const cold_tier *tier);
disk_usage tier_measure(cold_tier *tier);
disk_rows tier_count(cold_tier *tier, uint32_t table);

/* ---- Loading. These and all that follow exclude other calls ---- */

/* Visits the rows in a range of hashes; of shards that may overlap, only the first one's. A tier
 * can be streamed only between its opening and tier_end_loading, and the next two calls work only
 * then too. */
status tier_stream(cold_tier *tier, hash_range range, stream_kind kind, stream_visitor visit,
                   void *context);

/* The rows that STREAM_NEW gives, or more. */
uint64_t tier_count_new(const cold_tier *tier);

/* A row as a reader had it from stored_shard.previous. */
typedef struct known_row {
    uint64_t hash;
    uint32_t address_half; /* the low one */
    row_usage usage;
    const void *weights; /* or NULL */
} known_row;

typedef enum row_change { ROW_SAME, ROW_EXPIRED, ROW_MAY_DIFFER } row_change;

/* It reads no file. */
row_change tier_compare(const cold_tier *tier, uint32_t table, const known_row *row);

void tier_end_loading(cold_tier *tier);

/* The memory that writing that many bytes of new files, and then finding their rows, may take. */
size_t tier_memory_to_write(const cold_tier *tier, uint64_t file_bytes);

/* ---- Writing ---- */

/* Waits for room. Until tier_write_end, that many of the next three calls cannot fail. */
status tier_write_begin(cold_tier *tier, size_t count, size_t record_bytes);

/* Gives the record to fill. A `resident` row stays in memory, and must have RECORD_RESIDENT. */
row_record *tier_put(cold_tier *tier, uint32_t table, uint64_t hash, size_t size, bool resident);
void tier_delete(cold_tier *tier, uint32_t table, uint64_t hash);

/* Says that a resident row has left memory unchanged. */
void tier_leave(cold_tier *tier, uint32_t table, uint64_t hash);

/* Says that one of the three is about to name that row, which spares it a cache miss. */
void tier_expect(const cold_tier *tier, uint32_t table, uint64_t hash);
void tier_write_end(cold_tier *tier);

/* How many bytes of records one tier_write_begin should stay within. */
size_t tier_write_unit(const cold_tier *tier);

/* The bytes of records that a caller may hold beside the tier's own buffers. */
size_t tier_fetch_unit(const cold_tier *tier);

/* Call it between writes that free no memory, as a checkpoint's, to keep the locator small. */
status tier_bound_memory(cold_tier *tier);

/* From now on, the rows that the rule expires do not exist. */
void tier_set_rule(cold_tier *tier, uint32_t table, const expiry_rule *rule);

/* Drains. The rules so far go on holding for the rows that are on disk now, and for no others. */
status tier_retire_rules(cold_tier *tier);

/* Gives a trainer's tier a new disk_settings.budget and .limit. */
void tier_resize(cold_tier *tier, size_t budget, uint64_t limit);

/* Writes all buffered rows, and frees the buffers. */
status tier_drain(cold_tier *tier);

/* Waits a bounded time for the collector to finish what is due. */
void tier_settle(cold_tier *tier);

/* Drains, and rewrites every file that has a dead or expired row. No cut may be open. */
status tier_compact(cold_tier *tier);

/* Gives the collector's last failure, once. */
status tier_take_failure(cold_tier *tier);

/* ---- Checkpoints ---- */

/* The memory that saving rows of that count and size may take, beyond what the tier holds now. */
size_t tier_memory_to_save(cold_tier *tier, uint64_t rows, uint64_t bytes);

/* Opens a cut: what the tier holds now is kept for a checkpoint, whatever is written later. */
status tier_open_cut(cold_tier *tier);

/* As tier_put, for a resident row as it was at the cut. Nothing since may have named that row. */
row_record *tier_put_at_cut(cold_tier *tier, uint32_t table, uint64_t hash, size_t size);
void tier_expect_at_cut(const cold_tier *tier, uint32_t table, uint64_t hash);

/* Whether writing that much more would neither wait nor crowd out writes that cannot. */
bool tier_has_room(cold_tier *tier, size_t record_bytes);

/* Creates `folder` as a database of hard links, with the rows as of the cut. It may run beside any
 * call but tier_put_at_cut. Both this, even if it fails, and tier_give_up_cut close the cut. */
status tier_link_cut(cold_tier *tier, const char *folder);
void tier_give_up_cut(cold_tier *tier);

/* Notes that a checkpoint shares the files that were last linked, or adopted. */
void tier_mark_shared(cold_tier *tier);
