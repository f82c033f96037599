/* An array that grows and shrinks at its end. All of it is resident.
 *
 * Up to 16 KiB it lies on the heap, because a process may have only 65,530 mappings. After that it
 * has one mapping of its own, which grows in steps of 1/32 of its size, up to one 2 MiB huge page.
 * That mapping is never copied: if the next addresses are taken, the kernel moves its page tables.
 * Growing may change `base`, and so may trimming a small array. A forked child inherits no mapping.
 */
#pragma once

#include "kvstore/base/status.h"

#include <stdbool.h>
#include <stddef.h>

/* Zero it to start. */
typedef struct slab {
    void *base;
    size_t committed;
    bool mapped;
} slab;

/* The memory that slab_grow would take. */
size_t slab_growth(const slab *array, size_t bytes);

/* Makes the first `bytes` usable. Memory that is new reads as zeros. If this fails, an empty array
 * stays empty. */
status slab_grow(slab *array, size_t bytes);

/* Gives what lies past `bytes` back to the OS. Unless `exactly`, leaves a step to grow into. */
void slab_trim(slab *array, size_t bytes, bool exactly);

void slab_free(slab *array);
