#include "tbe/cuda/host/pins.h"

static status find_rows(device_engine *self, device_batch *batch, const batch_rows *rows)
{
    const call_plan *plan = &batch->base.plan;
    size_t bytes = rows->starts[shard_table_count(self->base.parts.shard)] * sizeof(uint64_t);
    TRY(batch_allot_tables(&batch->base));
    TRY(buffer_reserve(&batch->hashes, bytes));
    const uint64_t *hashes = memcpy(batch->hashes.data, rows->hashes, bytes);
    batch->updatable = 0;
    for (uint32_t t = 0; t < plan->table_count; t++) {
        uint32_t table = plan->tables[t].index, first = rows->starts[table];
        row_batch *found = &batch->base.tables[t].rows;
        TRY(shard_find(self->base.parts.shard, table, hashes + first,
                       rows->starts[table + 1] - first, found));
        /* A row that was admitted after the forward is not this batch's to update. */
        for (size_t i = 0; rows->updatable && i < found->count; i++) {
            if (!rows->updatable[first + i]) found->slots[i] = NO_SLOT;
            batch->updatable += rows->updatable[first + i];
        }
    }
    return STATUS_OK;
}

static status pin_batch(device_engine *self, device_batch *batch)
{
    if (batch->pinned) return STATUS_OK;
    batch_rows rows;
    TRY(self->library->list_rows(self->gpu, batch->on_gpu, &rows));
    TRY(find_rows(self, batch, &rows));
    for (uint32_t t = 0; t < batch->base.plan.table_count; t++)
        shard_pin(&batch->base.tables[t].rows);
    batch->pinned = true;
    return STATUS_OK;
}

status pins_take(device_engine *self)
{
    for (open_batch *batch = self->base.open; batch; batch = batch->next)
        TRY(pin_batch(self, (device_batch *)batch));
    /* An emergency must not take the hits of the very call that it makes room for. */
    return self->misses.reserving ? pin_batch(self, self->spare) : STATUS_OK;
}

void pins_release(device_batch *batch)
{
    batch_unpin(&batch->base);
    batch->pinned = false;
}

status pins_report_erasures(device_engine *self, device_batch *batch)
{
    if (!batch->pinned) return STATUS_OK;
    const call_plan *plan = &batch->base.plan;
    size_t count = 0, updatable = 0;
    for (uint32_t t = 0; t < plan->table_count; t++) count += batch->base.tables[t].rows.count;
    TRY(buffer_reserve(&self->updatable, count));
    for (uint32_t t = 0; t < plan->table_count; t++) {
        const row_batch *found = &batch->base.tables[t].rows;
        uint8_t *flags = (uint8_t *)self->updatable.data +
                         (found->hashes - (const uint64_t *)batch->hashes.data);
        for (size_t i = 0; i < found->count; i++)
            updatable += flags[i] = found->slots[i] != NO_SLOT;
    }
    if (updatable == batch->updatable) return STATUS_OK;
    TRY(self->library->set_updatable(self->gpu, batch->on_gpu, self->updatable.data, count));
    batch->updatable = updatable;
    return STATUS_OK;
}
