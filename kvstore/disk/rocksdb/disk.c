#include "kvstore/disk/rocksdb/disk.h"

#include "kvstore/base/clock.h"
#include "kvstore/base/files.h"
#include "kvstore/base/threads.h"
#include "kvstore/disk/rocksdb/disk_exit.h"
#include "kvstore/disk/rocksdb/disk_expiry.h"
#include "kvstore/disk/rocksdb/disk_key.h"
#include "kvstore/disk/rocksdb/disk_level0.h"
#include "kvstore/disk/rocksdb/disk_tuning.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { READ_BATCH = 256 };

typedef struct instance {
    rocksdb_t *rocks; /* or NULL */
    rocksdb_column_family_handle_t *family;
} instance;

struct disk_db {
    file_path folder;
    bool readonly;
    uint32_t table_count;
    row_shape *shapes;
    disk_tuning tuning;
    disk_expiry expiry;
    atomic_bool cancelled;

    /* Taken exclusively only to change `live`, which only the thread that writes does. */
    pthread_rwlock_t lock;
    instance live;

    /* That thread's own. */
    bool failed;       /* `live` only serves reads, until it is replaced */
    unsigned replaced; /* times */
    level0_watch level0;
};

/* Frees `error`, which may be NULL. */
static status outcome(const disk_db *db, const char *verb, char *error)
{
    if (!error) return STATUS_OK;
    /* At open, RocksDB also calls it corruption when it merely failed to reach a file. */
    bool corrupt = strncmp(error, "Corruption", 10) == 0 && !strstr(error, "IO error");
    status code = corrupt ? STATUS_CORRUPT : STATUS_IO_ERROR;
    status_set_message("cannot %s the rows in %s: %s", verb, db->folder.chars, error);
    rocksdb_free(error);
    return code;
}

void disk_set_rule(disk_db *db, uint32_t table, const expiry_rule *rule)
{
    disk_expiry_set(&db->expiry, table, rule);
}

/* ---- Opening and closing ---- */

static void instance_close(instance *self)
{
    if (self->family) rocksdb_column_family_handle_destroy(self->family);
    if (self->rocks) rocksdb_close(self->rocks);
}

static status instance_open(const disk_db *db, const char *folder, instance *self)
{
    const char *name = "default";
    const rocksdb_options_t *options = db->tuning.options;
    char *error = NULL;
    *self = (instance){0};
    if (db->readonly)
        self->rocks = rocksdb_open_for_read_only_column_families(
            options, folder, 1, &name, &options, &self->family, 0, &error);
    else
        self->rocks = rocksdb_open_column_families(options, folder, 1, &name, &options,
                                                   &self->family, &error);
    disk_exit_guard(db->readonly);
    return outcome(db, "open", error);
}

/* A build of RocksDB with assertions aborts if it cannot write the head of its LOG. */
static status check_room_to_open(const char *folder)
{
    static const char filler[128 * 1024];
    file_path probe;
    TRY(folder_create(folder));
    TRY(path_format(&probe, "%s/probe", folder));
    status result = file_write(probe.chars, filler, sizeof filler);
    unlink(probe.chars);
    return result;
}

static status go_live(disk_db *db, const char *folder)
{
    instance next;
    TRY(check_room_to_open(folder));
    TRY(instance_open(db, folder, &next));
    pthread_rwlock_wrlock(&db->lock);
    instance old = db->live;
    db->live = next;
    pthread_rwlock_unlock(&db->lock);
    instance_close(&old);
    return STATUS_OK;
}

static status link_files(disk_db *db, const char *folder)
{
    TRY(folder_remove(folder));
    char *error = NULL;
    rocksdb_checkpoint_t *snapshot = rocksdb_checkpoint_object_create(db->live.rocks, &error);
    /* There is never a memtable to flush. */
    if (snapshot) rocksdb_checkpoint_create(snapshot, folder, UINT64_MAX, &error);
    rocksdb_checkpoint_object_destroy(snapshot);
    return outcome(db, "snapshot", error);
}

static status live_folder(const disk_db *db, unsigned replaced, file_path *folder)
{
    return path_format(folder, "%s%s", db->folder.chars, replaced % 2 ? ".second" : "");
}

/* After an I/O error RocksDB refuses writes, and its C API cannot resume. Nor is it safe to close
 * and reopen: its manifest may name the file of a failed ingestion, which it has deleted. A
 * snapshot has only what succeeded, and the old database serves reads until the new one is open. */
static status replace_failed(disk_db *db)
{
    file_path old;
    file_path next;
    TRY(live_folder(db, db->replaced, &old));
    TRY(live_folder(db, db->replaced + 1, &next));
    rocksdb_cancel_all_background_work(db->live.rocks, true);
    TRY(link_files(db, next.chars));
    TRY(go_live(db, next.chars));
    db->failed = false;
    db->level0 = (level0_watch){0};
    db->replaced++;
    (void)folder_remove(old.chars);
    return STATUS_OK;
}

status disk_start(disk_db *db)
{
    if (!db->live.rocks) return go_live(db, db->folder.chars);
    return db->failed ? replace_failed(db) : STATUS_OK;
}

static status set_up(disk_db *db, const char *folder, const disk_options *options)
{
    TRY(path_format(&db->folder, "%s", folder));
    TRY(ALLOC(db->shapes, db->table_count));
    memcpy(db->shapes, options->shapes, db->table_count * sizeof *db->shapes);
    disk_tuning_init(&db->tuning, options->cache_bytes, options->write_bytes, db->readonly);
    if (db->readonly) return instance_open(db, folder, &db->live);
    return disk_expiry_init(&db->expiry, db->shapes, db->table_count, db->tuning.options);
}

status disk_open(const char *folder, const disk_options *options, disk_db **opened)
{
    disk_db *db;
    TRY(ALLOC(db, 1));
    db->readonly = options->readonly;
    db->table_count = options->table_count;
    shared_lock_init(&db->lock);
    status result = set_up(db, folder, options);
    if (result == STATUS_OK)
        *opened = db;
    else
        disk_close(db);
    return result;
}

void disk_cancel(disk_db *db)
{
    db->cancelled = true;
    pthread_rwlock_rdlock(&db->lock);
    if (db->live.rocks) rocksdb_cancel_all_background_work(db->live.rocks, false);
    pthread_rwlock_unlock(&db->lock);
}

void disk_close(disk_db *db)
{
    if (!db) return;
    instance_close(&db->live);
    disk_tuning_free(&db->tuning);
    pthread_rwlock_destroy(&db->lock);
    disk_expiry_free(&db->expiry);
    free(db->shapes);
    free(db);
}

/* ---- Reading ---- */

typedef struct reader {
    disk_db *db;
    uint32_t table;
    record_visitor visit;
    void *context;
    buffer aligned;
} reader;

/* Holds the lock until end_read, whatever the result. */
static status begin_read(reader *read)
{
    disk_db *db = read->db;
    pthread_rwlock_rdlock(&db->lock);
    return buffer_reserve(&read->aligned, record_size(&db->shapes[read->table], true));
}

static status end_read(reader *read, status result)
{
    pthread_rwlock_unlock(&read->db->lock);
    buffer_free(&read->aligned);
    return result;
}

static status deliver(reader *read, uint64_t tag, const char *value, size_t size)
{
    if (!record_is_valid(&read->db->shapes[read->table], value, size))
        return FAIL(STATUS_CORRUPT, "%s holds a malformed row of %zu bytes in table number %u",
                    read->db->folder.chars, size, read->table);
    memcpy(read->aligned.data, value, size);
    return read->visit(read->context, tag, read->aligned.data);
}

static status read_batch(reader *read, const sort_item *wanted, size_t count)
{
    disk_key keys[READ_BATCH];
    const char *key_pointers[READ_BATCH] = {0};
    size_t key_sizes[READ_BATCH] = {0};
    rocksdb_pinnableslice_t *values[READ_BATCH];
    char *errors[READ_BATCH];
    for (size_t i = 0; i < count; i++) {
        keys[i] = key_of(read->table, wanted[i].key);
        key_pointers[i] = keys[i].bytes;
        key_sizes[i] = KEY_BYTES;
    }
    disk_db *db = read->db;
    rocksdb_batched_multi_get_cf(db->live.rocks, db->tuning.point_reads, db->live.family, count,
                                 key_pointers, key_sizes, values, errors, true);
    status result = STATUS_OK;
    for (size_t i = 0; i < count; i++) {
        if (errors[i]) result = outcome(db, "read", errors[i]);
        if (!values[i]) continue;
        size_t size;
        const char *value = rocksdb_pinnableslice_value(values[i], &size);
        if (result == STATUS_OK) result = deliver(read, wanted[i].value, value, size);
        rocksdb_pinnableslice_destroy(values[i]);
    }
    return result;
}

status disk_read(disk_db *db, uint32_t table, const sort_item *wanted, size_t count,
                 record_visitor visit, void *context)
{
    reader read = {db, table, visit, context, {0}};
    status result = begin_read(&read);
    for (size_t done = 0; db->live.rocks && done < count && result == STATUS_OK; done += READ_BATCH)
        result = read_batch(&read, wanted + done, MIN(count - done, READ_BATCH));
    return end_read(&read, result);
}

static status scan_range(reader *read, rocksdb_iterator_t *cursor, uint64_t first, uint64_t last,
                         size_t limit)
{
    disk_key start = key_of(read->table, first);
    rocksdb_iter_seek(cursor, start.bytes, KEY_BYTES);
    for (; limit && rocksdb_iter_valid(cursor); rocksdb_iter_next(cursor), limit--) {
        size_t size;
        const char *key = rocksdb_iter_key(cursor, &size);
        uint32_t table;
        uint64_t hash;
        if (!parse_key(key, size, &table, &hash))
            return FAIL(STATUS_CORRUPT, "%s holds a malformed key", read->db->folder.chars);
        if (table != read->table || hash > last) break;
        const char *value = rocksdb_iter_value(cursor, &size);
        TRY(deliver(read, hash, value, size));
    }
    char *error = NULL;
    rocksdb_iter_get_error(cursor, &error);
    return outcome(read->db, "read", error);
}

status disk_scan(disk_db *db, uint32_t table, uint64_t first, uint64_t last, size_t limit,
                 record_visitor visit, void *context)
{
    reader read = {db, table, visit, context, {0}};
    status result = begin_read(&read);
    if (result == STATUS_OK && db->live.rocks) {
        rocksdb_iterator_t *cursor = rocksdb_create_iterator(db->live.rocks, db->tuning.scans);
        result = scan_range(&read, cursor, first, last, limit);
        rocksdb_iter_destroy(cursor);
    }
    return end_read(&read, result);
}

static uint64_t property(disk_db *db, const char *name)
{
    pthread_rwlock_rdlock(&db->lock);
    char *digits = db->live.rocks ? rocksdb_property_value(db->live.rocks, name) : NULL;
    pthread_rwlock_unlock(&db->lock);
    uint64_t value = digits ? strtoull(digits, NULL, 10) : 0;
    rocksdb_free(digits);
    return value;
}

uint64_t disk_file_bytes(disk_db *db)
{
    return property(db, "rocksdb.total-sst-files-size");
}

uint64_t disk_memory_bytes(disk_db *db)
{
    return rocksdb_cache_get_usage(db->tuning.cache) +
           property(db, "rocksdb.estimate-table-readers-mem");
}

/* Of the keys from `first` up to `end`. */
static uint64_t range_bytes(disk_db *db, const char *first, size_t first_size, disk_key end)
{
    const char *end_bytes = end.bytes;
    size_t end_size = KEY_BYTES;
    uint64_t bytes = 0;
    char *error = NULL;
    pthread_rwlock_rdlock(&db->lock);
    if (db->live.rocks)
        rocksdb_approximate_sizes(db->live.rocks, 1, &first, &first_size, &end_bytes, &end_size,
                                  &bytes, &error);
    pthread_rwlock_unlock(&db->lock);
    rocksdb_free(error);
    return bytes;
}

uint64_t disk_table_bytes(disk_db *db, uint32_t table)
{
    disk_key first = key_of(table, 0);
    return range_bytes(db, first.bytes, KEY_BYTES, key_of(table + 1, 0));
}

/* ---- Writing ---- */

/* Values are entry indexes. */
static void sort_by_key(const record_map *rows, sort_item *order)
{
    for (size_t i = 0; i < rows->count; i++)
        order[i] = (sort_item){record_map_entry(rows, i)->hash, i};
    sort_items(order, rows->count);
    for (size_t i = 0; i < rows->count; i++)
        order[i].key = record_map_entry(rows, order[i].value)->table;
    sort_items(order, rows->count);
}

static status write_table_file(disk_db *db, const record_map *rows, const sort_item *order,
                               const char *path)
{
    char *error = NULL;
    rocksdb_sstfilewriter_t *file =
        rocksdb_sstfilewriter_create(db->tuning.file_options, db->tuning.options);
    rocksdb_sstfilewriter_open(file, path, &error);
    for (size_t i = 0; i < rows->count && !error; i++) {
        const map_entry *entry = record_map_entry(rows, order[i].value);
        disk_key key = key_of(entry->table, entry->hash);
        if (entry->size)
            rocksdb_sstfilewriter_put(file, key.bytes, KEY_BYTES,
                                      (const char *)record_map_record(rows, entry), entry->size,
                                      &error);
        else
            rocksdb_sstfilewriter_delete(file, key.bytes, KEY_BYTES, &error);
    }
    if (!error) rocksdb_sstfilewriter_finish(file, &error);
    rocksdb_sstfilewriter_destroy(file);
    return outcome(db, "write", error);
}

/* RocksDB's writer evicts its file from the page cache, though new spills are read the most and are
 * about to be compacted. So it writes to memory, and the file is a copy of that. Being cached also
 * spares ingestion a read of the last rows' block, whose failure RocksDB 7.8 would ignore. */
static status write_cached_file(disk_db *db, const record_map *rows, const sort_item *order,
                                const char *path)
{
    int memory = memfd_create("ebbkv-spill", MFD_CLOEXEC);
    if (memory < 0) return write_table_file(db, rows, order, path);
    file_path draft;
    status result = path_format(&draft, "/proc/self/fd/%d", memory);
    if (result == STATUS_OK) result = write_table_file(db, rows, order, draft.chars);
    if (result == STATUS_OK) result = file_copy(draft.chars, path);
    /* A forked child would otherwise keep its pages alive. */
    if (ftruncate(memory, 0) != 0 && result == STATUS_OK) result = file_error("empty", draft.chars);
    close(memory);
    return result;
}

/* RocksDB never stalls ingestion, so without this level 0 would grow until reads crawl. A
 * compaction that fails ends the wait, as it may be retried for ever. */
static void wait_for_compaction(disk_db *db)
{
    uint64_t errors = property(db, "rocksdb.background-errors");
    while (!db->cancelled && level0_tend(&db->level0, db->live.rocks) &&
           property(db, "rocksdb.background-errors") == errors &&
           property(db, "rocksdb.num-running-compactions") > 0)
        sleep_seconds(0.01);
}

/* If RocksDB 7.8 fails to read a file's first block, it reports success and files it under the
 * empty key, where no read looks. */
static status check_not_misfiled(disk_db *db)
{
    if (!range_bytes(db, "", 0, key_of(0, 0))) return STATUS_OK;
    char *error = NULL;
    rocksdb_delete_file_in_range(db->live.rocks, "", 0, "", 0, &error);
    db->failed = error != NULL;
    TRY(outcome(db, "write", error));
    return FAIL(STATUS_IO_ERROR,
                "cannot write the rows in %s: a new file could not be read back: %s",
                db->folder.chars, strerror(EIO));
}

static status ingest(disk_db *db, const char *path)
{
    TRY(disk_start(db));
    char *error = NULL;
    rocksdb_ingest_external_file(db->live.rocks, &path, 1, db->tuning.ingestion, &error);
    db->failed = error != NULL;
    TRY(outcome(db, "write", error));
    return check_not_misfiled(db);
}

status disk_write(disk_db *db, const record_map *rows)
{
    file_path path;
    TRY(path_format(&path, "%s.incoming", db->folder.chars));
    TRY(disk_start(db));
    /* One that is left over is a link to a live table file, which writing would truncate. */
    TRY(folder_remove(path.chars));
    sort_item *order;
    TRY(ALLOC(order, 2 * rows->count));
    sort_by_key(rows, order);
    status result = write_cached_file(db, rows, order, path.chars);
    free(order);

    if (result == STATUS_OK) {
        wait_for_compaction(db);
        result = ingest(db, path.chars);
        /* The error may be an old one, of a compaction. */
        if (result != STATUS_OK && !db->cancelled) result = ingest(db, path.chars);
    }
    unlink(path.chars);
    return result;
}

void disk_compact(disk_db *db, uint32_t table)
{
    disk_key first = key_of(table, 0);
    disk_key last = key_of(table, UINT64_MAX);
    pthread_rwlock_rdlock(&db->lock);
    if (db->live.rocks && !db->cancelled)
        rocksdb_compact_range_opt(db->live.rocks, db->tuning.compaction, first.bytes, KEY_BYTES,
                                  last.bytes, KEY_BYTES);
    pthread_rwlock_unlock(&db->lock);
}

status disk_link_snapshot(disk_db *db, const char *folder)
{
    TRY(disk_start(db));
    return link_files(db, folder);
}

bool disk_file_is_needed(const char *name)
{
    return disk_file_is_immutable(name) || strcmp(name, "CURRENT") == 0 ||
           strncmp(name, "MANIFEST-", strlen("MANIFEST-")) == 0;
}

bool disk_file_is_immutable(const char *name)
{
    const char *extension = strrchr(name, '.');
    return extension && strcmp(extension, ".sst") == 0;
}
