/* What may be removed from a path, and from a scratch folder: only a store's own files, by a rule
 * that the path records. */
#include "kvstore/base/folders.h"
#include "tests/tbe/checkpoint/io_hooks.h"
#include "tests/tbe/checkpoint/job.h"
#include "tests/tbe/checkpoint/ranks.h"

#include <errno.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#define TABLE "threads: 1\ntables: [{name: t, dim: 2}]\n"

static void train_and_save(ebb_store *store, int steps, const char *dir)
{
    while (steps--) {
        train_range(store, "t", 0, 10);
        assert_ok(ebb_step(store, NULL, NULL));
        assert_ok(ebb_checkpoint(store, dir, NULL));
    }
}

/* Gives the steps that the path has afterwards. */
static file_path run_job(const char *path, const char *config, int steps)
{
    ebb_store *store = open_store_with(AT(.path = path), "%s", config);
    for (int i = 0; i < steps; i++) {
        assert_ok(ebb_step(store, NULL, NULL));
        checkpoint(store);
    }
    file_path listed = listed_steps(store);
    close_store(store);
    return listed;
}

static bool exists(file_path path)
{
    return access(path.chars, F_OK) == 0;
}

static void plant(file_path file)
{
    file_path folder = file;
    *strrchr(folder.chars, '/') = '\0';
    assert_ok(folder_create(folder.chars));
    assert_ok(file_write(file.chars, "mine", 4));
}

/* ---- The rule ---- */

static void a_path_remembers_how_many_to_keep(void **state)
{
    assert_string_equal(run_job(*state, TABLE, 3).chars, "2 3");
    assert_string_equal(run_job(*state, TABLE "keep_checkpoints: 4", 2).chars, "2 3 4 5");
    assert_string_equal(run_job(*state, TABLE, 1).chars, "3 4 5 6");

    /* The settings in force, as `ebbkv check` prints them, name no count either. */
    ebb_store *store = open_store(TABLE);
    char *described;
    assert_ok(ebb_describe(store, &described));
    assert_string_equal(run_job(*state, described, 1).chars, "4 5 6 7");
    ebb_free(described);
    close_store(store);

    assert_string_equal(run_job(*state, TABLE "keep_checkpoints: 1", 1).chars, "8");
    assert_string_equal(run_job(*state, TABLE, 2).chars, "10");
}

static int fail_to_read_the_newest(const io_call *call)
{
    return call->kind == IO_READ && strstr(call->path, "000004-step-4/PULLED") ? EIO : 0;
}

static void a_rule_that_cannot_be_read_is_not_guessed(void **state)
{
    run_job(*state, TABLE "keep_checkpoints: 9", 4);
    ebb_store *store;
    io_watch(*state, fail_to_read_the_newest);
    assert_refused(try_open(&store, AT(.path = *state), TABLE), EBB_IO_ERROR, "step-4");
    io_watch(*state, io_let_pass);

    /* A damaged manifest shows no rule, so its checkpoint stays, and takes no other's place. */
    assert_int_equal(
        truncate(path_of("%s/checkpoints/000003-step-3/MANIFEST", (char *)*state).chars, 9), 0);
    assert_string_equal(run_job(*state, TABLE "keep_checkpoints: 3", 1).chars, "2 3 4 5");
}

static void copies_and_other_stores_checkpoints_stay(void **state)
{
    ebb_store *store = open_store(TABLE);
    train_and_save(store, 2, *state);
    assert_ok(ebb_checkpoint(store, *state, NULL));
    close_store(store);
    store =
        open_store_with(AT(.path = *state, .step = &(uint64_t){1}), TABLE "keep_checkpoints: 1");
    train_and_save(store, 1, NULL);
    assert_string_equal(listed_steps(store).chars, "1 2 2 2");
    train_and_save(store, 2, NULL);
    assert_string_equal(listed_steps(store).chars, "1 2 2 4");
    close_store(store);

    /* A job that resumes from another store's copy has that lineage, so step 4 is not its own. */
    store = open_store(TABLE);
    train_and_save(store, 1, *state);
    close_store(store);
    assert_string_equal(run_job(*state, TABLE "keep_checkpoints: 1", 2).chars, "1 2 2 4 1 3");
}

static void older_formats_go_only_under_a_count_that_is_named(void **state)
{
    for (int format = 1; format <= 2; format++) {
        file_path path = path_of("%s/%d", (char *)*state, format);
        copy_tree(path_of(FIXTURES "/format-%d", format).chars, path.chars);
        assert_string_equal(run_job(path.chars, FIXTURE_TABLES, 3).chars, "12 14 15");

        /* Going back to the old checkpoint starts no other lineage. */
        ebb_store *store =
            open_store_with(AT(.path = path.chars, .step = &(uint64_t){12}), FIXTURE_TABLES);
        checkpoint(store);
        assert_string_equal(listed_steps(store).chars, "12 15 12");
        close_store(store);
        assert_string_equal(run_job(path.chars, FIXTURE_TABLES "keep_checkpoints: 2", 1).chars,
                            "12 13");
        assert_false(exists(path_of("%s/checkpoints/000001-step-12", path.chars)));
    }
}

static void a_checkpoint_can_stand_beside_one_of_its_step(void **state)
{
    ebb_store *store = open_store_with(AT(.path = *state), TABLE);
    train_and_save(store, 2, NULL);
    table_contents before = contents_of(store, "t");
    fill_rows(store, "t", 2, 0, 10, 7);
    ebb_checkpoint_options beside = {.size = sizeof beside, .no_replace = true};
    assert_ok(ebb_checkpoint_with(store, &beside, NULL));
    assert_string_equal(listed_steps(store).chars, "1 2 2");
    train_and_save(store, 1, NULL);
    assert_string_equal(listed_steps(store).chars, "2 2 3");

    /* No step names the earlier one, but its folder does. */
    file_path folder = path_of("%s/checkpoints/000002-step-2/", (char *)*state);
    ebb_store *other = open_store_with(AT(.path = folder.chars, .readonly = true), "threads: 1");
    assert_contents(contents_of(other, "t"), before);
    close_store(other);
    assert_refused(try_open(&other, AT(.path = folder.chars), TABLE), EBB_INVALID_ARGUMENT,
                   "can only be read");
    assert_refused(ebb_checkpoint(store, folder.chars, NULL), EBB_INVALID_ARGUMENT, "only be read");
    assert_ok(ebb_restore(store, NULL, folder.chars, NULL));
    assert_contents(contents_of(store, "t"), before);
    checkpoint(store);
    assert_string_equal(listed_steps(store).chars, "3 2");
    close_store(store);
}

static void advice_on_damage_works_for_a_step_with_two_checkpoints(void **state)
{
    ebb_store *store = open_store(TABLE);
    train_and_save(store, 1, *state);
    assert_ok(ebb_checkpoint(store, *state, NULL));
    close_store(store);
    file_path later = path_of("%s/checkpoints/000002-step-1", (char *)*state);
    assert_ok(file_remove(path_of("%s/rank-0/CURRENT", later.chars).chars));
    assert_refused(try_open(&store, AT(.path = *state), TABLE), EBB_CORRUPT,
                   path_of("move %s out of the path", later.chars).chars);
    assert_ok(folder_remove(later.chars));
    assert_string_equal(run_job(*state, TABLE, 0).chars, "1");
}

/* ---- Files of others ---- */

static void a_users_files_and_links_stay(void **state)
{
    static const char *const names[] = {"000001-step-1/dense.pt",     "000002-step-2/rank-0/notes",
                                        "000007-step-9/model.pt",     "000008-step-9",
                                        "000006-step-9/files/labels", "latest"};
    file_path path = path_of("%s/path", (char *)*state), kept = path_of("%s/kept", (char *)*state);
    run_job(path.chars, TABLE "keep_checkpoints: 3", 3);
    for (size_t i = 0; i < COUNT_OF(names); i++)
        plant(path_of("%s/checkpoints/%s", path.chars, names[i]));
    file_path third = path_of("%s/checkpoints/000003-step-3", path.chars);
    assert_ok(file_rename(third.chars, kept.chars));
    assert_int_equal(symlink(kept.chars, third.chars), 0);

    assert_string_equal(run_job(path.chars, TABLE "keep_checkpoints: 1", 2).chars, "3 5");
    for (size_t i = 0; i < COUNT_OF(names); i++)
        assert_true(exists(path_of("%s/checkpoints/%s", path.chars, names[i])));
    assert_int_equal(count_entries(path_of("%s/checkpoints/000001-step-1", path.chars).chars), 1);
    assert_int_equal(
        count_entries(path_of("%s/checkpoints/000002-step-2/rank-0", path.chars).chars), 1);
    close_store(open_store_with(AT(.path = path.chars, .step = &(uint64_t){3}), TABLE));
}

static void an_open_leaves_the_scratch_of_live_stores(void **state)
{
    const char *root = *state;
    file_path shared = path_of("%s/a/scratch", root);
    plant(path_of("%s/ebbkv-scratch-notes/file", shared.chars));
    assert_ok(folder_create(path_of("%s/b", root).chars));
    assert_int_equal(symlink(shared.chars, path_of("%s/b/scratch", root).chars), 0);
    ebb_store *stores[] = {
        open_store(TABLE "scratch: %s", shared.chars),
        open_store_with(AT(.path = path_of("%s/b", root).chars), TABLE),
        open_store_with(AT(.path = path_of("%s/a", root).chars), TABLE),
    };
    close_store(stores[1]);
    stores[1] = open_store_with(AT(.path = path_of("%s/b", root).chars), TABLE);
    assert_int_equal(count_entries(shared.chars), 1 + COUNT_OF(stores));
    for (size_t i = 0; i < COUNT_OF(stores); i++) close_store(stores[i]);
    assert_int_equal(count_entries(shared.chars), 1);
}

/* On a network file system, a folder of another host looks dead even if it is not. */
static void a_writer_clears_only_its_own_paths_scratch_from_other_hosts(void **state)
{
    const char *root = *state;
    file_path parent = path_of("%s/scratch", root), other = path_of("%s/other", root);
    assert_ok(folder_create(other.chars));
    const char *paths[] = {root, other.chars, NULL};
    scratch_folder made[COUNT_OF(paths)];
    for (size_t i = 0; i < COUNT_OF(paths); i++)
        assert_ok(scratch_create(parent.chars, 7 + (int64_t)i, paths[i], &made[i]));
    for (size_t i = 0; i < COUNT_OF(paths); i++) assert_int_equal(close(made[i].file), 0);
    assert_ok(scratch_clear(parent.chars, root));
    for (size_t i = 0; i < COUNT_OF(paths); i++) assert_int_equal(exists(made[i].path), i > 0);
}

/* ---- Opening ---- */

static void a_path_with_no_checkpoint_can_be_refused(void **state)
{
    ebb_store *store;
    file_path path = path_of("%s/typo", (char *)*state);
    assert_refused(try_open(&store, AT(.path = path.chars, .no_create = true), TABLE),
                   EBB_NOT_FOUND, "typo has no checkpoint");
    assert_refused(try_open(&store, AT(.no_create = true), TABLE), EBB_BAD_CONFIG, "`path`");
    assert_int_equal(count_entries(*state), 0);
    run_job(path.chars, TABLE, 1);
    close_store(open_store_with(AT(.path = path.chars, .no_create = true), TABLE));
}

typedef struct two_paths {
    file_path of_rank[2];
    bool readonly;
    const char *refusal; /* or NULL */
} two_paths;

static void open_own_path(const ebb_comm *comm, void *context)
{
    const two_paths *paths = context;
    ebb_store *store;
    ebb_status result = try_open(
        &store,
        AT(.path = paths->of_rank[comm->rank].chars, .comm = comm, .readonly = paths->readonly),
        TABLE);
    assert_refused(result, paths->refusal ? EBB_RANK_MISMATCH : EBB_OK,
                   paths->refusal ? paths->refusal : "");
    if (result == EBB_OK) close_store(store);
}

static void ranks_must_see_one_path(void **state)
{
    two_paths paths = {{path_of("%s/0", (char *)*state), path_of("%s/1", (char *)*state)},
                       .refusal = "rank 1 does not see"};
    const char *first = paths.of_rank[0].chars, *second = paths.of_rank[1].chars;
    run_ranks(2, open_own_path, &paths);
    assert_int_equal(count_entries(path_of("%s/checkpoints", first).chars), 0);
    run_job(first, TABLE, 1);
    for (int readonly = 0; readonly < 2; readonly++) {
        paths.readonly = readonly;
        run_ranks(2, open_own_path, &paths);
    }

    /* Readers may each have a copy, as long as it is of one checkpoint. Trainers may not. */
    ebb_store *other = open_store_with(AT(.path = second), TABLE);
    train_and_save(other, 1, NULL);
    close_store(other);
    paths.refusal = "see different checkpoints";
    run_ranks(2, open_own_path, &paths);
    assert_ok(folder_remove(second));
    copy_tree(first, second);
    paths.refusal = NULL;
    run_ranks(2, open_own_path, &paths);
    paths = (two_paths){{paths.of_rank[0], paths.of_rank[1]}, false, "rank 1 does not see"};
    run_ranks(2, open_own_path, &paths);

    assert_ok(folder_remove(second));
    assert_int_equal(symlink(first, second), 0);
    paths.refusal = NULL;
    run_ranks(2, open_own_path, &paths);
}

/* ---- Closing ---- */

static void a_close_at_exit_counts_only_with_status_0(void **state)
{
    for (int code = 3; code >= 0; code -= 3) {
        assert_int_equal(fflush(NULL), 0);
        pid_t child = fork();
        if (!child) {
            ebb_store *store = open_store_with(AT(.path = *state), TABLE);
            assert_ok(ebb_step(store, NULL, NULL));
            assert_ok(ebb_close_at_exit(store));
            assert_refused(try_open(&store, AT(.path = *state), TABLE), EBB_LOCKED, "locked");
            exit(code);
        }
        int how = 0;
        assert_int_equal(waitpid(child, &how, 0), child);
        assert_true(WIFEXITED(how) && WEXITSTATUS(how) == code);
        assert_int_equal(count_entries(path_of("%s/checkpoints", (char *)*state).chars), !code);
        assert_string_equal(run_job(*state, TABLE, 0).chars, code ? "" : "1");
    }
}

static int skip_syncs(void **state)
{
    int result = folder_setup(state);
    io_watch(*state, io_let_pass);
    return result;
}

static int stop_watching(void **state)
{
    io_watch(NULL, NULL);
    return folder_teardown(state);
}

#define PATH_TEST(test) cmocka_unit_test_setup_teardown(test, skip_syncs, stop_watching)

int main(void)
{
    const struct CMUnitTest tests[] = {
        PATH_TEST(a_close_at_exit_counts_only_with_status_0),
        PATH_TEST(a_path_remembers_how_many_to_keep),
        PATH_TEST(a_rule_that_cannot_be_read_is_not_guessed),
        PATH_TEST(copies_and_other_stores_checkpoints_stay),
        PATH_TEST(older_formats_go_only_under_a_count_that_is_named),
        PATH_TEST(a_checkpoint_can_stand_beside_one_of_its_step),
        PATH_TEST(advice_on_damage_works_for_a_step_with_two_checkpoints),
        PATH_TEST(a_users_files_and_links_stay),
        PATH_TEST(an_open_leaves_the_scratch_of_live_stores),
        PATH_TEST(a_writer_clears_only_its_own_paths_scratch_from_other_hosts),
        PATH_TEST(a_path_with_no_checkpoint_can_be_refused),
        PATH_TEST(ranks_must_see_one_path),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
