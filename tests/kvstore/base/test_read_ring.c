/* A ring's reads give the bytes that were written, or say that they have not. */
#include "kvstore/base/files.h"
#include "kvstore/base/read_ring.h"
#include "tests/support/testing.h"

#include <fcntl.h>
#include <unistd.h>

enum { FILE_BYTES = 300 * SECTOR + 77, READS = 200, MOST_BYTES = 700 };

static uint8_t written[FILE_BYTES];

/* More reads than the ring takes, the first of which ends with the file. */
static void read_at_random(read_ring *ring, int file, bool direct, uint64_t seed)
{
    static uint8_t got[READS][MOST_BYTES];
    size_t places[READS], counts[READS], queued = 0;
    for (; queued < READS; queued++) {
        counts[queued] = 1 + random_below(&seed, MOST_BYTES);
        size_t last = FILE_BYTES - counts[queued];
        places[queued] = queued ? random_below(&seed, last) : last;
        if (!ring_queue(ring, file, direct, got[queued], counts[queued], places[queued])) break;
    }
    assert_in_range(queued, 64, READS - 1);
    assert_true(ring_finish(ring));
    for (size_t i = 0; i < queued; i++) assert_memory_equal(got[i], written + places[i], counts[i]);

    assert_true(ring_queue(ring, file, direct, got[0], 10, FILE_BYTES - 9));
    assert_false(ring_finish(ring));
    assert_true(ring_queue(ring, -1, direct, got[0], 10, 0));
    assert_false(ring_finish(ring));
}

static void reads_are_whole_or_reported(void **state)
{
    (void)state;
    read_ring *ring = ring_create();
    if (!ring) skip();
    uint64_t seed = 1;
    for (size_t i = 0; i < FILE_BYTES; i++) written[i] = (uint8_t)random_next(&seed);
    char *folder = temp_folder_create();
    file_path path;
    assert_ok(path_format(&path, "%s/rows", folder));
    int file = open(path.chars, O_CREAT | O_RDWR, 0600);
    assert_ok(file_append(file, path.chars, written, FILE_BYTES));
    int direct = open(path.chars, O_RDONLY | O_DIRECT);
    for (int pass = 0; pass < 3; pass++) {
        read_at_random(ring, file, false, random_next(&seed));
        if (direct >= 0) read_at_random(ring, direct, true, random_next(&seed));
    }
    if (direct >= 0) close(direct);
    close(file);
    ring_destroy(ring);
    temp_folder_remove(folder);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(reads_are_whole_or_reported)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
