#include "tbe/batch/batch.h"

#include <inttypes.h>
#include <stdlib.h>

enum { MIN_PARALLEL_IDS = 4096 };

/* Frees each buffer or not, and returns the bytes that they held. */
static size_t tally(buffer *const *buffers, size_t count, bool freeing)
{
    size_t bytes = 0;
    for (size_t i = 0; i < count; i++) {
        bytes += buffers[i]->capacity;
        if (freeing) buffer_free(buffers[i]);
    }
    return bytes;
}

static size_t tally_batch(open_batch *batch, bool freeing)
{
    buffer *own[] = {&batch->plan.memory, &batch->offsets, &batch->weights, &batch->traffic};
    size_t bytes = tally(own, COUNT_OF(own), freeing);
    for (batch_table *part = batch->tables; part < batch->tables + batch->table_capacity; part++) {
        buffer *parts[] = {&part->asked.memory,  &part->scores, &part->seen,
                           &part->served.memory, &part->uses,   &part->asked_rows,
                           &part->served_rows};
        bytes += tally(parts, COUNT_OF(parts), freeing) + claim_bytes(&part->claim);
        if (freeing) claim_free(&part->claim);
    }
    return bytes;
}

static size_t tally_workspace(workspace *work, bool freeing)
{
    size_t bytes = 0;
    for (worker_scratch *worker = work->workers; worker < work->workers + work->worker_count;
         worker++) {
        buffer *all[] = {&worker->cells,   &worker->hashes,       &worker->slots,
                         &worker->rows,    &worker->starts,       &worker->terms,
                         &worker->weights, &worker->merged.memory};
        bytes += tally(all, COUNT_OF(all), freeing);
    }
    return bytes;
}

size_t batch_bytes(const open_batch *batch)
{
    return tally_batch((open_batch *)batch, false);
}

void batch_free(open_batch *batch)
{
    tally_batch(batch, true);
    free(batch->tables);
    free(batch);
}

void batch_list_add(batch_list *list, open_batch *batch, ebb_batch ticket)
{
    batch->ticket = ticket;
    batch->next = list->first;
    list->first = batch;
    list->count++;
}

void batch_list_remove(batch_list *list, open_batch *batch)
{
    open_batch **link = &list->first;
    while (*link != batch) link = &(*link)->next;
    *link = batch->next;
    list->count--;
}

status batch_list_find(const batch_list *list, ebb_batch ticket, ebb_batch latest,
                       open_batch **batch)
{
    for (*batch = list->first; *batch; *batch = (*batch)->next)
        if ((*batch)->ticket == ticket) return STATUS_OK;
    return FAIL(STATUS_INVALID_ARGUMENT, "batch %" PRIu64 " is not open: %s", ticket,
                ticket && ticket <= latest ? "it has had its backward or its release"
                                           : "forward has not returned it");
}

void batch_pool_init(batch_pool *pool, unsigned workers)
{
    *pool = (batch_pool){.workers = workers};
    pthread_mutex_init(&pool->lock, NULL);
}

void batch_pool_empty(batch_pool *pool)
{
    pthread_mutex_lock(&pool->lock);
    for (open_batch *batch; (batch = pool->batches); batch_free(batch)) pool->batches = batch->next;
    for (workspace *work; (work = pool->workspaces); free(work)) {
        pool->workspaces = work->next;
        tally_workspace(work, true);
    }
    pthread_mutex_unlock(&pool->lock);
}

void batch_pool_destroy(batch_pool *pool)
{
    batch_pool_empty(pool);
    pthread_mutex_destroy(&pool->lock);
}

size_t batch_pool_bytes(batch_pool *pool)
{
    size_t bytes = 0;
    pthread_mutex_lock(&pool->lock);
    for (open_batch *batch = pool->batches; batch; batch = batch->next) bytes += batch_bytes(batch);
    for (workspace *work = pool->workspaces; work; work = work->next)
        bytes += tally_workspace(work, false);
    pthread_mutex_unlock(&pool->lock);
    return bytes;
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
    for (size_t t = 0; t < batch->table_capacity; t++) claim_release(&batch->tables[t].claim);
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

status batch_allot_tables(open_batch *batch)
{
    size_t wanted = batch->plan.table_count;
    if (wanted <= batch->table_capacity) return STATUS_OK;
    batch_table *tables;
    TRY(ALLOC(tables, wanted));
    if (batch->tables) memcpy(tables, batch->tables, batch->table_capacity * sizeof *tables);
    free(batch->tables);
    batch->tables = tables;
    batch->table_capacity = wanted;
    return STATUS_OK;
}

status workspace_reserve(workspace *work, size_t offset, size_t bytes)
{
    for (unsigned i = 0; i < work->worker_count; i++)
        TRY(buffer_reserve((buffer *)((char *)&work->workers[i] + offset), bytes));
    return STATUS_OK;
}

work_split split_work(thread_pool *pool, size_t tables, size_t ids)
{
    unsigned threads = pool_threads(pool);
    if (threads == 1 || ids < MIN_PARALLEL_IDS) return (work_split){.pieces = 1};
    if (tables >= threads) return (work_split){.by_table = pool, .any = pool, .pieces = 1};
    return (work_split){.by_piece = pool, .any = pool, .pieces = 2 * threads};
}
