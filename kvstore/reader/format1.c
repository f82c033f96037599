#include "kvstore/reader/format1.h"

#include "kvstore/disk/rocksdb/instance.h"
#include "kvstore/disk/rocksdb/key.h"

#include <stdlib.h>

enum { READ_BATCH = 64 };

struct format1_db {
    file_path folder;
    const row_shape *shapes;
    instance live;
    uint64_t file_bytes, files;
};

status format1_open(const char *folder, const row_shape *shapes, size_t cache_bytes,
                    bool direct_reads, format1_db **opened)
{
    TRY(ALLOC(*opened, 1));
    format1_db *db = *opened;
    db->shapes = shapes;
    TRY(path_format(&db->folder, "%s", folder));
    instance_options options = {cache_bytes, ALL_FILES, direct_reads};
    TRY(instance_open(folder, &options, &db->live));
    const rocksdb_livefiles_t *files = rocksdb_livefiles(db->live.rocks);
    db->files = (uint64_t)rocksdb_livefiles_count(files);
    for (uint64_t i = 0; i < db->files; i++)
        db->file_bytes += rocksdb_livefiles_size(files, (int)i);
    rocksdb_livefiles_destroy(files);
    return STATUS_OK;
}

void format1_close(format1_db *db)
{
    if (db) instance_close(&db->live);
    free(db);
}

typedef struct reader {
    const format1_db *db;
    uint32_t table;
    format1_visitor visit;
    void *context;
} reader;

static status deliver(const reader *read, uint64_t tag, const char *value, size_t size)
{
    row_record aligned[MAX_RECORD_BYTES / sizeof(row_record) + 1];
    if (!record_is_valid(&read->db->shapes[read->table], value, size))
        return FAIL(STATUS_CORRUPT, "%s holds a malformed row of %zu bytes in table number %u",
                    read->db->folder.chars, size, read->table);
    memcpy(aligned, value, size);
    return read->visit(read->context, tag, aligned);
}

static status read_batch(const reader *read, const uint64_t *hashes, size_t first, size_t count)
{
    disk_key keys[READ_BATCH];
    const char *key_pointers[READ_BATCH] = {0};
    size_t key_sizes[READ_BATCH] = {0};
    rocksdb_pinnableslice_t *values[READ_BATCH];
    char *errors[READ_BATCH];
    for (size_t i = 0; i < count; i++) {
        keys[i] = key_of(read->table, hashes[first + i]);
        key_pointers[i] = keys[i].bytes;
        key_sizes[i] = KEY_BYTES;
    }
    const instance *live = &read->db->live;
    rocksdb_batched_multi_get_cf(live->rocks, live->reads, live->family, count, key_pointers,
                                 key_sizes, values, errors, false);
    status result = STATUS_OK;
    for (size_t i = 0; i < count; i++) {
        if (errors[i]) result = instance_outcome(read->db->folder.chars, "read", errors[i]);
        if (!values[i]) continue;
        size_t size;
        const char *value = rocksdb_pinnableslice_value(values[i], &size);
        if (result == STATUS_OK) result = deliver(read, first + i, value, size);
        rocksdb_pinnableslice_destroy(values[i]);
    }
    return result;
}

status format1_read(format1_db *db, uint32_t table, const uint64_t *hashes, size_t count,
                    format1_visitor visit, void *context)
{
    reader read = {db, table, visit, context};
    for (size_t done = 0; done < count; done += READ_BATCH)
        TRY(read_batch(&read, hashes, done, MIN(count - done, READ_BATCH)));
    return STATUS_OK;
}

static status scan_range(const reader *read, rocksdb_iterator_t *cursor, hash_range range,
                         size_t limit)
{
    disk_key start = key_of(read->table, range.first);
    rocksdb_iter_seek(cursor, start.bytes, KEY_BYTES);
    for (; limit && rocksdb_iter_valid(cursor); rocksdb_iter_next(cursor), limit--) {
        size_t size;
        const char *key = rocksdb_iter_key(cursor, &size);
        uint32_t table;
        uint64_t hash;
        if (!parse_key(key, size, &table, &hash))
            return FAIL(STATUS_CORRUPT, "%s holds a malformed key", read->db->folder.chars);
        if (table != read->table || hash > range.last) break;
        const char *value = rocksdb_iter_value(cursor, &size);
        TRY(deliver(read, hash, value, size));
    }
    char *error = NULL;
    rocksdb_iter_get_error(cursor, &error);
    return instance_outcome(read->db->folder.chars, "read", error);
}

status format1_scan(format1_db *db, uint32_t table, hash_range range, size_t limit,
                    format1_visitor visit, void *context)
{
    rocksdb_iterator_t *cursor = rocksdb_create_iterator(db->live.rocks, db->live.reads);
    status result = scan_range(&(reader){db, table, visit, context}, cursor, range, limit);
    rocksdb_iter_destroy(cursor);
    return result;
}

uint64_t format1_file_bytes(const format1_db *db)
{
    return db->file_bytes;
}

uint64_t format1_memory_bytes(const format1_db *db)
{
    return rocksdb_cache_get_usage(db->live.cache) + db->files * OPEN_FILE_BYTES;
}
