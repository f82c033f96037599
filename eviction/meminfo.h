/* Readings of free memory: the host's, its NUMA nodes', every enclosing cgroup's, and the process's
 * own limits. */
#pragma once

#include "kvstore/base/status.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* In bytes, and 0 if unknown. */
typedef struct process_memory {
    int64_t resident;     /* anonymous and shared memory: what `memory.limit` counts */
    int64_t file_pages;   /* the rest of the resident set, which the kernel can take back */
    int64_t high_water;   /* VmHWM: the highest that those two have been together */
    int64_t mapped, data; /* what RLIMIT_AS and RLIMIT_DATA count */
} process_memory;

/* All in bytes. A `free` can be negative. */
typedef struct memory_reading {
    /* What this process shares with others: the host, some NUMA nodes, or a cgroup. */
    int64_t shared_free;  /* the least headroom among them */
    int64_t shared_total; /* the smallest total among them */
    int64_t shared_part;  /* the smallest of their totals, each divided among the ranks in it */
    int64_t pool;         /* names the one with the least headroom, alike for all who share it */
    uint32_t pool_ranks;  /* the ranks in that one */

    /* The least of `memory.limit`, RLIMIT_AS and RLIMIT_DATA, as the resident set that they allow,
     * and the least headroom among them. INT64_MAX without a limit. */
    int64_t limit;
    int64_t limit_free;
    const char *limit_name;
    bool mappings_count; /* an RLIMIT has the least headroom, so address space is what is scarce */
    int64_t code; /* under `memory.limit`, about how much of file_pages is the program itself */
    process_memory process;
} memory_reading;

static inline int64_t reading_free(const memory_reading *reading)
{
    return reading->limit_free < reading->shared_free ? reading->limit_free : reading->shared_free;
}

static inline int64_t reading_total(const memory_reading *reading)
{
    return reading->limit < reading->shared_total ? reading->limit : reading->shared_total;
}

/* This rank's part of the total. */
static inline int64_t reading_share(const memory_reading *reading)
{
    return reading->limit < reading->shared_part ? reading->limit : reading->shared_part;
}

typedef struct meminfo meminfo;

/* Finds the files to read, under `root`, which is "" for this machine's own. */
status meminfo_open(const char *root, meminfo **source);
void meminfo_close(meminfo *source);

/* Names the host, the CPUs, nodes and cgroups that this process is in, alike for all who share one.
 * Unused places get 0. */
enum { MEMINFO_NAMES = 48 };
void meminfo_names(const meminfo *source, int64_t names[MEMINFO_NAMES]);

/* Given all ranks' names end to end, learns how many ranks share each. Until then it is one. */
void meminfo_count_ranks(meminfo *source, const int64_t *names, size_t count);

/* For a forecast: takes that many ranks to share the host and every cgroup. */
void meminfo_assume_ranks(meminfo *source, uint32_t ranks);

/* These two are thread-safe. `limit` is `memory.limit`, or 0. */
status meminfo_read(const meminfo *source, int64_t limit, memory_reading *reading);
process_memory meminfo_process(const meminfo *source);

/* Names this host, alike for all its processes. */
int64_t meminfo_host(const meminfo *source);

/* This rank's share of the host's CPUs, of its affinity and of any cgroup quota. At least 1. */
unsigned meminfo_cpus(const meminfo *source);
