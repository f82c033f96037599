/* A checkpoint's directory: a snapshot, stored as a data file. It says what the other files are,
 * which rows are live, and which have expired. docs/format.md has its layout. */
#pragma once

#include "kvstore/disk/snapshot.h"

typedef struct directory_file {
    row_file *file; /* when decoded, it has no data file yet */
    uint32_t number;
    row_marks marks;
} directory_file;

typedef struct directory {
    uint64_t next_address;
    rule_set *rules;
    uint32_t file_count, index_count;
    directory_file *files; /* by address */
    uint32_t *index;       /* the numbers of the index files, oldest first */
} directory;

/* Free the result even after a failure. A malformed directory gives STATUS_CORRUPT with no message.
 */
status directory_decode(const void *bytes, size_t size, const disk_tables *tables,
                        directory *decoded);
void directory_free(directory *self);

/* How much of a shard's index to load. */
typedef struct index_loading {
    bool skipped;         /* the snapshot is only to be streamed */
    const version *known; /* or NULL: its index files need not be read again */
} index_loading;

/* Gives a shard's snapshot. Its files must lie in the folder of `store`, which is new. */
status directory_load(file_store *store, const stored_shard *stored, const disk_tables *tables,
                      index_loading index, snapshot **loaded);

/* Writes a snapshot's directory as a new data file. */
status directory_write(const snapshot *rows, data_file **written);
