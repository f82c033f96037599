/* Inside the tier. Only tier.c and view.c include this. */
#pragma once

#include "kvstore/disk/writeback.h"

struct disk_tier {
    const disk_tables *tables;
    disk_settings settings;
    file_store *files;
    disk_state *state;
    collector *upkeep;
    writeback *outgoing;
    prefetcher *ahead;
    atomic_bool used;
    _Atomic uint64_t wait_nanoseconds;

    /* The ids that were erased since the last view was opened, and those from before that whose
     * rows are still to be purged. While a view is open, the latter are the view's alone. */
    erasures erased, unpurged;
    size_t erasure_bytes;   /* of each, fixed so that they can be merged */
    atomic_bool has_erased; /* ever, so that their memory is counted */
};
