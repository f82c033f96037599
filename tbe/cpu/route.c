#include "tbe/cpu/route.h"

#include "tbe/batch/resident.h"

typedef struct route_job {
    cpu_routes *state;
    router *routes;
    forward_job *call;
    float *rows;
} route_job;

static traffic_cell *cell_at(const open_batch *batch, uint32_t rank, uint32_t t)
{
    return traffic_at(&batch->traffic, rank, t);
}

/* ---- The rows' layout ---- */

cpu_routes routes_for(const settings *config)
{
    uint32_t dims = HEADER_BYTES / sizeof(float);
    for (uint32_t t = 0; t < config->table_count; t++) dims |= config->tables[t].shape.dim;
    return (cpu_routes){.grain = dims & -dims};
}

/* Where a batch's asked, own and served rows end, in grains. */
typedef struct row_layout {
    size_t asked_end, own_end, end;
} row_layout;

static size_t row_grains(const open_batch *batch, uint32_t t, size_t grain)
{
    return batch->plan.tables[t].dim / grain;
}

/* Numbers the rows that are asked of a rank, or served to it, from `at`. Returns their end. */
static size_t lay_out_rank(const open_batch *batch, uint32_t rank, bool served, size_t grain,
                           size_t at)
{
    for (uint32_t t = 0; t < batch->plan.table_count; t++) {
        traffic_cell *cell = cell_at(batch, rank, t);
        *(served ? &cell->served_row : &cell->asked_row) = (uint32_t)at;
        at += (served ? cell->served : cell->asked) * row_grains(batch, t, grain);
    }
    return at;
}

static size_t lay_out_others(const open_batch *batch, const communicator *comm, bool served,
                             size_t grain, size_t at, uint64_t *bytes)
{
    for (uint32_t r = 0; r < comm->ranks; r++) {
        size_t start = at;
        if (r != comm->rank)
            at = lay_out_rank(batch, r, served, grain, at + HEADER_BYTES / sizeof(float) / grain);
        if (bytes) bytes[r] = (at - start) * grain * sizeof(float);
    }
    return at;
}

/* Numbers the cells' rows. It also gives the bytes of each rank's parts, unless those are NULL. */
static row_layout lay_out(const open_batch *batch, const communicator *comm, size_t grain,
                          uint64_t *asked_bytes, uint64_t *served_bytes)
{
    row_layout layout = {.asked_end = lay_out_others(batch, comm, false, grain, 0, asked_bytes)};
    layout.own_end = lay_out_rank(batch, comm->rank, false, grain, layout.asked_end);
    (void)lay_out_rank(batch, comm->rank, true, grain, layout.asked_end);
    layout.end = lay_out_others(batch, comm, true, grain, layout.own_end, served_bytes);
    return layout;
}

static size_t gradient_buffer_growth(const collective *group, size_t grains, size_t grain)
{
    size_t bytes = grains * grain * sizeof(float);
    if (bytes <= group->first.gradient_buffer.capacity) return 0;
    /* The allocator may keep the old buffer's pages, and a large new one is on huge pages. */
    return bytes < HUGE_PAGE ? bytes : round_up(bytes, HUGE_PAGE);
}

static status reserve_gradient_buffer(collective *group, size_t grains, size_t grain)
{
    if (grains > UINT32_MAX)
        return FAIL(STATUS_INVALID_ARGUMENT,
                    "a call routes %zu floats through one rank; at most %zu can be", grains * grain,
                    UINT32_MAX * grain);
    return buffer_reserve_huge(&group->first.gradient_buffer, grains * grain * sizeof(float));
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
    uint32_t grains = (uint32_t)row_grains(call->batch, (uint32_t)t, job->state->grain);
    for (size_t i = 0; i < part->asked.count; i++) {
        uint64_t hash = part->asked.hashes[i];
        const traffic_cell *cell =
            cell_at(call->batch, hash_owner(hash, call->parts->group->comm->ranks), (uint32_t)t);
        outbox[cell->message + rows[i]] =
            (routed_id){hash, part->asked.counts[i], scores ? scores[i] : 0};
        rows[i] = cell->asked_row + rows[i] * grains;
    }
    return STATUS_OK;
}

static status compose(route_job *job)
{
    open_batch *batch = job->call->batch;
    const communicator *comm = job->call->parts->group->comm;
    uint32_t tables = batch->plan.table_count;
    if (!job->call->training) TRY(forward_reserve(job->call));
    TRY(traffic_reset(&batch->traffic, comm->ranks, tables));
    thread_pool *pool = job->call->split.any;
    TRY(pool_run(pool, tables, count_requests, job));
    TRY(router_compose(job->routes, &batch->traffic, true));
    (void)lay_out(batch, comm, job->state->grain, NULL, NULL);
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
    uint32_t grains = (uint32_t)row_grains(call->batch, t, job->state->grain);
    for (uint32_t r = 0; r < call->parts->group->comm->ranks; r++) {
        const traffic_cell *cell = cell_at(call->batch, r, t);
        const routed_id *requests = router_received(job->routes, cell);
        for (uint32_t i = 0; i < cell->served; i++) {
            *hash++ = requests[i].hash;
            *row++ = cell->served_row + i * grains;
        }
    }
    id_set_add_hashes(&part->served, worker->hashes.data, total);
    if (call->training) TRY(sum_uses(job, t));
    return shard_find(call->parts->shard, call->batch->plan.tables[t].index, part->served.hashes,
                      part->served.count, &part->rows);
}

static status prepare_to_serve(route_job *job)
{
    forward_job *call = job->call;
    open_batch *batch = call->batch;
    uint32_t tables = batch->plan.table_count;
    collective *group = call->parts->group;
    size_t grain = job->state->grain, served = 0;
    size_t grains = lay_out(batch, group->comm, grain, NULL, NULL).end;
    for (uint32_t r = 0; r < group->comm->ranks; r++)
        for (uint32_t t = 0; t < tables; t++) served += cell_at(batch, r, t)->served;
    TRY(headroom_grow(call->parts->room, &batch->most_served, served * CALL_BYTES_PER_ID));
    TRY(pool_run(call->split.any, tables, locate_requests, job));
    TRY(resident_fetch(call->parts, batch, call->split.any));
    for (uint32_t t = 0; t < tables; t++)
        TRY(RESERVE_WORKERS(call->work, slots, batch->tables[t].served.total * sizeof(uint32_t)));

    size_t growth = gradient_buffer_growth(group, grains, grain);
    TRY(call->training ? forward_reserve_rows(call, growth)
                       : resident_take(call->parts->room, batch, growth));
    TRY(reserve_gradient_buffer(group, grains, grain));
    job->rows = group->first.gradient_buffer.data;
    return STATUS_OK;
}

static void gather_for(const route_job *job, uint32_t t, unsigned worker, bool own_rank)
{
    const forward_job *call = job->call;
    const communicator *comm = call->parts->group->comm;
    const batch_table *part = &call->batch->tables[t];
    const uint32_t *places = part->served.places;
    for (uint32_t r = 0; r < comm->ranks; places += cell_at(call->batch, r++, t)->served) {
        const traffic_cell *cell = cell_at(call->batch, r, t);
        if ((r == comm->rank) == own_rank)
            resident_gather(call->parts->kernels, &part->rows, places, cell->served,
                            call->work->workers[worker].slots.data,
                            job->rows + cell->served_row * job->state->grain);
    }
}

static status serve_others(void *context, size_t t, unsigned worker)
{
    const route_job *job = context;
    const forward_job *call = job->call;
    batch_table *part = &call->batch->tables[t];
    if (call->training)
        resident_commit(call->parts, &part->rows,
                        (row_uses){.counts = part->uses.data,
                                   .scores = part->scores.data,
                                   .no_touch = call->input->no_touch,
                                   .may_defer = true});
    else
        shard_count(&part->rows, false);
    gather_for(job, (uint32_t)t, worker, false);
    return STATUS_OK;
}

static status serve_self(void *context, size_t t, unsigned worker)
{
    gather_for(context, (uint32_t)t, worker, true);
    return STATUS_OK;
}

static status pool_table(void *context, size_t t, unsigned worker)
{
    const route_job *job = context;
    const forward_job *call = job->call;
    row_view rows = float_view(job->rows, call->batch->plan.tables[t].dim, job->state->grain);
    forward_pool(call, (uint32_t)t, &call->work->workers[worker], &rows,
                 call->batch->tables[t].asked_rows.data);
    return STATUS_OK;
}

/* ---- The calls ---- */

static status return_rows(route_job *job)
{
    const forward_job *call = job->call;
    collective *group = call->parts->group;
    size_t tables = call->batch->plan.table_count, grain = job->state->grain;
    (void)pool_run(call->split.any, tables, serve_others, job);
    row_layout layout =
        lay_out(call->batch, group->comm, grain, group->receive_bytes, group->send_bytes);
    TRY(comm_start_exchange(group->comm, job->rows + layout.own_end * grain, group->send_bytes,
                            job->rows, group->receive_bytes));
    (void)pool_run(call->split.any, tables, serve_self, job);
    TRY(comm_wait(group->comm, CHANNEL_CALLS));
    return pool_run(call->split.by_table, tables, pool_table, job);
}

/* A guess that is wrong costs an exchange of gradients that carries none. */
static void expect_backward(cpu_routes *state, collective *group, const open_batch *batch)
{
    if (state->latest) state->backward_follows = false;
    state->latest = batch;
    state->opening = group->openings;
    if (!state->backward_follows) return;
    row_layout layout =
        lay_out(batch, group->comm, state->grain, group->send_bytes, group->receive_bytes);
    collective_expect_gradients(group, layout.own_end * state->grain * sizeof(float));
}

static status route_plan(cpu_routes *state, router *routes, forward_job *call)
{
    open_batch *batch = call->batch;
    route_job job = {state, routes, call, NULL};
    TRY(router_exchange(routes, &batch->traffic, compose(&job), batch->plan.signature));
    TRY(collective_agree(call->parts->group, prepare_to_serve(&job), 0, 0));
    TRY(return_rows(&job));
    router_read_hints(routes, &batch->traffic);
    return STATUS_OK;
}

status route_forward(cpu_routes *state, router *routes, forward_job *call)
{
    TRY(route_plan(state, routes, call));
    expect_backward(state, call->parts->group, call->batch);
    return STATUS_OK;
}

status route_lookup(cpu_routes *state, router *routes, forward_job *call)
{
    /* An id is asked for and served. Its row is sent and received, and may be fetched with
     * two parts of state. */
    size_t id_bytes = 2 * CALL_BYTES_PER_ID + ROUTED_BYTES_PER_ID;
    status result = STATUS_OK;
    plan_cursor cursor = {0};
    do {
        collective_enter(call->parts->group, CALL_LOOKUP);
        plan_next_piece(&call->batch->plan, call->input->offsets, router_piece_bytes(routes),
                        id_bytes, (routes->any_disk_rows ? 5 : 2) * sizeof(float), &cursor);
        routes->goes_on = !cursor.is_done;
        result = route_plan(state, routes, call);
    } while (result == STATUS_OK && routes->any_goes_on);
    routes->goes_on = false;
    return result;
}

static float *gradient_buffer_of(const backward_job *call)
{
    return call->parts->group->first.gradient_buffer.data;
}

static status reduce_table(void *context, size_t index, unsigned worker)
{
    const backward_job *call = context;
    for (size_t s = 0; s < call->count; s++)
        backward_reduce(call, &call->sources[s], call->tables[index], &call->work->workers[worker],
                        gradient_buffer_of(call));
    return STATUS_OK;
}

static status update_table(void *context, size_t index, unsigned worker)
{
    const backward_job *call = context;
    backward_from_rows(call, call->tables[index], &call->work->workers[worker],
                       gradient_buffer_of(call));
    return STATUS_OK;
}

/* The batches' rows lie one after another, and each batch takes an exchange. */
static status send_after_agreeing(backward_job *call, uint64_t signature)
{
    collective *group = call->parts->group;
    size_t grains = 0;
    for (size_t s = 0; s < call->count; s++) {
        call->sources[s].first_row = (uint32_t)grains;
        grains += lay_out(call->sources[s].batch, group->comm, call->grain, NULL, NULL).end;
    }
    status own =
        headroom_take(call->parts->room, gradient_buffer_growth(group, grains, call->grain));
    if (own == STATUS_OK) own = reserve_gradient_buffer(group, grains, call->grain);
    TRY(collective_agree(group, own, signature, 0));
    (void)pool_run(call->split.any, call->table_count, reduce_table, call);
    for (const backward_source *source = call->sources; source < call->sources + call->count;
         source++) {
        row_layout layout = lay_out(source->batch, group->comm, call->grain, group->send_bytes,
                                    group->receive_bytes);
        float *rows = gradient_buffer_of(call) + source->first_row * call->grain;
        TRY(collective_exchange(group, rows, rows + layout.own_end * call->grain));
    }
    return STATUS_OK;
}

status route_backward(cpu_routes *state, backward_job *call, uint64_t signature)
{
    collective *group = call->parts->group;
    call->grain = state->grain;
    bool follows = call->count == 1 && call->sources[0].batch == state->latest &&
                   group->openings == state->opening;
    if (follows && group->first.expecting) {
        (void)pool_run(call->split.any, call->table_count, reduce_table, call);
        TRY(collective_agree(group, STATUS_OK, signature, 0));
    } else {
        TRY(send_after_agreeing(call, signature));
    }
    state->backward_follows = follows;
    state->latest = NULL;
    return pool_run(call->split.by_table, call->table_count, update_table, call);
}
