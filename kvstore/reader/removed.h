/* The rows that one checkpoint has, and another lacks. */
#pragma once

#include "kvstore/reader/reader.h"

typedef struct removal_search {
    disk_reader *older, *newer; /* `newer` needs its index */
    uint32_t older_table,
        newer_table; /* one table's numbers. The first is UINT32_MAX if there is none */
    hash_range range;
    stream_position position; /* zero it to start */
} removal_search;

/* The base for a stream of the table's written rows. */
static inline const disk_reader *removals_base(const removal_search *self)
{
    return self->older_table == self->newer_table ? self->older : NULL;
}

/* Gives the hashes of the next removed rows: at most `capacity`, and none only at the end. */
status removals_next(removal_search *self, size_t capacity, uint64_t *hashes, size_t *count);
