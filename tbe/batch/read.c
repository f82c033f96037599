/* ebb_read and ebb_items: rows from any tier, without changing where they are. */
#include "kvstore/row/half.h"
#include "tbe/api/call.h"
#include "tbe/batch/id_set.h"

enum { BLOCK = 1024 };

typedef struct row_reader {
    ebb_store *store;
    row_table *table;
    bool rowwise;
    ebb_rows out;
    buffer record;
    /* Of the block under way. */
    size_t places[BLOCK];
    bool found[BLOCK];
    size_t first;
} row_reader;

static void export_row(const row_reader *reader, size_t at, const row_record *record)
{
    static const row_record nothing;
    const ebb_rows *out = &reader->out;
    const row_shape *shape = table_shape(reader->table);
    const row_record *header = record ? record : &nothing;
    const char *weights = record_weights(header);
    if (out->values && weights) widen_weights(weights, shape, out->values + at * shape->dim);
    if (out->values && !weights)
        memset(out->values + at * shape->dim, 0, shape->dim * sizeof(float));
    if (out->state) {
        float *state = out->state + at * (shape->state_floats + reader->rowwise);
        if (weights)
            memcpy(state, weights + shape_weight_bytes(shape), shape_state_bytes(shape));
        else
            memset(state, 0, shape_state_bytes(shape));
        if (reader->rowwise) state[shape->state_floats] = header->rowwise;
    }
    if (out->counts) out->counts[at] = header->usage.count;
    if (out->scores) out->scores[at] = header->usage.score;
    if (out->last_steps) out->last_steps[at] = header->usage.last.step;
    if (out->last_times)
        out->last_times[at] = record ? reader->store->clock_origin + header->usage.last.second : 0;
    if (out->admitted) out->admitted[at] = weights != NULL;
    if (out->found) out->found[at] = record != NULL;
}

static status export_fetched(void *context, uint64_t tag, const row_record *record)
{
    row_reader *reader = context;
    export_row(reader, reader->first + reader->places[tag], record);
    reader->found[reader->places[tag]] = true;
    return STATUS_OK;
}

/* Exports the rows that exist from `first` on, and sets reader->found. Overwrites `hashes`. */
static status read_block(row_reader *reader, uint64_t *hashes, size_t count, size_t first)
{
    uint32_t table = (uint32_t)(reader->table - reader->store->shard.tables);
    TRY(take_rows_back(&reader->store->bags->hooks, table, hashes, count, true));
    reader->first = first;
    memset(reader->found, 0, sizeof reader->found);
    /* A reader's memory is only a cache, whose metadata is its own. */
    for (int which = 0; which < SETS && !reader->store->readonly; which++) {
        const row_set *set = &reader->table->sets[which];
        uint32_t slots[BLOCK];
        row_set_find(set, hashes, count, slots);
        for (size_t i = 0; i < count; i++) {
            if (slots[i] == NO_SLOT) continue;
            row_set_save(set, slots[i], 0, reader->record.data);
            export_row(reader, first + i, reader->record.data);
            reader->found[i] = true;
        }
    }
    size_t absent = 0;
    for (size_t i = 0; i < count; i++) {
        if (reader->found[i]) continue;
        reader->places[absent] = i;
        hashes[absent++] = hashes[i];
    }
    return tier_fetch(reader->store->shard.cold, reader->table->number, hashes, absent,
                      export_fetched, reader);
}

static status begin_reading(row_reader *reader, ebb_store *store, const char *table,
                            const ebb_rows *rows)
{
    uint32_t index;
    TRY(store_find_table(store, table, &index));
    TRY(IMPORT(&reader->out, rows, "rows"));
    reader->store = store;
    reader->table = &store->shard.tables[index];
    reader->rowwise = optimizer_is_rowwise(store->config.tables[index].optimizer.type);
    return buffer_reserve(&reader->record, record_size(table_shape(reader->table), true));
}

static status read_ids(row_reader *reader, const uint64_t *ids, size_t count)
{
    TRY(require_ids(ids, count));
    for (size_t first = 0; first < count; first += BLOCK) {
        uint64_t hashes[BLOCK];
        size_t length = MIN(count - first, BLOCK);
        hash_ids(ids + first, length, hashes);
        TRY(read_block(reader, hashes, length, first));
        for (size_t i = 0; i < length; i++)
            if (!reader->found[i]) export_row(reader, first + i, NULL);
    }
    return STATUS_OK;
}

ebb_status ebb_read(ebb_store *store, const char *table, const uint64_t *ids, size_t count,
                    const ebb_rows *rows)
{
    API_TRY(api_enter(store, "read", ACCESS_EXCLUSIVE));
    row_reader reader = {0};
    status result = begin_reading(&reader, store, table, rows);
    if (result == STATUS_OK) result = read_ids(&reader, ids, count);
    buffer_free(&reader.record);
    return api_leave(store, result);
}

/* ---- items: lists the hashes that any tier may hold, a window at a time, and reads those ---- */

typedef struct hash_window {
    uint64_t first, last;
    buffer items, scanned;
    size_t count;
} hash_window;

static status list_memory(hash_window *window, const row_set *set)
{
    size_t found;
    TRY(index_scan(&set->index, row_set_meta(set), window->first * set->index.hash_scale,
                   window->last * set->index.hash_scale, &window->scanned, &found));
    TRY(buffer_extend(&window->items, (window->count + found) * sizeof(sort_item)));
    memcpy((sort_item *)window->items.data + window->count, window->scanned.data,
           found * sizeof(sort_item));
    window->count += found;
    return STATUS_OK;
}

/* Lists, sorted, all hashes from window->first to a window->last that it picks for about `wanted`.
 */
static status list_window(const row_reader *reader, hash_window *window, size_t wanted)
{
    const ebb_store *store = reader->store;
    uint32_t ranks = store->comm.ranks;
    /* Within one rank's range of hashes, the index's positions are in the same order. */
    uint64_t end = owner_range(hash_owner(window->first, ranks), ranks).last;
    uint64_t in_memory = store->readonly ? 0 : table_rows(reader->table);
    uint64_t span = UINT64_MAX / (store->routed ? ranks : 1) / (in_memory / wanted + 1);
    window->last = window->first + MIN(span, end - window->first);
    window->count = 0;
    TRY(tier_list(store->shard.cold, reader->table->number, window->first, &window->last, wanted,
                  &window->items, &window->count));
    for (int set = 0; set < SETS && in_memory; set++)
        TRY(list_memory(window, &reader->table->sets[set]));

    TRY(buffer_extend(&window->items, 2 * window->count * sizeof(sort_item)));
    sort_item *items = window->items.data;
    size_t kept = 0;
    for (size_t i = 0; i < window->count; i++)
        if (items[i].key >= window->first && items[i].key <= window->last &&
            store_owns(store, items[i].key))
            items[kept++] = items[i];
    sort_items(items, kept);
    window->count = drop_repeated_keys(items, kept);
    return STATUS_OK;
}

/* A listed row may have been deleted or have expired. That is rare, so a block that has one is
 * simply read again without it. */
static status read_listed(row_reader *reader, const sort_item *listed, size_t length, uint64_t *ids,
                          size_t *count)
{
    uint64_t *block = ids + *count;
    for (size_t i = 0; i < length; i++) block[i] = id_of_hash(listed[i].key);
    for (size_t tried = 0; tried != length;) {
        uint64_t hashes[BLOCK];
        hash_ids(block, length, hashes);
        TRY(read_block(reader, hashes, length, *count));
        tried = length;
        length = 0;
        for (size_t i = 0; i < tried; i++)
            if (reader->found[i]) block[length++] = block[i];
    }
    *count += length;
    return STATUS_OK;
}

static status read_items(row_reader *reader, hash_window *window, ebb_cursor *cursor,
                         size_t capacity, uint64_t *ids, size_t *count)
{
    while (!cursor->done && *count < capacity) {
        window->first = cursor->position;
        TRY(list_window(reader, window, MIN(capacity - *count, MIB)));
        const sort_item *listed = window->items.data;
        size_t taken = MIN(window->count, capacity - *count);
        for (size_t at = 0; at < taken; at += BLOCK)
            TRY(read_listed(reader, listed + at, MIN(taken - at, BLOCK), ids, count));
        uint64_t reached = taken < window->count ? listed[taken - 1].key : window->last;
        *cursor = (ebb_cursor){reached + 1, reached == UINT64_MAX};
    }
    return STATUS_OK;
}

ebb_status ebb_items(ebb_store *store, const char *table, ebb_cursor *cursor, size_t capacity,
                     uint64_t *ids, const ebb_rows *rows, size_t *count)
{
    API_TRY(require(cursor, "cursor"));
    API_TRY(require(ids, "ids"));
    API_TRY(require(count, "count"));
    if (!capacity) return (ebb_status)FAIL(STATUS_INVALID_ARGUMENT, "capacity is 0");
    API_TRY(api_enter(store, "items", ACCESS_EXCLUSIVE));
    row_reader reader = {0};
    hash_window window = {0};
    ebb_cursor moved = *cursor;
    *count = 0;
    status result = begin_reading(&reader, store, table, rows);
    if (result == STATUS_OK) result = read_items(&reader, &window, &moved, capacity, ids, count);
    if (result == STATUS_OK) *cursor = moved;
    buffer_free(&reader.record);
    buffer_free(&window.items);
    buffer_free(&window.scanned);
    return api_leave(store, result);
}
