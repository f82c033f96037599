/* What the CPU engine keeps of a call: a batch, from forward to backward, and a workspace of
 * scratch for the length of the call. Both are reused, so that a steady step allocates nothing. */
#ifndef TBE_BATCH_BATCH_H
#define TBE_BATCH_BATCH_H

#include "kvstore/base/threads.h"
#include "kvstore/memory/row_batch.h"
#include "tbe/batch/id_set.h"
#include "tbe/batch/plan.h"

/* One table's part of a batch. */
typedef struct batch_table {
    id_set asked;    /* this rank's input */
    row_claim claim; /* on those hashes or, under routing, on the ones served */
    buffer scores;   /* float, by the claim's hashes */
    buffer seen;     /* with weights: the fp32 rows as they were, by the asked hashes */

    /* Under routing. Rows are numbered as route.h lays them out. */
    id_set served;      /* what the ranks asked of this one, in rank order */
    buffer uses;        /* uint32_t, by the served hashes */
    buffer asked_rows;  /* uint32_t, by the asked hashes */
    buffer served_rows; /* uint32_t, by the served occurrences */
} batch_table;

typedef struct open_batch {
    ebb_batch ticket;
    call_plan plan;
    buffer offsets, weights; /* copies of the input's */
    bool weighted;
    batch_table *tables; /* as in the plan */
    size_t table_capacity;
    buffer traffic; /* under routing: see route.c */
    struct open_batch *next;
} open_batch;

/* Frees a batch that is in no list. */
void batch_free(open_batch *batch);

/* An engine's open batches. */
typedef struct batch_list {
    open_batch *first;
    size_t count;
} batch_list;

void batch_list_add(batch_list *list, open_batch *batch, ebb_batch ticket);
void batch_list_remove(batch_list *list, open_batch *batch);

/* `latest` is the last ticket that forward gave out. */
status batch_list_find(const batch_list *list, ebb_batch ticket, ebb_batch latest,
                       open_batch **batch);

/* One thread's scratch. */
typedef struct worker_scratch {
    buffer cells, hashes, slots, rows, starts, terms, weights;
    id_set merged;
} worker_scratch;

typedef struct workspace {
    worker_scratch *workers;
    unsigned worker_count;
    struct workspace *next;
} workspace;

/* Thread-safe. */
typedef struct batch_pool {
    pthread_mutex_t lock;
    unsigned workers;
    open_batch *batches;
    workspace *workspaces;
} batch_pool;

void batch_pool_init(batch_pool *pool, unsigned workers);
void batch_pool_destroy(batch_pool *pool);

/* Frees what is not in use. */
void batch_pool_empty(batch_pool *pool);
size_t batch_pool_bytes(batch_pool *pool);

status batch_take(batch_pool *pool, open_batch **batch);
status workspace_take(batch_pool *pool, workspace **work);

/* Releases the batch's claims. Either may be NULL. */
void batch_return(batch_pool *pool, open_batch *batch);
void workspace_return(batch_pool *pool, workspace *work);

/* Gives the batch a part for each table of its plan. */
status batch_allot_tables(open_batch *batch);
size_t batch_bytes(const open_batch *batch);

/* Reserves `bytes` in the buffer at `offset` of every lane. */
status workspace_reserve(workspace *work, size_t offset, size_t bytes);
#define RESERVE_WORKERS(work, field, bytes)                                                        \
    workspace_reserve(work, offsetof(worker_scratch, field), bytes)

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

#endif
