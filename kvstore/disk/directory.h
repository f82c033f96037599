/* A checkpoint's directory: the root blob, which says what the other blobs are, which rows are live
 * and which have expired. docs/storage.md has its layout. */
#pragma once

#include "kvstore/disk/run_set.h"

typedef struct directory {
    uint64_t next_address;
    expiry_rules rules;
    uint32_t run_count, segment_count;
    listed_run *runs;   /* by address. Decoded ones have no file */
    uint32_t *segments; /* their blobs' numbers, oldest first */
} directory;

/* `shapes` go by table number. Free the result even after a failure. A malformed directory gives
 * STATUS_CORRUPT with no message. */
status directory_decode(const void *bytes, size_t size, const row_shape *shapes,
                        uint32_t table_count, directory *decoded);
void directory_free(directory *self);

/* Fills a new set from its database, whose blobs have been started. `with_index` may be false for a
 * set that is only to be streamed. `previous` is the set whose blobs were inherited, or NULL. */
status directory_load(run_set *set, bool with_index, const run_set *previous);

/* Makes `folder` a database of hard links, with a directory, that has the rows as of the open cut.
 * The writes before the cut must all be applied. It closes the cut, even if it fails. */
status directory_link_cut(run_set *set, const char *folder);
