/* Keeps RocksDB's level 0, where new files land, cheap to read. RocksDB counts the files there, but
 * a read pays for those that span its key: the depth. Files side by side can wait much longer, and
 * the more of them one compaction takes, the fewer rows it rewrites for each. */
#pragma once

#include <rocksdb/c.h>
#include <stdbool.h>
#include <stdint.h>

/* Compaction starts at half of either. */
enum { LEVEL0_DEPTH_LIMIT = 16, LEVEL0_FILE_LIMIT = 96 };

/* Starts as all zeros. */
typedef struct level0_watch {
    uint32_t files; /* when last seen */
    bool asked;     /* for a compaction, which has not ended yet */
} level0_watch;

/* Asks for a compaction if the depth calls for one. Returns whether a limit is reached. */
bool level0_tend(level0_watch *watch, rocksdb_t *db);
