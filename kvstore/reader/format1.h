/* Reads a shard of format 1, which has a key for each row: its table's number and its hash. */
#pragma once

#include "kvstore/base/status.h"
#include "kvstore/row/hash.h"
#include "kvstore/row/record.h"

typedef struct format1_db format1_db;

/* `shapes` go by table number, and must outlive the database. Close it even after a failure. */
status format1_open(const char *folder, const row_shape *shapes, size_t cache_bytes,
                    bool direct_reads, format1_db **opened);
void format1_close(format1_db *db);

/* The rest is thread-safe. `record` is aligned, valid, and lasts for the call. */
typedef status (*format1_visitor)(void *context, uint64_t tag, const row_record *record);

/* Visits those of the rows that exist. Tags are places in `hashes`. */
status format1_read(format1_db *db, uint32_t table, const uint64_t *hashes, size_t count,
                    format1_visitor visit, void *context);

/* Visits at most `limit` rows in the range, in order. Tags are hashes. */
status format1_scan(format1_db *db, uint32_t table, hash_range range, size_t limit,
                    format1_visitor visit, void *context);

uint64_t format1_file_bytes(const format1_db *db);
uint64_t format1_memory_bytes(const format1_db *db);
