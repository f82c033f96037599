#include "tbe/batch/write.h"

#include "tbe/batch/id_set.h"
#include "tbe/batch/plan.h"
#include "tbe/batch/resident.h"
#include "tbe/store/clock.h"

#include <inttypes.h>
#include <stdlib.h>

#define REFUSE(...) FAIL(STATUS_INVALID_ARGUMENT, __VA_ARGS__)

static size_t state_dim(const table_settings *table)
{
    return table->shape.state_floats + optimizer_is_rowwise(table->optimizer.type);
}

status check_storable(dtype type, const float *values, size_t count)
{
    /* A quantized row's bias is an fp16. */
    const float most = 65504;
    for (size_t i = 0; dtype_is_quantized(type) && i < count; i++)
        if (!(fabsf(values[i]) <= most))
            return REFUSE("values[%zu] is %g, but %s rows hold only values from -%g to %g", i,
                          (double)values[i], dtype_name(type), (double)most, (double)most);
    return STATUS_OK;
}

static status check_values(const cpu_kernels *kernels, const table_settings *table,
                           const ebb_rows *in, size_t count)
{
    const status code = STATUS_INVALID_ARGUMENT;
    size_t width = state_dim(table);
    if (count) TRY(require(in->values, "rows.values"));
    TRY(check_finite(kernels, code, "values", in->values, count * table->shape.dim));
    TRY(check_finite(kernels, code, "counts", in->counts, count));
    TRY(check_finite(kernels, code, "scores", in->scores, count));
    TRY(check_finite(kernels, code, "state", in->state, count * width));
    TRY(check_storable(table->shape.type, in->values, count * table->shape.dim));
    /* A negative sum of squares would make the weights NaN. */
    for (size_t i = 0; in->state && i < count * width; i++)
        if (in->state[i] < 0 &&
            !optimizer_state_is_signed(table->optimizer.type, table->shape.dim, i % width))
            return REFUSE("state[%zu] is a sum of squares, but negative", i);
    for (size_t i = 0; i < count; i++) {
        if (in->counts && in->counts[i] < 0) return REFUSE("counts[%zu] is negative", i);
        if (in->last_times && !isfinite(in->last_times[i]))
            return REFUSE("last_times[%zu] is not finite", i);
    }
    return STATUS_OK;
}

static status check_owner(const collective *group, const uint64_t *ids, size_t count,
                          const char *call)
{
    for (size_t i = 0; group->routed && i < count; i++) {
        uint32_t owner = hash_owner(hash_of_id(ids[i]), group->comm->ranks);
        if (owner != group->comm->rank)
            return REFUSE("ids[%zu], %" PRIu64
                          ", belongs to rank %u, not to rank %u: %s each id on its owner",
                          i, ids[i], owner, group->comm->rank, call);
    }
    return STATUS_OK;
}

/* A time that the clock cannot hold becomes the nearest that it can. */
static uint32_t second_of(const training_progress *progress, double time)
{
    if (!progress->clock_started) return 0;
    double now = progress->now.second, edge = FIRST_PAST_SECOND;
    double second = round(time - progress->clock_origin);
    return (uint32_t)(int64_t)(now < edge ? CLAMP(second, edge - 0x1p32, edge - 1)
                                          : CLAMP(second, 0, now));
}

/* `newest` is the latest of `last_times`. A time of 0 is that of a store that had none. */
static status check_times(const row_parts *parts, double newest)
{
    if (newest && !parts->progress->clock_started && parts->group->comm->ranks > 1)
        return REFUSE("`last_times` need a clock, and several ranks get theirs from their first "
                      "step. Call step once on every rank before this write");
    return clock_check_unit(&parts->catalog->config, "one of `last_times`", newest);
}

static void overwrite(const training_progress *progress, const table_settings *table,
                      const ebb_rows *in, size_t i, row_contents *row)
{
    /* The sign says that a vector came without a count: see usage_lacks_count. */
    if (in->counts)
        row->usage.count = in->counts[i];
    else if (row->usage.count == 0)
        row->usage.count = -0.0F;
    if (!row->weights) row->usage.count = usage_count(&row->usage);
    if (in->scores) row->usage.score = in->scores[i];
    if (in->last_steps) row->usage.last.step = (uint32_t)MIN(in->last_steps[i], UINT32_MAX - 1);
    if (in->last_times) row->usage.last.second = second_of(progress, in->last_times[i]);
    if (!row->weights) return;

    store_weights(row->weights, &table->shape, in->values + i * table->shape.dim);
    if (!in->state) return;
    const float *state = in->state + i * state_dim(table);
    if (row->state) memcpy(row->state, state, shape_state_bytes(&table->shape));
    if (optimizer_is_rowwise(table->optimizer.type))
        row->rowwise = state[table->shape.state_floats];
}

/* Making room trims the slabs, so it comes before any are reserved. */
static status reserve_to_demote(headroom *room, row_batch *batch)
{
    shard_pin(batch);
    TRY(headroom_take(room, shard_growth(batch, true) + shard_demotion_growth(batch)));
    TRY(shard_reserve(batch, true));
    return shard_reserve_demotion(batch);
}

static status commit_rows(const row_parts *parts, uint32_t table, const id_set *distinct,
                          const ebb_rows *in, row_batch *batch)
{
    TRY(shard_fetch_newest(parts->shard, table, distinct->hashes, distinct->count, true, batch));
    uint8_t *admitted;
    TRY(ALLOC(admitted, distinct->count));
    for (size_t i = 0; i < distinct->total; i++)
        admitted[distinct->places[i]] = !in->admitted || in->admitted[i];
    bool may_demote = memchr(admitted, 0, distinct->count);
    status result = may_demote ? reserve_to_demote(parts->room, batch)
                               : resident_reserve(parts->room, batch, 0, 1, in->admitted != NULL);
    if (result == STATUS_OK) resident_commit(parts, batch, (row_uses){.admitted = admitted});
    if (result == STATUS_OK && may_demote) shard_demote(batch, admitted);
    free(admitted);
    return result;
}

status write_rows(const row_parts *parts, training_progress *progress, uint32_t table,
                  const uint64_t *ids, size_t count, const ebb_rows *in)
{
    const table_settings *config = &parts->catalog->config.tables[table];
    TRY(check_values(parts->kernels, config, in, count));
    TRY(check_owner(parts->group, ids, count, "write"));
    double newest = 0;
    for (size_t i = 0; in->last_times && i < count; i++) newest = fmax(newest, in->last_times[i]);
    TRY(check_times(parts, newest));
    TRY(headroom_take(parts->room,
                      count * CALL_BYTES_PER_ID + shard_fetch_bytes(parts->shard, table, count)));
    id_set distinct = {0};
    row_batch batch = {0};
    status result = id_set_of_ids(&distinct, ids, count);
    if (result == STATUS_OK) result = commit_rows(parts, table, &distinct, in, &batch);
    /* A store that has no time yet takes up that of its first rows, as it would a checkpoint's. */
    if (result == STATUS_OK && newest && !progress->clock_started) {
        progress->clock_started = true;
        progress->clock_origin = newest;
    }
    for (size_t i = 0; i < count && result == STATUS_OK; i++) {
        row_contents row;
        shard_get(&batch, distinct.places[i], &row);
        overwrite(parts->progress, config, in, i, &row);
        shard_put(&batch, distinct.places[i], &row);
    }
    row_batch_free(&batch);
    id_set_free(&distinct);
    return result;
}

status erase_rows(const row_parts *parts, uint32_t table, const uint64_t *ids, size_t count,
                  bool purge, uint64_t *found)
{
    TRY(check_owner(parts->group, ids, count, "erase"));
    id_set distinct = {0};
    uint64_t rows = 0;
    status result = STATUS_OK;
    /* The tier keeps as much for an id as the call does. */
    size_t most = headroom_piece_ids(parts->room) / 2;
    for (size_t done = 0; done < count && result == STATUS_OK; done += most) {
        size_t length = MIN(count - done, most);
        /* A store that can make no room needs its erase all the more. */
        (void)headroom_take(parts->room, 2 * length * CALL_BYTES_PER_ID);
        result = id_set_of_ids(&distinct, ids + done, length);
        if (result == STATUS_OK && found)
            result = shard_count_rows(parts->shard, table, distinct.hashes, distinct.count, &rows);
        if (result == STATUS_OK)
            result = shard_erase(parts->shard, table, distinct.hashes, distinct.count, purge);
    }
    if (result == STATUS_OK && found) *found = rows;
    id_set_free(&distinct);
    return result;
}
