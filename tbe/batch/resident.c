#include "tbe/batch/resident.h"

#include "tbe/batch/zero_reads.h"
#include "tbe/store/clock.h"

static row_batch *batch_at(row_batch *batches, size_t stride, size_t index)
{
    return (row_batch *)((char *)batches + index * stride);
}

status resident_take(headroom *room, open_batch *batch, size_t bytes)
{
    if (!bytes) return STATUS_OK;
    for (size_t t = 0; t < batch->plan.table_count; t++) shard_pin(&batch->tables[t].rows);
    status result = headroom_take(room, bytes);
    batch_unpin(batch);
    return result;
}

static status fetch_table(void *context, size_t t, unsigned worker)
{
    (void)worker;
    return shard_fetch(&((open_batch *)context)->tables[t].rows);
}

status resident_fetch(const row_parts *parts, open_batch *batch, thread_pool *pool)
{
    size_t tables = batch->plan.table_count, bytes = 0;
    if (!shard_uses_disk(parts->shard)) return STATUS_OK;
    for (size_t t = 0; t < tables; t++) {
        const row_batch *rows = &batch->tables[t].rows;
        size_t most = shard_fetch_bytes(parts->shard, rows->table, rows->miss_count);
        bytes += most - MIN(rows->records.capacity, most);
    }
    TRY(resident_take(parts->room, batch, bytes));
    return pool_run(pool, tables, fetch_table, batch);
}

status resident_reserve(headroom *room, row_batch *batches, size_t stride, size_t count,
                        bool overrides_admission)
{
    size_t growth = 0;
    for (size_t i = 0; i < count; i++) {
        shard_pin(batch_at(batches, stride, i));
        growth += shard_growth(batch_at(batches, stride, i), overrides_admission);
    }
    status result = headroom_take(room, growth);
    for (size_t i = 0; result == STATUS_OK && i < count; i++)
        result = shard_reserve(batch_at(batches, stride, i), overrides_admission);
    for (size_t i = 0; result != STATUS_OK && i < count; i++)
        shard_unpin(batch_at(batches, stride, i));
    return result;
}

void resident_commit(const row_parts *parts, row_batch *batch, row_uses uses)
{
    uses.now = parts->progress->now;
    if (parts->progress->guard)
        clock_list_uses(parts->progress->guard, batch->table, batch->hashes, batch->count, &uses);
    shard_count(batch, !uses.no_touch);
    new_rows created = shard_commit(batch, &uses);
    if (uses.counts) count_zero_reads(batch, NULL);
    row_view rows = shard_view(parts->shard, batch->table);
    parts->kernels->initialize(&rows, created.slots, created.hashes, created.count,
                               &parts->catalog->config.tables[batch->table].init,
                               parts->catalog->table_keys[batch->table]);
}

void resident_gather(const cpu_kernels *kernels, const row_batch *batch, const uint32_t *places,
                     size_t count, uint32_t *slots, float *out)
{
    for (size_t i = 0; i < count; i++) slots[i] = batch->slots[places ? places[i] : i];
    row_view rows = shard_view(batch->shard, batch->table);
    kernels->gather(&rows, slots, NULL, count, out);
    row_contents row;
    for (size_t i = 0; batch->fetched && i < count; i++)
        if (slots[i] == NO_SLOT && shard_get(batch, places ? places[i] : i, &row) && row.weights)
            widen_weights(row.weights, &rows.shape, out + i * rows.shape.dim);
}
