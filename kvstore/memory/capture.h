/* Sends a checkpoint the rows that were dirty when its view was opened, while training goes on. A
 * scan works through the slots, and a row that is about to change or move is copied first.
 *
 * Each set has a bit for each slot that it had then, which says that the slot owes the
 * checkpoint nothing more. That relies on how rows move: removing n rows moves only those in the
 * last n slots, and into the holes. */
#pragma once

#include "kvstore/disk/view.h"
#include "kvstore/memory/table.h"

/* Opens a view of the disk tier, and sets shard->capture. See view_open for `will_wait`. */
status capture_begin(row_shard *shard, bool will_wait, checkpoint_view **view);

/* Scans for about that long, or less if the write buffers are full. With INFINITY it waits for
 * them. At the end, or after a failure, it calls capture_end. */
status capture_advance(row_shard *shard, double seconds);

/* Clears shard->capture, if it is set. The view stays the caller's to close. */
void capture_end(row_shard *shard);

/* ---- Call these first, while shard->capture is set. Different tables may go side by side. A
 * failure is the checkpoint's, and capture_advance reports it ---- */

/* Before rows with vectors change. Slots may be NO_SLOT. */
void capture_slots(row_shard *shard, uint32_t table, const uint32_t *slots, size_t count);

/* Before a batch is committed. Its slots must be up to date. */
void capture_batch(const row_batch *batch);

/* Before rows leave memory, and before the disk tier hears of that. */
void capture_leaving(row_shard *shard, uint32_t table, const uint64_t *hashes, size_t count);
