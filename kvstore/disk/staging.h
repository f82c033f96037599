/* Rows read ahead of their batch. Each prefetch fills one of a few bounded requests, which a thread
 * works through in pieces, or several while reads wait for the device. A caller that needs an
 * unread piece reads it itself, and the oldest request makes way for a new one. */
#pragma once

#include "kvstore/disk/rocksdb/disk.h"

typedef struct staging staging;

/* Reads as disk_read does, from wherever the newest version is. It may reorder `wanted`. */
typedef status (*staging_source)(void *source, uint32_t table, sort_item *wanted, size_t count,
                                 record_visitor visit, void *context);

status staging_create(staging_source read, void *source, size_t request_bytes, staging **created);
void staging_destroy(staging *self);

/* These three exclude all other calls. A request is begun, given each table's sorted hashes at most
 * once, and submitted. Rows past its bound are left out. */
void staging_begin(staging *self);
status staging_add(staging *self, uint32_t table, size_t record_bytes, const sort_item *wanted,
                   size_t count);
status staging_submit(staging *self);

/* Says that a row has been written anew. It excludes all other calls too. */
void staging_invalidate(staging *self, uint32_t table, uint64_t hash);

/* Thread-safe. Visits the staged rows that exist, and leaves in `wanted` those that are not
 * staged, in order. */
status staging_take(staging *self, uint32_t table, sort_item *wanted, size_t *count,
                    record_visitor visit, void *context);

/* Forgets all requests, and frees their memory. */
void staging_release(staging *self);
size_t staging_bytes(const staging *self);
