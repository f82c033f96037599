/* What a path may be: never a URL, on a file system without hard links, and locked. */
#include "tests/tbe/checkpoint/io_hooks.h"
#include "tests/tbe/checkpoint/job.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/wait.h>
#include <unistd.h>

/* ---- The lock ---- */

/* As release 0.1.0 would take it, from another process. */
static bool is_locked(const char *path)
{
    file_path name = path_of("%s/LOCK", path);
    pid_t child = fork();
    if (child == 0)
        _exit(fcntl(open(name.chars, O_RDWR), F_SETLK, &(struct flock){.l_type = F_WRLCK}) != 0);
    int how = 0;
    assert_int_equal(waitpid(child, &how, 0), child);
    return WEXITSTATUS(how);
}

static void a_forked_child_does_not_keep_the_lock(void **state)
{
    int started[2] = {0}, ending[2] = {0};
    char byte = 0;
    assert_true(pipe(started) == 0 && pipe(ending) == 0);
    pid_t trainer = fork();
    if (trainer == 0) {
        close(ending[1]);
        open_store_with(AT(.path = *state), JOB_TABLES);
        if (fork() == 0 && write(started[1], &byte, 1) != 1) _exit(1);
        _exit((int)read(ending[0], &byte, 1));
    }
    assert_int_equal(read(started[0], &byte, 1), 1);
    assert_true(is_locked(*state));
    assert_int_equal(kill(trainer, SIGKILL), 0);
    assert_int_equal(waitpid(trainer, NULL, 0), trainer);
    assert_false(is_locked(*state));
    for (int i = 0; i < 2; i++) assert_true(close(started[i]) == 0 && close(ending[i]) == 0);
}

static void copying_the_path_keeps_the_lock(void **state)
{
    file_path path = path_of("%s/store", (char *)*state);
    ebb_store *store = open_store_with(AT(.path = path.chars), JOB_TABLES);
    copy_tree(path.chars, path_of("%s/copy", (char *)*state).chars);
    assert_true(is_locked(path.chars));
    close_store(store);
    assert_false(is_locked(path.chars));
}

/* ---- URLs ---- */

static void a_url_is_refused(void **state)
{
    static const char *const urls[] = {"s3://bucket/model", "gs:/bucket", "simplecache::s3://b"};
    int before = open(".", O_RDONLY);
    assert_int_equal(chdir(*state), 0);
    ebb_store *store = open_store(JOB_TABLES), *other;
    for (const char *const *url = urls; url < urls + COUNT_OF(urls); url++) {
        ebb_checkpoint_options linked = {.size = sizeof linked, .dir = *url, .link = true};
        assert_refused(ebb_checkpoint(store, *url, NULL), EBB_INVALID_ARGUMENT, "ebbkv.push");
        assert_refused(ebb_checkpoint_with(store, &linked, NULL), EBB_INVALID_ARGUMENT, "a URL");
        assert_refused(ebb_restore(store, NULL, *url, NULL), EBB_INVALID_ARGUMENT, "ebbkv.pull");
        assert_refused(try_open(&other, AT(.path = *url), JOB_TABLES), EBB_INVALID_ARGUMENT,
                       "a URL");
        assert_refused(try_open(&other, NULL, JOB_TABLES "scratch: '%s'", *url),
                       EBB_INVALID_ARGUMENT, "a URL");
    }
    assert_int_equal(count_entries("."), 0);
    assert_ok(ebb_checkpoint(store, "run:1/12:30", NULL));
    close_store(store);
    assert_true(fchdir(before) == 0 && close(before) == 0);
}

/* ---- No hard links ---- */

static atomic_int link_error;
static atomic_bool manifest_fails;

static int refuse_links(const io_call *call)
{
    if (call->kind == IO_SYNC && strstr(call->path, "/MANIFEST-") &&
        atomic_exchange(&manifest_fails, false))
        return EIO;
    return call->kind == IO_LINK ? link_error : 0;
}

static void it_copies_where_it_cannot_link(void **state)
{
    static const int errors[] = {EPERM, ENOSYS};
    io_watch(*state, refuse_links);
    for (size_t i = 0; i < COUNT_OF(errors); i++) {
        link_error = errors[i];
        file_path path = path_of("%s/%zu", (char *)*state, i),
                  linked = path_of("%s-linked", path.chars);
        ebb_store *store = open_store_with(AT(.path = path.chars), JOB_TABLES SPILLING);
        job_train(store, 10);
        checkpoint(store);
        job_train(store, 2);
        manifest_fails = true;
        for (int tries = 0; ebb_checkpoint(store, NULL, NULL) != EBB_OK; tries++)
            assert_int_equal(tries, 0);
        assert_false(manifest_fails);
        ebb_checkpoint_options options = {sizeof options, linked.chars, .link = true,
                                          .no_wait = true};
        assert_ok(ebb_checkpoint_with(store, &options, NULL));
        job_train(store, 8);
        assert_ok(ebb_close(store, true));

        store = open_store_with(AT(.path = path.chars), JOB_TABLES SPILLING);
        assert_contents(job_contents(store), job_reference(20));
        assert_ok(ebb_restore(store, NULL, linked.chars, NULL));
        assert_contents(job_contents(store), job_reference(12));
        close_store(store);
    }
    io_watch(NULL, NULL);
}

/* ---- Copying checkpoints ---- */

static long changes_left;

static int fail_when_due(const io_call *call)
{
    return call->kind > IO_READ_AT && --changes_left == 0 ? EIO : 0;
}

static void copy_checkpoint(const char *path, uint64_t step, const char *to)
{
    ebb_path *source;
    char *folder;
    assert_ok(ebb_path_open(path, false, &source));
    assert_ok(ebb_path_hold(source, &step, &folder));
    assert_refused(ebb_path_add(source, NULL, 1), EBB_BAD_STATE, "only a writer");
    assert_ok((ebb_status)folder_remove(to));
    copy_tree(folder, to);
    ebb_free(folder);
    ebb_path_close(source);
}

static void a_copy_is_added_whole_or_not_at_all(void **state)
{
    file_path from = path_of("%s/from", (char *)*state), to = path_of("%s/to", (char *)*state);
    file_path copy = path_of("%s/copy", (char *)*state);
    ebb_store *store = open_store_with(AT(.path = from.chars), JOB_TABLES);
    for (int saved = 0; saved < 2; saved++) {
        job_train(store, 1);
        assert_ok(ebb_checkpoint(store, NULL, NULL));
    }
    close_store(store);
    table_contents expected[] = {job_reference(1), job_reference(2)};

    ebb_path *target;
    assert_ok(ebb_path_open(to.chars, true, &target));
    assert_true(is_locked(to.chars));
    copy_checkpoint(from.chars, 1, copy.chars);
    assert_int_equal(truncate(path_of("%s/rank-0/CURRENT", copy.chars).chars, 1), 0);
    assert_refused(ebb_path_add(target, copy.chars, 1), EBB_CORRUPT, "CURRENT is damaged");
    copy_checkpoint(from.chars, 1, copy.chars);
    assert_ok(file_write(path_of("%s/rank-0/CURRENT", copy.chars).chars, "of the same size", 16));
    assert_refused(ebb_path_add(target, copy.chars, 1), EBB_CORRUPT, "checksum does not match");

    unsigned outcomes[2] = {0};
    for (long doomed = 1; changes_left <= 0; doomed += long_tests() ? 1 : 3) {
        copy_checkpoint(from.chars, 1, copy.chars);
        assert_ok(ebb_path_add(target, copy.chars, 1));
        copy_checkpoint(from.chars, 2, copy.chars);
        changes_left = doomed;
        io_watch(*state, fail_when_due);
        ebb_status added = ebb_path_add(target, copy.chars, 1);
        io_watch(NULL, NULL);
        store = open_store_with(AT(.path = to.chars, .readonly = true), "threads: 1");
        uint64_t step = stats_of(store).step;
        assert_in_range(step, added == EBB_OK ? 2 : 1, 2);
        assert_contents(job_contents(store), expected[step - 1]);
        outcomes[step - 1]++;
        close_store(store);
    }
    assert_true(outcomes[0] > 1 && outcomes[1] > 1);
    ebb_path_close(target);
    assert_false(is_locked(to.chars));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        FOLDER_TEST(a_forked_child_does_not_keep_the_lock),
        FOLDER_TEST(copying_the_path_keeps_the_lock),
        FOLDER_TEST(a_url_is_refused),
        FOLDER_TEST(it_copies_where_it_cannot_link),
        FOLDER_TEST(a_copy_is_added_whole_or_not_at_all),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
