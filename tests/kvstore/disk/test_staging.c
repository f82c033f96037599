/* Reading ahead, over a source that stands in for the disk. */
#include "kvstore/base/clock.h"
#include "kvstore/base/threads.h"
#include "kvstore/disk/staging.h"
#include "tests/support/testing.h"

#include <stdatomic.h>

enum { ROWS = 8192, BATCHES = 3 };

typedef struct fake_disk {
    bool sleeps;
    atomic_uint readers;
    atomic_bool had_readers[BACKGROUND_MAX_THREADS + 2]; /* at once, by their number */
} fake_disk;

static status read_fake(void *source, uint32_t table, sort_item *wanted, size_t count,
                        record_visitor visit, void *context)
{
    fake_disk *disk = source;
    disk->had_readers[++disk->readers] = true;
    status result = STATUS_OK;
    for (size_t i = 0; i < count && result == STATUS_OK; i++) {
        if (disk->sleeps && i % 4 == 0) sleep_seconds(100e-6);
        row_record record = {.rowwise = (float)(wanted[i].key + table)};
        result = visit(context, wanted[i].value, &record);
    }
    disk->readers--;
    return result;
}

static status keep_value(void *values, uint64_t tag, const row_record *record)
{
    ((float *)values)[tag] = record->rowwise;
    return STATUS_OK;
}

/* The caller counts as one. */
static unsigned most_readers(bool sleeps, size_t request_bytes)
{
    static sort_item wanted[ROWS];
    static float values[ROWS];
    fake_disk disk = {.sleeps = sleeps};
    staging *staged;
    assert_ok(staging_create(read_fake, &disk, request_bytes, &staged));
    for (uint32_t table = 0; table < BATCHES; table++) {
        for (size_t i = 0; i < ROWS; i++) wanted[i] = (sort_item){10 * i, i};
        staging_begin(staged);
        assert_ok(staging_add(staged, table, sizeof(row_record), wanted, ROWS));
        assert_ok(staging_submit(staged));
        size_t left = ROWS;
        assert_ok(staging_take(staged, table, wanted, &left, keep_value, values));
        assert_int_equal(left, 0);
        for (size_t i = 0; i < ROWS; i++) assert_true(values[i] == (float)(10 * i + table));
    }
    staging_destroy(staged);
    unsigned most = COUNT_OF(disk.had_readers) - 1;
    while (!disk.had_readers[most]) most--;
    return most;
}

static void more_threads_read_only_while_the_disk_makes_them_wait(void **state)
{
    (void)state;
    assert_in_range(most_readers(false, 8 * MIB), 1, 2);
    assert_in_range(most_readers(true, 8 * MIB), 4, BACKGROUND_MAX_THREADS + 1);
    assert_in_range(most_readers(true, MIB), 1, 2);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(more_threads_read_only_while_the_disk_makes_them_wait),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
