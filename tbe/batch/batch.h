/* What an engine keeps of a call from forward to backward. */
#pragma once

#include "kvstore/base/threads.h"
#include "tbe/batch/id_set.h"
#include "tbe/batch/plan.h"
#include "tbe/batch/router.h"

/* One table's part of a batch. */
typedef struct batch_table {
    id_set asked;   /* this rank's input */
    row_batch rows; /* of those hashes or, under routing, of the ones served */
    buffer scores;  /* float, by the hashes of `rows` */
    buffer seen;    /* with weights: the fp32 rows as they were, by the asked hashes */

    /* Under routing, where `asked` is in the order of its owners. */
    id_set served;     /* what the ranks asked of this one, in rank order */
    buffer uses;       /* uint32_t, by the served hashes */
    buffer asked_rows; /* uint32_t, by the asked hashes: scratch for their rows' numbers */
} batch_table;

typedef struct open_batch {
    ebb_batch ticket;
    call_plan plan;
    buffer offsets, weights; /* copies of the input's */
    bool weighted;
    batch_table *tables; /* as in the plan */
    size_t table_capacity;
    size_t most_asked, most_served; /* see headroom_grow */
    batch_traffic traffic;
    struct open_batch *next;
} open_batch;

/* Frees a batch that is in no list. */
void batch_free(open_batch *batch);
size_t batch_bytes(const open_batch *batch);

/* Gives the batch a part for each table of its plan. */
status batch_allot_tables(open_batch *batch);
void batch_unpin(open_batch *batch);

/* How a call's work is divided: tables over threads or, if tables are few, each table's bags and
 * rows into pieces. A small call stays on the calling thread. */
typedef struct work_split {
    thread_pool *by_table, *by_piece; /* at most one is set */
    thread_pool *any;                 /* that one, for work that has no pieces */
    unsigned pieces;
} work_split;

work_split split_work(thread_pool *pool, size_t tables, size_t ids);

static inline size_t piece_start(size_t count, size_t piece, size_t pieces)
{
    return count * piece / pieces;
}
