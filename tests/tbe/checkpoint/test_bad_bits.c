/* Damage stays local: it fails the calls that need it, and is never saved as whole. */
#include "kvstore/checkpoint/contents.h"
#include "tests/tbe/checkpoint/io_hooks.h"
#include "tests/tbe/checkpoint/job.h"

#include <fcntl.h>
#include <glob.h>
#include <inttypes.h>
#include <sys/stat.h>
#include <unistd.h>

enum { DIM = 16, ROW_BYTES = 16 + 24 + 4 * DIM, PART = 700, PARTS = 3, ROWS = PARTS * PART };

/* Those whose search a damaged index block ends: its 127, and a few that pass its file's filter. */
enum { BLOCK_ROWS = 140 };

/* `evict` spills every row. */
#define CONFIG                                                                                     \
    "threads: 1\ntables: [{name: t, dim: 16}]\n"                                                   \
    "eviction: {triggers: {ID_COUNT: {above: 100000, target: 0}, MEM_UTIL: {above: 64MiB}}}"

static void flip_bit(const char *path, uint64_t bit)
{
    unsigned char byte = 0;
    int file = open(path, O_RDWR);
    assert_int_equal(pread(file, &byte, 1, (off_t)(bit / 8)), 1);
    byte ^= 1 << bit % 8;
    assert_int_equal(pwrite(file, &byte, 1, (off_t)(bit / 8)), 1);
    assert_int_equal(close(file), 0);
}

static struct stat info_of(const char *path)
{
    struct stat info;
    assert_int_equal(stat(path, &info), 0);
    return info;
}

/* Flips a bit `offset` bytes after where the id's hash first is in the scratch files of that kind.
 */
static void damage_at_hash(const char *path, uint64_t id, bool in_index, int64_t offset)
{
    glob_t found;
    uint64_t hash = hash_of_id(id);
    bool done = false;
    assert_int_equal(glob(path_of("%s/scratch/*/rows/*.sst", path).chars, 0, NULL, &found), 0);
    for (size_t i = 0; i < found.gl_pathc && !done; i++) {
        buffer bytes = {0};
        size_t size = 0;
        assert_ok(file_read(found.gl_pathv[i], GIB, &bytes, &size));
        const char *at = memmem(bytes.data, size, &hash, sizeof hash);
        /* In a row file the hash has the table's number before it, and the record's flags after. */
        done = at && in_index != (!memcmp(at - 4, "\0\0\0\0", 4) && !memcmp(at + 8, "\1\0\0\0", 4));
        if (done) flip_bit(found.gl_pathv[i], 8 * (uint64_t)(at - (char *)bytes.data + offset));
        buffer_free(&bytes);
    }
    globfree(&found);
    assert_true(done);
}

static void add_part(ebb_store *store, uint64_t part)
{
    fill_rows(store, "t", DIM, part * PART, PART, (float)part + 1);
    step_at(store, 0);
    assert_ok(ebb_evict(store));
}

/* Every id below `rows` gives its value, or an error. Returns how many give an error. */
static size_t count_unreadable(ebb_store *store, uint64_t rows, uint64_t erased)
{
    size_t unreadable = 0;
    for (uint64_t id = 0; id < rows; id++) {
        float values[DIM];
        ebb_status result =
            ebb_read(store, "t", &id, 1, &(ebb_rows){sizeof(ebb_rows), .values = values});
        uint64_t part = id / PART;
        for (size_t i = 0; result == EBB_OK && i < DIM; i++)
            assert_true(values[i] == (id == erased ? 0 : (float)part + 1));
        if (result != EBB_OK) assert_refused(result, EBB_CORRUPT, "is damaged");
        unreadable += result != EBB_OK;
    }
    return unreadable;
}

/* Says by serial which checkpoints verify. Each that does must give all its rows. */
static uint64_t whole_checkpoints(const char *path, uint64_t erased)
{
    checkpoint_id *ids;
    size_t count;
    uint64_t whole = 0;
    assert_ok(checkpoint_list(path, &ids, &count));
    for (const checkpoint_id *id = ids; id < ids + count; id++) {
        ebb_store *reader;
        ebb_status opened =
            try_open(&reader, AT(.path = path, .step = &id->step, .readonly = true), "threads: 1");
        assert_int_equal(opened == EBB_OK, checkpoint_verify(path, *id) == STATUS_OK);
        if (opened != EBB_OK) continue;
        whole |= UINT64_C(1) << id->serial;
        assert_int_equal(count_unreadable(reader, MIN(id->step, PARTS) * PART,
                                          id->step > PARTS ? erased : UINT64_MAX),
                         0);
        close_store(reader);
    }
    free(ids);
    return whole;
}

/* ---- Any bit of any file ---- */

/* Two checkpoints, and a third part that only scratch has. Returns false after the last file. */
static bool flip_and_go_on(const char *path, size_t file_index, uint64_t *seed)
{
    ebb_store *store = open_store_with(AT(.path = path), CONFIG);
    for (uint64_t part = 0; part < PARTS; part++) {
        add_part(store, part);
        if (part + 1 < PARTS) checkpoint(store);
    }
    glob_t found;
    assert_int_equal(
        glob(path_of("%s/{scratch/*/rows/*,checkpoints/*/MANIFEST,checkpoints/*/rank-0/*}", path)
                 .chars,
             GLOB_BRACE, NULL, &found),
        0);
    bool exists = file_index < found.gl_pathc;
    if (exists) {
        const char *file = found.gl_pathv[file_index];
        flip_bit(file, random_below(seed, 8 * (uint64_t)info_of(file).st_size));
        /* Any checkpoint that has the file must fail to verify. */
        uint64_t whole = whole_checkpoints(path, UINT64_MAX);
        for (size_t i = 0; i < found.gl_pathc; i++) {
            const char *folder = strstr(found.gl_pathv[i], "/checkpoints/");
            if (folder && info_of(found.gl_pathv[i]).st_ino == info_of(file).st_ino)
                assert_false(whole >> strtoul(folder + strlen("/checkpoints/"), NULL, 10) & 1);
        }
        /* With and without a read that has met the damage. */
        if (random_below(seed, 2))
            assert_in_range(count_unreadable(store, ROWS, UINT64_MAX), 0,
                            getenv("EBBKV_FAST_READS") ? ROWS : BLOCK_ROWS);
        for (int turn = 0; turn < 3; turn++) {
            step_at(store, 0);
            ebb_status result = ebb_checkpoint(store, NULL, NULL);
            if (result != EBB_OK) assert_refused(result, EBB_CORRUPT, "is damaged");
            uint64_t now = whole_checkpoints(path, UINT64_MAX);
            /* A whole one has gone only for a newer one that is whole. */
            assert_true(!(whole & ~now) || (result == EBB_OK && now > whole));
            whole = now;
        }
    }
    globfree(&found);
    close_store(store);
    assert_ok(folder_remove(path));
    return exists;
}

static void one_bit_never_gives_a_wrong_row_or_costs_a_whole_checkpoint(void **state)
{
    uint64_t seed = sampling_seed();
    size_t files = 0;
    io_watch(*state, io_let_pass);
    for (int pass = 0; pass < (long_tests() ? 40 : 1); pass++)
        for (files = SANITIZED ? seed % 4 : 0;
             flip_and_go_on(path_of("%s/store", (char *)*state).chars, files, &seed);)
            files += SANITIZED ? 4 : 1;
    assert_true(files > 15);
    io_watch(NULL, NULL);
}

/* ---- What can be saved, is ---- */

static ebb_store *open_with_parts(const char *path)
{
    /* Through RocksDB's API, one bit costs a whole page of rows. */
    if (getenv("EBBKV_FAST_READS")) skip();
    ebb_store *store = open_store_with(AT(.path = path), CONFIG);
    for (uint64_t part = 0; part < PARTS; part++) add_part(store, part);
    return store;
}

static ebb_status save(ebb_store *store, bool in_background)
{
    step_at(store, 0);
    ebb_status result = ebb_checkpoint_with(
        store, &(ebb_checkpoint_options){sizeof(ebb_checkpoint_options), .no_wait = in_background},
        NULL);
    return result == EBB_OK ? ebb_wait_checkpoint(store, NULL) : result;
}

static void a_lost_row_is_named_and_erasing_it_lets_the_rest_be_saved(void **state)
{
    enum { LOST = 1000 };
    /* In its weights, and in the hash by which it would name itself. */
    for (int kind = 0; kind < 4; kind++) {
        file_path path = path_of("%s/%d", (char *)*state, kind);
        ebb_store *store = open_with_parts(path.chars);
        damage_at_hash(path.chars, LOST, false, kind / 2 ? 40 : 0);
        assert_refused(save(store, kind % 2), EBB_CORRUPT, "id 1000 of \"t\". ");
        assert_string_equal(listed_steps(store).chars, "");
        assert_int_equal(count_unreadable(store, ROWS, UINT64_MAX), 1);
        uint64_t found = 0;
        assert_ok(ebb_erase_with(store, "t", (uint64_t[]){LOST, ROWS}, 2,
                                 &(ebb_erase_options){.size = sizeof(ebb_erase_options)}, &found));
        assert_int_equal(found, 1);
        assert_ok(save(store, kind % 2));
        assert_true(whole_checkpoints(path.chars, LOST));
        close_store(store);
    }
}

static void a_damaged_copy_of_a_row_in_memory_is_written_anew(void **state)
{
    if (getenv("EBBKV_FAST_READS")) skip();
    ebb_store *store = open_store_with(AT(.path = *state), CONFIG);
    for (uint64_t part = 0; part < PARTS; part++) {
        fill_rows(store, "t", DIM, part * PART, PART, (float)part + 1);
        step_at(store, 0);
    }
    assert_ok(ebb_checkpoint(store, path_of("%s/copy", (char *)*state).chars, NULL));
    damage_at_hash(*state, 5, false, 40);
    assert_refused(save(store, false), EBB_CORRUPT, "id 5 of \"t\"");
    assert_ok(save(store, false));
    assert_true(whole_checkpoints(*state, UINT64_MAX));
    assert_ok(ebb_evict(store));
    assert_int_equal(count_unreadable(store, ROWS, UINT64_MAX), 0);
    close_store(store);
}

static void damage_to_a_dead_row_or_to_the_index_costs_nothing(void **state)
{
    for (int kind = 0; kind < 4; kind++) {
        file_path path = path_of("%s/%d", (char *)*state, kind);
        ebb_store *store = open_with_parts(path.chars);
        bool in_index = kind / 2;
        if (in_index) assert_ok(ebb_checkpoint(store, path_of("%s-copy", path.chars).chars, NULL));
        damage_at_hash(path.chars, 9, in_index, 1);
        if (!in_index)
            assert_ok(ebb_erase_with(
                store, "t", &(uint64_t){9}, 1,
                &(ebb_erase_options){sizeof(ebb_erase_options), .no_purge = true}, NULL));
        assert_ok(save(store, kind % 2));
        assert_true(whole_checkpoints(path.chars, in_index ? UINT64_MAX : 9));
        assert_int_equal(count_unreadable(store, ROWS, in_index ? UINT64_MAX : 9), 0);
        close_store(store);
    }
}

static void collection_goes_on_around_a_damaged_row(void **state)
{
    ebb_store *store = open_with_parts(*state);
    damage_at_hash(*state, PART, false, 40);
    uint64_t seed = 1;
    for (int turn = 0; turn < 150; turn++) {
        uint64_t part = random_below(&seed, PARTS);
        fill_rows(store, "t", DIM, part * PART + 1 + random_below(&seed, PART - 200), 199,
                  (float)part + 1);
        assert_ok(ebb_evict(store));
        assert_in_range(stats_of(store).disk_bytes, 0, (2 * ROWS + PART) * ROW_BYTES);
    }
    assert_int_equal(count_unreadable(store, ROWS, UINT64_MAX), 1);
    close_store(store);
}

/* As after `cp -r`, or on a bucket mount. */
static void refresh_verifies_a_copy_that_has_a_known_name(void **state)
{
    file_path path = path_of("%s/store", (char *)*state), copy = path_of("%s/copy", (char *)*state);
    ebb_store *store = open_store_with(AT(.path = path.chars), CONFIG);
    add_part(store, 0);
    checkpoint(store);
    add_part(store, 1);
    assert_ok(ebb_close(store, true));
    copy_tree(path.chars, copy.chars);
    flip_bit(path_of("%s/checkpoints/000002-step-2/rank-0/000002.sst", copy.chars).chars, 8000);
    assert_int_equal(
        access(path_of("%s/checkpoints/000001-step-1/rank-0/000002.sst", copy.chars).chars, F_OK),
        0);
    ebb_store *reader =
        open_store_with(AT(.path = copy.chars, .step = &(uint64_t){1}, .readonly = true), "{}");
    assert_refused(ebb_refresh(reader, NULL), EBB_CORRUPT, "000002.sst is damaged");
    assert_int_equal(count_unreadable(reader, PART, UINT64_MAX), 0);
    close_store(reader);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        FOLDER_TEST(one_bit_never_gives_a_wrong_row_or_costs_a_whole_checkpoint),
        FOLDER_TEST(a_lost_row_is_named_and_erasing_it_lets_the_rest_be_saved),
        FOLDER_TEST(a_damaged_copy_of_a_row_in_memory_is_written_anew),
        FOLDER_TEST(damage_to_a_dead_row_or_to_the_index_costs_nothing),
        FOLDER_TEST(collection_goes_on_around_a_damaged_row),
        FOLDER_TEST(refresh_verifies_a_copy_that_has_a_known_name),
    };
    if (argc > 1) cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
