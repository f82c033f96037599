/* Sends a checkpoint the rows that were dirty at its cut, while training goes on. A scan works
 * through the slots, and a row that is about to change or move is copied first.
 *
 * Each set has a bit for each slot that it had at the cut, which says that the slot owes the
 * checkpoint nothing more. That relies on how rows move: removing n rows moves only those in the
 * last n slots, and into the holes. */
#pragma once

#include "kvstore/memory/table.h"

/* Opens a cut in the disk tier, and sets shard->capture. */
status capture_begin(row_shard *shard);

/* Scans for about that long, or less if the write buffers are full. With INFINITY it waits for
 * them. At the end, or after a failure, it clears shard->capture. A failure closes the cut. */
status capture_advance(row_shard *shard, double seconds);

/* Clears shard->capture, and closes the cut. */
void capture_give_up(row_shard *shard);

/* ---- Call these first, while shard->capture is set. Different tables may go side by side. A
 * failure is the checkpoint's, and capture_advance reports it ---- */

/* Before rows with vectors change. Slots may be NO_SLOT. */
void capture_slots(row_shard *shard, uint32_t table, const uint32_t *slots, size_t count);

/* Before a batch is committed. Its slots must be up to date. */
void capture_batch(const row_batch *batch);

/* Before rows leave memory, and before the disk tier hears of that. */
void capture_leaving(row_shard *shard, uint32_t table, const uint64_t *hashes, size_t count);
