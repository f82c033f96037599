/* The host's tables, as the tiers below the GPU's cache. */
#include "kvstore/base/log.h"
#include "tbe/batch/resident.h"
#include "tbe/cuda/host/engine.h"

enum { AHEAD = 16 };

static row_set *vectors_of(const device_engine *self, uint32_t table)
{
    return &self->store->shard.tables[table].sets[SET_ADMITTED];
}

/* ---- Finding the cache's misses ---- */

static status split_requests(device_engine *self, size_t count)
{
    TRY(buffer_reserve(&self->hashes, count * sizeof(uint64_t)));
    TRY(buffer_reserve(&self->counts, count * sizeof(uint32_t)));
    TRY(buffer_reserve(&self->scores, count * sizeof(float)));
    size_t i = 0;
    for (uint32_t table = 0; table < self->store->config.table_count; table++) {
        self->misses[table].first = i;
        for (; i < count && self->requests[i].table == table; i++) {
            ((uint64_t *)self->hashes.data)[i] = self->requests[i].hash;
            ((uint32_t *)self->counts.data)[i] = self->requests[i].use.count;
            ((float *)self->scores.data)[i] = self->requests[i].use.score;
        }
        self->misses[table].count = i - self->misses[table].first;
    }
    return STATUS_OK;
}

static status locate_table(void *context, size_t table, unsigned worker)
{
    (void)worker;
    device_engine *self = context;
    table_misses *part = &self->misses[table];
    const uint64_t *hashes = (const uint64_t *)self->hashes.data + part->first;
    if (self->purpose == FOR_PREFETCH)
        return claim_find(&part->claim, &self->store->shard.tables[table], hashes, part->count);
    return resident_locate(self->store, &part->claim, (uint32_t)table, hashes, part->count);
}

static status start_disk_reads(device_engine *self)
{
    ebb_store *store = self->store;
    if (tier_is_empty(store->shard.cold)) return STATUS_OK;
    tier_prefetch_begin(store->shard.cold);
    for (uint32_t table = 0; table < store->config.table_count; table++) {
        row_claim *claim = &self->misses[table].claim;
        if (claim->miss_count)
            TRY(resident_prefetch(store, table, claim->miss_hashes.data, claim->miss_count));
    }
    return tier_prefetch_submit(store->shard.cold);
}

static thread_pool *pool_for(const device_engine *self)
{
    uint32_t tables = self->store->config.table_count;
    const table_misses *last = &self->misses[tables - 1];
    return split_work(self->store->pool, tables, last->first + last->count).any;
}

static status locate(void *context, row_purpose purpose, const row_request *requests, size_t count)
{
    device_engine *self = context;
    uint32_t tables = self->store->config.table_count;
    self->purpose = purpose;
    self->requests = requests;
    TRY(split_requests(self, count));
    TRY(pool_run(pool_for(self), tables, locate_table, self));
    if (purpose == FOR_PREFETCH)
        return self->store->routed ? device_keep_hints(self, count) : start_disk_reads(self);
    if (purpose != FOR_TRAINING) return STATUS_OK;
    self->locating = true;
    status result =
        resident_reserve(self->store, &self->misses->claim, sizeof *self->misses, tables, false);
    self->locating = false;
    return result;
}

void device_release_misses(device_engine *self)
{
    if (!self->requests) return;
    for (uint32_t table = 0; table < self->store->config.table_count; table++)
        claim_release(&self->misses[table].claim);
    self->requests = NULL;
}

/* ---- Rows to and from device records ---- */

static void copy_part(void *host, char *record_part, size_t bytes, bool to_record)
{
    memcpy(to_record ? record_part : host, to_record ? host : record_part, bytes);
}

static void copy_values(const row_shape *shape, char *weights, float *state, record_header *record,
                        bool to_record)
{
    char *body = (char *)(record + 1);
    copy_part(weights, body, shape->dim * dtype_size(shape->type), to_record);
    for (uint32_t part = 0; part < record_state_parts(shape); part++)
        copy_part(state + (size_t)part * shape->dim, body + record_state_offset(shape, part),
                  shape->dim * sizeof(float), to_record);
}

static void copy_slot(const row_set *set, uint32_t slot, record_header *record, bool to_record)
{
    size_t floats = set->shape.state_floats;
    float *state = floats ? row_set_view(set).state + slot * floats : NULL;
    copy_values(&set->shape, row_set_weights(set, slot), state, record, to_record);
}

typedef struct checkout {
    device_engine *self;
    row_reply *replies;
    char *records;
    size_t bytes;
    size_t without_slot;
} checkout;

/* Adds a record whose values are the caller's to fill. */
static record_header *add_reply(checkout *job, size_t request, reply_kind kind)
{
    const row_request *asked = &job->self->requests[request];
    if (!asked->has_slot) kind = REPLY_UNCACHED;
    job->without_slot += !asked->has_slot;
    job->replies[request] = (row_reply){job->bytes, kind};
    size_t size = kind == REPLY_NEW
                      ? sizeof(record_header)
                      : device_record_bytes(&vectors_of(job->self, asked->table)->shape);
    record_header *record = memset(job->records + job->bytes, 0, size);
    record->hash = asked->hash;
    record->table = asked->table;
    job->bytes += size;
    return record;
}

static status commit_table(void *context, size_t table, unsigned worker)
{
    (void)worker;
    const checkout *job = context;
    const device_engine *self = job->self;
    table_misses *part = &self->misses[table];
    const claim_miss *misses = part->claim.misses.data;
    for (size_t i = 0; i < part->claim.miss_count; i++) {
        const row_record *stored = claim_record(&part->claim, &misses[i]);
        if (!stored || !record_weights(stored))
            job->replies[part->first + misses[i].place].kind = REPLY_NEW;
    }
    row_uses uses = {.counts = (const uint32_t *)self->counts.data + part->first,
                     .scores = (const float *)self->scores.data + part->first};
    resident_count(&part->claim, true);
    resident_commit(self->store, &part->claim, &uses);
    return STATUS_OK;
}

static void send_resident(checkout *job, uint32_t table)
{
    const device_engine *self = job->self;
    const table_misses *part = &self->misses[table];
    const row_set *set = vectors_of(self, table);
    const uint32_t *slots = claim_slots(&part->claim);
    for (size_t i = 0, request = part->first; i < part->count; i++, request++) {
        if (i + AHEAD < part->count) row_set_prefetch(set, slots[i + AHEAD]);
        row_reply *reply = &job->replies[request];
        if (slots[i] == NO_SLOT ||
            (self->purpose == FOR_PREFETCH && !self->requests[request].has_slot)) {
            reply->kind = REPLY_NONE;
            continue;
        }
        record_header *record =
            add_reply(job, request, reply->kind == REPLY_NEW ? REPLY_NEW : REPLY_RECORD);
        record->usage = row_set_meta(set)[slots[i]].usage;
        record->rowwise = row_set_meta(set)[slots[i]].rowwise;
        if (reply->kind != REPLY_NEW) copy_slot(set, slots[i], record, true);
    }
}

/* A lookup leaves rows on disk. Only a reader, which changes none, may cache them all the same. */
static void send_fetched(checkout *job, uint32_t table)
{
    const table_misses *part = &job->self->misses[table];
    const row_shape *shape = &vectors_of(job->self, table)->shape;
    const claim_miss *misses = part->claim.misses.data;
    for (size_t i = 0; i < part->claim.miss_count; i++) {
        const row_record *stored = claim_record(&part->claim, &misses[i]);
        char *weights = stored ? (char *)record_weights(stored) : NULL;
        if (!weights) continue;
        record_header *record =
            add_reply(job, part->first + misses[i].place,
                      job->self->store->readonly ? REPLY_RECORD : REPLY_UNCACHED);
        copy_values(shape, weights, (float *)(weights + shape_weight_bytes(shape)), record, true);
    }
    resident_count(&part->claim, false);
    serving_offer(job->self->store, &part->claim);
}

static size_t check_out(void *context, row_reply *replies, char *records)
{
    device_engine *self = context;
    uint32_t tables = self->store->config.table_count;
    const table_misses *last = &self->misses[tables - 1];
    memset(replies, 0, (last->first + last->count) * sizeof *replies);
    checkout job = {self, replies, records, 0, 0};
    if (self->purpose == FOR_TRAINING) (void)pool_run(pool_for(self), tables, commit_table, &job);
    for (uint32_t table = 0; table < tables; table++) {
        send_resident(&job, table);
        if (self->purpose == FOR_READING) send_fetched(&job, table);
    }
    if (job.without_slot && self->purpose != FOR_UPDATE && log_is_due(&self->crowded_calls))
        log_line(LOG_WARNING,
                 "rank %u, step %u: %zu rows of a batch found no room in the GPU's cache, so they "
                 "cross the bus at every use. Raise memory.device, or use smaller batches",
                 self->store->comm.rank, self->store->shard.now.step, job.without_slot);
    return job.bytes;
}

static const char *next_record(const device_engine *self, const char *record, bool headers_only)
{
    if (headers_only) return record + sizeof(record_header);
    uint32_t table = ((const record_header *)record)->table;
    return record + device_record_bytes(&vectors_of(self, table)->shape);
}

static void check_in(void *context, const char *records, size_t bytes, bool headers_only)
{
    const device_engine *self = context;
    const char *end = records + bytes, *ahead = records;
    for (size_t lead = 0; records < end;
         records = next_record(self, records, headers_only), lead--) {
        for (; lead < AHEAD && ahead < end;
             ahead = next_record(self, ahead, headers_only), lead++) {
            const record_header *coming = (const record_header *)ahead;
            index_prefetch(&vectors_of(self, coming->table)->index, coming->hash);
        }
        record_header *record = (record_header *)records;
        const row_set *set = vectors_of(self, record->table);
        uint32_t slot;
        row_set_find(set, &record->hash, 1, &slot);
        row_meta *meta = &row_set_meta(set)[slot];
        meta->usage = record->usage;
        meta->dirty = true;
        if (headers_only) continue;
        meta->rowwise = record->rowwise;
        copy_slot(set, slot, record, false);
    }
}

host_tiers device_tiers(device_engine *self)
{
    return (host_tiers){self, locate, check_out, check_in};
}

/* ---- The claims of open batches ---- */

static status find_claims(device_engine *self, device_batch *batch, const batch_rows *rows)
{
    const call_plan *plan = &batch->base.plan;
    size_t bytes = rows->table_starts[self->store->config.table_count] * sizeof(uint64_t);
    TRY(batch_allot_tables(&batch->base));
    TRY(buffer_reserve(&batch->hashes, bytes));
    const uint64_t *hashes = memcpy(batch->hashes.data, rows->hashes, bytes);
    batch->updatable = 0;
    for (uint32_t t = 0; t < plan->table_count; t++) {
        uint32_t table = plan->tables[t].index, first = rows->table_starts[table];
        row_claim *claim = &batch->base.tables[t].claim;
        TRY(claim_find(claim, &self->store->shard.tables[table], hashes + first,
                       rows->table_starts[table + 1] - first));
        /* A row that was admitted after the forward is not this batch's to update. */
        for (size_t i = 0; rows->updatable && i < claim->count; i++) {
            if (!rows->updatable[first + i]) claim_slots(claim)[i] = NO_SLOT;
            batch->updatable += rows->updatable[first + i];
        }
    }
    return STATUS_OK;
}

static status claim_batch(device_engine *self, device_batch *batch)
{
    if (batch->claimed) return STATUS_OK;
    batch_rows rows;
    TRY(self->library->list_rows(self->gpu, batch->on_gpu, &rows));
    TRY(find_claims(self, batch, &rows));
    for (uint32_t t = 0; t < batch->base.plan.table_count; t++)
        claim_hold(&batch->base.tables[t].claim);
    batch->claimed = true;
    return STATUS_OK;
}

status device_claim_batches(device_engine *self)
{
    for (open_batch *batch = self->open.first; batch; batch = batch->next)
        TRY(claim_batch(self, (device_batch *)batch));
    /* An emergency must not take the hits of the very call that it makes room for. */
    return self->locating ? claim_batch(self, self->spare) : STATUS_OK;
}

void device_release_claims(device_batch *batch)
{
    for (uint32_t t = 0; batch->claimed && t < batch->base.plan.table_count; t++)
        claim_release(&batch->base.tables[t].claim);
    batch->claimed = false;
}

status device_report_erasures(device_engine *self, device_batch *batch)
{
    if (!batch->claimed) return STATUS_OK;
    const call_plan *plan = &batch->base.plan;
    size_t count = 0, updatable = 0;
    for (uint32_t t = 0; t < plan->table_count; t++) count += batch->base.tables[t].claim.count;
    TRY(buffer_reserve(&self->counts, count));
    for (uint32_t t = 0; t < plan->table_count; t++) {
        const row_claim *claim = &batch->base.tables[t].claim;
        uint8_t *flags =
            (uint8_t *)self->counts.data + (claim->hashes - (const uint64_t *)batch->hashes.data);
        for (size_t i = 0; i < claim->count; i++)
            updatable += flags[i] = claim_slots(claim)[i] != NO_SLOT;
    }
    if (updatable == batch->updatable) return STATUS_OK;
    TRY(self->library->set_updatable(self->gpu, batch->on_gpu, self->counts.data, count));
    batch->updatable = updatable;
    return STATUS_OK;
}
