/* Every heap allocation of the library. Free the results with free(). */
#pragma once

#include "kvstore/base/status.h"

#include <stdbool.h>
#include <stddef.h>

/* Points *pointer_address at `count` zeroed items. A count of 0 is fine. */
status alloc_zeroed(void *pointer_address, size_t count, size_t item_size);
#define ALLOC(pointer, count) alloc_zeroed(&(pointer), (count), sizeof *(pointer))

status alloc_string(char **copy, const char *text);

/* A cache-line-aligned array that is reused from call to call. Zero it to start. */
typedef struct buffer {
    void *data;
    size_t capacity; /* bytes */
} buffer;

/* Makes room for `bytes`. Only buffer_extend keeps the contents. */
status buffer_reserve(buffer *array, size_t bytes);
status buffer_extend(buffer *array, size_t bytes);

void buffer_free(buffer *array);

/* Returns the bytes that the buffers held, and frees them if asked to. */
size_t buffers_bytes(buffer *const *buffers, size_t count, bool freeing);

/* Asks the process's allocator to give its free pages back to the OS. */
void alloc_purge(void);

/* From now on, the process's new threads share the allocator's arenas, and map none. */
void alloc_share_arenas(void);
