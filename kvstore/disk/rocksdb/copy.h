/* RocksDB gives up where a file system has no hard links and says so with EPERM or ENOSYS, as
 * bucket mounts do. There ebbkv copies a database's files itself. */
#pragma once

#include "kvstore/disk/rocksdb/instance.h"

/* Tries a link in the database's folder. */
status folder_has_links(const char *folder, bool *has_links);

/* The part of a database's manifest that is known to be sound. */
typedef struct manifest_mark {
    char name[64];
    uint64_t bytes;
} manifest_mark;

/* Call it between changes to the database, and not after one has failed. */
status manifest_take_mark(const char *folder, manifest_mark *mark);

/* Creates `to` as a copy of the database, which must not have changed since the mark. */
status database_copy(const instance *source, const char *from, const manifest_mark *mark,
                     const char *to);
