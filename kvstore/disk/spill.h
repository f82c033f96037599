/* Turns a write buffer into a run. */
#pragma once

#include "kvstore/disk/record_map.h"
#include "kvstore/disk/run_set.h"

/* A write buffer may hold a row as of two epochs, so its keys have the epoch above the table. */
static inline uint32_t buffered_table(uint32_t table, uint32_t epoch)
{
    return epoch << 16 | table;
}

static inline uint32_t table_of_entry(const map_entry *entry)
{
    return entry->table & UINT16_MAX;
}

/* Writes the map's rows of one epoch, and then applies each such entry to its key. After a failure
 * some entries may have been applied, and the same map can be given again. */
status spill_map(run_set *set, const record_map *map, uint32_t epoch);

/* ---- The steps that the collector shares ---- */

/* Makes a run with no live rows, and reserves its addresses. Each of the sorted items has a
 * section_key and a count of rows; those whose size is 0 are left out. Free the run even after a
 * failure. */
status run_plan(run_set *set, const sort_item *parts, size_t count, bool has_resident, run **made);

/* Ends the run's blob as blob_end does, and adds the run to the set. After a failure it is freed.
 */
status run_commit(run_set *set, run *made, blob_writer *writer, status so_far);
void run_seal(run_set *set, run *made);
