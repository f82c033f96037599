#include "kvstore/disk/rocksdb/disk_tuning.h"

#include "kvstore/base/arith.h"
#include "kvstore/disk/rocksdb/disk_level0.h"

#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

enum { LOG_HEADERS_ONLY = 5, FORCE_BOTTOMMOST_ONCE = 3, OLDEST_SUPPORTED_TABLE_FORMAT = 5 };

/* Half of the process's limit, since the trainer needs some too. */
static int open_file_allowance(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return 256;
    return (int)CLAMP(limit.rlim_cur / 2, 32, 16384);
}

static void tune_table_files(disk_tuning *tuning)
{
    rocksdb_block_based_table_options_t *table = rocksdb_block_based_options_create();
    /* Pinned, so that a checkpoint from a newer RocksDB still opens with 7.8. */
    rocksdb_block_based_options_set_format_version(table, OLDEST_SUPPORTED_TABLE_FORMAT);
    rocksdb_block_based_options_set_block_size(table, 4 * KIB);
    rocksdb_block_based_options_set_block_restart_interval(table, 4);
    rocksdb_block_based_options_set_index_block_restart_interval(table, 4);
    rocksdb_block_based_options_set_filter_policy(table,
                                                  rocksdb_filterpolicy_create_bloom_full(10));
    /* Indexes and filters live in the cache, in pieces, so that memory stays bounded however many
     * rows there are. */
    rocksdb_block_based_options_set_block_cache(table, tuning->cache);
    rocksdb_block_based_options_set_cache_index_and_filter_blocks(table, true);
    rocksdb_block_based_options_set_cache_index_and_filter_blocks_with_high_priority(table, true);
    rocksdb_block_based_options_set_index_type(
        table, rocksdb_block_based_table_index_type_two_level_index_search);
    rocksdb_block_based_options_set_partition_filters(table, true);
    rocksdb_block_based_options_set_pin_top_level_index_and_filter(table, true);
    rocksdb_options_set_block_based_table_factory(tuning->options, table);
    rocksdb_block_based_options_destroy(table);
}

static void tune_compaction(rocksdb_options_t *options, size_t write_bytes)
{
    rocksdb_options_set_level_compaction_dynamic_level_bytes(options, true);
    rocksdb_options_set_level0_file_num_compaction_trigger(options, LEVEL0_FILE_LIMIT / 2);
    /* These slow no ingestion. From the first on, RocksDB runs a second compaction: the third job.
     */
    rocksdb_options_set_level0_slowdown_writes_trigger(options, LEVEL0_FILE_LIMIT / 2);
    rocksdb_options_set_level0_stop_writes_trigger(options, 2 * LEVEL0_FILE_LIMIT);
    rocksdb_options_set_max_background_jobs(options, 3);
    rocksdb_options_set_max_bytes_for_level_base(options, MAX(64 * write_bytes, 64 * MIB));
    rocksdb_options_set_max_bytes_for_level_multiplier(options, 8);
    rocksdb_options_set_target_file_size_base(options, CLAMP(4 * write_bytes, 16 * MIB, 64 * MIB));
    /* For each input, and all of level 0 may be. */
    rocksdb_options_compaction_readahead_size(options, MAX(write_bytes / 128, 8 * KIB));
    rocksdb_options_set_writable_file_max_buffer_size(options, 256 * KIB);
}

/* By default each table file records the host's name, and would take it wherever it is sent. */
static void leave_out_host_name(rocksdb_options_t *options)
{
    char *error = NULL;
    rocksdb_get_options_from_string(options, "db_host_id=", options, &error);
    rocksdb_free(error);
}

void disk_tuning_init(disk_tuning *tuning, size_t cache_bytes, size_t write_bytes, bool readonly)
{
    const char *direct = getenv("EBBKV_DIRECT_READS");
    *tuning = (disk_tuning){
        .options = rocksdb_options_create(),
        .cache = rocksdb_cache_create_lru(cache_bytes),
        .point_reads = rocksdb_readoptions_create(),
        .scans = rocksdb_readoptions_create(),
        .file_options = rocksdb_envoptions_create(),
        .ingestion = rocksdb_ingestexternalfileoptions_create(),
        .compaction = rocksdb_compactoptions_create(),
    };
    rocksdb_options_t *options = tuning->options;
    leave_out_host_name(options);
    rocksdb_options_set_create_if_missing(options, !readonly);
    rocksdb_options_set_compression(options, rocksdb_no_compression);
    rocksdb_options_set_use_direct_reads(options, direct && strcmp(direct, "1") == 0);
    rocksdb_options_set_max_open_files(options, readonly ? -1 : open_file_allowance());
    rocksdb_options_set_max_file_opening_threads(options, 1);
    rocksdb_options_set_max_manifest_file_size(options, 4 * MIB);
    rocksdb_options_set_manifest_preallocation_size(options, 64 * KIB);
    /* A build with assertions aborts when a full disk fails a write to its LOG. */
    rocksdb_options_set_info_log_level(options, LOG_HEADERS_ONLY);
    rocksdb_options_set_keep_log_file_num(options, 1);
    rocksdb_options_set_stats_dump_period_sec(options, 0);
    rocksdb_options_set_stats_persist_period_sec(options, 0);
    tune_table_files(tuning);
    tune_compaction(options, write_bytes);

    rocksdb_readoptions_set_fill_cache(tuning->scans, false);
    /* There are none. While it looks for them, RocksDB 7.8 takes a failure to read a level's next
     * file for the end of that level. */
    rocksdb_readoptions_set_ignore_range_deletions(tuning->scans, true);
    rocksdb_ingestexternalfileoptions_set_move_files(tuning->ingestion, true);
    rocksdb_compactoptions_set_exclusive_manual_compaction(tuning->compaction, false);
    rocksdb_compactoptions_set_bottommost_level_compaction(tuning->compaction,
                                                           FORCE_BOTTOMMOST_ONCE);
}

void disk_tuning_free(disk_tuning *tuning)
{
    if (!tuning->options) return;
    rocksdb_options_destroy(tuning->options);
    rocksdb_cache_destroy(tuning->cache);
    rocksdb_readoptions_destroy(tuning->point_reads);
    rocksdb_readoptions_destroy(tuning->scans);
    rocksdb_envoptions_destroy(tuning->file_options);
    rocksdb_ingestexternalfileoptions_destroy(tuning->ingestion);
    rocksdb_compactoptions_destroy(tuning->compaction);
}
