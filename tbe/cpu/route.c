#include "tbe/cpu/route.h"

#include "tbe/batch/resident.h"

typedef struct route_job {
    router *routes;
    buffer *rows;
    forward_job *call;
    uint32_t first_table; /* of the dim under way */
} route_job;

static traffic_cell *cell_at(const open_batch *batch, uint32_t rank, uint32_t t)
{
    return traffic_at(&batch->traffic, rank, t);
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

static status exchange_rows(collective *group, const open_batch *batch, const dim_run *run,
                            float *rows, bool to_owners)
{
    uint64_t *asked = to_owners ? group->send_bytes : group->receive_bytes;
    uint64_t *served = to_owners ? group->receive_bytes : group->send_bytes;
    for (uint32_t r = 0; r < group->comm->ranks; r++) {
        asked[r] = served[r] = 0;
        for (uint32_t t = run->first; r != group->comm->rank && t < run->end; t++) {
            asked[r] += (uint64_t)cell_at(batch, r, t)->asked * run->dim * sizeof(float);
            served[r] += (uint64_t)cell_at(batch, r, t)->served * run->dim * sizeof(float);
        }
    }
    float *served_part = rows + (run->asked_rows + run->own_rows) * run->dim;
    return to_owners ? collective_exchange(group, rows, served_part)
                     : collective_exchange(group, served_part, rows);
}

static status reserve_rows(buffer *memory, size_t rows, uint32_t dim)
{
    if (rows > INT32_MAX)
        return FAIL(STATUS_INVALID_ARGUMENT,
                    "a call routes %zu rows through one rank; at most %d can be", rows, INT32_MAX);
    return buffer_reserve_huge(memory, rows * dim * sizeof(float));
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
    uint32_t ranks = call->parts->group->comm->ranks;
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
    routed_id *outbox = job->routes->outbox.data;
    for (size_t i = 0; i < part->asked.count; i++) {
        uint64_t hash = part->asked.hashes[i];
        const traffic_cell *cell =
            cell_at(call->batch, hash_owner(hash, call->parts->group->comm->ranks), (uint32_t)t);
        outbox[cell->message + rows[i]] =
            (routed_id){hash, part->asked.counts[i], scores ? scores[i] : 0};
        rows[i] += cell->asked_row;
    }
    return STATUS_OK;
}

static status compose(route_job *job)
{
    open_batch *batch = job->call->batch;
    const communicator *comm = job->call->parts->group->comm;
    uint32_t tables = batch->plan.table_count;
    TRY(traffic_reset(&batch->traffic, comm->ranks, tables));
    thread_pool *pool = job->call->split.any;
    TRY(pool_run(pool, tables, count_requests, job));
    TRY(router_compose(job->routes, &batch->traffic, true));
    FOR_DIM_RUNS (run, batch, comm) TRY(reserve_rows(job->rows, run_rows(&run), run.dim));
    return pool_run(pool, tables, write_requests, job);
}

/* ---- Serving ---- */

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
    for (uint32_t r = 0; r < job->call->parts->group->comm->ranks; r++) {
        const traffic_cell *cell = cell_at(job->call->batch, r, t);
        const routed_id *requests = router_received(job->routes, cell);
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
    for (uint32_t r = 0; r < call->parts->group->comm->ranks; r++)
        total += cell_at(call->batch, r, t)->served;
    TRY(buffer_reserve(&worker->hashes, total * sizeof(uint64_t)));
    TRY(buffer_reserve(&part->served_rows, total * sizeof(uint32_t)));
    TRY(id_set_begin(&part->served, total, &worker->cells));

    uint64_t *hash = worker->hashes.data;
    uint32_t *row = part->served_rows.data;
    for (uint32_t r = 0; r < call->parts->group->comm->ranks; r++) {
        const traffic_cell *cell = cell_at(call->batch, r, t);
        const routed_id *requests = router_received(job->routes, cell);
        for (uint32_t i = 0; i < cell->served; i++) {
            *hash++ = requests[i].hash;
            *row++ = cell->served_row + i;
        }
    }
    id_set_add_hashes(&part->served, worker->hashes.data, total);
    if (call->training) TRY(sum_uses(job, t));
    TRY(shard_find(call->parts->shard, call->batch->plan.tables[t].index, part->served.hashes,
                   part->served.count, &part->rows));
    return shard_fetch(&part->rows);
}

static status prepare_to_serve(route_job *job)
{
    forward_job *call = job->call;
    open_batch *batch = call->batch;
    uint32_t tables = batch->plan.table_count;
    FOR_DIM_RUNS (run, batch, call->parts->group->comm)
        TRY(reserve_rows(job->rows, run_rows(&run), run.dim));
    TRY(pool_run(call->split.any, tables, locate_requests, job));
    for (uint32_t t = 0; t < tables; t++)
        TRY(RESERVE_WORKERS(call->work, slots, batch->tables[t].served.total * sizeof(uint32_t)));
    if (!call->training) return STATUS_OK;
    return resident_reserve(call->parts->room, &batch->tables[0].rows, sizeof(batch_table), tables,
                            false);
}

static status serve_table(void *context, size_t index, unsigned worker)
{
    const route_job *job = context;
    const forward_job *call = job->call;
    uint32_t t = job->first_table + (uint32_t)index;
    batch_table *part = &call->batch->tables[t];
    if (call->training)
        resident_commit(call->parts, &part->rows,
                        (row_uses){.counts = part->uses.data,
                                   .scores = part->scores.data,
                                   .no_touch = call->input->no_touch});
    else
        shard_count(&part->rows, false);

    const uint32_t *places = part->served.places;
    for (uint32_t r = 0; r < call->parts->group->comm->ranks; r++) {
        const traffic_cell *cell = cell_at(call->batch, r, t);
        float *out =
            (float *)job->rows->data + (size_t)cell->served_row * call->batch->plan.tables[t].dim;
        resident_gather(call->parts->kernels, &part->rows, places, cell->served,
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
    row_view rows = dense_view(job->rows->data, call->batch->plan.tables[t].dim);
    forward_pool(call, t, &call->work->workers[worker], &rows,
                 call->batch->tables[t].asked_rows.data);
    return STATUS_OK;
}

/* ---- The calls ---- */

status route_forward(router *routes, buffer *rows, forward_job *call)
{
    collective *group = call->parts->group;
    open_batch *batch = call->batch;
    route_job job = {routes, rows, call, 0};
    TRY(router_exchange(routes, &batch->traffic, compose(&job), batch->plan.signature));
    TRY(collective_agree(group, prepare_to_serve(&job), 0, 0));
    FOR_DIM_RUNS (run, batch, group->comm) {
        job.first_table = run.first;
        (void)pool_run(call->split.any, run.end - run.first, serve_table, &job);
        TRY(exchange_rows(group, batch, &run, rows->data, false));
        (void)pool_run(call->split.by_table, run.end - run.first, pool_table, &job);
    }
    router_read_hints(routes, &batch->traffic);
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
    return call->parts->catalog->config.tables[call->tables[index]].shape.dim;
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
        dim_run run = lay_out(call->sources[s].batch, call->parts->group->comm, dim);
        call->sources[s].first_row = (uint32_t)rows;
        rows += run_rows(&run);
    }
    return rows;
}

status route_backward(buffer *rows, backward_job *call, uint64_t signature)
{
    collective *group = call->parts->group;
    status prepared = STATUS_OK;
    for (uint32_t i = 0; prepared == STATUS_OK && i < call->table_count; i = end_of_dim(call, i))
        prepared = reserve_rows(rows, place_sources(call, dim_at(call, i)), dim_at(call, i));
    TRY(collective_agree(group, prepared, signature, 0));

    for (uint32_t first = 0, end; first < call->table_count; first = end) {
        end = end_of_dim(call, first);
        uint32_t dim = dim_at(call, first);
        place_sources(call, dim);
        gradient_route job = {call, call->tables + first, rows->data};
        (void)pool_run(call->split.any, end - first, reduce_table, &job);
        for (const backward_source *source = call->sources; source < call->sources + call->count;
             source++) {
            dim_run run = lay_out(source->batch, group->comm, dim);
            if (run.first < run.end)
                TRY(exchange_rows(group, source->batch, &run,
                                  job.rows + (size_t)source->first_row * dim, true));
        }
        (void)pool_run(call->split.by_table, end - first, update_table, &job);
    }
    return STATUS_OK;
}
