/* Fetching memory into the CPU's caches before it is needed. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

enum { CACHE_LINE = 64 };

/* Into the second level only. That one can wait for more misses at once than the first: on Zen 4,
 * random rows arrive nearly twice as fast. */
static inline __attribute__((always_inline)) void prefetch_line(const void *address)
{
    __builtin_prefetch(address, 0, 2);
}

/* Past eight lines, the hardware has seen the pattern. */
static inline void prefetch_bytes(const void *bytes, size_t count)
{
    for (size_t at = 0; at < count && at < 8 * CACHE_LINE; at += CACHE_LINE)
        prefetch_line((const char *)bytes + at);
}

/* For loops that a prefetch_tuner times. On Zen 5 the first level is often the faster. */
static inline __attribute__((always_inline)) void prefetch_line_to(bool first_level,
                                                                   const void *address)
{
    if (first_level)
        __builtin_prefetch(address, 0, 3);
    else
        prefetch_line(address);
}
