#pragma once

#include <stddef.h>
#include <stdint.h>

typedef struct sort_item {
    uint64_t key;
    uint64_t value;
} sort_item;

/* A stable radix sort by key. `items` has room for 2 * count, of which the second half is spare. */
void sort_items(sort_item *items, size_t count);

/* Keeps the first of each run of equal keys, and returns how many are left. */
size_t drop_repeated_keys(sort_item *items, size_t count);
