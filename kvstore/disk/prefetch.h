/* Reads rows on other threads: ahead of their batch, or side by side with a caller that waits.
 *
 * Each call makes a request, which threads work through in pieces. One thread is enough for files
 * in the page cache. While reads wait for the device, a few threads overlap their waits through
 * rings, or else many do with one read each. A caller that needs an unread piece reads it itself. A
 * request ends once it has been taken, or to make room. */
#pragma once

#include "kvstore/base/sort.h"
#include "kvstore/disk/row_file.h"
#include "kvstore/disk/visitor.h"

typedef struct prefetcher prefetcher;

typedef struct prefetch_source {
    /* Gives the address of each row of a piece, or NO_ADDRESS, and reads as version_read does. */
    status (*read)(void *context, uint32_t table, const uint64_t *hashes, size_t count,
                   uint64_t *addresses, char *rows, read_ring *ring);
    /* As state_keep_live, since a row may have been written again after it was read. Or NULL. */
    void (*keep_live)(void *context, uint32_t table, const uint64_t *hashes, uint64_t *addresses,
                      size_t count);
    void *context;
    const disk_tables *tables;
} prefetch_source;

/* `most_bytes` bounds the rows that wait for their batch. */
status prefetch_create(const prefetch_source *source, size_t most_bytes, prefetcher **created);
void prefetch_destroy(prefetcher *self);
void prefetch_resize(prefetcher *self, size_t most_bytes);

/* ---- All that follows is thread-safe. A hash may repeat ---- */

/* Starts to read ahead, as far as the rows fit. */
status prefetch_add(prefetcher *self, uint32_t table, const uint64_t *hashes, size_t count);

/* Returns false while the table's oldest request that no batch has used is being read. Then it
 * gives that request's distinct hashes, and the request ends with the next take. */
bool prefetch_list(prefetcher *self, uint32_t table, buffer *hashes, size_t *count);

/* The rows that a call has yet to find, as items of a hash and a tag, sorted by hash. */
typedef struct wanted_rows {
    uint32_t table;
    sort_item *items;
    size_t count;
    row_visitor visit;
    void *context;
} wanted_rows;

/* Lists the hashes in `items`, tagged by their places. Free that. */
status wanted_list(wanted_rows *wanted, const uint64_t *hashes, size_t count);

/* Visits the rows that were read ahead, and leaves the others wanted. */
status prefetch_take(prefetcher *self, wanted_rows *wanted);

/* Reads the rows now, and visits those that exist. It overwrites the items. */
status prefetch_read(prefetcher *self, const wanted_rows *wanted);

/* Ends all requests, and waits for their reads. */
void prefetch_release(prefetcher *self);
size_t prefetch_held_bytes(prefetcher *self);
