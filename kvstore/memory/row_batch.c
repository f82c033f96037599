/* The shard's calls on a batch of rows, from find to mark written. */
#include "kvstore/base/budget.h"
#include "kvstore/memory/capture.h"
#include "kvstore/memory/fill.h"
#include "kvstore/memory/probation.h"
#include "kvstore/memory/uses.h"

enum { AHEAD = 16, BURST = 512, STAGGERED_BATCHES = 16 };

#define NO_RECORD UINT32_MAX

/* A hash that has no vector in memory. Misses are listed in the order of their places. */
typedef struct batch_miss {
    uint32_t place;  /* among the batch's hashes */
    uint32_t record; /* among the fetched records, or NO_RECORD */
    bool unadmitted; /* the row is in memory, without a vector */
    bool has_vector; /* this and the address are the fetched record's */
    uint64_t address;
} batch_miss;

static row_table *table_of(const row_batch *batch)
{
    return &batch->shard->tables[batch->table];
}

void row_batch_free(row_batch *batch)
{
    shard_unpin(batch);
    buffer_free(&batch->slot_memory);
    buffer_free(&batch->misses);
    buffer_free(&batch->miss_hashes);
    buffer_free(&batch->miss_slots);
    buffer_free(&batch->records);
}

size_t row_batch_bytes(const row_batch *batch)
{
    return batch->slot_memory.capacity + batch->misses.capacity + batch->miss_hashes.capacity +
           batch->miss_slots.capacity + batch->records.capacity;
}

row_view shard_view(const row_shard *shard, uint32_t table)
{
    return row_set_view(&shard->tables[table].sets[SET_ADMITTED]);
}

/* ---- Finding and fetching ---- */

bool shard_find_all(row_shard *shard, uint32_t table, const uint64_t *hashes, size_t count,
                    uint32_t *slots)
{
    row_table *rows = &shard->tables[table];
    size_t absent = row_set_find(&rows->sets[SET_ADMITTED], hashes, count, slots);
    if (absent && (rows->sets[SET_UNADMITTED].count || shard_uses_disk(shard))) return false;
    if (shard_is_cache(shard)) fill_touch(shard, table, slots, count);
    counter_add(&rows->counters.memory_hits, count - absent);
    if (absent) counter_add(&rows->counters.unknown, absent);
    if (absent) counter_add(&rows->counters.zero_reads, absent);
    return true;
}

void shard_expect_hashes(const row_shard *shard, uint32_t table, const uint64_t *hashes,
                         size_t count)
{
    index_prefetch(&shard->tables[table].sets[SET_ADMITTED].index, hashes, count);
}

void shard_expect_slots(const row_shard *shard, uint32_t table, const uint32_t *slots, size_t count)
{
    for (size_t i = 0; i < count; i++)
        row_set_prefetch_weights(&shard->tables[table].sets[SET_ADMITTED], slots[i]);
}

size_t shard_fetch_limit(const row_shard *shard, uint32_t table)
{
    /* For a narrow row, the lists of the call and of the read take more than the record. */
    size_t record_bytes = record_size(table_shape(&shard->tables[table]), true);
    return shard->buffer_bytes / 2 / (record_bytes + 2 * CALL_BYTES_PER_ID);
}

size_t shard_fetch_bytes(const row_shard *shard, uint32_t table, size_t count)
{
    if (!count || !shard_uses_disk(shard)) return 0;
    /* A reader does not count its rows. */
    if (!shard_is_cache(shard)) count = MIN(count, shard_disk_rows(shard, table).only_on_disk);
    return count * (record_size(table_shape(&shard->tables[table]), true) + 2 * sizeof(sort_item));
}

static status list_misses(row_batch *batch, const row_set *unadmitted)
{
    /* One spare entry, as the loop writes before it knows. A commit needs two lists of slots. */
    TRY(buffer_reserve(&batch->misses, (batch->miss_count + 1) * sizeof(batch_miss)));
    TRY(buffer_reserve(&batch->miss_hashes, (batch->miss_count + 1) * sizeof(uint64_t)));
    TRY(buffer_reserve(&batch->miss_slots, 2 * batch->miss_count * sizeof(uint32_t)));
    batch_miss *misses = batch->misses.data;
    uint64_t *hashes = batch->miss_hashes.data;
    for (size_t i = 0, listed = 0; i < batch->count; i++) {
        misses[listed] =
            (batch_miss){.place = (uint32_t)i, .record = NO_RECORD, .unadmitted = false};
        hashes[listed] = batch->hashes[i];
        listed += batch->slots[i] == NO_SLOT;
    }
    if (!unadmitted || !unadmitted->count) return STATUS_OK;
    uint32_t *slots = batch->miss_slots.data;
    batch->unadmitted_count =
        batch->miss_count - row_set_find(unadmitted, hashes, batch->miss_count, slots);
    for (size_t i = 0; i < batch->miss_count; i++) misses[i].unadmitted = slots[i] != NO_SLOT;
    return STATUS_OK;
}

/* Starts a batch in which every hash is a miss. */
static status start_batch(row_shard *shard, uint32_t table, const uint64_t *hashes, size_t count,
                          row_batch *batch)
{
    ASSERT(!batch->pinned && table < shard->table_count);
    TRY(buffer_reserve(&batch->slot_memory, count * (sizeof(uint32_t) + sizeof(bool))));
    batch->shard = shard;
    batch->table = table;
    batch->hashes = hashes;
    batch->slots = batch->slot_memory.data;
    batch->was_hit = (bool *)(batch->slots + count);
    batch->count = batch->miss_count = count;
    batch->unadmitted_count = batch->fetched = 0;
    batch->moves = shard->tables[table].sets[SET_ADMITTED].moves;
    return STATUS_OK;
}

status shard_find(row_shard *shard, uint32_t table, const uint64_t *hashes, size_t count,
                  row_batch *batch)
{
    TRY(start_batch(shard, table, hashes, count, batch));
    const row_set *sets = shard->tables[table].sets;
    batch->miss_count = row_set_find(&sets[SET_ADMITTED], hashes, count, batch->slots);
    return batch->miss_count ? list_misses(batch, &sets[SET_UNADMITTED]) : STATUS_OK;
}

static row_record *record_of(const row_batch *batch, const batch_miss *miss)
{
    if (miss->record == NO_RECORD) return NULL;
    size_t stride = record_size(table_shape(table_of(batch)), true);
    return (row_record *)((char *)batch->records.data + miss->record * stride);
}

static status keep_record(void *context, uint64_t miss_index, const row_record *record,
                          uint64_t address)
{
    row_batch *batch = context;
    batch_miss *miss = (batch_miss *)batch->misses.data + miss_index;
    /* A row in memory is newer than its copy on disk. */
    if (miss->unadmitted || miss->record != NO_RECORD) return STATUS_OK;
    const row_shape *shape = table_shape(table_of(batch));
    size_t stride = record_size(shape, true), bytes = (batch->fetched + 1) * stride;
    /* A large buffer grows once, since a copy would take its memory twice. */
    if (bytes > MAX(batch->records.capacity, LEAST_PIECE_BYTES)) bytes = batch->miss_count * stride;
    TRY(buffer_extend(&batch->records, bytes));
    miss->record = (uint32_t)batch->fetched++;
    miss->has_vector = record_weights(record);
    miss->address = address;
    memcpy(record_of(batch, miss), record, record_size(shape, record_weights(record)));
    return STATUS_OK;
}

static status read_misses(row_batch *batch)
{
    if (batch->miss_count == batch->unadmitted_count) return STATUS_OK;
    return shard_read_disk(batch->shard, batch->table, batch->miss_hashes.data, batch->miss_count,
                           keep_record, batch);
}

status shard_fetch(row_batch *batch)
{
    TRY(read_misses(batch));
    if (!shard_is_cache(batch->shard)) return STATUS_OK;
    fill_touch(batch->shard, batch->table, batch->slots, batch->count);
    const batch_miss *misses = batch->misses.data;
    for (size_t i = 0; i < batch->miss_count; i++)
        if (misses[i].record != NO_RECORD)
            fill_offer(batch->shard, batch->table, batch->hashes[misses[i].place],
                       record_of(batch, &misses[i]), misses[i].address);
    return STATUS_OK;
}

status shard_fetch_early(row_batch *batch)
{
    if (batch->miss_count == batch->unadmitted_count) return STATUS_OK;
    return tier_fetch_early(batch->shard->tier, table_of(batch)->number, batch->miss_hashes.data,
                            batch->miss_count, keep_record, batch);
}

status shard_fetch_newest(row_shard *shard, uint32_t table, const uint64_t *hashes, size_t count,
                          bool to_change, row_batch *batch)
{
    if (shard_is_cache(shard)) {
        /* A cached row's last use is the cache's own, so only the disk has the row as stored. */
        TRY(start_batch(shard, table, hashes, count, batch));
        for (size_t i = 0; i < count; i++) batch->slots[i] = NO_SLOT;
        TRY(list_misses(batch, NULL));
    } else {
        TRY(shard_take_back(shard, table, hashes, count, !to_change));
        TRY(shard_find(shard, table, hashes, count, batch));
    }
    return read_misses(batch);
}

void shard_count(const row_batch *batch, bool inserting)
{
    table_counters *counters = &table_of(batch)->counters;
    counter_add(&counters->memory_hits, batch->count - batch->miss_count + batch->unadmitted_count);
    counter_add(&counters->disk_reads, batch->fetched);
    counter_add(inserting ? &counters->inserts : &counters->unknown,
                batch->miss_count - batch->unadmitted_count - batch->fetched);
}

void shard_count_occurrences(const row_batch *batch, const uint32_t *occurrences, size_t total)
{
    const batch_miss *misses = batch->misses.data;
    uint64_t fetched = 0, unknown = 0;
    for (size_t i = 0; i < batch->miss_count; i++)
        if (!misses[i].unadmitted)
            *(misses[i].record == NO_RECORD ? &unknown : &fetched) += occurrences[misses[i].place];
    table_counters *counters = &table_of(batch)->counters;
    counter_add(&counters->memory_hits, total - fetched - unknown);
    counter_add(&counters->disk_reads, fetched);
    counter_add(&counters->unknown, unknown);
}

/* ---- Pinning and reserving ---- */

void shard_pin(row_batch *batch)
{
    row_table *table = table_of(batch);
    ASSERT(!batch->pinned && !table->sweeping);
    batch->pinned = true;
    batch->next_pinned = table->pinned;
    table->pinned = batch;
}

void shard_unpin(row_batch *batch)
{
    if (!batch->pinned) return;
    ASSERT(!table_of(batch)->sweeping);
    if (table_of(batch)->deferred.batch == batch) uses_apply(table_of(batch));
    row_batch **link = &table_of(batch)->pinned;
    while (*link != batch) link = &(*link)->next_pinned;
    *link = batch->next_pinned;
    batch->pinned = false;
}

static size_t rows_to_add(const row_batch *batch, int set, bool overrides_admission)
{
    const row_table *table = table_of(batch);
    if (set == SET_UNADMITTED)
        return overrides_admission || table->admit_after > 1 ? batch->miss_count : 0;
    /* Tables that grow alike would all map a new huge page in the same step. So each reserves a
     * different number of batches ahead. */
    size_t ahead = batch->miss_count * (batch->table % STAGGERED_BATCHES);
    return batch->miss_count + MIN(ahead, table->sets[set].count / 128);
}

size_t shard_growth(const row_batch *batch, bool overrides_admission)
{
    const row_table *table = table_of(batch);
    size_t bytes = table->has_probation ? probation_growth(table, batch->fetched) : 0;
    for (int set = 0; set < SETS && batch->miss_count; set++)
        bytes += row_set_growth(&table->sets[set], rows_to_add(batch, set, overrides_admission));
    return bytes;
}

status shard_reserve(const row_batch *batch, bool overrides_admission)
{
    for (int set = 0; set < SETS && batch->miss_count; set++)
        TRY(row_set_reserve(&table_of(batch)->sets[set],
                            rows_to_add(batch, set, overrides_admission)));
    return STATUS_OK;
}

/* ---- Committing ---- */

/* Writes and lookups say nothing of which rows training will use again. */
static bool has_probation(const row_batch *batch, const row_uses *uses)
{
    return table_of(batch)->has_probation && (uses->is_early || (uses->counts && !uses->no_touch));
}

static size_t fetched_vectors(const row_batch *batch)
{
    const batch_miss *misses = batch->misses.data;
    size_t count = 0;
    for (size_t i = 0; i < batch->miss_count; i++)
        count += misses[i].record != NO_RECORD && misses[i].has_vector;
    return count;
}

/* Fetched rows that are now dirty in memory, and so need no copy on disk. */
typedef struct dead_copies {
    uint64_t hashes[PIECE_ROWS], addresses[PIECE_ROWS];
    size_t count;
} dead_copies;

static void release_copies(const row_batch *batch, dead_copies *dead)
{
    tier_release(batch->shard->tier, table_of(batch)->number, dead->hashes, dead->addresses,
                 dead->count);
    dead->count = 0;
}

/* Returns whether the row got a new vector. `slot` is the row's among the unadmitted, if any. */
static bool commit_miss(row_batch *batch, const row_uses *uses, const batch_miss *miss,
                        uint32_t slot, dead_copies *dead)
{
    row_table *table = table_of(batch);
    const row_record *record = record_of(batch, miss);
    row_usage usage = {0};
    if (record) usage = record->usage;
    if (slot != NO_SLOT) usage = row_set_meta(&table->sets[SET_UNADMITTED])[slot].usage;
    add_use(&usage, &table->decay, uses, miss->place);

    bool had_vector = record && record_weights(record);
    if (uses->no_touch && !(uses->is_early ? record != NULL : had_vector)) return false;
    bool admitted = had_vector ||
                    (uses->admitted ? uses->admitted[miss->place]
                                    : !uses->no_touch && usage.count >= (float)table->admit_after);
    row_set *set = &table->sets[admitted ? SET_ADMITTED : SET_UNADMITTED];
    if (had_vector && has_probation(batch, uses))
        slot = probation_add(table, batch->hashes[miss->place], &record->usage,
                             uses->now.step + uses->is_early);
    else if (admitted || slot == NO_SLOT)
        slot = table_add(table, set, batch->hashes[miss->place]);
    if (had_vector) row_set_load(set, slot, record);
    row_set_meta(set)[slot].usage = usage;
    row_set_meta(set)[slot].dirty = true;
    if (admitted) batch->slots[miss->place] = slot;
    if (record) {
        dead->hashes[dead->count] = batch->hashes[miss->place];
        dead->addresses[dead->count++] = miss->address;
        if (dead->count == PIECE_ROWS) release_copies(batch, dead);
    }
    return admitted && !had_vector;
}

static new_rows commit_misses(row_batch *batch, const row_uses *uses)
{
    row_set *sets = table_of(batch)->sets;
    const batch_miss *misses = batch->misses.data;
    uint64_t *hashes = batch->miss_hashes.data;
    uint32_t *old_slots = batch->miss_slots.data, *new_slots = old_slots + batch->miss_count;
    /* Found anew, as making room may have moved them. */
    if (batch->unadmitted_count)
        row_set_find(&sets[SET_UNADMITTED], hashes, batch->miss_count, old_slots);

    if (has_probation(batch, uses))
        probation_make_way(batch, fetched_vectors(batch), uses->now.step);
    size_t created = 0, promoted = 0,
           record_bytes = record_size(table_shape(table_of(batch)), true);
    dead_copies dead = {0};
    for (size_t i = 0; i < batch->miss_count; i++) {
        if (i % BURST == 0)
            index_prefetch(&sets[SET_ADMITTED].index, hashes + i,
                           MIN(batch->miss_count - i, BURST));
        if (i + AHEAD < batch->miss_count && misses[i + AHEAD].record != NO_RECORD)
            prefetch_bytes(record_of(batch, &misses[i + AHEAD]), record_bytes);
        uint32_t old_slot = misses[i].unadmitted ? old_slots[i] : NO_SLOT;
        ASSERT(!misses[i].unadmitted || old_slot != NO_SLOT);
        if (!commit_miss(batch, uses, &misses[i], old_slot, &dead)) continue;
        if (old_slot != NO_SLOT) old_slots[promoted++] = old_slot;
        new_slots[created] = batch->slots[misses[i].place];
        hashes[created++] = hashes[i];
    }
    release_copies(batch, &dead);
    row_set_remove(&sets[SET_UNADMITTED], old_slots, promoted);
    batch->miss_count = batch->fetched = batch->unadmitted_count = 0;
    return (new_rows){new_slots, hashes, created};
}

/* The batch that rows came in early for has found them in memory, but they count as read. */
static void discount_early_rows(const row_batch *batch, moment now)
{
    row_table *table = table_of(batch);
    if (!table->early_rows || now.step - table->early_step > 1) return;
    uint64_t early =
        MIN(table->early_rows, batch->count - batch->miss_count + batch->unadmitted_count);
    table->early_rows -= early;
    counter_add(&table->counters.memory_hits, -early);
}

new_rows shard_commit(row_batch *batch, const row_uses *uses)
{
    row_table *table = table_of(batch);
    ASSERT(batch->pinned && !shard_is_cache(batch->shard));
    table_refresh_slots(table, batch);
    if (batch->shard->capture) capture_batch(batch);
    if (uses->counts) discount_early_rows(batch, uses->now);
    uses_apply(table);
    if (has_probation(batch, uses) && !uses->is_early) probation_observe(batch, uses->now.step);
    uses_commit(table, batch, uses);
    batch->saves = table->saves;
    return batch->miss_count ? commit_misses(batch, uses) : (new_rows){0};
}

void shard_commit_early(row_batch *batch, moment now)
{
    counter_add(&table_of(batch)->counters.disk_reads, batch->fetched);
    table_of(batch)->early_rows = batch->fetched;
    shard_pin(batch);
    shard_commit(batch, &(row_uses){.now = now, .no_touch = true, .is_early = true});
    shard_unpin(batch);
}

void shard_mark_written(row_batch *batch)
{
    row_table *table = table_of(batch);
    row_meta *meta = row_set_meta(&table->sets[SET_ADMITTED]);
    ASSERT(batch->pinned);
    table_refresh_slots(table, batch);
    /* The commit made the rows dirty, and only a checkpoint since can have made them clean. */
    for (size_t i = 0; batch->saves != table->saves && i < batch->count; i++)
        if (batch->slots[i] != NO_SLOT) meta[batch->slots[i]].dirty = true;
    batch->saves = table->saves;
    for (size_t i = 0; i < batch->count; i++)
        ASSERT(batch->slots[i] == NO_SLOT ||
               ((meta[batch->slots[i]].dirty || table->deferred.batch == batch) &&
                meta[batch->slots[i]].hash == batch->hashes[i]));
}

/* ---- Single rows ---- */

static row_record *fetched_at(const row_batch *batch, size_t place)
{
    if (!batch->fetched || batch->slots[place] != NO_SLOT) return NULL;
    const batch_miss *miss = batch->misses.data;
    for (size_t left = batch->miss_count; left > 1; left -= left / 2)
        if (miss[left / 2].place <= place) miss += left / 2;
    ASSERT(miss->place == place);
    return record_of(batch, miss);
}

/* Gives the set that would hold the row, and its slot there or NO_SLOT. */
static const row_set *set_at(const row_batch *batch, size_t place, uint32_t *slot)
{
    const row_set *sets = table_of(batch)->sets;
    *slot = batch->slots[place];
    if (*slot != NO_SLOT || !sets[SET_UNADMITTED].count) return &sets[SET_ADMITTED];
    row_set_find(&sets[SET_UNADMITTED], &batch->hashes[place], 1, slot);
    return &sets[SET_UNADMITTED];
}

bool shard_get(const row_batch *batch, size_t place, row_contents *row)
{
    const row_table *table = table_of(batch);
    if (place + AHEAD < batch->count)
        row_set_prefetch(&table->sets[SET_ADMITTED], batch->slots[place + AHEAD]);
    const row_record *record = fetched_at(batch, place);
    if (record) {
        char *weights = (char *)record_weights(record);
        float *state = weights ? (float *)(weights + shape_weight_bytes(table_shape(table))) : NULL;
        *row = (row_contents){record->usage, record->rowwise, weights, state};
        return true;
    }
    uint32_t slot;
    const row_set *set = set_at(batch, place, &slot);
    *row = (row_contents){0};
    if (slot == NO_SLOT) return false;
    const row_meta *meta = &row_set_meta(set)[slot];
    *row = (row_contents){meta->usage, meta->rowwise, row_set_weights(set, slot),
                          row_set_state(set, slot)};
    return true;
}

void shard_put(row_batch *batch, size_t place, const row_contents *row)
{
    uint32_t slot;
    const row_set *set = set_at(batch, place, &slot);
    row_meta *meta = &row_set_meta(set)[slot];
    ASSERT(batch->pinned && slot != NO_SLOT && meta->dirty);
    meta->usage = row->usage;
    meta->rowwise = row->rowwise;
}
