#include "kvstore/base/descriptors.h"

#include "kvstore/base/arith.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/resource.h>
#include <unistd.h>

/* Linux's default ceiling. */
enum { MOST_DESCRIPTORS = 1 << 20 };

/* A bitmap, so that a child can read it whatever other threads were doing at the fork. */
static _Atomic uint64_t is_kept[MOST_DESCRIPTORS / 64];
static atomic_long kept;

static void close_in_child(void)
{
    for (size_t i = 0; i < COUNT_OF(is_kept); i++)
        while (is_kept[i]) descriptor_close((int)i * 64 + __builtin_ctzll(is_kept[i]));
}

static void watch_forks(void)
{
    (void)pthread_atfork(NULL, NULL, close_in_child);
}

long descriptors_spare(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return 0;
    return (long)MIN(limit.rlim_cur, MOST_DESCRIPTORS) / 2 - kept;
}

void descriptors_reserve(long count)
{
    kept += count;
}

int descriptor_open(const char *path, int flags)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    int descriptor = open(path, flags | O_CLOEXEC, 0666);
    if (descriptor < 0) return NO_DESCRIPTOR;
    if (descriptor < MOST_DESCRIPTORS) is_kept[descriptor / 64] |= UINT64_C(1) << descriptor % 64;
    kept++;
    return descriptor;
}

void descriptor_close(int descriptor)
{
    if (descriptor < 0) return;
    if (descriptor < MOST_DESCRIPTORS)
        is_kept[descriptor / 64] &= ~(UINT64_C(1) << descriptor % 64);
    kept--;
    close(descriptor);
}
