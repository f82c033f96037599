/* Counts, scores and last uses of the rows that a commit finds in memory.
 *
 * A forward pass has no other need of those rows' metadata, and the update fetches it anyway. So a
 * commit may defer its uses, and with them the rows' dirty bits. Like a GPU's newer usage, they are
 * written by the shard_flush, shard_recall or shard_take_back that comes before any read of usage.
 */
#pragma once

#include "kvstore/memory/table.h"

static inline void add_use(row_usage *usage, const decay_rule *decay, const row_uses *uses,
                           size_t place)
{
    if (uses->no_touch) return;
    usage_touch(usage, decay, uses->now, uses->counts ? (float)uses->counts[place] : 0,
                uses->scores ? uses->scores[place] : 0);
}

/* Adds the uses of the batch's hits and marks those rows dirty, or defers both. Call it before the
 * misses get their slots. */
void uses_commit(row_table *table, row_batch *batch, const row_uses *uses);

/* Writes the table's deferred uses, if it has any. */
void uses_apply(row_table *table);
