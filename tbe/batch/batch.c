#include "tbe/batch/batch.h"

#include <stdlib.h>

enum { MIN_PARALLEL_IDS = 4096 };

static size_t tally_batch(open_batch *batch, bool freeing)
{
    buffer *own[] = {&batch->plan.memory, &batch->offsets, &batch->weights, &batch->traffic.cells};
    size_t bytes = buffers_bytes(own, COUNT_OF(own), freeing);
    for (batch_table *part = batch->tables; part < batch->tables + batch->table_capacity; part++) {
        buffer *parts[] = {&part->asked.memory,  &part->scores, &part->seen,
                           &part->served.memory, &part->uses,   &part->asked_rows};
        bytes += buffers_bytes(parts, COUNT_OF(parts), freeing) + row_batch_bytes(&part->rows);
        if (freeing) row_batch_free(&part->rows);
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

void batch_unpin(open_batch *batch)
{
    for (size_t t = 0; t < batch->table_capacity; t++) shard_unpin(&batch->tables[t].rows);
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

work_split split_work(thread_pool *pool, size_t tables, size_t ids)
{
    unsigned threads = pool_threads(pool);
    if (threads == 1 || ids < MIN_PARALLEL_IDS) return (work_split){.pieces = 1};
    if (tables >= threads) return (work_split){.by_table = pool, .any = pool, .pieces = 1};
    return (work_split){.by_piece = pool, .any = pool, .pieces = 2 * threads};
}
