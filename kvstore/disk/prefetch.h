/* Reads rows on other threads: ahead of their batch, or side by side with a caller that waits.
 *
 * Each call makes a request, which threads work through in pieces. One thread is enough for files
 * in the page cache. While reads wait for the device, many overlap their waits. A caller that needs
 * an unread piece reads it itself. A request ends once it has been taken, or to make room. */
#pragma once

#include "kvstore/disk/run_set.h"

typedef struct prefetcher prefetcher;

typedef struct prefetch_source {
    /* As run_set_read. */
    status (*read)(void *context, uint32_t table, const uint64_t *hashes, size_t count,
                   uint64_t *addresses, char *rows);
    /* As run_set_keep_live: a row may have been written again since it was read. */
    void (*keep_live)(void *context, uint32_t table, const uint64_t *hashes, uint64_t *addresses,
                      size_t count);
    void *context;
    const row_shape *shapes;
    uint32_t table_count;
} prefetch_source;

/* `most_bytes` bounds the rows that wait for their batch. */
status prefetch_create(const prefetch_source *source, size_t most_bytes, prefetcher **created);
void prefetch_destroy(prefetcher *self);
void prefetch_resize(prefetcher *self, size_t most_bytes);

/* All that follows is thread-safe. Rows are asked for as items of a hash and a tag, sorted by hash.
 * A hash may repeat. Rows that do not fit are left out of a request. */
status prefetch_add(prefetcher *self, uint32_t table, const sort_item *wanted, size_t count);

/* Visits the rows that were read ahead, and leaves the others in `wanted`, in order. */
status prefetch_take(prefetcher *self, uint32_t table, sort_item *wanted, size_t *count,
                     row_visitor visit, void *context);

/* Reads the rows now, and visits those that exist. It overwrites `wanted`. */
status prefetch_read(prefetcher *self, uint32_t table, sort_item *wanted, size_t count,
                     row_visitor visit, void *context);

/* Ends all requests, and waits for their reads. */
void prefetch_release(prefetcher *self);
size_t prefetch_bytes(prefetcher *self);
