/* New table files are compacted by how deep they lie, and only later by how many they are. */
#include "kvstore/base/clock.h"
#include "kvstore/base/files.h"
#include "kvstore/disk/rocksdb/disk.h"
#include "kvstore/disk/rocksdb/disk_level0.h"
#include "tests/support/testing.h"

static const row_shape shape = {.dim = 1};

static void write_ends(disk_db *db, uint64_t first, uint64_t last)
{
    record_map rows = {0};
    assert_ok(record_map_reserve(&rows, 2, 2 * sizeof(row_record)));
    *record_map_put(&rows, 0, first, sizeof(row_record)) = (row_record){0};
    *record_map_put(&rows, 0, last, sizeof(row_record)) = (row_record){0};
    assert_ok(disk_write(db, &rows));
    record_map_free(&rows);
}

static status count_table_file(void *count, const char *name)
{
    *(int *)count += disk_file_is_immutable(name);
    return STATUS_OK;
}

static int table_files(const char *folder)
{
    int count = 0;
    assert_ok(folder_visit(folder, count_table_file, &count));
    return count;
}

/* Over one file that spans them all, so that they land in level 0. Each overlaps the next `reach`.
 */
static void assert_compacted_at(int files, uint64_t reach)
{
    char *root = temp_folder_create();
    file_path folder;
    assert_ok(path_format(&folder, "%s/db", root));
    disk_options options = {&shape, 1, .cache_bytes = MIB, .write_bytes = MIB};
    disk_db *db;
    assert_ok(disk_open(folder.chars, &options, &db));
    write_ends(db, 0, UINT64_MAX);
    for (int i = 1; i <= files; i++) {
        assert_int_equal(table_files(folder.chars), i);
        write_ends(db, (uint64_t)i * 10, ((uint64_t)i + reach) * 10 + 1);
    }
    for (int waits = 0; table_files(folder.chars) > files; waits++) {
        assert_true(waits < 6000);
        sleep_seconds(0.01);
    }
    disk_close(db);
    temp_folder_remove(root);
}

static void files_that_overlap_are_soon_compacted(void **state)
{
    (void)state;
    /* The depth is looked at before each write. */
    assert_compacted_at(LEVEL0_DEPTH_LIMIT / 2 + 1, 100);
}

static void files_side_by_side_wait_longer(void **state)
{
    (void)state;
    assert_compacted_at(LEVEL0_FILE_LIMIT / 2, 2);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(files_that_overlap_are_soon_compacted),
        cmocka_unit_test(files_side_by_side_wait_longer),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
