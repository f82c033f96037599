#include "kvstore/base/alloc.h"

#include "kvstore/base/arith.h"
#include "kvstore/base/cache_line.h"

#include <dlfcn.h>
#include <malloc.h>
#include <stdlib.h>
#include <string.h>

static status out_of_memory(size_t bytes)
{
    return FAIL(STATUS_NO_MEMORY, "out of memory: could not allocate %zu bytes", bytes);
}

status alloc_zeroed(void *pointer_address, size_t count, size_t item_size)
{
    void *memory = calloc(count ? count : 1, item_size);
    memcpy(pointer_address, &memory, sizeof memory);
    return memory ? STATUS_OK : out_of_memory(count * item_size);
}

status alloc_string(char **copy, const char *text)
{
    size_t size = strlen(text) + 1;
    TRY(alloc_zeroed(copy, size, 1));
    memcpy(*copy, text, size);
    return STATUS_OK;
}

static status buffer_replace(buffer *array, size_t capacity, size_t kept_bytes)
{
    capacity = round_up(capacity + 1, CACHE_LINE);
    void *data = aligned_alloc(CACHE_LINE, capacity);
    if (!data) return out_of_memory(capacity);
    if (kept_bytes) memcpy(data, array->data, kept_bytes);
    buffer_free(array);
    *array = (buffer){data, capacity};
    return STATUS_OK;
}

status buffer_reserve(buffer *array, size_t bytes)
{
    if (array->data && bytes <= array->capacity) return STATUS_OK;
    return buffer_replace(array, bytes + bytes / 8, 0);
}

status buffer_extend(buffer *array, size_t bytes)
{
    if (array->data && bytes <= array->capacity) return STATUS_OK;
    return buffer_replace(array, bytes + bytes / 2, array->data ? array->capacity : 0);
}

size_t buffers_bytes(buffer *const *buffers, size_t count, bool freeing)
{
    size_t bytes = 0;
    for (size_t i = 0; i < count; i++) {
        bytes += buffers[i]->capacity;
        if (freeing) buffer_free(buffers[i]);
    }
    return bytes;
}

void buffer_free(buffer *array)
{
    free(array->data);
    *array = (buffer){0};
}

void alloc_purge(void)
{
    /* Found at run time: a library that links jemalloc cannot be loaded by dlopen. */
    int (*mallctl)(const char *, void *, size_t *, void *, size_t);
    void *symbol = dlsym(RTLD_DEFAULT, "mallctl");
    memcpy(&mallctl, &symbol, sizeof symbol);
    if (mallctl) {
        mallctl("arena.4096.purge", NULL, NULL, NULL, 0); /* 4096 means all arenas */
        return;
    }
#ifdef __GLIBC__
    malloc_trim(0);
#endif
}

void alloc_share_arenas(void)
{
#ifdef __GLIBC__
    mallopt(M_ARENA_MAX, 1);
#endif
}
