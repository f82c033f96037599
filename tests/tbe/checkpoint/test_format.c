/* The stored samples of each format, which every later release must open. Never rewrite one that
 * has been released.
 *
 *     test_format write DIR    writes the same rows with this build
 *     test_format check DIR    runs the tests on those, as written by another build */
#include "kvstore/checkpoint/contents.h"
#include "tests/tbe/checkpoint/job.h"
#include "tests/tbe/checkpoint/ranks.h"

#include <stdio.h>
#include <time.h>
#include <unistd.h>

/* Rows below RESIDENT_FROM are spilled. In t0 the rule has expired one of them, on disk. */
enum {
    TABLE_COUNT = 5,
    DIM = 3,
    ROWS = 24,
    RESIDENT_FROM = 16,
    ERASED = 2,
    EXPIRED = 1,
    STEPS = FIXTURE_STEP
};
static const uint32_t STATE_DIMS[TABLE_COUNT] = {0, DIM, 1, 2 * DIM, DIM + 1};

static const char *fixture;

typedef struct one_row {
    uint64_t last_step;
    double last_time;
    float values[DIM], state[2 * DIM], count, score;
    uint8_t admitted, found, padding[2];
} one_row;

static ebb_rows arrays_of(one_row *row)
{
    return (ebb_rows){sizeof(ebb_rows), row->values,     row->state,     &row->count, &row->score,
                      &row->last_step,  &row->last_time, &row->admitted, &row->found};
}

static uint64_t id_of(unsigned index)
{
    return index % 2 ? -(uint64_t)index : index;
}

/* Small whole numbers and halves, which every dtype holds exactly. */
static one_row row_of(unsigned table, unsigned index)
{
    one_row row = {.last_step = index == EXPIRED ? 1 : 4 + index % 2,
                   .last_time = 1000 + index % 7,
                   .count = (float)(2 + index),
                   .score = (float)index - 0.5F,
                   .admitted = index % 5 != 3,
                   .found = 1};
    for (unsigned i = 0; row.admitted && i < DIM; i++)
        row.values[i] = (float)(index + table) - 2.5F * (float)i;
    for (unsigned i = 0; row.admitted && i < STATE_DIMS[table]; i++)
        row.state[i] = (float)(index + i) / 2;
    return row;
}

static void write_rows(ebb_store *store, int rank, unsigned first, unsigned end)
{
    for (unsigned table = 0; table < TABLE_COUNT; table++) {
        for (unsigned index = first; index < end; index++) {
            uint64_t id = id_of(index);
            int32_t owner = 0;
            assert_ok(ebb_owner(store, &id, 1, &owner));
            one_row row = row_of(table, index);
            ebb_rows rows = arrays_of(&row);
            if (owner == rank)
                assert_ok(ebb_write(store, path_of("t%u", table).chars, &id, 1, &rows));
        }
    }
}

static void write_fixture(const ebb_comm *comm, void *folder)
{
    ebb_store *store = open_store_with(AT(.comm = comm), FIXTURE_TABLES
                                       "eviction: {triggers: {ID_COUNT: {above: 100, target: 0}}}");
    for (int step = 0; step < STEPS; step++) {
        step_at(store, 1000 + 10 * step);
        if (step == STEPS / 2) write_rows(store, comm->rank, 0, RESIDENT_FROM);
        if (step == STEPS / 2 || step == STEPS - 1) assert_ok(ebb_evict(store));
    }
    write_rows(store, comm->rank, RESIDENT_FROM, ROWS);
    for (unsigned table = 0; table < TABLE_COUNT; table++)
        erase_own(store, path_of("t%u", table).chars, &(uint64_t){id_of(ERASED)}, 1);
    assert_ok(ebb_set_lr(store, 0.25, "t3"));
    assert_ok(ebb_checkpoint(store, folder, NULL));
    close_store(store);
    unlink(path_of("%s/LOCK", (char *)folder).chars);
}

static void check_rows(ebb_store *store, int rank)
{
    for (unsigned table = 0; table < TABLE_COUNT; table++) {
        for (unsigned index = 0; index < ROWS; index++) {
            uint64_t id = id_of(index);
            int32_t owner = 0;
            assert_ok(ebb_owner(store, &id, 1, &owner));
            bool exists = owner == rank && index != ERASED && (table || index != EXPIRED);
            one_row expected = exists ? row_of(table, index) : (one_row){0};
            one_row found = {0};
            ebb_rows rows = arrays_of(&found);
            assert_ok(ebb_read(store, path_of("t%u", table).chars, &id, 1, &rows));
            assert_memory_equal(&found, &expected, sizeof found);
        }
    }
    ebb_table_info info = {.size = sizeof info};
    assert_ok(ebb_table_at(store, 3, &info));
    assert_true(info.lr == 0.25);
    assert_int_equal(stats_of(store).step, STEPS);
    assert_int_equal(job_total(store).rows, TABLE_COUNT * (ROWS - 1) - 1);
    int64_t in_memory = (int64_t)job_rows_in_memory(store);
    assert_ok(ebb_all_reduce(store, &in_memory, 1));
    assert_int_equal(in_memory, TABLE_COUNT * (ROWS - RESIDENT_FROM));
}

static void it_opens_readonly_with_its_own_tables(void **state)
{
    (void)state;
    ebb_store *store = open_store_with(AT(.path = fixture, .readonly = true), "{}");
    check_rows(store, 0);
    ebb_feature_info info = {.size = sizeof info};
    assert_ok(ebb_feature_at(store, 4, &info));
    assert_true(strcmp(info.name, "b") == 0 && info.pooling == EBB_POOL_NONE);
    close_store(store);
}

static void resume(const ebb_comm *comm, void *path)
{
    ebb_store *store = open_store_with(AT(.path = path, .comm = comm), FIXTURE_TABLES);
    check_rows(store, comm->rank);
    checkpoint(store);
    close_store(store);
}

static void it_resumes_on_its_own_ranks_and_on_others(void **state)
{
    for (int ranks = 1; ranks <= MAX_RANKS; ranks++) {
        file_path copy = path_of("%s/%d", (char *)*state, ranks);
        copy_tree(fixture, copy.chars);
        for (int run = 0; run < 2; run++) run_ranks(ranks, resume, copy.chars);
    }
    /* Training on from it leaves its files as they were. */
    file_path copy = path_of("%s/kept", (char *)*state);
    copy_tree(fixture, copy.chars);
    ebb_store *store = open_store_with(AT(.path = copy.chars), FIXTURE_TABLES);
    train_range(store, "t1", 0, ROWS);
    step_at(store, 2000);
    assert_ok(ebb_compact(store));
    assert_ok(ebb_close(store, true));
    assert_same_files(path_of("%s/checkpoints", fixture).chars,
                      path_of("%s/checkpoints", copy.chars).chars);
}

static void new_files_do_not_name_the_machine(void **state)
{
    run_ranks(1, write_fixture, *state);
    checkpoint_id id = {1, STEPS};
    manifest stored;
    shard_manifest shard;
    file_path folder;
    assert_ok(checkpoint_read_manifest(*state, id, &stored));
    assert_ok(checkpoint_read_shard(*state, id, &stored, 0, &shard));
    assert_ok(checkpoint_shard_folder(*state, id, 0, &folder));
    assert_true(shard.file_count >= 3);
    for (uint32_t i = 0; i < shard.file_count; i++) {
        buffer bytes = {0};
        size_t size = 0;
        assert_ok(file_read(path_of("%s/%s", folder.chars, shard.files[i].name).chars, MIB, &bytes,
                            &size));
        /* RocksDB's property "rocksdb.creating.host.identity", less what it shares with the last.
         */
        assert_null(memmem(bytes.data, size, "host.identity", strlen("host.identity")));
        assert_null(memmem(bytes.data, size, "ebbkv-scratch", strlen("ebbkv-scratch")));
        buffer_free(&bytes);
    }
    manifest_free(&stored);
    shard_manifest_free(&shard);
}

static manifest manifest_of(const char *path, uint64_t serial, uint64_t step)
{
    manifest stored;
    assert_ok(checkpoint_read_manifest(path, (checkpoint_id){serial, step}, &stored));
    manifest facts = {stored.version, .lineage = stored.lineage, stored.time, stored.pruning,
                      .keep = stored.keep};
    assert_int_equal(stored.tables[0].steps, step);
    manifest_free(&stored);
    return facts;
}

static bool are_kin(manifest one, manifest other)
{
    return memcmp(&one.lineage, &other.lineage, sizeof one.lineage) == 0;
}

static void a_checkpoint_records_its_lineage_its_time_and_its_rule(void **state)
{
    file_path path = path_of("%s/store", (char *)*state), copy = path_of("%s/copy", (char *)*state);
    double started = (double)time(NULL);
    ebb_store *store =
        open_store_with(AT(.path = path.chars), FIXTURE_TABLES "keep_checkpoints: 7");
    checkpoint(store);
    close_store(store);
    store = open_store_with(AT(.path = path.chars), FIXTURE_TABLES "keep_checkpoints: 7");
    assert_ok(ebb_restore(store, NULL, fixture, NULL));
    assert_ok(ebb_checkpoint(store, copy.chars, NULL));
    close_store(store);
    manifest own = manifest_of(path.chars, 1, 0), copied = manifest_of(copy.chars, 1, STEPS),
             sample = manifest_of(fixture, 1, STEPS);
    assert_true(lineage_is_known(&own.lineage) && are_kin(own, copied) && !are_kin(own, sample));
    assert_int_equal(lineage_is_known(&sample.lineage), sample.version >= 3);
    assert_true(own.time >= started - 1 && own.time <= copied.time &&
                copied.time <= (double)time(NULL) + 2);
    assert_true(own.pruning == PRUNE_BY_COUNT && own.keep == 7 && copied.pruning == PRUNE_NEVER);
    assert_int_equal(sample.pruning, sample.version >= 3 ? PRUNE_NEVER : PRUNE_UNRECORDED);
}

int main(int argc, char **argv)
{
    if (argc == 3 && strcmp(argv[1], "write") == 0) {
        run_ranks(2, write_fixture, argv[2]);
        return 0;
    }
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(it_opens_readonly_with_its_own_tables),
        FOLDER_TEST(it_resumes_on_its_own_ranks_and_on_others),
        FOLDER_TEST(a_checkpoint_records_its_lineage_its_time_and_its_rule),
        FOLDER_TEST(new_files_do_not_name_the_machine),
    };
    int failures = 0;
    for (int version = 1; version <= (argc == 3 ? 1 : FORMAT_VERSION); version++) {
        static file_path sample;
        sample = path_of(FIXTURES "/format-%d", version);
        fixture = argc == 3 ? argv[2] : sample.chars;
        failures += cmocka_run_group_tests_name(fixture, tests, NULL, NULL);
    }
    return failures;
}
