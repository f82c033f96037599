/* Keeps the sorted index: writes the locator out as a segment, merges segments, and fits their
 * filters into the budget. Only the index is ever merged; rows stay where they are. */
#pragma once

#include "kvstore/disk/run_set.h"

/* The most that a trainer's locator and filters take together. The filters get up to four fifths of
 * it, and the locator at least its least share. */
static inline size_t index_share(size_t budget)
{
    return budget / 4;
}

static inline size_t locator_least_share(size_t budget)
{
    return budget / 32;
}

/* Flushes the locators if they have outgrown their share. That is the least share when `early`, and
 * while a cut is open: a checkpoint fills them faster than the checks can see. */
status index_flush_if_due(run_set *set, bool early);

/* Leaves the locators empty, or only the earlier epoch's, unless others add to them meanwhile. Call
 * it with `flushing` held. */
status index_flush(run_set *set, bool only_earlier);

/* The same, for a caller that does not hold `flushing`. */
status index_flush_now(run_set *set, bool only_earlier);

/* Does one merge if one is due, and says whether it did. `purging` merges all segments if any has a
 * dead entry. One thread at a time may merge. */
status index_merge(run_set *set, bool purging, bool *merged);

/* Builds the filters that are missing or too large. Until then, lookups read those segments. */
status index_fit_filters(run_set *set);
