/* What a checkpoint writes: in an order that survives a power cut, and only what has changed. */
#include "tests/tbe/checkpoint/io_hooks.h"
#include "tests/tbe/checkpoint/job.h"
#include "tests/tbe/checkpoint/ranks.h"

#include <errno.h>
#include <libgen.h>
#include <sys/stat.h>
#include <unistd.h>

/* A power cut may undo any change to a file or a folder that has not been synced since. */
static ino_t unsynced[4096];
static size_t unsynced_count;
static ino_t renamed_in; /* the folder of a manifest's rename, until it is synced */
static const char *root;
static unsigned commits, removals;
static bool lacks_links;

static ino_t inode_of(const char *path)
{
    struct stat info;
    assert_int_equal(stat(path, &info), 0);
    return info.st_ino;
}

static file_path parent_of(const char *path)
{
    return path_of("%s", dirname(path_of("%s", path).chars));
}

static size_t place_of(ino_t inode)
{
    size_t place = 0;
    while (place < unsynced_count && unsynced[place] != inode) place++;
    return place;
}

static void set_synced(const char *path, bool synced)
{
    struct stat info;
    if (stat(path, &info) != 0) return;
    size_t place = place_of(info.st_ino);
    if (synced && place < unsynced_count) unsynced[place] = unsynced[--unsynced_count];
    if (synced && info.st_ino == renamed_in) renamed_in = 0;
    assert_true(unsynced_count < COUNT_OF(unsynced));
    if (!synced && place == unsynced_count) unsynced[unsynced_count++] = info.st_ino;
}

static void assert_synced(const char *path)
{
    if (place_of(inode_of(path)) < unsynced_count) fail_msg("%s is not synced", path);
}

static status assert_tree_synced(void *folder, const char *name)
{
    file_path path = path_of("%s/%s", (char *)folder, name);
    assert_synced(path.chars);
    return strncmp(name, "rank-", 5) ? STATUS_OK
                                     : folder_visit(path.chars, assert_tree_synced, path.chars);
}

static void check_order(const io_call *call, file_path folder)
{
    if (call->kind == IO_MAKE_FOLDER && strstr(call->path, "/rank-")) {
        assert_synced(path_of("%s/MANIFEST.tmp", folder.chars).chars);
        /* For the first rank only. A listing cannot tell, as that rank's call may be pending. */
        static file_path begun;
        if (strcmp(begun.chars, folder.chars) != 0) assert_synced(folder.chars);
        begun = folder;
    } else if (call->kind == IO_RENAME) {
        assert_int_equal(renamed_in, 0);
        renamed_in = inode_of(folder.chars);
        if (!ends_with(call->path, "/MANIFEST")) return;
        commits++;
        assert_ok(folder_visit(folder.chars, assert_tree_synced, folder.chars));
        for (; strlen(folder.chars) >= strlen(root); folder = parent_of(folder.chars))
            assert_synced(folder.chars);
    } else if (call->kind == IO_REMOVE) {
        assert_int_equal(renamed_in, 0);
        if (!ends_with(call->path, "/MANIFEST.tmp")) return;
        removals++;
        assert_int_equal(count_entries(folder.chars), 1);
        assert_synced(folder.chars);
    }
}

static int follow_syncs(const io_call *call)
{
    file_path folder = parent_of(call->path);
    if (call->kind == IO_LINK && lacks_links) return EXDEV;
    if (call->kind <= IO_READ_AT || (call->kind == IO_CREATE && access(call->path, F_OK) == 0))
        return 0;
    if (strstr(call->path, "/checkpoints/")) check_order(call, folder);
    if (call->kind == IO_SYNC || call->kind == IO_WRITE)
        set_synced(call->path, call->kind == IO_SYNC);
    else
        set_synced(folder.chars, false);
    /* Its number may be used again. */
    struct stat info;
    if (call->kind == IO_REMOVE && stat(call->path, &info) == 0 &&
        (S_ISDIR(info.st_mode) || info.st_nlink == 1))
        set_synced(call->path, true);
    return 0;
}

static void checkpoint_thrice(const ebb_comm *comm, void *path)
{
    ebb_store *store = open_store_with(AT(.path = path, .comm = comm), JOB_TABLES SPILLING);
    for (int i = 0; i < 3; i++) {
        job_train(store, 5);
        checkpoint(store);
        if (comm->rank == 0) assert_int_equal(renamed_in, 0);
    }
    assert_ok(ebb_checkpoint(store, path_of("%s-copy", (char *)path).chars, NULL));
    close_store(store);
}

static void all_is_synced_before_a_commit_or_a_removal(void **state)
{
    root = *state;
    for (int links = 0; links < 2; links++) {
        lacks_links = !links;
        commits = removals = 0;
        io_watch(root, follow_syncs);
        for (int run = 0; run < 2; run++)
            run_ranks(1 + links, checkpoint_thrice, path_of("%s/%d/store", root, links).chars);
        io_watch(NULL, NULL);
        assert_int_equal(renamed_in, 0);
        assert_int_equal(commits, 8);
        /* Each open on two ranks also removes the empty checkpoint that tests the path. */
        assert_int_equal(removals, 4 + 2 * links);
    }
}

static _Atomic size_t written;

static int count_bytes(const io_call *call)
{
    if (call->kind == IO_WRITE) written += call->bytes;
    return call->kind == IO_LINK && lacks_links && strstr(call->path, "/checkpoints/") &&
                   !strstr(call->source, "/checkpoints/")
               ? EXDEV
               : 0;
}

static void a_checkpoint_writes_only_what_changed(void **state)
{
    enum { ROWS = 50000, DIM = 64 };
    for (int links = 0; links < 2; links++) {
        file_path path = path_of("%s/%d", (char *)*state, links);
        lacks_links = !links; /* between scratch and the path */
        io_watch(path.chars, count_bytes);
        size_t first = 0;
        for (uint64_t run = 0; run < 2; run++) {
            ebb_store *store =
                open_store_with(AT(.path = path.chars), "tables: [{name: t, dim: 64}]");
            if (run == 0) {
                fill_rows(store, "t", DIM, 0, ROWS, 1);
                written = 0;
                checkpoint(store);
                first = written;
                assert_true(first > (size_t)ROWS * DIM * sizeof(float));
            }
            train_range(store, "t", run * 1000, ROWS / 100);
            written = 0;
            checkpoint(store);
            assert_in_range(written, (size_t)ROWS / 100 * DIM * sizeof(float), first / 50);
            close_store(store);
        }
        io_watch(NULL, NULL);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        FOLDER_TEST(all_is_synced_before_a_commit_or_a_removal),
        FOLDER_TEST(a_checkpoint_writes_only_what_changed),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
