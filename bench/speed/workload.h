/* A workload: its tables, its batches, and the config that goes with them. */
#pragma once

#include "bench/base/flags.h"
#include "bench/base/layer.h"
#include "bench/base/setup.h"
#include "bench/workloads.h"
#include "kvstore/row/hash.h"
#include "tbe/kernels/model.h"

#define OPTIMIZERS "sgd|adagrad|rowwise_adagrad|adam|partial_rowwise_adam"
#define POOLINGS "sum|mean|none"

enum { MAX_BATCH_IDS = 1 << 28, MAX_TABLE_ROWS = 2000000000 };

typedef struct workload_feature {
    uint64_t dim, bag;
    unsigned pooling;
    size_t field; /* of the log that is replayed */
} workload_feature;

typedef struct workload {
    uint64_t tables, rows, dim, batch, bag;
    double zipf;              /* 0: uniform */
    double new_ids;           /* the share of a batch's ids that are new; each retires a live id */
    const char *memory_limit; /* or NULL */
    double memory_share;      /* MEM_UTIL as a share of the rows' bytes, or 0 */
    unsigned optimizer;       /* an optimizer_type */
    unsigned dtype;           /* a dtype */
    unsigned pooling;         /* a pooling */
    bool grows;               /* the tables grow from empty to `rows`, and no id retires */
    bool direct_reads;        /* the store and the RocksDB baseline bypass the page cache */
    bool ranks_apart;         /* in a part: no two ranks share an id */
    uint64_t warmup, steps;

    /* Only for the user's own tables, which ignore `dim`, `optimizer`, `dtype` and `pooling`. */
    const struct workload *parts; /* a workload for each table; its `bag` sums the features' bags */
    const workload_feature *features;
    size_t feature_count;
    const struct replay *log; /* gives the ids, or is NULL */
    const char *table_layer;  /* the defaults, if tables are named for a log's fields; or NULL */
    /* Set only in an element of `parts`. */
    const char *name;
    uint64_t first_table;
} workload;

extern const flag workload_flags[];

workload workload_named(workload_name name);

/* Refuses flags that are each in range, but too large together. */
status workload_check(const workload *load);

/* Gives the two layers that bench_store_open takes. `device` may be NULL. */
void workload_config(const workload *load, const char *device, text *defaults, text *fixed);

/* Begins the layer of defaults, with the workload's memory limit. */
json_writer workload_begin_defaults(const workload *load);

/* Adds an entry with the workload's dim, dtype and pooling to a list of `tables`. */
void workload_put_table(const workload *load, const char *name, json_writer *layer);

/* Gives a layer that turns off every limit and trigger, so that a round starts only if the host
 * runs out of memory. */
text workload_without_limits(const workload *load);

/* Opens the entry of a table in a list of `tables`. The caller adds keys, and closes the entry. */
void workload_open_table(const workload *load, size_t table, json_writer *layer);

void workload_report(const workload *load, report *results);

/* The store's and the baselines' optimizer. */
optimizer_settings workload_optimizer(const workload *load);

/* What `memory_share` comes to on each rank. */
uint64_t workload_memory_bytes(const workload *load);

/* The sizes of one table. */
static inline const workload *workload_part(const workload *load, size_t table)
{
    return load->parts ? &load->parts[table] : load;
}

static inline size_t workload_feature_count(const workload *load)
{
    return load->parts ? load->feature_count : load->tables;
}

static inline workload_feature workload_feature_at(const workload *load, size_t index)
{
    workload_feature alike = {load->dim, load->bag, load->pooling, 0};
    return load->parts ? load->features[index] : alike;
}

/* One table's ids in a batch, where they lie together. Pass a part or a named workload. */
static inline size_t workload_table_ids(const workload *load)
{
    return load->batch * load->bag;
}

static inline size_t workload_batch_ids(const workload *load)
{
    size_t count = 0;
    for (size_t table = 0; table < load->tables; table++)
        count += workload_table_ids(workload_part(load, table));
    return count;
}

/* The size of the output: first the pooled features, side by side, and then a block of rows for
 * each unpooled feature. */
static inline size_t workload_output_floats(const workload *load)
{
    size_t floats = 0;
    for (size_t index = 0; index < workload_feature_count(load); index++) {
        workload_feature feature = workload_feature_at(load, index);
        floats += load->batch * feature.dim * (feature.pooling == POOLING_NONE ? feature.bag : 1);
    }
    return floats;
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

/* While the store is filled, it takes a step after every FILL_ROWS rows. A baseline counts those
 * steps too, since Adam's update depends on the count. */
enum { FILL_ROWS = 1024 };

static inline uint64_t workload_fill_steps(const workload *load)
{
    return divide_up(load->rows, FILL_ROWS);
}

/* The dim floats that the row of `id` starts with, in the store and in every baseline. */
const float *workload_first_row(uint64_t id);
