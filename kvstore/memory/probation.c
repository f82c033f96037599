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
    size_t owed; /* under an upper cache: the arrivals for which no row has left yet */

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

static bool was_used_again(const row_meta *row, const arrival *came)
{
    return row->usage.last.step > came->step;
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
            was_used_again(&meta[slot], &oldest[i]))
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
static size_t rows_due(const row_table *table, size_t arrivals, uint32_t step, size_t most)
{
    const probation *self = table->probation;
    size_t length = queue_length(self), room = table->sets[SET_ADMITTED].count / PROBATION_DIVISOR;
    size_t over = length + arrivals - MIN(room, length + arrivals);
    size_t count = MIN(MIN(over, length), most);
    const arrival *oldest = (const arrival *)self->queue.data + self->first;
    while (count && oldest[count - 1].step >= step) count--;
    return count;
}

static bool open_for(row_shard *shard, row_table *table, size_t arrivals)
{
    probation *self = table->probation;
    ASSERT(!self->vacated_count);
    bool is_open = self->trial.probation_wins &&
                   reserve(self, arrivals, table->sets[SET_ADMITTED].count) == STATUS_OK;
    count_bytes(shard, self,
                sizeof *self + self->queue.capacity + self->pins.capacity + self->vacated.capacity);
    return is_open;
}

/* Spills up to `wanted` rows, and lists their slots in `vacated`. It looks at no row from `end` on.
 * `arrivals` are about to join the queue. */
static void vacate(row_shard *shard, uint32_t t, size_t wanted, size_t arrivals, size_t end,
                   uint32_t step)
{
    row_table *table = &shard->tables[t];
    probation *self = table->probation;
    size_t block = MIN(rows_per_write(shard, record_size(table_shape(table), true)), BLOCK);
    mark_pins(table, self->pins.data, true);
    for (;;) {
        size_t most = MIN(MIN(block, wanted - self->vacated_count), end - self->first);
        size_t count = rows_due(table, arrivals, step, most);
        if (!count || dismiss(shard, t, count) != STATUS_OK) break;
    }
    mark_pins(table, self->pins.data, false);
    for (size_t i = 0; i < self->vacated_count; i++)
        ((uint64_t *)self->pins.data)[((uint32_t *)self->vacated.data)[i] / 64] = 0;
}

void probation_make_way(const row_batch *batch, size_t arrivals, uint32_t step)
{
    row_shard *shard = batch->shard;
    probation *self = shard->tables[batch->table].probation;
    if (!self) return;
    self->is_open = open_for(shard, &shard->tables[batch->table], arrivals);
    if (!self->is_open) return;
    self->rival = miniatures_weakest(&self->trial, step);
    if (shard->upper)
        self->owed += arrivals;
    else
        vacate(shard, batch->table, arrivals, arrivals, self->end, step);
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

/* ---- Under an upper cache ---- */

uint32_t shard_sampled_below(const row_shard *shard, uint32_t table)
{
    const row_table *rows = &shard->tables[table];
    return rows->has_probation && rows->probation ? rows->probation->trial.sampled_below : 0;
}

void shard_observe_hit(row_shard *shard, uint32_t table, uint64_t hash, const row_usage *before,
                       uint32_t step)
{
    probation *self = shard->tables[table].probation;
    if (self && miniatures_sample(&self->trial, hash))
        miniatures_play(&self->trial, hash, before, step);
}

/* Brings the oldest rows up to date, and takes those that were not used again out of the upper
 * cache. `hashes` has room for twice as many. */
static status take_back_oldest(row_shard *shard, uint32_t t, size_t count, uint64_t *hashes)
{
    const row_table *table = &shard->tables[t];
    const row_set *set = &table->sets[SET_ADMITTED];
    const arrival *oldest = (const arrival *)table->probation->queue.data + table->probation->first;
    uint32_t *slots = (uint32_t *)(hashes + count);
    for (size_t i = 0; i < count; i++) hashes[i] = oldest[i].hash;
    TRY(shard_take_back(shard, t, hashes, count, true));
    row_set_find(set, hashes, count, slots);
    size_t unused = 0;
    for (size_t i = 0; i < count; i++)
        if (slots[i] != NO_SLOT && !was_used_again(&row_set_meta(set)[slots[i]], &oldest[i]))
            hashes[unused++] = hashes[i];
    return shard_take_back(shard, t, hashes, unused, false);
}

status shard_end_probations(row_shard *shard, uint32_t t, uint32_t step)
{
    row_table *table = &shard->tables[t];
    probation *self = table->probation;
    if (!self) return STATUS_OK;
    size_t owed = self->owed;
    self->owed = 0;
    if (!owed || !table->has_probation || !open_for(shard, table, owed)) return STATUS_OK;
    size_t count = rows_due(table, 0, step, SIZE_MAX);
    uint64_t *hashes;
    TRY(ALLOC(hashes, 2 * count));
    status result = take_back_oldest(shard, t, count, hashes);
    free(hashes);
    TRY(result);
    vacate(shard, t, owed, 0, self->first + count, step);
    row_set_remove(&table->sets[SET_ADMITTED], self->vacated.data, self->vacated_count);
    self->vacated_count = 0;
    return STATUS_OK;
}
