#include "tbe/cuda/host/misses.h"

#include "kvstore/base/log.h"
#include "kvstore/cuda/transfer.h"
#include "tbe/batch/resident.h"

static uint32_t table_count(const device_engine *self)
{
    return self->base.parts.catalog->config.table_count;
}

static size_t first_request(const device_engine *self, const row_batch *rows)
{
    return (size_t)(rows->hashes - (const uint64_t *)self->hashes.data);
}

static status for_each_table(device_engine *self, pool_task task, void *context)
{
    work_split split = split_work(self->base.parts.pool, table_count(self), self->request_count);
    return pool_run(split.any, table_count(self), task, context);
}

/* ---- Locating ---- */

static status split_requests(device_engine *self)
{
    TRY(buffer_reserve(&self->hashes, self->request_count * sizeof(uint64_t)));
    TRY(buffer_reserve(&self->counts, self->request_count * sizeof(uint32_t)));
    TRY(buffer_reserve(&self->scores, self->request_count * sizeof(float)));
    uint64_t *hashes = self->hashes.data;
    size_t i = 0;
    for (uint32_t table = 0; table < table_count(self); table++) {
        size_t first = i;
        for (; i < self->request_count && self->requests[i].table == table; i++) {
            hashes[i] = self->requests[i].hash;
            ((uint32_t *)self->counts.data)[i] = self->requests[i].use.count;
            ((float *)self->scores.data)[i] = self->requests[i].use.score;
        }
        self->misses[table].hashes = hashes + first;
        self->misses[table].count = i - first;
    }
    return STATUS_OK;
}

static status locate_table(void *context, size_t table, unsigned worker)
{
    (void)worker;
    device_engine *self = context;
    row_batch *rows = &self->misses[table];
    TRY(shard_find(self->base.parts.shard, (uint32_t)table, rows->hashes, rows->count, rows));
    return self->purpose == FOR_PREFETCH ? STATUS_OK : shard_fetch(rows);
}

static status prefetch_misses(device_engine *self)
{
    router *routes = &self->base.routes;
    if (!router_may_prefetch(routes)) return STATUS_OK;
    for (const row_batch *rows = self->misses; rows < self->misses + table_count(self); rows++)
        if (rows->count) TRY(router_prefetch(routes, rows->table, rows->hashes, rows->count));
    return STATUS_OK;
}

status misses_locate(void *context, row_purpose purpose, const row_request *requests, size_t count)
{
    device_engine *self = context;
    self->purpose = purpose;
    self->requests = requests;
    self->request_count = count;
    TRY(split_requests(self));
    TRY(for_each_table(self, locate_table, self));
    if (purpose == FOR_PREFETCH) return prefetch_misses(self);
    if (purpose != FOR_TRAINING) return STATUS_OK;
    self->reserving = true;
    status result = resident_reserve(self->base.parts.room, self->misses, sizeof *self->misses,
                                     table_count(self), false);
    self->reserving = false;
    return result;
}

void misses_release(device_engine *self)
{
    for (uint32_t table = 0; self->requests && table < table_count(self); table++)
        shard_unpin(&self->misses[table]);
    self->requests = NULL;
}

/* ---- Checking out and in ---- */

typedef struct checkout {
    device_engine *self;
    row_reply *replies;
    char *records;
    size_t bytes;
    size_t without_slot;
} checkout;

static status commit_table(void *context, size_t table, unsigned worker)
{
    (void)worker;
    const checkout *job = context;
    const device_engine *self = job->self;
    row_batch *rows = &self->misses[table];
    size_t first = first_request(self, rows);
    row_contents row;
    for (size_t i = 0; i < rows->count; i++)
        if (rows->slots[i] == NO_SLOT &&
            !(rows->fetched && shard_get(rows, i, &row) && row.weights))
            job->replies[first + i].kind = REPLY_NEW;
    resident_commit(&self->base.parts, rows,
                    (row_uses){.counts = (const uint32_t *)self->counts.data + first,
                               .scores = (const float *)self->scores.data + first});
    return STATUS_OK;
}

static reply_kind reply_for(const device_engine *self, const row_request *asked, bool in_memory,
                            bool is_new)
{
    if (!in_memory && self->purpose != FOR_READING) return REPLY_NONE;
    if (!asked->has_slot) return self->purpose == FOR_PREFETCH ? REPLY_NONE : REPLY_UNCACHED;
    /* A lookup leaves rows on disk. Only a reader, which changes none, may cache them even so. */
    if (!in_memory && !shard_is_cache(self->base.parts.shard)) return REPLY_UNCACHED;
    return is_new ? REPLY_NEW : REPLY_RECORD;
}

static void send_table(checkout *job, const row_batch *rows)
{
    const device_engine *self = job->self;
    row_shape shape = shard_view(rows->shard, rows->table).shape;
    for (size_t i = 0, request = first_request(self, rows); i < rows->count; i++, request++) {
        const row_request *asked = &self->requests[request];
        row_reply *reply = &job->replies[request];
        row_contents row;
        reply->kind =
            shard_get(rows, i, &row) && row.weights
                ? reply_for(self, asked, rows->slots[i] != NO_SLOT, reply->kind == REPLY_NEW)
                : REPLY_NONE;
        if (reply->kind == REPLY_NONE) continue;
        job->without_slot += !asked->has_slot;
        reply->offset = job->bytes;
        size_t size =
            reply->kind == REPLY_NEW ? sizeof(record_header) : device_record_bytes(&shape);
        record_header *record = memset(job->records + job->bytes, 0, size);
        *record = (record_header){row.usage, asked->hash, asked->table, row.rowwise};
        if (reply->kind != REPLY_NEW) device_record_fill(record, &shape, &row);
        job->bytes += size;
    }
}

size_t misses_check_out(void *context, row_reply *replies, char *records)
{
    device_engine *self = context;
    memset(replies, 0, self->request_count * sizeof *replies);
    checkout job = {self, replies, records, 0, 0};
    if (self->purpose == FOR_TRAINING) (void)for_each_table(self, commit_table, &job);
    for (uint32_t table = 0; table < table_count(self); table++) {
        send_table(&job, &self->misses[table]);
        if (self->purpose == FOR_READING) shard_count(&self->misses[table], false);
    }
    const row_parts *parts = &self->base.parts;
    if (job.without_slot && self->purpose != FOR_UPDATE && log_is_due(&self->crowded_calls))
        log_line(LOG_WARNING,
                 "rank %u, step %u: %zu rows of a batch found no room in the GPU's cache, so they "
                 "cross the bus at every use. Raise memory.device, or use smaller batches",
                 parts->group->comm->rank, parts->progress->now.step, job.without_slot);
    return job.bytes;
}

void misses_check_in(void *context, const char *records, size_t bytes, bool headers_only)
{
    shard_check_in(((device_engine *)context)->base.parts.shard, records, bytes, headers_only);
}
