/* A checkpoint's directory: a snapshot, stored as a data file. It says what the other files are,
 * which rows are live, and which have expired. docs/format.md has its layout. */
#pragma once

#include "kvstore/disk/snapshot.h"

typedef struct directory {
    uint64_t next_address;
    rule_set *rules;
    uint32_t file_count, index_count;
    listed_file *files; /* by address. Decoded ones have no data file yet */
    row_marks *marks;
    uint32_t *numbers; /* of their data files */
    uint32_t *index;   /* those of the index files, oldest first */
} directory;

/* Free the result even after a failure. A malformed one gives STATUS_CORRUPT with no message. */
status directory_decode(const void *bytes, size_t size, const disk_tables *tables,
                        directory *decoded);
void directory_free(directory *self);

/* Gives a shard's snapshot. Its files must lie in the folder of `store`, which is new. The index
 * files of `known`, which may be NULL, are not read again. */
status directory_load(file_store *store, const stored_shard *stored, const disk_tables *tables,
                      bool with_index, const version *known, snapshot **loaded);

/* Writes a snapshot's directory as a new data file. */
status directory_write(const snapshot *rows, data_file **written);
