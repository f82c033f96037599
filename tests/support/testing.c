#include "tests/support/testing.h"

#include <ebbkv.h>

#include <ftw.h>
#include <stdio.h>
#include <string.h>

void check_status(int result, int expected, const char *message_part, const char *call,
                  const char *file, int line)
{
    if (result == expected && strstr(ebb_last_error(), message_part)) return;
    print_error("%s gave status %d, \"%s\"; expected status %d, \"%s\"\n", call, result,
                result ? ebb_last_error() : "", expected, message_part);
    _fail(file, line);
}

void *zeroed(size_t count, size_t size)
{
    void *memory = calloc(MAX(count, 1), size);
    if (!memory) abort();
    return memory;
}

char *temp_folder_create(void)
{
    const char *parent = getenv("TMPDIR");
    char *folder = NULL;
    assert_true(asprintf(&folder, "%s/ebbkv-test-XXXXXX", parent ? parent : "/tmp") > 0);
    assert_non_null(mkdtemp(folder));
    return folder;
}

static int remove_entry(const char *path, const struct stat *info, int kind, struct FTW *walk)
{
    (void)info, (void)kind, (void)walk;
    return remove(path);
}

void temp_folder_remove(char *folder)
{
    assert_int_equal(nftw(folder, remove_entry, 16, FTW_DEPTH | FTW_PHYS), 0);
    free(folder);
}
