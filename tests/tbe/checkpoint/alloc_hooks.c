#include "tests/tbe/checkpoint/alloc_hooks.h"

#include "tests/support/testing.h"

#include <errno.h>
#include <pthread.h>
#include <sys/mman.h>

enum { MAX_BLOCKS = 8192 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
/* Complemented, so that this list does not hide a leak from LeakSanitizer. */
static uintptr_t blocks[MAX_BLOCKS];
static size_t block_count;
static _Atomic int64_t mapped_bytes;

int64_t allocations_outstanding(void)
{
    pthread_mutex_lock(&lock);
    int64_t outstanding = (int64_t)block_count + mapped_bytes;
    pthread_mutex_unlock(&lock);
    return outstanding;
}

static bool refuse(void)
{
    if (!allocation_fails()) return false;
    errno = ENOMEM;
    return true;
}

static void *remember(void *block)
{
    pthread_mutex_lock(&lock);
    assert_true(block && block_count < MAX_BLOCKS);
    blocks[block_count++] = ~(uintptr_t)block;
    pthread_mutex_unlock(&lock);
    return block;
}

__typeof__(calloc) __real_calloc;
__typeof__(aligned_alloc) __real_aligned_alloc;
__typeof__(free) __real_free;
__typeof__(mmap) __real_mmap;
__typeof__(mremap) __real_mremap;
__typeof__(munmap) __real_munmap;
__typeof__(pthread_create) __real_pthread_create;

void *__wrap_calloc(size_t count, size_t size)
{
    return refuse() ? NULL : remember(__real_calloc(count, size));
}

void *__wrap_aligned_alloc(size_t alignment, size_t size)
{
    return refuse() ? NULL : remember(__real_aligned_alloc(alignment, size));
}

void __wrap_free(void *block)
{
    pthread_mutex_lock(&lock);
    size_t place = block_count;
    while (place && blocks[place - 1] != ~(uintptr_t)block) place--;
    if (place) blocks[place - 1] = blocks[--block_count];
    pthread_mutex_unlock(&lock);
    __real_free(block);
}

void *__wrap_mmap(void *at, size_t bytes, int protection, int flags, int file, off_t offset)
{
    if (refuse()) return MAP_FAILED;
    mapped_bytes += (int64_t)bytes;
    return __real_mmap(at, bytes, protection, flags, file, offset);
}

/* MREMAP_FIXED replaces a mapping of the new size. */
void *__wrap_mremap(void *from, size_t old_bytes, size_t new_bytes, int flags, void *to)
{
    void *moved = refuse() ? MAP_FAILED : __real_mremap(from, old_bytes, new_bytes, flags, to);
    if (moved != MAP_FAILED)
        mapped_bytes += (flags & MREMAP_FIXED ? 0 : (int64_t)new_bytes) - (int64_t)old_bytes;
    return moved;
}

int __wrap_munmap(void *at, size_t bytes)
{
    mapped_bytes -= (int64_t)bytes;
    return __real_munmap(at, bytes);
}

int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *),
                          void *argument)
{
    return refuse() ? ENOMEM : __real_pthread_create(thread, attributes, run, argument);
}
