/* What is refused at open, and how it is named. */
#include "kvstore/base/crc32c.h"
#include "tests/tbe/checkpoint/job.h"

#include <stdio.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#define OLDER "000001-step-6"
#define NEWEST "000002-step-12"
#define ADVICE "The checkpoint at step 6 is still whole"

static void write_two_checkpoints(const char *path)
{
    ebb_store *store = open_store_with(AT(.path = path), JOB_TABLES SPILLING);
    for (int i = 0; i < 2; i++) {
        job_train(store, 6);
        checkpoint(store);
    }
    close_store(store);
}

static void assert_open_refused(const char *path, ebb_status code, const char *file,
                                const char *advice)
{
    for (int readonly = 0; readonly < 2; readonly++) {
        ebb_store *store;
        ebb_status result = try_open(&store, AT(.path = path, .readonly = readonly), JOB_TABLES);
        assert_refused(result, code, file);
        assert_refused(result, code, advice);
    }
}

/* In place, so that hard links share it, as they would share a bad sector. */
static void overwrite(const char *file, const void *bytes, size_t size)
{
    FILE *out = fopen(file, "wb");
    assert_non_null(out);
    assert_int_equal(fwrite(bytes, 1, size, out), size);
    assert_int_equal(fclose(out), 0);
}

static void damage_in_every_way(const char *path, const char *file)
{
    struct stat info;
    assert_int_equal(stat(file, &info), 0);
    const char *advice = info.st_nlink > 1 ? "No older checkpoint is whole" : ADVICE;
    buffer contents = {0};
    size_t size = 0;
    assert_ok(file_read(file, 64 * MIB, &contents, &size));
    char *bytes = contents.data;

    const size_t places[] = {0, 12, size / 2, size - 1};
    for (size_t i = 0; i < COUNT_OF(places); i++) {
        bytes[places[i]] ^= 4;
        overwrite(file, bytes, size);
        assert_open_refused(path, EBB_CORRUPT, file, advice);
        bytes[places[i]] ^= 4;
        overwrite(file, bytes, places[i]);
        assert_open_refused(path, EBB_CORRUPT, file, advice);
    }
    overwrite(file, bytes, size);
    buffer_free(&contents);

    file_path aside = path_of("%s/aside", path);
    assert_ok(file_rename(file, aside.chars));
    assert_open_refused(path, EBB_CORRUPT, path_of("%s is missing", file).chars, ADVICE);
    assert_ok(file_rename(aside.chars, file));
}

static status damage_shard_file(void *path, const char *name)
{
    damage_in_every_way(path,
                        path_of("%s/checkpoints/" NEWEST "/rank-0/%s", (char *)path, name).chars);
    return STATUS_OK;
}

static void each_damaged_file_is_named(void **state)
{
    char *path = *state;
    write_two_checkpoints(path);
    damage_in_every_way(path, path_of("%s/checkpoints/" NEWEST "/MANIFEST", path).chars);

    /* Listed from a copy, as the damage renames entries. */
    file_path shard = path_of("%s/checkpoints/" NEWEST "/rank-0", path);
    file_path names = path_of("%s/names", path);
    copy_tree(shard.chars, names.chars);
    assert_true(count_entries(names.chars) >= 5);
    assert_ok(folder_visit(names.chars, damage_shard_file, path));

    assert_ok(folder_remove(shard.chars));
    assert_open_refused(path, EBB_CORRUPT, "rank-0/SHARD is missing", ADVICE);
    ebb_store *store = open_store_with(AT(.path = path, .step = &(uint64_t){6}), JOB_TABLES);
    assert_contents(job_contents(store), job_reference(6));
    close_store(store);
}

static void a_shard_of_another_checkpoint_is_refused(void **state)
{
    char *path = *state;
    write_two_checkpoints(path);
    file_path shard = path_of("%s/checkpoints/" NEWEST "/rank-0", path);
    assert_ok(folder_remove(shard.chars));
    copy_tree(path_of("%s/checkpoints/" OLDER "/rank-0", path).chars, shard.chars);
    assert_open_refused(path, EBB_CORRUPT, "SHARD is damaged", ADVICE);
}

static void a_newer_format_is_refused(void **state)
{
    write_two_checkpoints(*state);
    file_path file = path_of("%s/checkpoints/" NEWEST "/MANIFEST", (char *)*state);
    uint32_t words[5] = {0, 0, 4, 0xabcdef};
    memcpy(words, "ebbkvMAN", 2 * sizeof *words);
    words[4] = crc32c(0, words, 4 * sizeof *words);
    overwrite(file.chars, words, sizeof words);
    assert_open_refused(*state, EBB_INCOMPATIBLE, "MANIFEST has format version 4, newer", ADVICE);
}

static void a_changed_shape_is_refused(void **state)
{
    write_two_checkpoints(*state);
    static const char *const cases[][2] = {
        {"dim: 17", "\"user\" has dim 16 in the checkpoint, but 17"},
        {"dim: 16, dtype: bf16", "\"user\" has dtype fp32 in the checkpoint, but bf16"},
        {"dim: 16, optimizer: {type: sgd}", "type rowwise_adagrad in the checkpoint, but sgd"}};
    for (size_t i = 0; i < 2 * COUNT_OF(cases); i++) {
        ebb_store *store;
        assert_refused(try_open(&store, AT(.path = *state, .readonly = i % 2),
                                "tables: [{name: user, %s}, " ITEM_TABLE ", " TAG_TABLE "]",
                                cases[i / 2][0]),
                       EBB_INCOMPATIBLE, cases[i / 2][1]);
    }
}

static status damage_table_file(void *folder, const char *name)
{
    if (!strstr(name, ".sst")) return STATUS_OK;
    FILE *file = fopen(path_of("%s/%s", (char *)folder, name).chars, "r+b");
    assert_non_null(file);
    assert_true(fseek(file, 100, SEEK_SET) == 0 && fputs("damage", file) >= 0);
    assert_int_equal(fclose(file), 0);
    return STATUS_OK;
}

static void damage_after_opening_gives_an_error_and_no_rows(void **state)
{
    write_two_checkpoints(*state);
    ebb_store *reader = open_store_with(AT(.path = *state, .readonly = true), JOB_TABLES);
    file_path shard = path_of("%s/checkpoints/" NEWEST "/rank-0", (char *)*state);
    assert_ok(folder_visit(shard.chars, damage_table_file, shard.chars));
    uint64_t *ids = id_range(0, JOB_IDS);
    assert_refused(ebb_read(reader, "user", ids, JOB_IDS, &(ebb_rows){.size = sizeof(ebb_rows)}),
                   EBB_CORRUPT, "checksum mismatch");
    free(ids);
    close_store(reader);
}

static void a_reader_stays_put_when_the_newest_is_damaged(void **state)
{
    write_two_checkpoints(*state);
    ebb_store *reader =
        open_store_with(AT(.path = *state, .readonly = true, .step = &(uint64_t){6}), JOB_TABLES);
    overwrite(path_of("%s/checkpoints/" NEWEST "/rank-0/CURRENT", (char *)*state).chars, "", 0);
    assert_refused(ebb_refresh(reader, NULL), EBB_CORRUPT, "CURRENT is damaged");
    assert_contents(job_contents(reader), job_reference(6));
    close_store(reader);
}

static void a_second_writer_is_refused(void **state)
{
    ebb_store *store = open_store_with(AT(.path = *state), JOB_TABLES);
    ebb_store *other;
    file_path alias = path_of("%s/.", (char *)*state);
    assert_refused(try_open(&other, AT(.path = alias.chars), JOB_TABLES), EBB_LOCKED, alias.chars);
    other = open_store(JOB_TABLES);
    assert_refused(ebb_checkpoint(other, *state, NULL), EBB_LOCKED, *state);
    close_store(other);

    /* Those refusals have left the lock in force. */
    pid_t child = fork();
    if (child == 0) {
        assert_refused(try_open(&other, AT(.path = *state), JOB_TABLES), EBB_LOCKED,
                       "locked by another writer");
        _exit(0);
    }
    int how = -1;
    assert_int_equal(waitpid(child, &how, 0), child);
    assert_int_equal(how, 0);
    job_train(store, 1);
    assert_ok(ebb_close(store, true));
    close_store(open_store_with(AT(.path = *state), JOB_TABLES));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        FOLDER_TEST(a_second_writer_is_refused), /* it forks, so before there are threads */
        FOLDER_TEST(each_damaged_file_is_named),
        FOLDER_TEST(a_shard_of_another_checkpoint_is_refused),
        FOLDER_TEST(a_newer_format_is_refused),
        FOLDER_TEST(a_changed_shape_is_refused),
        FOLDER_TEST(damage_after_opening_gives_an_error_and_no_rows),
        FOLDER_TEST(a_reader_stays_put_when_the_newest_is_damaged),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
