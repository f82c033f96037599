#include "tests/tbe/checkpoint/disk_job.h"

#include <ftw.h>
#include <sys/stat.h>

int disk_setup(void **state)
{
    int result = folder_setup(state);
    io_watch(*state, io_let_pass);
    logs_capture();
    return result;
}

void spill_rows(ebb_store *store, uint64_t first, size_t count, float value)
{
    fill_rows(store, "t", DIM, first, count, value);
    step_at(store, 0);
    assert_ok(ebb_evict(store));
}

static struct {
    const void *needle;
    size_t needle_bytes;
    folder_facts found;
} tree;

static int look_at_file(const char *path, const struct stat *info, int kind, struct FTW *walk)
{
    (void)walk;
    if (kind != FTW_F) return 0;
    tree.found.table_files += ends_with(path, ".sst");
    tree.found.table_bytes += ends_with(path, ".sst") ? (uint64_t)info->st_size : 0;
    buffer bytes = {0};
    size_t size = 0;
    if (tree.needle) assert_ok(file_read(path, GIB, &bytes, &size));
    tree.found.matches += size && memmem(bytes.data, size, tree.needle, tree.needle_bytes);
    buffer_free(&bytes);
    return 0;
}

folder_facts look_in(const char *path, const char *folder, const void *needle, size_t needle_bytes)
{
    memset(&tree, 0, sizeof tree);
    tree.needle = needle;
    tree.needle_bytes = needle_bytes;
    assert_int_equal(nftw(path_of("%s/%s", path, folder).chars, look_at_file, 8, FTW_PHYS), 0);
    return tree.found;
}
