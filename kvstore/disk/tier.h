/* A trainer's disk tier: every row that is not in memory. Tables go by their stored numbers.
 *
 *     write    write buffers --> a row file, in the background
 *     read     write buffers --> prefetched rows --> row files --> expiry rules
 *
 * view.h takes checkpoints of it, and reader.h serves them. */
#pragma once

#include "kvstore/disk/settings.h"
#include "kvstore/disk/visitor.h"

typedef struct disk_tier disk_tier;

/* It starts empty, or with the rows of a checkpoint's shard whose files have been put in `folder`.
 * tier_load then streams that shard's resident rows, before any other call but the measures. */
status tier_create(const char *folder, const disk_tables *tables, const disk_settings *settings,
                   const stored_shard *adopted, disk_tier **created);
status tier_load(disk_tier *tier, const row_stream *stream);
void tier_destroy(disk_tier *tier);

/* ---- These run side by side ---- */

/* Visits the rows that exist, tagged by their place in `hashes`; or only starts to read them. */
status tier_fetch(disk_tier *tier, uint32_t table, const uint64_t *hashes, size_t count,
                  row_visitor visit, void *context);
status tier_prefetch(disk_tier *tier, uint32_t table, const uint64_t *hashes, size_t count);

/* As prefetch_list; and as tier_fetch, but no call waits, so its time is not counted. */
bool tier_list_prefetched(disk_tier *tier, uint32_t table, buffer *hashes, size_t *count);
status tier_fetch_early(disk_tier *tier, uint32_t table, const uint64_t *hashes, size_t count,
                        row_visitor visit, void *context);

/* Says that up to PIECE_ROWS fetched rows are now dirty in memory, so their copies are dead. */
void tier_release(disk_tier *tier, uint32_t table, const uint64_t *hashes,
                  const uint64_t *addresses, size_t count);

/* Appends, as the keys of sort_items, every hash in the range that may have a row, some more than
 * once. Lowers range->last if there are many more than `limit`. */
status tier_list(disk_tier *tier, uint32_t table, hash_range *range, size_t limit, buffer *items,
                 size_t *count);

bool tier_is_empty(const disk_tier *tier);
disk_usage tier_measure(disk_tier *tier);
disk_rows tier_count(disk_tier *tier, uint32_t table);

/* ---- These exclude the calls above. Writes to different tables may go side by side ---- */

/* Waits for room, and takes all the changes or none. If the first is CHANGE_ERASE, all are. */
status tier_write(disk_tier *tier, uint32_t table, const row_change *changes, size_t count,
                  record_source fill, void *context);

/* Call it between writes that free no memory, as a checkpoint's, to keep the locator small. */
status tier_bound_memory(disk_tier *tier);

/* From now on, the rows written so far that their table's rule expires do not exist. */
status tier_expire(disk_tier *tier, const expiry_rule *rules);
void tier_resize(disk_tier *tier, const disk_settings *settings);

/* drain writes out the buffers, and frees them. settle waits a bounded time for the collector.
 * compact rewrites every file that has a dead row. take_failure gives the collector's last, once.
 */
status tier_drain(disk_tier *tier);
void tier_settle(disk_tier *tier);
status tier_compact(disk_tier *tier);
status tier_take_failure(disk_tier *tier);
