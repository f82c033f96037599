#include "tbe/comm/shared_file.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <unistd.h>

#define NAME_FORMAT "ebbkv-%016" PRIx64 "%016" PRIx64

enum { NAME_BYTES = 64 };

shared_file shared_file_create(size_t bytes)
{
    shared_file file = {getpid(), NO_DESCRIPTOR, {0}};
    struct rlimit limit; /* to pass it would raise SIGXFSZ */
    if (getrlimit(RLIMIT_FSIZE, &limit) != 0 || bytes > limit.rlim_cur ||
        getrandom(file.token, sizeof file.token, 0) != sizeof file.token)
        return file;
    char name[NAME_BYTES];
    (void)snprintf(name, sizeof name, NAME_FORMAT, file.token[0], file.token[1]);
    int descriptor = memfd_create(name, MFD_CLOEXEC);
    if (descriptor < 0) return file;
    if (ftruncate(descriptor, (off_t)bytes) == 0)
        file.descriptor = descriptor;
    else
        close(descriptor);
    return file;
}

int shared_file_open(const shared_file *file, size_t offset, size_t bytes)
{
    char path[NAME_BYTES], expected[NAME_BYTES], target[NAME_BYTES] = "";
    (void)snprintf(path, sizeof path, "/proc/%d/fd/%d", file->process, file->descriptor);
    (void)snprintf(expected, sizeof expected, "/memfd:" NAME_FORMAT, file->token[0],
                   file->token[1]);
    /* The name comes first, since even to open a stranger's pipe or device has effects. */
    if (readlink(path, target, sizeof target - 1) < 0 ||
        strncmp(target, expected, strlen(expected)) != 0)
        return NO_DESCRIPTOR;
    int descriptor = open(path, O_RDWR | O_CLOEXEC);
    if (descriptor < 0) return NO_DESCRIPTOR;
    if (TEMP_FAILURE_RETRY(fallocate(descriptor, 0, (off_t)offset, (off_t)bytes)) == 0)
        return descriptor;
    close(descriptor);
    return NO_DESCRIPTOR;
}
