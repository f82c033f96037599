/* One RocksDB database. Only the disk files use RocksDB.
 *
 *     key:    | table number, 4 bytes | hash, 8 bytes |   big-endian, so a rank's rows are a range
 *     value:  a row_record
 *
 * Rows go in as sorted table files, never through a memtable or a log. So a failed write leaves
 * the rows with the caller, and the database is whole in its files at any time. */
#pragma once

#include "kvstore/base/sort.h"
#include "kvstore/base/status.h"
#include "kvstore/disk/record_map.h"

typedef struct disk_db disk_db;

typedef struct disk_options {
    const row_shape *shapes; /* by table number */
    uint32_t table_count;
    size_t cache_bytes;
    size_t write_bytes; /* the usual size of a disk_write */
    bool readonly;      /* then every file is held open, and so survives its deletion */
} disk_options;

/* A writable database is not opened or created until disk_start or the first write. It also uses
 * names beside `folder` that start with it. */
status disk_open(const char *folder, const disk_options *options, disk_db **opened);
status disk_start(disk_db *db);

/* Makes writes and compactions under way give up, ahead of disk_close. */
void disk_cancel(disk_db *db);
void disk_close(disk_db *db);

/* All that follows is thread-safe, but only one thread at a time may write. */

/* Compactions drop the rows that a table's rule expires. Not for a readonly database. */
void disk_set_rule(disk_db *db, uint32_t table, const expiry_rule *rule);

/* `record` is aligned, valid, and lasts for the call. It may have expired. A visitor must not wait
 * for a write to the same database. */
typedef status (*record_visitor)(void *context, uint64_t tag, const row_record *record);

/* Visits those that exist of the rows whose hashes are the sorted keys. Values are the tags. */
status disk_read(disk_db *db, uint32_t table, const sort_item *wanted, size_t count,
                 record_visitor visit, void *context);

/* Visits at most `limit` rows with hashes in [first, last], in order. Hashes are the tags. */
status disk_scan(disk_db *db, uint32_t table, uint64_t first, uint64_t last, size_t limit,
                 record_visitor visit, void *context);

/* Writes all of a map or none. Entries of size 0 delete. Waits if compaction has fallen behind. */
status disk_write(disk_db *db, const record_map *rows);

/* Rewrites a table's files without deleted and expired rows. */
void disk_compact(disk_db *db, uint32_t table);

/* Makes `folder`, on the same file system, a database of hard links. What it held is removed. */
status disk_link_snapshot(disk_db *db, const char *folder);

/* Whether a database needs a file of that name to open, and whether the file never changes. */
bool disk_file_is_needed(const char *name);
bool disk_file_is_immutable(const char *name);

uint64_t disk_table_bytes(disk_db *db, uint32_t table);
uint64_t disk_file_bytes(disk_db *db);
uint64_t disk_memory_bytes(disk_db *db);
