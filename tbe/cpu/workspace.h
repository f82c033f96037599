/* The CPU engine's memory: spare batches, and a workspace of scratch for each call under way. Both
 * are reused, so that a steady step allocates nothing. */
#pragma once

#include "tbe/batch/batch.h"

/* One thread's scratch. */
typedef struct worker_scratch {
    buffer cells, hashes, slots, rows, starts, terms, weights;
    id_set merged;
    row_batch found; /* a lookup's */
} worker_scratch;

typedef struct workspace {
    worker_scratch *workers;
    unsigned worker_count;
    size_t most_for_backward; /* see headroom_grow */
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

/* Returns the bytes of what is not in use, after freeing it if asked to. */
size_t batch_pool_bytes(batch_pool *pool, bool freeing);

status batch_take(batch_pool *pool, open_batch **batch);
status workspace_take(batch_pool *pool, workspace **work);

/* Both take NULL. Returning a batch unpins its rows. */
void batch_return(batch_pool *pool, open_batch *batch);
void workspace_return(batch_pool *pool, workspace *work);

/* Reserves `bytes` in the buffer at `offset` of every worker. */
status workspace_reserve(workspace *work, size_t offset, size_t bytes);
#define RESERVE_WORKERS(work, field, bytes)                                                        \
    workspace_reserve(work, offsetof(worker_scratch, field), bytes)
