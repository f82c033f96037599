/* Keeps the sorted index: writes the locator out as an index file, merges index files, and fits
 * their filters into the budget. Only the index is ever merged; rows stay where they are. */
#pragma once

#include "kvstore/disk/state.h"

/* Leaves the locator empty, unless others add to it meanwhile. The new file has no filter yet. */
status index_flush(disk_state *state);

/* Flushes, and fits the filters, if the locator has outgrown its share. That is the least share
 * when `early`, and while a view is open: a checkpoint fills it faster than the checks can see. */
status index_flush_if_due(disk_state *state, size_t budget, bool early);

/* Builds the filters that are missing or too large for `share` bytes in all. Until then, lookups
 * read those files. */
status index_fit_filters(disk_state *state, size_t share);

/* Does one merge if one is due, and says whether it did. `purging` merges all files, which drops
 * every dead entry. */
status index_merge(disk_state *state, size_t budget, bool purging, bool *merged);

/* If an index file is damaged, makes the index anew from the rows. One thread at a time may call
 * this or index_merge. */
status index_repair(disk_state *state, size_t budget);

/* Adds index files for the live rows of `rows`, but for those that are live in `indexed` too, which
 * may be NULL. Of a key's two live rows, the one at the lower address dies. */
status index_add_rows(snapshot *rows, const snapshot *indexed, size_t budget);
