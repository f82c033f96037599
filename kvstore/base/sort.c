#include "kvstore/base/sort.h"

#include <string.h>

enum { INSERTION_LIMIT = 48, DIGIT_BITS = 8, DIGITS = 1 << DIGIT_BITS };

static void insertion_sort(sort_item *items, size_t count)
{
    for (size_t i = 1; i < count; i++) {
        sort_item moving = items[i];
        size_t at = i;
        for (; at > 0 && items[at - 1].key > moving.key; at--) items[at] = items[at - 1];
        items[at] = moving;
    }
}

/* Splits on the highest bits that differ. Keys are mostly hashes, so two levels usually do, and
 * there can be at most eight. */
static void radix_sort(sort_item *items, sort_item *spare, size_t count)
{
    if (count <= INSERTION_LIMIT) {
        insertion_sort(items, count);
        return;
    }
    uint64_t differing = 0;
    for (size_t i = 1; i < count; i++) differing |= items[i].key ^ items[0].key;
    if (!differing) return;
    int width = 64 - __builtin_clzll(differing);
    int shift = width > DIGIT_BITS ? width - DIGIT_BITS : 0;

    size_t next[DIGITS + 1] = {0};
    for (size_t i = 0; i < count; i++) next[(items[i].key >> shift) % DIGITS + 1]++;
    for (size_t digit = 1; digit < DIGITS; digit++) next[digit] += next[digit - 1];
    for (size_t i = 0; i < count; i++) spare[next[(items[i].key >> shift) % DIGITS]++] = items[i];
    memcpy(items, spare, count * sizeof *items);
    for (size_t digit = 0, first = 0; digit < DIGITS; first = next[digit++])
        radix_sort(items + first, spare, next[digit] - first);
}

void sort_items(sort_item *items, size_t count)
{
    radix_sort(items, items + count, count);
}

size_t drop_repeated_keys(sort_item *items, size_t count)
{
    size_t kept = 0;
    for (size_t i = 0; i < count; i++)
        if (!kept || items[kept - 1].key != items[i].key) items[kept++] = items[i];
    return kept;
}
