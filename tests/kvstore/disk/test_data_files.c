/* RocksDB itself reads what ebbkv writes and lists. */
#include "kvstore/disk/rocksdb/data_file.h"
#include "kvstore/disk/rocksdb/table_file.h"
#include "tests/support/testing.h"

#include <rocksdb/c.h>

/* So many that their list takes two blocks of RocksDB's manifest. */
enum { FILES = 700 };

/* Sizes on both sides of each change in the layout. */
static size_t size_of(size_t file)
{
    static const size_t edges[] = {
        1, 127, 128, 16383, 16384, PAGE_BYTES, PAGE_BYTES + 1, 3 * PAGE_BYTES - 1};
    return file < COUNT_OF(edges) ? edges[file] : file;
}

static char byte_at(size_t file, size_t offset)
{
    return (char)hash_combine(file, offset);
}

static void check_with_rocksdb(const char *folder)
{
    char *error = NULL;
    rocksdb_options_t *options = rocksdb_options_create();
    rocksdb_options_set_max_open_files(options, 32);
    rocksdb_t *database = rocksdb_open_for_read_only(options, folder, 0, &error);
    assert_null(error);
    rocksdb_readoptions_t *reads = rocksdb_readoptions_create();
    rocksdb_iterator_t *cursor = rocksdb_create_iterator(database, reads);
    size_t file = 0, offset = 0, size;
    for (rocksdb_iter_seek_to_first(cursor); rocksdb_iter_valid(cursor);
         rocksdb_iter_next(cursor)) {
        const char *page = rocksdb_iter_value(cursor, &size);
        for (size_t i = 0; i < size; i++) assert_int_equal(page[i], byte_at(file, offset++));
        if (offset == size_of(file)) file++, offset = 0;
    }
    assert_int_equal(file, FILES);
    rocksdb_iter_destroy(cursor);
    rocksdb_readoptions_destroy(reads);
    rocksdb_close(database);
    rocksdb_options_destroy(options);
}

static void a_folder_of_data_files_is_a_database(void **state)
{
    (void)state;
    static char bytes[3 * PAGE_BYTES], read_back[3 * PAGE_BYTES];
    char *folder = temp_folder_create();
    file_store *store;
    data_file *files[FILES];
    assert_ok(files_create(folder, &(disk_settings){.budget = MIB}, false, &store));
    for (size_t file = 0; file < FILES; file++) {
        data_writer *writer;
        for (size_t i = 0; i < size_of(file); i++) bytes[i] = byte_at(file, i);
        assert_ok(data_writer_begin(store, false, &writer));
        assert_ok(data_writer_end(writer, data_writer_append(writer, bytes, size_of(file)),
                                  &files[file]));
        assert_true(files[file]->plain);
        if (file > 16) continue;
        assert_ok(data_file_verify(files[file]));
        assert_ok(data_file_read(files[file], 0, size_of(file), read_back));
        assert_memory_equal(bytes, read_back, size_of(file));
    }
    stored_file added[LISTING_FILES] = {0};
    assert_ok(files_write_database(files, FILES, folder, added));
    assert_true(added[0].digest.size > 32 * KIB);
    check_with_rocksdb(folder);
    for (size_t i = 0; i < LISTING_FILES; i++) free(added[i].name);
    for (size_t file = 0; file < FILES; file++) data_file_release(files[file]);
    files_close(store);
    temp_folder_remove(folder);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(a_folder_of_data_files_is_a_database)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
