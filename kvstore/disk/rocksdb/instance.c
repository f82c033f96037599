#include "kvstore/disk/rocksdb/instance.h"

#include "kvstore/base/arith.h"

#include <pthread.h>
#include <string.h>

enum { OLDEST_SUPPORTED_TABLE_FORMAT = 5 };

status instance_outcome(const char *folder, const char *verb, char *error)
{
    if (!error) return STATUS_OK;
    /* At open, RocksDB also calls it corruption when it merely failed to reach a file. */
    bool corrupt = strncmp(error, "Corruption", 10) == 0 && !strstr(error, "IO error");
    status_set_message("cannot %s the rows in %s: %s", verb, folder, error);
    rocksdb_free(error);
    return corrupt ? STATUS_CORRUPT : STATUS_IO_ERROR;
}

static rocksdb_options_t *table_options(rocksdb_cache_t *cache)
{
    rocksdb_options_t *options = rocksdb_options_create();
    /* By default each table file records the host's name, and would take it wherever it is sent. */
    char *error = NULL;
    rocksdb_get_options_from_string(options, "db_host_id=", options, &error);
    rocksdb_free(error);
    rocksdb_options_set_compression(options, rocksdb_no_compression);

    rocksdb_block_based_table_options_t *table = rocksdb_block_based_options_create();
    /* Pinned, so that a checkpoint from a newer RocksDB still opens with 7.8. */
    rocksdb_block_based_options_set_format_version(table, OLDEST_SUPPORTED_TABLE_FORMAT);
    rocksdb_block_based_options_set_block_size(table, 4 * KIB);
    rocksdb_block_based_options_set_no_block_cache(table, !cache);
    if (cache) {
        /* Indexes live in the cache, so that memory stays bounded however many files there are. */
        rocksdb_block_based_options_set_block_cache(table, cache);
        rocksdb_block_based_options_set_cache_index_and_filter_blocks(table, true);
        /* Only the files of format 1 have filters. */
        rocksdb_block_based_options_set_filter_policy(table,
                                                      rocksdb_filterpolicy_create_bloom_full(10));
    }
    rocksdb_options_set_block_based_table_factory(options, table);
    rocksdb_block_based_options_destroy(table);
    return options;
}

rocksdb_options_t *instance_file_options(void)
{
    return table_options(NULL);
}

static void tune(instance *self, const instance_options *wanted)
{
    self->cache = rocksdb_cache_create_lru(wanted->cache_bytes);
    rocksdb_options_t *options = self->options = table_options(self->cache);
    rocksdb_options_set_use_direct_reads(options, wanted->direct_reads);
    rocksdb_options_set_max_open_files(options, wanted->open_files);
    rocksdb_options_set_table_cache_numshardbits(options, 2);
    rocksdb_options_set_max_file_opening_threads(options, 1);
    rocksdb_options_set_skip_stats_update_on_db_open(options, true);

    self->uncached_reads = rocksdb_readoptions_create();
    rocksdb_readoptions_set_fill_cache(self->uncached_reads, false);
    self->reads = rocksdb_readoptions_create();
    /* There are none. While it looks for them, RocksDB 7.8 takes a failure to read a level's next
     * file for the end of that level. */
    rocksdb_readoptions_set_ignore_range_deletions(self->reads, true);
}

/* Opening starts RocksDB's pools of threads, though a database that is only read gives them no
 * work. A forked child would wait for them for ever in exit(), so they are shrunk back. */
status instance_open(const char *folder, const instance_options *options, instance *self)
{
    static pthread_mutex_t pools = PTHREAD_MUTEX_INITIALIZER;
    tune(self, options);
    const char *name = "default";
    const rocksdb_options_t *tuned = self->options;
    char *error = NULL;
    rocksdb_env_t *shared = rocksdb_create_default_env();
    pthread_mutex_lock(&pools);
    int low = rocksdb_env_get_background_threads(shared);
    int high = rocksdb_env_get_high_priority_background_threads(shared);
    self->rocks = rocksdb_open_for_read_only_column_families(tuned, folder, 1, &name, &tuned,
                                                             &self->family, 0, &error);
    rocksdb_env_set_background_threads(shared, low);
    rocksdb_env_set_high_priority_background_threads(shared, high);
    pthread_mutex_unlock(&pools);
    rocksdb_env_destroy(shared);
    return instance_outcome(folder, "open", error);
}

void instance_close(instance *self)
{
    if (self->family) rocksdb_column_family_handle_destroy(self->family);
    if (self->rocks) rocksdb_close(self->rocks);
    if (self->options) {
        rocksdb_options_destroy(self->options);
        rocksdb_cache_destroy(self->cache);
        rocksdb_readoptions_destroy(self->reads);
        rocksdb_readoptions_destroy(self->uncached_reads);
    }
    *self = (instance){0};
}
