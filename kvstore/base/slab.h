/* An array in a mapping of its own, which grows and shrinks at its end without copying.
 *
 *     base                 committed                       reserved
 *     | resident, in use    | address space only, no access |
 *
 * It grows in steps of 1/32 of its size, up to one 2 MiB huge page. When the reservation runs out,
 * the kernel moves the page tables to a larger one, so `base` changes. A forked child inherits
 * none of it. */
#pragma once

#include "kvstore/base/status.h"

#include <stdbool.h>
#include <stddef.h>

/* Zero it to start. */
typedef struct slab {
    void *base;
    size_t committed;
    size_t reserved;
} slab;

/* The memory that slab_grow would take. */
size_t slab_growth(const slab *array, size_t bytes);

/* Makes the first `bytes` usable. Memory that is new reads as zeros. */
status slab_grow(slab *array, size_t bytes);

/* Gives what lies past `bytes` back to the OS. Unless `exactly`, leaves a step to grow into. */
void slab_trim(slab *array, size_t bytes, bool exactly);

void slab_free(slab *array);
