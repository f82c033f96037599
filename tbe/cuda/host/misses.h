/* Serves the rows that the GPU's cache lacks, from the shard. */
#pragma once

#include "kvstore/cuda/device_record.h"
#include "tbe/store/parts.h"

typedef struct miss_server {
    const row_parts *parts;
    struct table_misses *tables;
    uint64_t crowded_calls;
    uint64_t without_slot; /* rows of forward passes and lookups, so far */

    /* The call under way. */
    row_requests requests; /* `hashes` is NULL between calls */
    bool no_touch;
    bool reserving; /* the shard is making room for the call's new rows */
} miss_server;

/* Call misses_free even if misses_init fails. */
status misses_init(miss_server *self, const row_parts *parts);
void misses_free(miss_server *self);
size_t misses_bytes(const miss_server *self);

/* Finds the requested rows. To make room, it may flush and recall cached rows, except the call's
 * own, and changes nothing else. The requests' arrays must last until misses_release. */
status misses_locate(miss_server *self, const row_requests *requests);

/* Answers the located requests, and creates and counts their rows FOR_TRAINING. */
reply_totals misses_check_out(miss_server *self, reply_arrays out);

/* Ends a call: unpins the rows that it located. */
void misses_release(miss_server *self);
