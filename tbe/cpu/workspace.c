#include "tbe/cpu/workspace.h"

#include <stdlib.h>

static size_t tally_workspace(workspace *work, bool freeing)
{
    size_t bytes = 0;
    for (worker_scratch *worker = work->workers; worker < work->workers + work->worker_count;
         worker++) {
        buffer *all[] = {&worker->cells,   &worker->hashes,       &worker->slots,
                         &worker->rows,    &worker->starts,       &worker->terms,
                         &worker->weights, &worker->merged.memory};
        bytes += buffers_bytes(all, COUNT_OF(all), freeing) + row_batch_bytes(&worker->found);
        if (freeing) row_batch_free(&worker->found);
    }
    return bytes;
}

void batch_pool_init(batch_pool *pool, unsigned workers)
{
    *pool = (batch_pool){.workers = workers};
    pthread_mutex_init(&pool->lock, NULL);
}

size_t batch_pool_bytes(batch_pool *pool, bool freeing)
{
    size_t bytes = 0;
    pthread_mutex_lock(&pool->lock);
    for (open_batch *batch; freeing && (batch = pool->batches); batch_free(batch))
        pool->batches = batch->next;
    for (workspace *work; freeing && (work = pool->workspaces); free(work)) {
        pool->workspaces = work->next;
        tally_workspace(work, true);
    }
    for (open_batch *batch = pool->batches; batch; batch = batch->next) bytes += batch_bytes(batch);
    for (workspace *work = pool->workspaces; work; work = work->next)
        bytes += tally_workspace(work, false);
    pthread_mutex_unlock(&pool->lock);
    return bytes;
}

void batch_pool_destroy(batch_pool *pool)
{
    batch_pool_bytes(pool, true);
    pthread_mutex_destroy(&pool->lock);
}

status batch_take(batch_pool *pool, open_batch **batch)
{
    pthread_mutex_lock(&pool->lock);
    *batch = pool->batches;
    if (*batch) pool->batches = (*batch)->next;
    pthread_mutex_unlock(&pool->lock);
    return *batch ? STATUS_OK : ALLOC(*batch, 1);
}

status workspace_take(batch_pool *pool, workspace **work)
{
    pthread_mutex_lock(&pool->lock);
    *work = pool->workspaces;
    if (*work) pool->workspaces = (*work)->next;
    pthread_mutex_unlock(&pool->lock);
    if (*work) return STATUS_OK;
    TRY(alloc_zeroed(work, 1, sizeof(workspace) + pool->workers * sizeof(worker_scratch)));
    (*work)->workers = (worker_scratch *)(*work + 1);
    (*work)->worker_count = pool->workers;
    return STATUS_OK;
}

void batch_return(batch_pool *pool, open_batch *batch)
{
    if (!batch) return;
    batch_unpin(batch);
    pthread_mutex_lock(&pool->lock);
    batch->next = pool->batches;
    pool->batches = batch;
    pthread_mutex_unlock(&pool->lock);
}

void workspace_return(batch_pool *pool, workspace *work)
{
    if (!work) return;
    pthread_mutex_lock(&pool->lock);
    work->next = pool->workspaces;
    pool->workspaces = work;
    pthread_mutex_unlock(&pool->lock);
}

status workspace_reserve(workspace *work, size_t offset, size_t bytes)
{
    for (unsigned i = 0; i < work->worker_count; i++)
        TRY(buffer_reserve((buffer *)((char *)&work->workers[i] + offset), bytes));
    return STATUS_OK;
}
