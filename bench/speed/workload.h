/* The named workloads: their tables, their batches, and the config that goes with them. */
#pragma once

#include "bench/base/flags.h"
#include "bench/base/report.h"
#include "kvstore/row/hash.h"
#include "tbe/kernels/model.h"

#define WORKLOAD_NAMES "hot|uniform|onehot|wide|drift|tiered|sequence"

typedef enum workload_name {
    WORKLOAD_HOT,
    WORKLOAD_UNIFORM,
    WORKLOAD_ONEHOT,
    WORKLOAD_WIDE,
    WORKLOAD_DRIFT,
    WORKLOAD_TIERED,
    WORKLOAD_SEQUENCE
} workload_name;

typedef struct workload {
    uint64_t tables, rows, dim, batch, bag;
    double zipf;              /* 0: uniform */
    double new_ids;           /* the share of each batch. Each retires a random live id... */
    bool grows;               /* ...unless the tables start empty, and grow to `rows` */
    const char *memory_limit; /* or NULL */
    double memory_share;      /* MEM_UTIL as a share of the rows' bytes, or 0 */
    unsigned optimizer;       /* an optimizer_type */
    unsigned dtype;           /* a dtype */
    unsigned pooling;         /* a pooling */
    uint64_t warmup, steps;
} workload;

extern const flag workload_flags[];

workload workload_named(workload_name name);

/* Refuses flags that are each in range, but too large together. */
status workload_check(const workload *load);

/* The layers of bench_store_open. */
void workload_config(const workload *load, text *defaults, text *fixed);

void workload_report(const workload *load, report *results);

/* The store's and the baselines' optimizer. */
optimizer_settings workload_optimizer(const workload *load);

/* What `memory_share` comes to on each rank. */
uint64_t workload_memory_bytes(const workload *load);

/* A batch is feature-major, so each table's ids lie together. */
static inline size_t workload_table_ids(const workload *load)
{
    return load->batch * load->bag;
}

static inline size_t workload_batch_ids(const workload *load)
{
    return load->tables * workload_table_ids(load);
}

/* Without pooling, each table's rows lie together. */
static inline size_t workload_output_floats(const workload *load)
{
    return load->tables * load->batch * load->dim * (load->pooling == POOLING_NONE ? load->bag : 1);
}

/* No batch has an id from this serial up. */
#define UNUSED_SERIALS (UINT64_C(1) << 51)

/* A table's ids are numbered as they first appear, and scattered over all 64 bits. The mixer is
 * not the store's hash or its inverse, and is a bijection. */
static inline uint64_t workload_id(uint64_t table, uint64_t serial)
{
    uint64_t id = (serial + 1 + (table << 52)) * UINT64_C(0xd6e8feb86659fd93);
    id = (id ^ (id >> 32)) * UINT64_C(0xd6e8feb86659fd93);
    return id ^ (id >> 32);
}

/* The store takes a step after each FILL_ROWS of its first rows. A baseline counts those steps too,
 * since Adam's update depends on the count. */
enum { FILL_ROWS = 1024 };

static inline uint64_t workload_fill_steps(const workload *load)
{
    return divide_up(load->rows, FILL_ROWS);
}

/* The dim floats that the row of `id` starts with, in the store and in every baseline. */
const float *workload_first_row(uint64_t id);
