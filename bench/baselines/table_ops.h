/* What both baselines do to one table once its rows are in an array: pool, group by row, and
 * update. They use the store's own kernels, so a ratio shows the cost of everything else. */
#pragma once

#include "bench/speed/engine.h"
#include "tbe/kernels/kernels.h"

/* A table's part of a batch, grouped by row. A term is the index of a vector that belongs to one
 * id, such as the gradient of the id's bag. */
typedef struct row_groups {
    uint32_t *rows;   /* distinct */
    uint32_t *starts; /* group g is terms[starts[g] .. starts[g + 1]) */
    uint32_t *terms;  /* in input order within a group */
    size_t count;
} row_groups;

/* One thread's working arrays. Zero it first, and free it even if table_work_init fails. */
typedef struct table_work {
    const workload *load;
    const cpu_kernels *kernels;
    row_groups groups; /* scratch, for a caller that keeps no groups between calls */
    uint64_t *keys[2];
    uint32_t *gradient_rows; /* the term of each id in an update */
    uint64_t *hashes;        /* only seed the rounding of half floats */
    buffer packed;
} table_work;

status table_work_init(table_work *work, const workload *load);
void table_work_free(table_work *work);

/* Lays out slots 0 to `rows`: all weights, then element-wise state, then row-wise state. */
size_t table_ops_rows_bytes(const workload *load, size_t rows);
row_view table_ops_rows_at(const workload *load, size_t rows, void *memory);

/* `slots` is the table's part of the batch. */
void table_ops_pool(const table_work *work, const row_view *rows, const uint32_t *slots,
                    size_t table, const step_data *data);

/* Groups the table's part of the batch. The id at i gives the term terms[i]. */
void table_ops_group(table_work *work, const uint32_t *rows, const uint32_t *terms,
                     row_groups *groups);

/* Applies group g, whose terms are gradient rows, to slots[g]. */
void table_ops_update(table_work *work, const row_view *rows, const uint32_t *slots,
                      const row_groups *groups, size_t table, const step_data *data, uint64_t step);

status row_groups_init(row_groups *groups, const workload *load);
void row_groups_free(row_groups *groups);
