/* The RocksDB options that disk.c works with. */
#pragma once

#include <rocksdb/c.h>
#include <stdbool.h>

typedef struct disk_tuning {
    rocksdb_options_t *options;
    rocksdb_cache_t *cache;
    rocksdb_readoptions_t *point_reads, *scans;
    rocksdb_envoptions_t *file_options;
    rocksdb_ingestexternalfileoptions_t *ingestion;
    rocksdb_compactoptions_t *compaction;
} disk_tuning;

void disk_tuning_init(disk_tuning *tuning, size_t cache_bytes, size_t write_bytes, bool readonly);

/* It may be all zeros. */
void disk_tuning_free(disk_tuning *tuning);
