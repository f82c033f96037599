#include "tbe/cpu/route.h"

#include "tbe/batch/resident.h"
#include "tbe/batch/zero_reads.h"
#include "tbe/cpu/grouping.h"

typedef struct route_job {
    cpu_routes *state;
    router *routes;
    forward_job *call;
} route_job;

static traffic_cell *cell_at(const open_batch *batch, uint32_t rank, uint32_t t)
{
    return traffic_at(&batch->traffic, rank, t);
}

/* ---- The rows' layout ---- */

status routes_init(cpu_routes *state, const row_parts *parts)
{
    const settings *config = &parts->catalog->config;
    uint32_t dims = HEADER_BYTES / sizeof(float);
    for (uint32_t t = 0; t < config->table_count; t++) dims |= config->tables[t].shape.dim;
    *state = (cpu_routes){.grain = dims & -dims};
    return route_buffer_init(&state->buffer, parts->group, state->grain * sizeof(float));
}

static size_t row_bytes(const open_batch *batch, uint32_t t)
{
    return batch->plan.tables[t].dim * sizeof(float);
}

/* Tells the buffer how much these batches ask of each rank, and serve to it. */
static void measure_parts(route_buffer *array, const backward_source *sources, size_t count)
{
    for (uint32_t r = 0; r < array->group->comm->ranks; r++) {
        route_peer *peer = &array->peers[r];
        peer->asked = peer->served = 0;
        for (size_t s = 0; s < count; s++) {
            const open_batch *batch = sources[s].batch;
            for (uint32_t t = 0; t < batch->plan.table_count; t++) {
                peer->asked += cell_at(batch, r, t)->asked * row_bytes(batch, t);
                peer->served += cell_at(batch, r, t)->served * row_bytes(batch, t);
            }
        }
    }
}

/* Numbers the cells' rows. Within a rank's part they go by batch, and then by table. */
static void lay_out(route_buffer *array, const backward_source *sources, size_t count)
{
    measure_parts(array, sources, count);
    route_buffer_lay_out(array);
    for (uint32_t r = 0; r < array->group->comm->ranks; r++) {
        size_t asked_at = array->peers[r].asked_at, served_at = array->peers[r].served_at;
        for (size_t s = 0; s < count; s++) {
            const open_batch *batch = sources[s].batch;
            for (uint32_t t = 0; t < batch->plan.table_count; t++) {
                traffic_cell *cell = cell_at(batch, r, t);
                cell->asked_row = (uint32_t)(asked_at / array->grain);
                cell->served_row = (uint32_t)(served_at / array->grain);
                asked_at += cell->asked * row_bytes(batch, t);
                served_at += cell->served * row_bytes(batch, t);
            }
        }
    }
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

/* Also puts the asked hashes in the order of the messages, so that each rank's lie together. */
static status write_requests(void *context, size_t index, unsigned worker)
{
    (void)worker;
    const route_job *job = context;
    const forward_job *call = job->call;
    uint32_t t = (uint32_t)index, ranks = call->parts->group->comm->ranks;
    const batch_table *part = &call->batch->tables[t];
    const id_set *asked = &part->asked;
    const float *scores = call->training && call->input->scores ? part->scores.data : NULL;
    uint32_t *places = part->asked_rows.data;
    routed_id *outbox = job->routes->outbox.data;
    /* Until the rows are laid out, asked_row is where the rank's hashes start in that order. */
    for (uint32_t r = 0, first = 0; r < ranks; first += cell_at(call->batch, r++, t)->asked)
        cell_at(call->batch, r, t)->asked_row = first;
    for (size_t i = 0; i < asked->count; i++) {
        const traffic_cell *cell = cell_at(call->batch, hash_owner(asked->hashes[i], ranks), t);
        outbox[cell->message + places[i]] =
            (routed_id){asked->hashes[i], asked->counts[i], scores ? scores[i] : 0};
        places[i] += cell->asked_row;
    }
    for (uint32_t r = 0; r < ranks; r++) {
        traffic_cell cell = *cell_at(call->batch, r, t);
        for (size_t i = 0; i < cell.asked; i++) {
            asked->hashes[cell.asked_row + i] = outbox[cell.message + i].hash;
            asked->counts[cell.asked_row + i] = outbox[cell.message + i].count;
        }
    }
    for (size_t i = 0, total = asked->total; i < total; i++)
        asked->places[i] = places[asked->places[i]];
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
    measure_parts(&job->state->buffer, &(backward_source){.batch = batch}, 1);
    job->routes->lacks_room = !route_buffer_fits(&job->state->buffer);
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
    TRY(id_set_begin(&part->served, total, &worker->cells));

    uint64_t *hash = worker->hashes.data;
    for (uint32_t r = 0; r < call->parts->group->comm->ranks; r++) {
        const traffic_cell *cell = cell_at(call->batch, r, t);
        const routed_id *requests = router_received(job->routes, cell);
        for (uint32_t i = 0; i < cell->served; i++) *hash++ = requests[i].hash;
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
    size_t served = 0;
    for (uint32_t r = 0; r < group->comm->ranks; r++)
        for (uint32_t t = 0; t < tables; t++) served += cell_at(batch, r, t)->served;
    TRY(headroom_grow(call->parts->room, &batch->most_served, served * CALL_BYTES_PER_ID));
    TRY(pool_run(call->split.any, tables, locate_requests, job));
    TRY(resident_fetch(call->parts, batch, call->split.any));
    for (uint32_t t = 0; t < tables; t++)
        TRY(RESERVE_WORKERS(call->work, slots, batch->tables[t].served.total * sizeof(uint32_t)));
    return call->training ? forward_reserve_rows(call, 0) : STATUS_OK;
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
                            (float *)job->state->buffer.base +
                                cell->served_row * job->state->grain);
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
    if (!call->training) count_zero_reads(&part->rows, NULL);
    gather_for(job, (uint32_t)t, worker, false);
    return STATUS_OK;
}

/* ---- Pooling ---- */

/* The kernels take one base and 32-bit numbers. To pool this rank's own rows where they lie, both
 * they and the buffer must be within reach of the lower of the two. */
typedef struct row_origin {
    char *base;
    uint32_t buffer_row, table_row; /* where each starts, in grains */
    bool own_in_place;
} row_origin;

static row_origin origin_of(const route_job *job, uint32_t t)
{
    const route_buffer *array = &job->state->buffer;
    const row_batch *rows = &job->call->batch->tables[t].rows;
    row_view table = shard_view(rows->shard, rows->table);
    row_origin copied = {.base = array->base};
    /* A lookup leaves the rows that it has fetched outside the table. */
    if (table.shape.type != DTYPE_FP32 || (!job->call->training && rows->fetched)) return copied;
    size_t last_slot = 0;
    for (size_t i = 0; i < rows->count; i++) last_slot = MAX(last_slot, rows->slots[i]);
    uintptr_t buffer_at = (uintptr_t)array->base, table_at = (uintptr_t)table.weights;
    uintptr_t low = MIN(buffer_at, table_at);
    uintptr_t high =
        MAX(buffer_at + array->bytes, table_at + last_slot * row_bytes(job->call->batch, t));
    if (table_at % array->grain || (high - low) / array->grain > UINT32_MAX) return copied;
    return (row_origin){low == buffer_at ? array->base : table.weights,
                        (uint32_t)((buffer_at - low) / array->grain),
                        (uint32_t)((table_at - low) / array->grain), true};
}

static status serve_self(void *context, size_t t, unsigned worker)
{
    if (!origin_of(context, (uint32_t)t).own_in_place)
        gather_for(context, (uint32_t)t, worker, true);
    return STATUS_OK;
}

static status pool_table(void *context, size_t index, unsigned worker)
{
    const route_job *job = context;
    const forward_job *call = job->call;
    const communicator *comm = call->parts->group->comm;
    uint32_t t = (uint32_t)index, dim = call->batch->plan.tables[t].dim;
    uint32_t grains = (uint32_t)(dim / job->state->grain);
    const batch_table *part = &call->batch->tables[t];
    row_origin origin = origin_of(job, t);
    const uint32_t *served = part->served.places;
    uint32_t *rows = part->asked_rows.data;
    for (uint32_t r = 0; r < comm->ranks; r++) {
        traffic_cell cell = *cell_at(call->batch, r, t);
        bool in_place = r == comm->rank && origin.own_in_place;
        for (uint32_t i = 0; i < cell.asked; i++)
            *rows++ = in_place ? origin.table_row + part->rows.slots[served[i]] * grains
                               : origin.buffer_row + cell.asked_row + i * grains;
        served += cell.served;
    }
    row_view view = float_view((float *)origin.base, dim, job->state->grain);
    forward_pool(call, t, &call->work->workers[worker], &view, part->asked_rows.data);
    return STATUS_OK;
}

/* ---- The calls ---- */

static status return_rows(route_job *job)
{
    const forward_job *call = job->call;
    collective *group = call->parts->group;
    size_t tables = call->batch->plan.table_count;
    lay_out(&job->state->buffer, &(backward_source){.batch = call->batch}, 1);
    (void)pool_run(call->split.any, tables, serve_others, job);
    route_transfer rows = route_buffer_transfer(&job->state->buffer, ROWS_TO_ASKERS);
    TRY(comm_start_exchange(group->comm, rows.send, group->send_bytes, rows.receive,
                            group->receive_bytes));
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
    route_transfer gradients = route_buffer_transfer(&state->buffer, GRADIENTS_TO_OWNERS);
    collective_expect_gradients(group, gradients.send, gradients.receive);
}

static status route_plan(cpu_routes *state, router *routes, forward_job *call)
{
    open_batch *batch = call->batch;
    route_job job = {state, routes, call};
    TRY(router_exchange(routes, &batch->traffic, compose(&job), batch->plan.signature));
    if (routes->any_lacks_room) TRY(route_buffer_replace(&state->buffer, call->parts->room));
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

static status reduce_table(void *context, size_t index, unsigned worker)
{
    const backward_job *call = context;
    for (size_t s = 0; s < call->count; s++)
        reduce_gradients(call, &call->sources[s], call->tables[index],
                         &call->work->workers[worker]);
    return STATUS_OK;
}

static status send_after_agreeing(route_buffer *array, backward_job *call, uint64_t signature)
{
    collective *group = call->parts->group;
    measure_parts(array, call->sources, call->count);
    TRY(collective_agree(group, STATUS_OK, signature, !route_buffer_fits(array)));
    if (collective_max(group)) TRY(route_buffer_replace(array, call->parts->room));
    lay_out(array, call->sources, call->count);
    call->routed_rows = (float *)array->base;
    (void)pool_run(call->split.any, call->table_count, reduce_table, call);
    route_transfer gradients = route_buffer_transfer(array, GRADIENTS_TO_OWNERS);
    return collective_exchange(group, gradients.send, gradients.receive);
}

status route_backward(cpu_routes *state, backward_job *call, uint64_t signature)
{
    collective *group = call->parts->group;
    call->grain = state->grain;
    bool follows = call->count == 1 && call->sources[0].batch == state->latest &&
                   group->openings == state->opening;
    if (follows && group->first.expecting) {
        call->routed_rows = (float *)state->buffer.base;
        (void)pool_run(call->split.any, call->table_count, reduce_table, call);
        TRY(collective_agree(group, STATUS_OK, signature, 0));
    } else {
        TRY(send_after_agreeing(&state->buffer, call, signature));
    }
    state->backward_follows = follows;
    state->latest = NULL;
    backward_update(call);
    return STATUS_OK;
}
