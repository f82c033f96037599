/* A rank with no store behind it. fake_rank.c defines the shard's, meminfo's and the sampler's
 * calls, so the linker joins the real code of eviction/ to these instead. */
#pragma once

#include "eviction/evictor.h"

enum { MOST_TABLES = 400 };

typedef struct fake_row {
    uint64_t hash; /* 0: none */
    row_usage usage;
} fake_row;

/* A row lies in the cell that its hash's leading bits name. */
typedef struct fake_table {
    fake_row *cells;
    int bits;
    uint32_t row_bytes;
    table_usage usage;
    table_counters counters;
} fake_table;

typedef struct dropped_row {
    uint32_t table;
    row_usage usage;
} dropped_row;

/* The disk tier's memory. */
typedef struct fake_disk {
    int64_t budget;
    int64_t buffered;         /* spilled rows, in two write buffers that are reused */
    int64_t locator, filters; /* which grow with the spills. A full locator is written out */
    int64_t rocksdb;          /* what its start took, which the tier does not report */
    uint64_t written;
    uint32_t idle_steps;
} fake_disk;

struct row_shard {
    fake_table *tables;
    fake_disk disk;
    uint32_t table_count;
    int64_t bytes; /* of the rows and the disk tier */
    struct fake_host *host;
    /* The highest `bytes`, and share of the host in use, in the midst of a spill. */
    int64_t most_bytes;
    double most_of_host;
    const sweep_slice *slices; /* outside which no row may be evicted */
    buffer dropped;            /* of dropped_row, until the caller empties it */
    size_t dropped_count;
};

typedef struct fake_host {
    int64_t name, total, used; /* `used` is between steps, with the ranks' and the neighbours' */
    uint32_t ranks;
} fake_host;

struct meminfo {
    const row_shard *shard;
    int64_t outside; /* the process's own use between steps */
    int64_t high_water;
    int64_t sampled;
    bool sampling;
};

/* The process takes `bytes` more for a moment. Returns its resident set then. */
int64_t fake_peak(meminfo *process, int64_t bytes);

/* Does what the tier's threads do behind a step. */
void fake_disk_step(row_shard *shard);

/* NULL if there is no such row in memory. */
fake_row *fake_find(const fake_table *table, uint64_t hash);

/* Adds a row with a hash of its own choice. */
fake_row *fake_add(row_shard *shard, uint32_t table, bool is_new, uint64_t *seed);

void fake_free(row_shard *shard);
