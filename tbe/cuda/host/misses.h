/* Serves the rows that the GPU's cache lacks, from the shard. host_calls describes these calls. */
#pragma once

#include "kvstore/cuda/device_record.h"
#include "tbe/batch/router.h"
#include "tbe/store/parts.h"

typedef struct miss_server {
    const row_parts *parts;
    router *routes;
    struct table_misses *tables;
    uint64_t crowded_calls;

    /* The call under way. */
    row_requests requests; /* `hashes` is NULL between calls */
    bool no_touch;
    bool reserving; /* the shard is making room for the call's new rows */
} miss_server;

/* Call misses_free even if misses_init fails. */
status misses_init(miss_server *self, const row_parts *parts, router *routes);
void misses_free(miss_server *self);
size_t misses_bytes(const miss_server *self);

status misses_locate(miss_server *self, const row_requests *requests);
reply_totals misses_check_out(miss_server *self, reply_arrays out);

/* Ends a call: unpins the rows that it located. */
void misses_release(miss_server *self);
