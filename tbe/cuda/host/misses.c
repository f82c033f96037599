#include "tbe/cuda/host/misses.h"

#include "kvstore/base/log.h"
#include "kvstore/cuda/transfer.h"
#include "tbe/batch/batch.h"
#include "tbe/batch/resident.h"
#include "tbe/batch/zero_reads.h"

#include <stdlib.h>

typedef struct table_misses {
    row_batch rows;
    reply_totals totals;
    uint32_t without_slot;
} table_misses;

static uint32_t table_count(const miss_server *self)
{
    return self->parts->catalog->config.table_count;
}

status misses_init(miss_server *self, const row_parts *parts)
{
    *self = (miss_server){.parts = parts};
    return ALLOC(self->tables, table_count(self));
}

void misses_free(miss_server *self)
{
    for (uint32_t t = 0; self->tables && t < table_count(self); t++)
        row_batch_free(&self->tables[t].rows);
    free(self->tables);
}

size_t misses_bytes(const miss_server *self)
{
    size_t bytes = 0;
    for (uint32_t t = 0; t < table_count(self); t++)
        bytes += row_batch_bytes(&self->tables[t].rows);
    return bytes;
}

static size_t request_count(const miss_server *self)
{
    return self->requests.table_starts[table_count(self)];
}

static status for_each_table(const miss_server *self, pool_task task, void *context)
{
    work_split split = split_work(self->parts->pool, table_count(self), request_count(self));
    return pool_run(split.any, table_count(self), task, context);
}

/* ---- Locating ---- */

static status locate_table(void *context, size_t table, unsigned worker)
{
    (void)worker;
    miss_server *self = context;
    const uint32_t *starts = self->requests.table_starts;
    row_batch *rows = &self->tables[table].rows;
    TRY(shard_find(self->parts->shard, (uint32_t)table, self->requests.hashes + starts[table],
                   starts[table + 1] - starts[table], rows));
    return self->requests.purpose == FOR_PREFETCH ? STATUS_OK : shard_fetch(rows);
}

/* Under routing, hints have started these reads a step earlier. */
static status prefetch_misses(miss_server *self)
{
    row_shard *shard = self->parts->shard;
    if (self->parts->group->routed || !shard_uses_disk(shard)) return STATUS_OK;
    for (uint32_t t = 0; t < table_count(self); t++) {
        const row_batch *rows = &self->tables[t].rows;
        if (rows->count) TRY(shard_prefetch(shard, t, rows->hashes, rows->count));
    }
    return STATUS_OK;
}

status misses_locate(miss_server *self, const row_requests *requests)
{
    self->requests = *requests;
    TRY(for_each_table(self, locate_table, self));
    if (requests->purpose == FOR_PREFETCH) return prefetch_misses(self);
    if (requests->purpose != FOR_TRAINING) return STATUS_OK;
    self->reserving = true;
    status result = resident_reserve(self->parts->room, &self->tables->rows, sizeof *self->tables,
                                     table_count(self), false);
    self->reserving = false;
    return result;
}

void misses_release(miss_server *self)
{
    for (uint32_t t = 0; self->requests.hashes && t < table_count(self); t++)
        shard_unpin(&self->tables[t].rows);
    self->requests.hashes = NULL;
}

/* ---- Checking out: each table's replies are settled, and then pieces of all are copied ---- */

typedef struct checkout {
    miss_server *self;
    reply_arrays out;
} checkout;

static bool has_vector(const row_batch *rows, size_t place)
{
    row_contents row;
    return rows->slots[place] != NO_SLOT ||
           (rows->fetched && shard_get(rows, place, &row) && row.weights);
}

static reply_kind reply_for(const miss_server *self, bool has_slot, bool in_memory, bool is_new)
{
    row_purpose purpose = self->requests.purpose;
    if (!in_memory && purpose != FOR_READING) return REPLY_NONE;
    if (!has_slot) return purpose == FOR_PREFETCH ? REPLY_NONE : REPLY_UNCACHED;
    /* A lookup leaves rows on disk. Only a reader, which changes no row, may cache such rows on the
     * GPU. */
    if (!in_memory && !shard_is_cache(self->parts->shard)) return REPLY_UNCACHED;
    return is_new ? REPLY_NEW : REPLY_RECORD;
}

static status answer_table(void *context, size_t table, unsigned worker)
{
    (void)worker;
    const checkout *job = context;
    const miss_server *self = job->self;
    table_misses *part = &self->tables[table];
    row_batch *rows = &part->rows;
    size_t first = self->requests.table_starts[table];
    row_reply *replies = job->out.replies + first;
    for (size_t i = 0; i < rows->count; i++)
        replies[i].kind = has_vector(rows, i) ? REPLY_RECORD : REPLY_NEW;
    if (self->requests.purpose == FOR_READING) {
        shard_count(rows, false);
        count_zero_reads(rows, NULL);
    }
    if (self->requests.purpose == FOR_TRAINING)
        resident_commit(self->parts, rows,
                        (row_uses){.counts = self->requests.counts + first,
                                   .scores = self->requests.scores + first,
                                   .no_touch = self->no_touch});

    row_shape shape = shard_view(rows->shard, rows->table).shape;
    size_t record_bytes = device_record_bytes(&shape);
    const uint8_t *has_slot = self->requests.has_slot + first;
    reply_totals totals = {0};
    uint32_t without_slot = 0;
    bool device_initializes = !dtype_is_quantized(shape.type);
    for (size_t i = 0; i < rows->count; i++) {
        bool in_memory = rows->slots[i] != NO_SLOT, is_new = replies[i].kind == REPLY_NEW;
        reply_kind kind =
            in_memory || !is_new ? reply_for(self, has_slot[i], in_memory, is_new) : REPLY_NONE;
        if (kind == REPLY_NEW && !device_initializes) kind = REPLY_RECORD;
        replies[i] = (row_reply){(uint32_t)(totals.bytes / SECTOR_BYTES), kind};
        totals.absent += kind == REPLY_NONE;
        if (kind == REPLY_NONE) continue;
        totals.uncached += kind == REPLY_UNCACHED;
        totals.bytes += kind == REPLY_NEW ? sizeof(record_header) : record_bytes;
        without_slot += !has_slot[i];
    }
    part->totals = totals;
    part->without_slot = without_slot;
    return STATUS_OK;
}

static status copy_piece(void *context, size_t piece, unsigned worker)
{
    (void)worker;
    const checkout *job = context;
    const miss_server *self = job->self;
    const uint32_t *starts = self->requests.table_starts;
    size_t first = piece * ROWS_PER_TASK, end = MIN(first + ROWS_PER_TASK, request_count(self)),
           table = 0;
    for (size_t left = table_count(self); left > 1; left -= left / 2)
        if (starts[table + left / 2] <= first) table += left / 2;
    for (; first < end; table++) {
        size_t stop = MIN(end, starts[table + 1]);
        shard_check_out(&self->tables[table].rows, first - starts[table], stop - starts[table],
                        job->out.replies + starts[table],
                        job->out.records + (size_t)job->out.table_sectors[table] * SECTOR_BYTES);
        first = stop;
    }
    return STATUS_OK;
}

reply_totals misses_check_out(miss_server *self, reply_arrays out)
{
    const row_parts *parts = self->parts;
    checkout job = {self, out};
    (void)for_each_table(self, answer_table, &job);
    reply_totals totals = {0};
    size_t without_slot = 0;
    for (uint32_t t = 0; t < table_count(self); t++) {
        const table_misses *part = &self->tables[t];
        out.table_sectors[t] = (uint32_t)(totals.bytes / SECTOR_BYTES);
        totals.bytes += part->totals.bytes;
        totals.uncached += part->totals.uncached;
        totals.absent += part->totals.absent;
        without_slot += part->without_slot;
    }
    (void)pool_run(parts->pool, divide_up(request_count(self), ROWS_PER_TASK), copy_piece, &job);
    if (self->requests.purpose == FOR_UPDATE) return totals;
    self->without_slot += without_slot;
    if (without_slot && log_is_due(&self->crowded_calls))
        log_line(LOG_WARNING,
                 "rank %u, step %u: %zu rows of a batch found no room in the GPU's cache, so they "
                 "cross the bus at every use. Raise memory.device, or use smaller batches",
                 parts->group->comm->rank, parts->progress->now.step, without_slot);
    return totals;
}
