/* Fetching memory into the CPU's caches before it is needed. */
#pragma once

enum { CACHE_LINE = 64 };

/* Into the second level only. That one can wait for more misses at once than the first: on Zen 4,
 * random rows arrive nearly twice as fast. */
static inline __attribute__((always_inline)) void prefetch_line(const void *address)
{
    __builtin_prefetch(address, 0, 2);
}
