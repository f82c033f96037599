/* `order: auto`. In a table whose memory is full, a rarely used row that comes from disk is on
 * probation: unless it is used again within a few steps, a later row from disk takes its slot.
 *
 * Such a row is in the table like any other, so no other call knows of probation. It leaves without
 * a sweep, and no row moves. Probation is only advice: after any failure, rows just stay.
 *
 * Under an upper cache, a commit cannot tell which rows were used again. There the arrivals get
 * slots of their own, and shard_end_probations later removes as many rows. */
#pragma once

#include "kvstore/memory/table.h"

/* A training commit calls these in this order, if the table's `has_probation` is set. */

/* Shows the batch to the miniatures. Call it before the batch's uses are written. */
void probation_observe(const row_batch *batch, uint32_t step);

/* Spills up to `arrivals` rows whose probation has run out. That many probation_add must follow. */
void probation_make_way(const row_batch *batch, size_t arrivals, uint32_t step);

/* As table_add, for a row with a vector that comes from disk with that usage, for a use in
 * `step`. */
uint32_t probation_add(row_table *table, uint64_t hash, const row_usage *before, uint32_t step);

/* The most memory that those calls take, in the write buffers too, for that many fetched rows. */
size_t probation_growth(const row_table *table, size_t fetched);

void probation_free(row_shard *shard, row_table *table);
