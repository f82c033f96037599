/* Plain RocksDB, with no row cache: a step reads each table's distinct ids in one sorted batch, and
 * writes them back in one. It has a bloom filter, no log, no compression, and a block cache of the
 * store's whole memory, with its write buffers on top. */
#include "bench/baselines/workers.h"
#include "kvstore/base/files.h"

#include <endian.h>
#include <errno.h>
#include <rocksdb/c.h>
#include <stdio.h>

enum { KEY_BYTES = 10, FILL_BATCH = 4096 };

typedef struct row_key {
    char bytes[KEY_BYTES]; /* the table and the id, big-endian */
    uint32_t slot;
} row_key;

/* A table's distinct rows, from a forward pass to its update. Group g is in slot g + 1. */
typedef struct fetched_rows {
    buffer memory;
    row_view rows;
    row_groups groups;
    uint32_t *slots; /* of each id */
    row_key *keys;   /* sorted */
    const char **key_bytes;
    rocksdb_pinnableslice_t **values;
    char **errors;
} fetched_rows;

typedef struct rocksdb_baseline {
    engine base;
    const workload *load;
    workers team;
    char folder[PATH_MAX];
    rocksdb_options_t *options;
    rocksdb_readoptions_t *reading;
    rocksdb_writeoptions_t *writing;
    rocksdb_t *db;
    rocksdb_column_family_handle_t *family;
    fetched_rows *tables;
    uint32_t *counting; /* 0, 1, 2, ... */
    size_t *key_sizes;
    uint64_t step;
} rocksdb_baseline;

/* Turns RocksDB's error message into a status, and frees the message. */
static status from_rocksdb(char *error)
{
    if (!error) return STATUS_OK;
    status result = FAIL(STATUS_IO_ERROR, "the RocksDB peer: %s", error);
    rocksdb_free(error);
    return result;
}

static row_key key_of(size_t table, uint64_t id, uint32_t slot)
{
    row_key key = {{(char)(table >> 8), (char)table}, slot};
    id = htobe64(id);
    memcpy(key.bytes + 2, &id, sizeof id);
    return key;
}

static int compare_keys(const void *left, const void *right)
{
    return memcmp(left, right, KEY_BYTES);
}

enum { RECORD_PARTS = 3 };

/* A stored value is a row's weights, element-wise state and row-wise state. */
typedef struct record {
    char *parts[RECORD_PARTS];
    size_t sizes[RECORD_PARTS];
} record;

static record record_at(const row_view *rows, size_t slot)
{
    size_t weight_bytes = shape_weight_bytes(&rows->shape);
    size_t state_bytes = shape_state_bytes(&rows->shape);
    return (record){{rows->weights + slot * weight_bytes, (char *)rows->state + slot * state_bytes,
                     (char *)(rows->rowwise + slot)},
                    {weight_bytes, state_bytes, sizeof(float)}};
}

static void put_row(rocksdb_writebatch_t *batch, const row_key *key, const row_view *rows,
                    size_t slot)
{
    record row = record_at(rows, slot);
    const char *bytes = key->bytes;
    size_t size = KEY_BYTES;
    rocksdb_writebatch_putv(batch, 1, &bytes, &size, RECORD_PARTS, (const char *const *)row.parts,
                            row.sizes);
}

static status write_and_destroy(const rocksdb_baseline *baseline, rocksdb_writebatch_t *batch)
{
    char *error = NULL;
    rocksdb_write(baseline->db, baseline->writing, batch, &error);
    rocksdb_writebatch_destroy(batch);
    return from_rocksdb(error);
}

/* Copies the value that RocksDB gave for key `index` into the key's slot, or returns the key's
 * error. */
static status accept_value(fetched_rows *fetched, size_t index)
{
    TRY(from_rocksdb(fetched->errors[index]));
    if (!fetched->values[index]) return FAIL(STATUS_CORRUPT, "the RocksDB peer lost a row");
    size_t size;
    const char *value = rocksdb_pinnableslice_value(fetched->values[index], &size);
    record row = record_at(&fetched->rows, fetched->keys[index].slot);
    for (size_t part = 0; part < RECORD_PARTS; value += row.sizes[part++])
        memcpy(row.parts[part], value, row.sizes[part]);
    rocksdb_pinnableslice_destroy(fetched->values[index]);
    return STATUS_OK;
}

static status pool_table(void *context, table_work *work, size_t table, const step_data *data)
{
    const rocksdb_baseline *baseline = context;
    fetched_rows *fetched = &baseline->tables[table];
    row_groups *groups = &fetched->groups;
    size_t first = table * workload_table_ids(baseline->load);
    table_ops_group(work, data->rows + first, baseline->counting, groups);
    for (uint32_t group = 0; group < groups->count; group++) {
        uint64_t id = data->ids[first + groups->terms[groups->starts[group]]];
        fetched->keys[group] = key_of(table, id, group + 1);
        for (uint32_t term = groups->starts[group]; term < groups->starts[group + 1]; term++) {
            fetched->slots[groups->terms[term]] = group + 1;
            groups->terms[term] = work->gradient_rows[groups->terms[term]];
        }
    }
    qsort(fetched->keys, groups->count, sizeof *fetched->keys, compare_keys);
    rocksdb_batched_multi_get_cf(baseline->db, baseline->reading, baseline->family, groups->count,
                                 fetched->key_bytes, baseline->key_sizes, fetched->values,
                                 fetched->errors, true);
    status result = STATUS_OK;
    for (size_t index = 0; index < groups->count; index++) {
        status accepted = accept_value(fetched, index);
        if (accepted != STATUS_OK) result = accepted;
    }
    table_ops_pool(work, &fetched->rows, fetched->slots, table, data);
    return result;
}

static status update_table(void *context, table_work *work, size_t table, const step_data *data)
{
    const rocksdb_baseline *baseline = context;
    fetched_rows *fetched = &baseline->tables[table];
    table_ops_update(work, &fetched->rows, baseline->counting + 1, &fetched->groups, table, data,
                     baseline->step);
    rocksdb_writebatch_t *batch = rocksdb_writebatch_create();
    for (const row_key *key = fetched->keys; key < fetched->keys + fetched->groups.count; key++)
        put_row(batch, key, &fetched->rows, key->slot);
    return write_and_destroy(baseline, batch);
}

static status lookup(engine *self, const step_data *data)
{
    return workers_run(&((rocksdb_baseline *)self)->team, pool_table, self, data);
}

static status train(engine *self, const step_data *data)
{
    rocksdb_baseline *baseline = (rocksdb_baseline *)self;
    baseline->step++;
    TRY(workers_run(&baseline->team, pool_table, baseline, data));
    return workers_run(&baseline->team, update_table, baseline, data);
}

static void close_baseline(engine *self)
{
    rocksdb_baseline *baseline = (rocksdb_baseline *)self;
    if (baseline->family) rocksdb_column_family_handle_destroy(baseline->family);
    if (baseline->db) rocksdb_close(baseline->db);
    if (baseline->options) {
        (void)folder_remove(baseline->folder);
        rocksdb_options_destroy(baseline->options);
        rocksdb_readoptions_destroy(baseline->reading);
        rocksdb_writeoptions_destroy(baseline->writing);
    }
    for (size_t table = 0; baseline->tables && table < baseline->load->tables; table++) {
        fetched_rows *fetched = &baseline->tables[table];
        buffer_free(&fetched->memory);
        row_groups_free(&fetched->groups);
        free(fetched->slots);
        free(fetched->keys);
        free(fetched->key_bytes);
        free(fetched->values);
        free(fetched->errors);
    }
    workers_free(&baseline->team);
    free(baseline->tables);
    free(baseline->counting);
    free(baseline->key_sizes);
    free(baseline);
}

static void set_options(rocksdb_baseline *baseline)
{
    rocksdb_block_based_table_options_t *table = rocksdb_block_based_options_create();
    rocksdb_cache_t *cache = rocksdb_cache_create_lru(workload_memory_bytes(baseline->load));
    rocksdb_block_based_options_set_block_cache(table, cache);
    rocksdb_block_based_options_set_filter_policy(table,
                                                  rocksdb_filterpolicy_create_bloom_full(10));
    baseline->options = rocksdb_options_create();
    rocksdb_options_set_block_based_table_factory(baseline->options, table);
    rocksdb_block_based_options_destroy(table);
    rocksdb_cache_destroy(cache);
    rocksdb_options_set_create_if_missing(baseline->options, true);
    rocksdb_options_set_compression(baseline->options, rocksdb_no_compression);
    rocksdb_options_set_level_compaction_dynamic_level_bytes(baseline->options, true);
    rocksdb_options_set_memtable_prefix_bloom_size_ratio(baseline->options, 0.02);
    rocksdb_options_set_memtable_whole_key_filtering(baseline->options, true);
    rocksdb_options_set_use_direct_reads(baseline->options, baseline->load->direct_reads);
    baseline->reading = rocksdb_readoptions_create();
    baseline->writing = rocksdb_writeoptions_create();
    rocksdb_writeoptions_disable_WAL(baseline->writing, true);
}

static status open_database(rocksdb_baseline *baseline)
{
    const char *parent = temporary_folder();
    (void)snprintf(baseline->folder, sizeof baseline->folder, "%s/ebbkv-peer-XXXXXX", parent);
    if (!mkdtemp(baseline->folder))
        return FAIL(STATUS_IO_ERROR, "cannot make a folder in %s: %s", parent, strerror(errno));
    set_options(baseline);
    const char *name = "default";
    const rocksdb_options_t *options = baseline->options;
    char *error = NULL;
    baseline->db = rocksdb_open_column_families(options, baseline->folder, 1, &name, &options,
                                                &baseline->family, &error);
    return from_rocksdb(error);
}

/* Writes a table's first rows in key order, which is several times as fast as random order. Each
 * row is built in slot 1. */
static status fill_table(rocksdb_baseline *baseline, size_t table, row_key *keys)
{
    size_t count = baseline->load->rows;
    const row_view *rows = &baseline->tables[table].rows;
    for (uint32_t row = 0; row < count; row++)
        keys[row] = key_of(table, workload_id(table, row), row);
    qsort(keys, count, sizeof *keys, compare_keys);
    for (size_t first = 0; first < count; first += FILL_BATCH) {
        rocksdb_writebatch_t *batch = rocksdb_writebatch_create();
        for (size_t i = first; i < MIN(first + FILL_BATCH, count); i++) {
            store_weights(record_at(rows, 1).parts[0], &rows->shape,
                          workload_first_row(workload_id(table, keys[i].slot)));
            put_row(batch, &keys[i], rows, 1);
        }
        TRY(write_and_destroy(baseline, batch));
    }
    return STATUS_OK;
}

static status fill(rocksdb_baseline *baseline)
{
    row_key *keys;
    TRY(ALLOC(keys, baseline->load->rows));
    status result = STATUS_OK;
    for (size_t table = 0; result == STATUS_OK && table < baseline->load->tables; table++)
        result = fill_table(baseline, table, keys);
    free(keys);
    if (result == STATUS_OK) rocksdb_compact_range(baseline->db, NULL, 0, NULL, 0);
    return result;
}

static status fetched_rows_init(fetched_rows *fetched, const workload *load)
{
    size_t count = workload_table_ids(load), bytes = table_ops_rows_bytes(load, count);
    TRY(buffer_reserve(&fetched->memory, bytes));
    fetched->rows = table_ops_rows_at(load, count, memset(fetched->memory.data, 0, bytes));
    TRY(row_groups_init(&fetched->groups, load));
    TRY(ALLOC(fetched->slots, count));
    TRY(ALLOC(fetched->keys, count));
    TRY(ALLOC(fetched->key_bytes, count));
    for (size_t i = 0; i < count; i++) fetched->key_bytes[i] = fetched->keys[i].bytes;
    TRY(ALLOC(fetched->values, count));
    return ALLOC(fetched->errors, count);
}

status rocksdb_baseline_open(const workload *load, unsigned threads, engine **opened)
{
    rocksdb_baseline *baseline;
    TRY(ALLOC(baseline, 1));
    *opened = &baseline->base;
    baseline->base = (engine){train, lookup, close_baseline, NULL};
    baseline->load = load;
    baseline->step = workload_fill_steps(load);
    TRY(workers_init(&baseline->team, load, threads));
    size_t count = workload_table_ids(load);
    TRY(ALLOC(baseline->counting, count + 1));
    TRY(ALLOC(baseline->key_sizes, count + 1));
    for (uint32_t i = 0; i <= count; i++)
        baseline->counting[i] = i, baseline->key_sizes[i] = KEY_BYTES;
    TRY(ALLOC(baseline->tables, load->tables));
    for (size_t table = 0; table < load->tables; table++)
        TRY(fetched_rows_init(&baseline->tables[table], load));
    TRY(open_database(baseline));
    return fill(baseline);
}
