#include "kvstore/memory/capture.h"

#include "kvstore/base/bitmap.h"
#include "kvstore/base/clock.h"

#include <stdatomic.h>
#include <stdlib.h>

enum { AHEAD = 8, MOST_ROWS = 1024 };

typedef struct set_capture {
    uint64_t *settled;  /* a bit for each slot up to last_slot */
    uint32_t last_slot; /* when the view was opened */
} set_capture;

struct row_capture {
    const checkpoint_view *view;
    bool takes_clean_rows;     /* since a copy on disk may be damaged */
    set_capture (*sets)[SETS]; /* by table */
    uint32_t table, set, slot; /* where the scan goes on */
    atomic_bool has_failed;
    failure failed; /* written by whoever sets has_failed */
};

/* ---- Copying rows ---- */

/* Rows of one set on their way to the disk tier. */
typedef struct piece {
    row_shard *shard;
    const row_table *table;
    const row_set *set;
    const set_capture *state;
    size_t record_bytes, capacity, count;
    uint32_t slots[MOST_ROWS];
} piece;

static void piece_start(piece *rows, row_shard *shard, uint32_t table, uint32_t set)
{
    rows->shard = shard;
    rows->table = &shard->tables[table];
    rows->set = &rows->table->sets[set];
    rows->state = &shard->capture->sets[table][set];
    rows->record_bytes = record_size(&rows->set->shape, true);
    rows->capacity = MIN(rows_per_write(shard, rows->record_bytes), MOST_ROWS);
    rows->count = 0;
}

static void save_row(void *context, size_t index, row_record *record)
{
    const piece *rows = context;
    const row_set *set = rows->set;
    if (index + AHEAD < rows->count) row_set_prefetch(set, rows->slots[index + AHEAD]);
    row_set_save(set, rows->slots[index], record);
    /* A pin may have saved the row from the round under way, whose rule will hide this copy. */
    row_set_meta(set)[rows->slots[index]].dirty = row_has_expired(
        &rows->table->pending_rule, &set->shape, &record->usage, record_weights(record));
}

static status write_rows(piece *rows)
{
    row_change changes[MOST_ROWS];
    for (size_t i = 0; i < rows->count; i++)
        changes[i] = (row_change){row_set_meta(rows->set)[rows->slots[i]].hash,
                                  (uint32_t)rows->record_bytes, CHANGE_CAPTURE};
    return tier_write(rows->shard->tier, rows->table->number, changes, rows->count, save_row, rows);
}

static void piece_end(piece *rows)
{
    row_capture *capture = rows->shard->capture;
    size_t dirty = 0;
    for (size_t i = 0; i < rows->count; i++)
        if (capture->takes_clean_rows || row_set_meta(rows->set)[rows->slots[i]].dirty)
            rows->slots[dirty++] = rows->slots[i];
    rows->count = dirty;
    status result = dirty && !capture->has_failed ? write_rows(rows) : STATUS_OK;
    rows->count = 0;
    if (result != STATUS_OK && !atomic_exchange(&capture->has_failed, true))
        failure_capture(&capture->failed, result);
}

static inline void piece_add(piece *rows, uint32_t slot)
{
    if (slot > rows->state->last_slot || bit_at(rows->state->settled, slot)) return;
    bit_flip(rows->state->settled, slot);
    prefetch_line(&row_set_meta(rows->set)[slot]);
    rows->slots[rows->count++] = slot;
    if (rows->count == rows->capacity) piece_end(rows);
}

/* ---- Before a change ---- */

void capture_slots(row_shard *shard, uint32_t table, const uint32_t *slots, size_t count)
{
    piece rows;
    piece_start(&rows, shard, table, SET_ADMITTED);
    for (size_t i = 0; i < count; i++) piece_add(&rows, slots[i]);
    piece_end(&rows);
}

static void capture_leaving_set(row_shard *shard, uint32_t table, uint32_t set,
                                const uint64_t *hashes, size_t count)
{
    piece rows;
    piece_start(&rows, shard, table, set);
    uint32_t leaving = 0;
    for (size_t first = 0; rows.set->count && first < count; first += MOST_ROWS) {
        uint32_t slots[MOST_ROWS];
        size_t length = MIN(count - first, MOST_ROWS);
        leaving += (uint32_t)(length - row_set_find(rows.set, hashes + first, length, slots));
        for (size_t i = 0; i < length; i++) piece_add(&rows, slots[i]);
    }
    for (uint32_t i = 0; i < leaving; i++) piece_add(&rows, rows.set->count - i);
    piece_end(&rows);
}

void capture_leaving(row_shard *shard, uint32_t table, const uint64_t *hashes, size_t count)
{
    for (uint32_t set = 0; set < SETS; set++) capture_leaving_set(shard, table, set, hashes, count);
}

void capture_batch(const row_batch *batch)
{
    capture_slots(batch->shard, batch->table, batch->slots, batch->count);
    /* Any of them may be admitted, and so leave its set. */
    if (batch->unadmitted_count)
        capture_leaving_set(batch->shard, batch->table, SET_UNADMITTED, batch->hashes,
                            batch->count);
}

/* ---- The scan ---- */

void capture_end(row_shard *shard)
{
    row_capture *capture = shard->capture;
    if (!capture) return;
    for (uint32_t t = 0; capture->sets && t < shard->table_count; t++)
        for (int set = 0; set < SETS; set++) free(capture->sets[t][set].settled);
    free(capture->sets);
    free(capture);
    shard->capture = NULL;
}

static status open_view(row_shard *shard, bool will_wait, checkpoint_view **view)
{
    TRY(ALLOC(shard->capture->sets, shard->table_count));
    for (uint32_t t = 0; t < shard->table_count; t++) {
        for (int set = 0; set < SETS; set++) {
            set_capture *state = &shard->capture->sets[t][set];
            state->last_slot = shard->tables[t].sets[set].count;
            TRY(ALLOC(state->settled, state->last_slot / 64 + 1));
            state->settled[0] = UINT64_C(1) << NO_SLOT;
        }
    }
    TRY(view_open(shard->tier, will_wait, view));
    shard->capture->view = *view;
    shard->capture->takes_clean_rows = view_has_damage(*view);
    return STATUS_OK;
}

status capture_begin(row_shard *shard, bool will_wait, checkpoint_view **view)
{
    TRY(shard_flush(shard, NULL, false));
    TRY(ALLOC(shard->capture, 1));
    status result = open_view(shard, will_wait, view);
    if (result != STATUS_OK) capture_end(shard);
    TRY(result);
    /* The rows of open batches are written with no further commit. */
    for (uint32_t t = 0; t < shard->table_count; t++) {
        row_table *table = &shard->tables[t];
        table->saves++;
        for (row_batch *batch = table->pinned; batch; batch = batch->next_pinned) {
            table_refresh_slots(table, batch);
            capture_slots(shard, t, batch->slots, batch->count);
        }
    }
    return STATUS_OK;
}

static void scan_piece(row_shard *shard)
{
    row_capture *capture = shard->capture;
    piece rows;
    piece_start(&rows, shard, capture->table, capture->set);
    uint32_t end = MIN(capture->slot + (uint32_t)rows.capacity, rows.state->last_slot + 1);
    for (; capture->slot < end; capture->slot++) piece_add(&rows, capture->slot);
    piece_end(&rows);
    if (end <= rows.state->last_slot) return;
    capture->slot = 0;
    capture->set = (capture->set + 1) % SETS;
    capture->table += capture->set == 0;
}

static status scan(row_shard *shard, double seconds)
{
    const row_capture *capture = shard->capture;
    double deadline = monotonic_seconds() + seconds;
    while (capture->table < shard->table_count && !capture->has_failed) {
        if (isinf(seconds))
            TRY(tier_bound_memory(shard->tier));
        else if (!view_has_room(capture->view, rows_per_write(shard, 1)))
            break;
        scan_piece(shard);
        if (monotonic_seconds() >= deadline) break;
    }
    return failure_raise(&capture->failed);
}

status capture_advance(row_shard *shard, double seconds)
{
    failure outcome;
    failure_capture(&outcome, scan(shard, seconds));
    if (outcome.code != STATUS_OK || shard->capture->table == shard->table_count)
        capture_end(shard);
    return failure_raise(&outcome);
}
