/* ebb_write and ebb_erase. */
#include "tbe/api/call.h"
#include "tbe/batch/id_set.h"
#include "tbe/batch/plan.h"
#include "tbe/batch/resident.h"

#include <inttypes.h>
#include <stdlib.h>

typedef struct row_writer {
    ebb_store *store;
    uint32_t table;
    bool rowwise;
    ebb_rows in;
    id_set ids;
    row_claim claim;
    uint8_t *admitted; /* by distinct id */
} row_writer;

static size_t state_dim(const row_writer *writer)
{
    return writer->store->config.tables[writer->table].shape.state_floats + writer->rowwise;
}

/* Sums of squares lie at the end of a row's state. A negative one would make the weights NaN. */
static status check_state(const row_writer *writer, size_t count)
{
    const table_settings *table = &writer->store->config.tables[writer->table];
    size_t width = state_dim(writer);
    size_t signed_floats = table->optimizer.type >= OPTIMIZER_ADAM ? table->shape.dim : 0;
    TRY(check_finite(writer->store, STATUS_INVALID_ARGUMENT, "state", writer->in.state,
                     count * width));
    for (size_t i = 0; writer->in.state && i < count * width; i++)
        if (writer->in.state[i] < 0 && i % width >= signed_floats)
            return FAIL(STATUS_INVALID_ARGUMENT, "state[%zu] is a sum of squares, but negative", i);
    return STATUS_OK;
}

static status check_rows(const row_writer *writer, const uint64_t *ids, size_t count)
{
    const ebb_store *store = writer->store;
    const ebb_rows *in = &writer->in;
    TRY(require_ids(ids, count));
    if (count) TRY(require(in->values, "rows.values"));
    size_t dim = store->config.tables[writer->table].shape.dim;
    TRY(check_finite(store, STATUS_INVALID_ARGUMENT, "values", in->values, count * dim));
    TRY(check_finite(store, STATUS_INVALID_ARGUMENT, "counts", in->counts, count));
    TRY(check_finite(store, STATUS_INVALID_ARGUMENT, "scores", in->scores, count));
    TRY(check_state(writer, count));
    for (size_t i = 0; i < count; i++) {
        if (!store_owns(store, hash_of_id(ids[i])))
            return FAIL(STATUS_INVALID_ARGUMENT,
                        "ids[%zu], %" PRIu64 ", belongs to rank %u, not to rank %u: write each id "
                        "on its owner",
                        i, ids[i], hash_owner(hash_of_id(ids[i]), store->comm.ranks),
                        store->comm.rank);
        if (in->counts && in->counts[i] < 0)
            return FAIL(STATUS_INVALID_ARGUMENT, "counts[%zu] is negative", i);
        if (in->last_times && !isfinite(in->last_times[i]))
            return FAIL(STATUS_INVALID_ARGUMENT, "last_times[%zu] is not finite", i);
    }
    return STATUS_OK;
}

static void overwrite(const row_writer *writer, size_t i, row_set *set, uint32_t slot)
{
    const ebb_store *store = writer->store;
    const ebb_rows *in = &writer->in;
    row_meta *meta = &row_set_meta(set)[slot];
    moment now = store->shard.now;
    if (in->counts) meta->usage.count = in->counts[i];
    if (in->scores) meta->usage.score = in->scores[i];
    /* A last use cannot lie ahead of the store, or before its clock started. */
    if (in->last_steps) meta->usage.last.step = (uint32_t)MIN(in->last_steps[i], now.step);
    if (in->last_times)
        meta->usage.last.second =
            (uint32_t)CLAMP(round(in->last_times[i] - store->clock_origin), 0, now.second);
    if (!set->shape.dim) return;

    store_weights(row_set_weights(set, slot), &set->shape, in->values + i * set->shape.dim);
    if (!in->state) return;
    const float *state = in->state + i * state_dim(writer);
    size_t floats = set->shape.state_floats;
    if (floats) memcpy(row_set_view(set).state + slot * floats, state, floats * sizeof(float));
    if (writer->rowwise) meta->rowwise = state[floats];
}

static status write_rows(row_writer *writer, const uint64_t *ids, size_t count)
{
    ebb_store *store = writer->store;
    id_set *distinct = &writer->ids;
    TRY(check_rows(writer, ids, count));
    TRY(id_set_of_ids(distinct, ids, count));
    TRY(take_rows_back(&store->bags->hooks, writer->table, distinct->hashes, distinct->count,
                       false));
    TRY(ALLOC(writer->admitted, distinct->count));
    for (size_t i = 0; i < count; i++)
        writer->admitted[distinct->places[i]] = !writer->in.admitted || writer->in.admitted[i];
    TRY(resident_locate(store, &writer->claim, writer->table, distinct->hashes, distinct->count));
    TRY(resident_reserve(store, &writer->claim, 0, 1, writer->in.admitted != NULL));

    row_table *table = writer->claim.table;
    resident_count(&writer->claim, true);
    resident_commit(store, &writer->claim, &(row_uses){.admitted = writer->admitted});
    for (size_t i = 0; i < count; i++) {
        uint32_t place = distinct->places[i];
        uint32_t slot = claim_slots(&writer->claim)[place];
        row_set *set = &table->sets[slot == NO_SLOT ? SET_UNADMITTED : SET_ADMITTED];
        if (slot == NO_SLOT) row_set_find(set, &distinct->hashes[place], 1, &slot);
        overwrite(writer, i, set, slot);
    }
    store->changed |= count > 0;
    return STATUS_OK;
}

ebb_status ebb_write(ebb_store *store, const char *table, const uint64_t *ids, size_t count,
                     const ebb_rows *rows)
{
    API_TRY(api_enter(store, "write", ACCESS_WRITER));
    row_writer writer = {.store = store};
    status result = store_find_table(store, table, &writer.table);
    if (result == STATUS_OK) result = IMPORT(&writer.in, rows, "rows");
    if (result == STATUS_OK) {
        writer.rowwise = optimizer_is_rowwise(store->config.tables[writer.table].optimizer.type);
        result = write_rows(&writer, ids, count);
    }
    claim_free(&writer.claim);
    id_set_free(&writer.ids);
    free(writer.admitted);
    return api_leave(store, result);
}

static status erase_rows(ebb_store *store, const char *name, const uint64_t *ids, size_t count,
                         id_set *distinct)
{
    uint32_t table;
    TRY(store_find_table(store, name, &table));
    TRY(require_ids(ids, count));
    TRY(id_set_of_ids(distinct, ids, count));
    TRY(take_rows_back(&store->bags->hooks, table, distinct->hashes, distinct->count, false));
    TRY(table_erase(&store->shard.tables[table], store->shard.cold, distinct->hashes,
                    distinct->count));
    store->changed |= count > 0;
    return STATUS_OK;
}

ebb_status ebb_erase(ebb_store *store, const char *table, const uint64_t *ids, size_t count)
{
    API_TRY(api_enter(store, "erase", ACCESS_WRITER));
    id_set distinct = {0};
    status result = erase_rows(store, table, ids, count, &distinct);
    id_set_free(&distinct);
    return api_leave(store, result);
}
