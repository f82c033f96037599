/* Readings of free memory: the host's, every enclosing cgroup's, and the process's own limit. */
#pragma once

#include "kvstore/base/status.h"

#include <stdint.h>

/* All in bytes. A `free` can be negative. */
typedef struct memory_reading {
    /* What this process shares with others: the host, or a cgroup. */
    int64_t shared_free;  /* the least headroom among them */
    int64_t shared_total; /* the smallest total among them */
    int64_t pool;         /* names the one with the least headroom, alike for all who share it */
    /* `memory.limit`, and that less the resident set. INT64_MAX without a limit. */
    int64_t limit;
    int64_t limit_free;
} memory_reading;

static inline int64_t reading_free(const memory_reading *reading)
{
    return reading->limit_free < reading->shared_free ? reading->limit_free : reading->shared_free;
}

static inline int64_t reading_total(const memory_reading *reading)
{
    return reading->limit < reading->shared_total ? reading->limit : reading->shared_total;
}

typedef struct meminfo meminfo;

/* Finds the files to read, under `root`, which is "" for this machine's own. */
status meminfo_open(const char *root, meminfo **source);
void meminfo_close(meminfo *source);

/* Thread-safe. `limit` is `memory.limit`, or 0. */
status meminfo_read(const meminfo *source, int64_t limit, memory_reading *reading);

/* Names this host, alike for all its processes. */
int64_t meminfo_host(const meminfo *source);

/* The CPUs that this process may use: its affinity, cut down by any cgroup quota. At least 1. */
unsigned meminfo_cpus(const meminfo *source);
