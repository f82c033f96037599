#include "kvstore/memory/probation.h"

#include "kvstore/base/bitmap.h"
#include "kvstore/memory/capture.h"
#include "kvstore/memory/miniature.h"

#include <stdlib.h>

enum { BLOCK = 256 };

typedef struct arrival {
    uint64_t hash;
    uint32_t step; /* of the use for which it came */
} arrival;

struct probation {
    miniatures trial;
    buffer queue; /* of arrival, oldest first. Its rows may have been used again, or have left */
    size_t first, end;
    buffer pins; /* a bit for each slot, all clear between calls */
    size_t counted_bytes;

    /* Of the commit under way. */
    bool is_open;
    weakest_row rival;
    buffer vacated; /* slots */
    size_t vacated_count;
};

static size_t queue_length(const probation *self)
{
    return self->end - self->first;
}

static void count_bytes(row_shard *shard, probation *self, size_t bytes)
{
    counter_add(&shard->probation_bytes, bytes - self->counted_bytes);
    self->counted_bytes = bytes;
}

void probation_free(row_shard *shard, row_table *table)
{
    probation *self = table->probation;
    if (!self) return;
    count_bytes(shard, self, 0);
    buffer_free(&self->queue);
    buffer_free(&self->pins);
    buffer_free(&self->vacated);
    free(self);
    table->probation = NULL;
}

size_t probation_growth(const row_table *table, size_t fetched)
{
    if (!table->probation) return fetched ? sizeof(probation) : 0;
    size_t leaving = MIN(fetched, queue_length(table->probation));
    return leaving * record_size(table_shape(table), true) + fetched * 2 * sizeof(arrival);
}

void probation_observe(const row_batch *batch, uint32_t step)
{
    row_table *table = &batch->shard->tables[batch->table];
    uint32_t rows = table->sets[SET_ADMITTED].count;
    if (!table->probation) {
        if (!table->counters.disk_reads || rows < MINIATURE_ROWS) return;
        if (ALLOC(table->probation, 1) != STATUS_OK) return;
        count_bytes(batch->shard, table->probation, sizeof(probation));
    }
    miniatures *trial = &table->probation->trial;
    miniatures_scale(trial, MAX(rows, MINIATURE_ROWS));
    for (size_t i = 0; i < batch->count; i++) {
        if (!miniatures_sample(trial, batch->hashes[i])) continue;
        row_contents row;
        bool exists = shard_get(batch, i, &row);
        if (exists ? row.weights != NULL : table->admit_after <= 1)
            miniatures_play(trial, batch->hashes[i], exists ? &row.usage : NULL, step);
    }
}

static status reserve(probation *self, size_t arrivals, uint32_t rows)
{
    if (self->first > queue_length(self)) {
        arrival *queue = self->queue.data;
        memmove(queue, queue + self->first, queue_length(self) * sizeof *queue);
        self->end -= self->first;
        self->first = 0;
    }
    TRY(buffer_extend(&self->queue, (self->end + arrivals) * sizeof(arrival)));
    TRY(buffer_reserve(&self->vacated, arrivals * sizeof(uint32_t)));
    size_t bytes = bitmap_words(rows + 1) * sizeof(uint64_t);
    if (bytes <= self->pins.capacity) return STATUS_OK;
    TRY(buffer_reserve(&self->pins, bytes + bytes / 4));
    memset(self->pins.data, 0, self->pins.capacity);
    return STATUS_OK;
}

static void mark_pins(row_table *table, uint64_t *pins, bool pinned)
{
    for (row_batch *batch = table->pinned; batch; batch = batch->next_pinned) {
        table_refresh_slots(table, batch);
        for (const uint32_t *slot = batch->slots; slot < batch->slots + batch->count; slot++)
            pins[*slot / 64] = pinned ? pins[*slot / 64] | UINT64_C(1) << *slot % 64 : 0;
    }
}

/* Ends the probation of the `count` oldest rows, and spills those that have not been used again. */
static status dismiss(row_shard *shard, uint32_t t, size_t count)
{
    row_table *table = &shard->tables[t];
    probation *self = table->probation;
    const row_set *set = &table->sets[SET_ADMITTED];
    const row_meta *meta = row_set_meta(set);
    const arrival *oldest = (const arrival *)self->queue.data + self->first;
    self->first += count;

    uint64_t hashes[BLOCK];
    uint32_t slots[BLOCK], *vacated = (uint32_t *)self->vacated.data + self->vacated_count;
    for (size_t i = 0; i < count; i++) hashes[i] = oldest[i].hash;
    row_set_find(set, hashes, count, slots);
    for (size_t i = 0; i < count; i++) prefetch_line(&meta[slots[i]]);
    scanned_row victims[BLOCK];
    size_t leaving = 0;
    for (size_t i = 0; i < count; i++) {
        uint32_t slot = slots[i];
        if (slot == NO_SLOT || bit_at(self->pins.data, slot) ||
            meta[slot].usage.last.step > oldest[i].step)
            continue;
        /* A pin may have saved the row from the round under way, whose rule would hide its copy. */
        if (row_has_expired(&table->pending_rule, &set->shape, &meta[slot].usage,
                            row_set_weights(set, slot)))
            continue;
        /* A row may be in the queue twice, and the pin keeps it from leaving twice. */
        bit_flip(self->pins.data, slot);
        vacated[leaving] = slot;
        victims[leaving++] = (scanned_row){hashes[i], KEY_STAYS, .spills = true, .slot = slot};
    }
    row_change changes[BLOCK];
    if (shard->capture) capture_slots(shard, t, vacated, leaving);
    status result = table_write_victims(table, shard->tier, victims, leaving, changes);
    for (size_t i = 0; result != STATUS_OK && i < leaving; i++)
        bit_flip(self->pins.data, vacated[i]);
    if (result == STATUS_OK) self->vacated_count += leaving;
    return result;
}

/* How many of the oldest rows may be dismissed next. The newest have had no chance yet. */
static size_t rows_due(const probation *self, size_t arrivals, uint32_t rows, uint32_t step,
                       size_t most)
{
    size_t length = queue_length(self), room = rows / PROBATION_DIVISOR;
    size_t over = length + arrivals - MIN(room, length + arrivals);
    size_t count = MIN(MIN(over, length), MIN(arrivals - self->vacated_count, most));
    const arrival *oldest = (const arrival *)self->queue.data + self->first;
    while (count && oldest[count - 1].step >= step) count--;
    return count;
}

void probation_make_way(const row_batch *batch, size_t arrivals, uint32_t step)
{
    row_shard *shard = batch->shard;
    row_table *table = &shard->tables[batch->table];
    probation *self = table->probation;
    if (!self) return;
    ASSERT(!self->vacated_count);
    uint32_t rows = table->sets[SET_ADMITTED].count;
    self->is_open = self->trial.probation_wins && reserve(self, arrivals, rows) == STATUS_OK;
    count_bytes(shard, self,
                sizeof *self + self->queue.capacity + self->pins.capacity + self->vacated.capacity);
    if (!self->is_open) return;
    self->rival = miniatures_weakest(&self->trial, step);

    size_t most = MIN(rows_per_write(shard, record_size(table_shape(table), true)), BLOCK);
    mark_pins(table, self->pins.data, true);
    for (size_t count; (count = rows_due(self, arrivals, rows, step, most));)
        if (dismiss(shard, batch->table, count) != STATUS_OK) break;
    mark_pins(table, self->pins.data, false);
    for (size_t i = 0; i < self->vacated_count; i++)
        ((uint64_t *)self->pins.data)[((uint32_t *)self->vacated.data)[i] / 64] = 0;
}

uint32_t probation_add(row_table *table, uint64_t hash, const row_usage *before, uint32_t step)
{
    probation *self = table->probation;
    row_set *set = &table->sets[SET_ADMITTED];
    if (!self || !self->is_open) return table_add(table, set, hash);
    if (!outranks(before, step, self->rival))
        ((arrival *)self->queue.data)[self->end++] = (arrival){hash, step};
    if (!self->vacated_count) return table_add(table, set, hash);
    uint32_t slot = ((uint32_t *)self->vacated.data)[--self->vacated_count];
    row_set_replace(set, slot, hash);
    return slot;
}
