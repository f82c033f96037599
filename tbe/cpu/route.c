#include "tbe/cpu/route.h"

#include "tbe/batch/resident.h"
#include "tbe/store/store.h"

/* A message to a rank:
 *
 *     | uint32 counts: one for each table of the plan, then of hints | padding | requests | hints |
 */
typedef struct request {
    uint64_t hash;
    uint32_t count; /* of a hint: its table */
    float score;
} request;

/* A batch's `traffic` has a cell for each rank and table, and for each rank's hints. */
typedef struct traffic_cell {
    uint32_t asked, served;
    uint32_t asked_row, served_row; /* the first */
    size_t message; /* where its requests start, in the outbox and later the inbox */
} traffic_cell;

typedef struct route_job {
    router *routes;
    forward_job *call;
    uint32_t first_table; /* of the dim under way */
} route_job;

void router_free(router *self, const ebb_store *store)
{
    comm_free_buffer(&store->comm, &self->outbox);
    comm_free_buffer(&store->comm, &self->inbox);
    comm_free_buffer(&store->comm, &self->rows);
    buffer_free(&self->hints);
    self->hint_count = 0;
}

size_t router_bytes(const router *self)
{
    return self->outbox.capacity + self->inbox.capacity + self->rows.capacity +
           self->hints.capacity;
}

static traffic_cell *cell_at(const open_batch *batch, uint32_t rank, uint32_t t)
{
    return (traffic_cell *)batch->traffic.data + (size_t)rank * (batch->plan.table_count + 1) + t;
}

static size_t header_requests(const open_batch *batch)
{
    return divide_up((batch->plan.table_count + 1) * sizeof(uint32_t), sizeof(request));
}

/* ---- The rows' layout ---- */

/* The plan's tables of one dim. */
typedef struct dim_run {
    uint32_t first, end, dim;
    size_t asked_rows, own_rows, served_rows;
} dim_run;

static size_t run_rows(const dim_run *run)
{
    return run->asked_rows + run->own_rows + run->served_rows;
}

/* Empty if the batch has no such tables. Also numbers their cells' rows. */
static dim_run lay_out(const open_batch *batch, const communicator *comm, uint32_t dim)
{
    const call_plan *plan = &batch->plan;
    dim_run run = {.dim = dim};
    while (run.first < plan->table_count && plan->tables[run.first].dim < dim) run.first++;
    for (run.end = run.first; run.end < plan->table_count && plan->tables[run.end].dim == dim;)
        run.end++;
    for (uint32_t r = 0; r < comm->ranks; r++) {
        for (uint32_t t = run.first; r != comm->rank && t < run.end; t++) {
            cell_at(batch, r, t)->asked_row = (uint32_t)run.asked_rows;
            run.asked_rows += cell_at(batch, r, t)->asked;
        }
    }
    for (uint32_t t = run.first; t < run.end; t++) {
        traffic_cell *own = cell_at(batch, comm->rank, t);
        own->asked_row = own->served_row = (uint32_t)run_rows(&run);
        run.own_rows += own->asked;
    }
    for (uint32_t r = 0; r < comm->ranks; r++) {
        for (uint32_t t = run.first; r != comm->rank && t < run.end; t++) {
            cell_at(batch, r, t)->served_row = (uint32_t)run_rows(&run);
            run.served_rows += cell_at(batch, r, t)->served;
        }
    }
    return run;
}

#define FOR_DIM_RUNS(run, batch, comm)                                                             \
    for (dim_run run = lay_out(batch, comm, (batch)->plan.tables[0].dim); (run).first < (run).end; \
         (run) = lay_out(                                                                          \
             batch, comm,                                                                          \
             (run).end < (batch)->plan.table_count ? (batch)->plan.tables[(run).end].dim : 0))

static status exchange_rows(ebb_store *store, const open_batch *batch, const dim_run *run,
                            float *rows, bool to_owners)
{
    collective *group = &store->group;
    uint64_t *asked = to_owners ? group->send_bytes : group->receive_bytes;
    uint64_t *served = to_owners ? group->receive_bytes : group->send_bytes;
    for (uint32_t r = 0; r < store->comm.ranks; r++) {
        asked[r] = served[r] = 0;
        for (uint32_t t = run->first; r != store->comm.rank && t < run->end; t++) {
            asked[r] += (uint64_t)cell_at(batch, r, t)->asked * run->dim * sizeof(float);
            served[r] += (uint64_t)cell_at(batch, r, t)->served * run->dim * sizeof(float);
        }
    }
    float *served_part = rows + (run->asked_rows + run->own_rows) * run->dim;
    return to_owners ? collective_exchange(group, rows, served_part)
                     : collective_exchange(group, served_part, rows);
}

static status reserve_rows(router *self, size_t rows, uint32_t dim)
{
    if (rows > INT32_MAX)
        return FAIL(STATUS_INVALID_ARGUMENT,
                    "a call routes %zu rows through one rank; at most %d can be", rows, INT32_MAX);
    return buffer_reserve_huge(&self->rows, rows * dim * sizeof(float));
}

/* ---- Asking ---- */

static status count_requests(void *context, size_t t, unsigned worker)
{
    const forward_job *call = ((const route_job *)context)->call;
    batch_table *part = &call->batch->tables[t];
    TRY(forward_deduplicate(call, (uint32_t)t, &call->work->workers[worker]));
    TRY(buffer_reserve(&part->asked_rows, part->asked.count * sizeof(uint32_t)));
    /* For now, each hash's place among the table's requests to its owner. */
    uint32_t *places = part->asked_rows.data;
    uint32_t ranks = call->store->comm.ranks;
    for (size_t i = 0; i < part->asked.count; i++)
        places[i] =
            cell_at(call->batch, hash_owner(part->asked.hashes[i], ranks), (uint32_t)t)->asked++;
    return STATUS_OK;
}

static status write_requests(void *context, size_t t, unsigned worker)
{
    (void)worker;
    const route_job *job = context;
    const forward_job *call = job->call;
    const batch_table *part = &call->batch->tables[t];
    const float *scores = call->training && call->input->scores ? part->scores.data : NULL;
    uint32_t *rows = part->asked_rows.data;
    request *outbox = job->routes->outbox.data;
    for (size_t i = 0; i < part->asked.count; i++) {
        uint64_t hash = part->asked.hashes[i];
        const traffic_cell *cell =
            cell_at(call->batch, hash_owner(hash, call->store->comm.ranks), (uint32_t)t);
        outbox[cell->message + rows[i]] =
            (request){hash, part->asked.counts[i], scores ? scores[i] : 0};
        rows[i] += cell->asked_row;
    }
    return STATUS_OK;
}

static status lay_out_messages(const route_job *job)
{
    const open_batch *batch = job->call->batch;
    ebb_store *store = job->call->store;
    size_t length = 0;
    for (uint32_t r = 0; r < store->comm.ranks; r++) {
        size_t start = length;
        length += header_requests(batch);
        for (uint32_t t = 0; t <= batch->plan.table_count; t++) {
            cell_at(batch, r, t)->message = length;
            length += cell_at(batch, r, t)->asked;
        }
        store->group.send_bytes[r] = (length - start) * sizeof(request);
    }
    TRY(buffer_reserve(&job->routes->outbox, length * sizeof(request)));
    for (uint32_t r = 0; r < store->comm.ranks; r++) {
        request *header = (request *)job->routes->outbox.data + cell_at(batch, r, 0)->message -
                          header_requests(batch);
        uint32_t *counts = memset(header, 0, header_requests(batch) * sizeof(request));
        for (uint32_t t = 0; t <= batch->plan.table_count; t++)
            counts[t] = cell_at(batch, r, t)->asked;
    }
    return STATUS_OK;
}

static status compose(route_job *job)
{
    open_batch *batch = job->call->batch;
    const communicator *comm = &job->call->store->comm;
    uint32_t tables = batch->plan.table_count;
    size_t traffic_bytes = (size_t)comm->ranks * (tables + 1) * sizeof(traffic_cell);
    TRY(buffer_reserve(&batch->traffic, traffic_bytes));
    memset(batch->traffic.data, 0, traffic_bytes);
    thread_pool *pool = job->call->split.any;
    TRY(pool_run(pool, tables, count_requests, job));

    const request *hints = job->routes->hints.data;
    for (size_t i = 0; i < job->routes->hint_count; i++)
        cell_at(batch, hash_owner(hints[i].hash, comm->ranks), tables)->asked++;
    TRY(lay_out_messages(job));
    for (size_t i = 0; i < job->routes->hint_count; i++)
        ((request *)job->routes->outbox
             .data)[cell_at(batch, hash_owner(hints[i].hash, comm->ranks), tables)->message++] =
            hints[i];
    FOR_DIM_RUNS (run, batch, comm) TRY(reserve_rows(job->routes, run_rows(&run), run.dim));
    return pool_run(pool, tables, write_requests, job);
}

/* ---- Serving ---- */

static void read_headers(const route_job *job)
{
    const open_batch *batch = job->call->batch;
    size_t at = 0;
    for (uint32_t r = 0; r < job->call->store->comm.ranks; r++) {
        const uint32_t *counts = (const uint32_t *)((const request *)job->routes->inbox.data + at);
        at += header_requests(batch);
        for (uint32_t t = 0; t <= batch->plan.table_count; t++) {
            cell_at(batch, r, t)->served = counts[t];
            cell_at(batch, r, t)->message = at;
            at += counts[t];
        }
    }
}

static const request *received(const route_job *job, const traffic_cell *cell)
{
    return (const request *)job->routes->inbox.data + cell->message;
}

/* Adds up the counts and scores of each served hash, in rank order. */
static status sum_uses(const route_job *job, uint32_t t)
{
    batch_table *part = &job->call->batch->tables[t];
    size_t distinct = part->served.count;
    TRY(buffer_reserve(&part->uses, distinct * sizeof(uint32_t)));
    TRY(buffer_reserve(&part->scores, distinct * sizeof(float)));
    uint32_t *counts = memset(part->uses.data, 0, distinct * sizeof(uint32_t));
    float *scores = memset(part->scores.data, 0, distinct * sizeof(float));
    const uint32_t *place = part->served.places;
    for (uint32_t r = 0; r < job->call->store->comm.ranks; r++) {
        const traffic_cell *cell = cell_at(job->call->batch, r, t);
        const request *requests = received(job, cell);
        for (size_t i = 0; i < cell->served; i++, place++) {
            counts[*place] += requests[i].count;
            scores[*place] += requests[i].score;
        }
    }
    return STATUS_OK;
}

static status locate_requests(void *context, size_t index, unsigned worker_index)
{
    const route_job *job = context;
    const forward_job *call = job->call;
    uint32_t t = (uint32_t)index;
    batch_table *part = &call->batch->tables[t];
    worker_scratch *worker = &call->work->workers[worker_index];
    size_t total = 0;
    for (uint32_t r = 0; r < call->store->comm.ranks; r++)
        total += cell_at(call->batch, r, t)->served;
    TRY(buffer_reserve(&worker->hashes, total * sizeof(uint64_t)));
    TRY(buffer_reserve(&part->served_rows, total * sizeof(uint32_t)));
    TRY(id_set_begin(&part->served, total, &worker->cells));

    uint64_t *hash = worker->hashes.data;
    uint32_t *row = part->served_rows.data;
    for (uint32_t r = 0; r < call->store->comm.ranks; r++) {
        const traffic_cell *cell = cell_at(call->batch, r, t);
        const request *requests = received(job, cell);
        for (uint32_t i = 0; i < cell->served; i++) {
            *hash++ = requests[i].hash;
            *row++ = cell->served_row + i;
        }
    }
    id_set_add_hashes(&part->served, worker->hashes.data, total);
    if (call->training) TRY(sum_uses(job, t));
    return resident_locate(call->store, &part->claim, call->batch->plan.tables[t].index,
                           part->served.hashes, part->served.count);
}

static status prepare_to_serve(route_job *job)
{
    forward_job *call = job->call;
    open_batch *batch = call->batch;
    uint32_t tables = batch->plan.table_count;
    read_headers(job);
    FOR_DIM_RUNS (run, batch, &call->store->comm)
        TRY(reserve_rows(job->routes, run_rows(&run), run.dim));
    TRY(pool_run(call->split.any, tables, locate_requests, job));
    for (uint32_t t = 0; t < tables; t++)
        TRY(RESERVE_WORKERS(call->work, slots, batch->tables[t].served.total * sizeof(uint32_t)));
    if (!call->training) return STATUS_OK;
    return resident_reserve(call->store, &batch->tables[0].claim, sizeof(batch_table), tables,
                            false);
}

static status serve_table(void *context, size_t index, unsigned worker)
{
    const route_job *job = context;
    const forward_job *call = job->call;
    uint32_t t = job->first_table + (uint32_t)index;
    batch_table *part = &call->batch->tables[t];
    resident_count(&part->claim, call->training);
    if (call->training)
        resident_commit(call->store, &part->claim,
                        &(row_uses){part->uses.data, part->scores.data, NULL});
    else
        serving_offer(call->store, &part->claim);

    const uint32_t *places = part->served.places;
    for (uint32_t r = 0; r < call->store->comm.ranks; r++) {
        const traffic_cell *cell = cell_at(call->batch, r, t);
        float *out = (float *)job->routes->rows.data +
                     (size_t)cell->served_row * call->batch->plan.tables[t].dim;
        resident_gather(call->store, &part->claim, places, cell->served,
                        call->work->workers[worker].slots.data, out);
        places += cell->served;
    }
    return STATUS_OK;
}

static status pool_table(void *context, size_t index, unsigned worker)
{
    const route_job *job = context;
    const forward_job *call = job->call;
    uint32_t t = job->first_table + (uint32_t)index;
    row_view rows = dense_view(job->routes->rows.data, call->batch->plan.tables[t].dim);
    forward_pool(call, t, &call->work->workers[worker], &rows,
                 call->batch->tables[t].asked_rows.data);
    return STATUS_OK;
}

/* ---- Prefetching ---- */

status route_prefetch(router *self, const call_plan *plan, const uint64_t *ids)
{
    self->hint_count = 0;
    if (!self->any_cold_rows) return STATUS_OK;
    TRY(buffer_reserve(&self->hints, plan->id_count * sizeof(request)));
    id_set distinct = {0};
    buffer cells = {0};
    status result = STATUS_OK;
    for (uint32_t t = 0; t < plan->table_count && result == STATUS_OK; t++) {
        result = id_set_of_table(&distinct, plan, t, ids, &cells);
        for (size_t i = 0; result == STATUS_OK && i < distinct.count; i++)
            ((request *)self->hints.data)[self->hint_count++] =
                (request){distinct.hashes[i], plan->tables[t].index, 0};
    }
    id_set_free(&distinct);
    buffer_free(&cells);
    return result;
}

static status stage_hints(const route_job *job)
{
    ebb_store *store = job->call->store;
    const open_batch *batch = job->call->batch;
    worker_scratch *worker = &job->call->work->workers[0];
    size_t total = 0;
    for (uint32_t r = 0; r < store->comm.ranks; r++)
        total += cell_at(batch, r, batch->plan.table_count)->served;
    if (!total || tier_is_empty(store->shard.cold)) return STATUS_OK;

    TRY(buffer_reserve(&worker->rows, 2 * total * sizeof(sort_item)));
    TRY(buffer_reserve(&worker->hashes, total * sizeof(uint64_t)));
    sort_item *by_table = worker->rows.data;
    for (uint32_t r = 0, at = 0; r < store->comm.ranks; r++) {
        const traffic_cell *cell = cell_at(batch, r, batch->plan.table_count);
        const request *hints = received(job, cell);
        for (size_t i = 0; i < cell->served; i++)
            by_table[at++] = (sort_item){hints[i].count, hints[i].hash};
    }
    return resident_prefetch_hints(store, by_table, total, worker->hashes.data);
}

/* ---- The calls ---- */

status route_forward(router *self, forward_job *call, status prepared)
{
    ebb_store *store = call->store;
    collective *group = &store->group;
    TRY(failure_raise(&store->comm.broken));
    route_job job = {self, call, 0};
    if (prepared == STATUS_OK) prepared = compose(&job);
    self->hint_count = 0;
    TRY(collective_announce(group, prepared,
                            prepared == STATUS_OK ? call->batch->plan.signature : 0,
                            !tier_is_empty(store->shard.cold), &self->inbox));
    self->any_cold_rows = false;
    for (uint32_t r = 0; r < store->comm.ranks; r++)
        self->any_cold_rows |= collective_value(group, r) != 0;
    TRY(collective_exchange(group, self->outbox.data, self->inbox.data));
    TRY(collective_agree(group, prepare_to_serve(&job), 0, 0));

    FOR_DIM_RUNS (run, call->batch, &store->comm) {
        job.first_table = run.first;
        (void)pool_run(call->split.any, run.end - run.first, serve_table, &job);
        TRY(exchange_rows(store, call->batch, &run, self->rows.data, false));
        (void)pool_run(call->split.by_table, run.end - run.first, pool_table, &job);
    }
    (void)stage_hints(&job); /* without it the next batch reads the disk itself */
    return STATUS_OK;
}

typedef struct gradient_route {
    const backward_job *call;
    const uint32_t *tables; /* of the dim under way */
    float *rows;
} gradient_route;

static status reduce_table(void *context, size_t index, unsigned worker)
{
    const gradient_route *job = context;
    for (size_t s = 0; s < job->call->count; s++)
        backward_reduce(job->call, &job->call->sources[s], job->tables[index],
                        &job->call->work->workers[worker], job->rows);
    return STATUS_OK;
}

static status update_table(void *context, size_t index, unsigned worker)
{
    const gradient_route *job = context;
    backward_from_rows(job->call, job->tables[index], &job->call->work->workers[worker], job->rows);
    return STATUS_OK;
}

static uint32_t dim_at(const backward_job *call, uint32_t index)
{
    return call->store->config.tables[call->tables[index]].shape.dim;
}

static uint32_t end_of_dim(const backward_job *call, uint32_t first)
{
    uint32_t end = first;
    while (end < call->table_count && dim_at(call, end) == dim_at(call, first)) end++;
    return end;
}

/* The batches' rows of one dim lie one after another. Returns how many there are. */
static size_t place_sources(const backward_job *call, uint32_t dim)
{
    size_t rows = 0;
    for (size_t s = 0; s < call->count; s++) {
        dim_run run = lay_out(call->sources[s].batch, &call->store->comm, dim);
        call->sources[s].first_row = (uint32_t)rows;
        rows += run_rows(&run);
    }
    return rows;
}

status route_backward(router *self, backward_job *call, status prepared)
{
    ebb_store *store = call->store;
    TRY(failure_raise(&store->comm.broken));
    uint64_t signature = 0;
    for (size_t s = 0; prepared == STATUS_OK && s < call->count; s++)
        signature = hash_combine(signature, call->sources[s].batch->ticket);
    for (uint32_t i = 0; prepared == STATUS_OK && i < call->table_count; i = end_of_dim(call, i))
        prepared = reserve_rows(self, place_sources(call, dim_at(call, i)), dim_at(call, i));
    TRY(collective_agree(&store->group, prepared, signature, 0));

    for (uint32_t first = 0, end; first < call->table_count; first = end) {
        end = end_of_dim(call, first);
        uint32_t dim = dim_at(call, first);
        place_sources(call, dim);
        gradient_route job = {call, call->tables + first, self->rows.data};
        (void)pool_run(call->split.any, end - first, reduce_table, &job);
        for (const backward_source *source = call->sources; source < call->sources + call->count;
             source++) {
            dim_run run = lay_out(source->batch, &store->comm, dim);
            if (run.first < run.end)
                TRY(exchange_rows(store, source->batch, &run,
                                  job.rows + (size_t)source->first_row * dim, true));
        }
        (void)pool_run(call->split.by_table, end - first, update_table, &job);
    }
    return STATUS_OK;
}
