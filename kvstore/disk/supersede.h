/* Kills the copies that a locator's entries have replaced, as those entries go into the index.
 *
 * A spill finds each row's old copy at once, at the cost of a read. A checkpoint rewrites so many
 * rows that this would hold training up. So it asks only the locators, and leaves the rest to one
 * pass beside the index, in order. Until then a copy may look live although it is outdated: see
 * address_is_outdated. */
#pragma once

#include "kvstore/disk/run_set.h"

typedef struct superseding {
    run_set *set;
    const segment_list *older;
    uint32_t epoch;           /* of the entries */
    segment_cursor **cursors; /* by segment; NULL for one that is read only where it must be */
} superseding;

/* Set the first three fields, and zero the rest. Call supersede_end whatever the result. */
status supersede_begin(superseding *self, uint64_t entry_count);

/* Takes up to PIECE_ROWS entries, which follow the last ones in order. */
status supersede(superseding *self, const index_entry *entries, size_t count);
void supersede_end(superseding *self);
