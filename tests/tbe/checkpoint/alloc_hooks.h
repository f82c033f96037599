/* Stands between ebbkv and its sources of memory and threads, through the linker's --wrap. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* The test defines it. Any thread may ask. */
bool allocation_fails(void);

/* Heap blocks plus mapped bytes that have not been given back. */
int64_t allocations_outstanding(void);
