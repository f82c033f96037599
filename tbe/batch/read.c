#include "tbe/batch/read.h"

#include "tbe/batch/id_set.h"

enum { BLOCK = 1024 };

/* How many rows to fetch at once. */
static size_t block_length(const row_parts *parts, uint32_t table)
{
    return CLAMP(shard_fetch_limit(parts->shard, table), 1, BLOCK);
}

static void export_row(const row_parts *parts, uint32_t table, const row_contents *row, bool found,
                       const ebb_rows *out, size_t at)
{
    const table_settings *config = &parts->catalog->config.tables[table];
    const row_shape *shape = &config->shape;
    if (out->values && row->weights)
        widen_weights(row->weights, shape, out->values + at * shape->dim);
    if (out->values && !row->weights)
        memset(out->values + at * shape->dim, 0, shape->dim * sizeof(float));
    if (out->state) {
        bool rowwise = optimizer_is_rowwise(config->optimizer.type);
        float *state = out->state + at * (shape->state_floats + rowwise);
        if (row->state)
            memcpy(state, row->state, shape_state_bytes(shape));
        else
            memset(state, 0, shape_state_bytes(shape));
        if (rowwise) state[shape->state_floats] = row->rowwise;
    }
    /* A count that is wholly unknown keeps its sign, so that `write` can take it back as such. */
    if (out->counts)
        out->counts[at] = row->usage.count == 0 ? row->usage.count : usage_count(&row->usage);
    if (out->scores) out->scores[at] = row->usage.score;
    if (out->last_steps) out->last_steps[at] = row->usage.last.step;
    uint32_t second = row->usage.last.second;
    double since_origin =
        second_is_past(second, parts->progress->now.second) ? second - 0x1p32 : second;
    if (out->last_times)
        out->last_times[at] = found ? parts->progress->clock_origin + since_origin : 0;
    if (out->admitted) out->admitted[at] = row->weights != NULL;
    if (out->found) out->found[at] = found;
}

status read_rows(const row_parts *parts, uint32_t table, const uint64_t *ids, size_t count,
                 const ebb_rows *out)
{
    row_batch batch = {0};
    status result = STATUS_OK;
    size_t block = block_length(parts, table);
    for (size_t first = 0; first < count && result == STATUS_OK; first += block) {
        uint64_t hashes[BLOCK];
        size_t length = MIN(count - first, block);
        hash_ids(ids + first, length, hashes);
        result = shard_fetch_newest(parts->shard, table, hashes, length, false, &batch);
        for (size_t i = 0; i < length && result == STATUS_OK; i++) {
            row_contents row;
            bool found = shard_get(&batch, i, &row);
            export_row(parts, table, &row, found, out, first + i);
        }
    }
    row_batch_free(&batch);
    return result;
}

/* Skips the listed rows that have been deleted or have expired. */
static status read_listed(const row_parts *parts, uint32_t table, const scanned_row *listed,
                          size_t length, uint64_t *ids, const ebb_rows *out, size_t *count)
{
    uint64_t hashes[BLOCK] = {0};
    for (size_t i = 0; i < length; i++) hashes[i] = listed[i].hash;
    row_batch batch = {0};
    status result = shard_fetch_newest(parts->shard, table, hashes, length, false, &batch);
    for (size_t i = 0; i < length && result == STATUS_OK; i++) {
        row_contents row;
        if (!shard_get(&batch, i, &row)) continue;
        export_row(parts, table, &row, true, out, *count);
        ids[(*count)++] = id_of_hash(hashes[i]);
    }
    row_batch_free(&batch);
    return result;
}

status read_items(const row_parts *parts, uint32_t table, ebb_cursor *cursor, size_t capacity,
                  uint64_t *ids, const ebb_rows *out, size_t *count)
{
    ebb_cursor moved = *cursor;
    row_scan listed = {0};
    size_t block = block_length(parts, table), most = headroom_piece_ids(parts->room) / 2;
    status result = STATUS_OK;
    while (!moved.done && *count < capacity && result == STATUS_OK) {
        hash_range range = {moved.position, 0};
        result = shard_list(parts->shard, table, &range, MIN(capacity - *count, most), &listed);
        if (result != STATUS_OK) break;
        size_t taken = MIN(listed.count, capacity - *count);
        for (size_t at = 0; at < taken && result == STATUS_OK; at += block)
            result = read_listed(parts, table, listed.rows + at, MIN(taken - at, block), ids, out,
                                 count);
        uint64_t reached = taken < listed.count ? listed.rows[taken - 1].hash : range.last;
        moved = (ebb_cursor){reached + 1, reached == UINT64_MAX};
    }
    if (result == STATUS_OK) *cursor = moved;
    row_scan_free(&listed);
    return result;
}
