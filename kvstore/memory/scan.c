/* The shard's calls that pin nothing: prefetching, erasing, listing and sweeping. */
#include "kvstore/memory/capture.h"

#include <stdlib.h>

enum { BURST = 128, FIND_BLOCK = 1024 };

/* ---- Prefetching ---- */

status shard_prefetch(row_shard *shard, uint32_t table, const uint64_t *hashes, size_t count)
{
    row_batch batch = {0};
    status result = shard_find(shard, table, hashes, count, &batch);
    uint32_t number = shard->tables[table].number;
    const uint64_t *missed = batch.miss_hashes.data;
    if (result == STATUS_OK)
        result = shard->reader ? reader_prefetch(shard->reader, number, missed, batch.miss_count)
                               : tier_prefetch(shard->tier, number, missed, batch.miss_count);
    row_batch_free(&batch);
    return result;
}

bool shard_list_prefetched(row_shard *shard, uint32_t table, moment now, buffer *hashes,
                           size_t *count)
{
    row_table *rows = &shard->tables[table];
    /* Rows for a later batch would leave again before it comes. */
    if (rows->early_step == now.step) return true;
    bool is_read = tier_list_prefetched(shard->tier, rows->number, hashes, count);
    if (*count) {
        rows->early_step = now.step;
        rows->early_rows = 0;
    }
    return is_read;
}

/* ---- Erasing ---- */

static status count_block(row_shard *shard, uint32_t table, const uint64_t *hashes, size_t count,
                          row_batch *batch, uint64_t *found)
{
    status result = shard_fetch_newest(shard, table, hashes, count, false, batch);
    if (result == STATUS_OK)
        *found += count - batch->miss_count + batch->unadmitted_count + batch->fetched;
    if (result != STATUS_CORRUPT) return result;
    /* Erasing is how a user gets rid of a damaged row. */
    *found += count == 1;
    for (size_t i = 0; count > 1 && i < count; i++)
        TRY(count_block(shard, table, hashes + i, 1, batch, found));
    return STATUS_OK;
}

status shard_count_rows(row_shard *shard, uint32_t table, const uint64_t *hashes, size_t count,
                        uint64_t *found)
{
    row_batch batch = {0};
    status result = STATUS_OK;
    size_t most = CLAMP(shard_fetch_limit(shard, table), 1, FIND_BLOCK);
    for (size_t first = 0; first < count && result == STATUS_OK; first += most)
        result = count_block(shard, table, hashes + first, MIN(count - first, most), &batch, found);
    row_batch_free(&batch);
    return result;
}

static status erase_from_disk(disk_tier *tier, uint32_t number, const uint64_t *hashes,
                              size_t count, bool purge)
{
    row_change *changes;
    if (tier_is_empty(tier)) return STATUS_OK;
    TRY(ALLOC(changes, count));
    for (size_t i = 0; i < count; i++)
        changes[i] = (row_change){hashes[i], .kind = purge ? CHANGE_ERASE : CHANGE_DELETE};
    status result = tier_write(tier, number, changes, count, NULL, NULL);
    free(changes);
    return result;
}

status shard_erase(row_shard *shard, uint32_t table, const uint64_t *hashes, size_t count,
                   bool purge)
{
    row_table *rows = &shard->tables[table];
    uint32_t *slots;
    TRY(shard_take_back(shard, table, hashes, count, false));
    TRY(ALLOC(slots, count));
    if (shard->capture) capture_leaving(shard, table, hashes, count);
    status result = erase_from_disk(shard->tier, rows->number, hashes, count, purge);
    for (int set = 0; set < SETS && result == STATUS_OK; set++) {
        row_set_find(&rows->sets[set], hashes, count, slots);
        size_t found = 0;
        for (size_t i = 0; i < count; i++)
            if (slots[i] != NO_SLOT) slots[found++] = slots[i];
        row_set_remove(&rows->sets[set], slots, found);
    }
    free(slots);
    shard_trim(shard, table, false);
    /* Now, before the same ids can come back as new rows. */
    for (row_batch *batch = rows->pinned; batch; batch = batch->next_pinned)
        table_refresh_slots(rows, batch);
    return result;
}

/* ---- Listing ---- */

void row_scan_free(row_scan *scan)
{
    buffer_free(&scan->memory);
    buffer_free(&scan->scratch);
}

status shard_list(row_shard *shard, uint32_t table, hash_range *range, size_t wanted,
                  row_scan *scan)
{
    const row_table *rows = &shard->tables[table];
    /* Within one rank's range of hashes, the index's positions are in the same order. */
    uint64_t end = owner_range(hash_owner(range->first, shard->ranks), shard->ranks).last;
    uint64_t in_memory = shard_is_cache(shard) ? 0 : table_rows(rows);
    uint64_t span = (shard->owned.last - shard->owned.first) / (in_memory / wanted + 1);
    range->last = range->first + MIN(span, end - range->first);
    size_t count = 0;
    TRY(shard->reader
            ? reader_list(shard->reader, rows->number, range, wanted, &scan->scratch, &count)
            : tier_list(shard->tier, rows->number, range, wanted, &scan->scratch, &count));
    for (const row_set *set = rows->sets; in_memory && set < rows->sets + SETS; set++) {
        size_t found;
        TRY(index_scan(&set->index, row_set_meta(set), range->first * shard->ranks,
                       range->last * shard->ranks, &scan->memory, &found));
        TRY(buffer_extend(&scan->scratch, (count + found) * sizeof(sort_item)));
        memcpy((sort_item *)scan->scratch.data + count, scan->memory.data,
               found * sizeof(sort_item));
        count += found;
    }
    TRY(buffer_extend(&scan->scratch, 2 * count * sizeof(sort_item)));
    TRY(buffer_reserve(&scan->memory, count * sizeof(scanned_row)));
    sort_item *items = scan->scratch.data;
    sort_items(items, count);
    count = drop_repeated_keys(items, count);
    scan->rows = scan->memory.data;
    scan->count = 0;
    for (size_t i = 0; i < count; i++)
        if (items[i].key >= MAX(range->first, shard->owned.first) &&
            items[i].key <= MIN(range->last, shard->owned.last))
            scan->rows[scan->count++] = (scanned_row){.hash = items[i].key};
    return STATUS_OK;
}

/* ---- Sweeping ---- */

static void mark_slots(row_set *set, const uint32_t *slots, size_t count, bool pinned)
{
    row_meta *meta = row_set_meta(set);
    for (size_t i = 0; i < count; i++) {
        if (i + BURST / 4 < count) prefetch_line(&meta[slots[i + BURST / 4]]);
        if (slots[i] == NO_SLOT) continue;
        meta[slots[i]].pinned = pinned;
        /* The round's rule may expire the copy on disk of a row that the pin saves. */
        meta[slots[i]].dirty = true;
    }
}

/* A batch keeps no slots for these. */
static void mark_unadmitted(const row_batch *batch, row_set *set, bool pinned)
{
    for (size_t first = 0; set->count && first < batch->count; first += FIND_BLOCK) {
        uint32_t slots[FIND_BLOCK];
        size_t count = MIN(batch->count - first, FIND_BLOCK);
        row_set_find(set, batch->hashes + first, count, slots);
        mark_slots(set, slots, count, pinned);
    }
}

static void mark_pins(row_table *table, bool pinned)
{
    ASSERT(table->sweeping != pinned);
    table->sweeping = pinned;
    for (row_batch *batch = table->pinned; batch; batch = batch->next_pinned) {
        table_refresh_slots(table, batch);
        mark_slots(&table->sets[SET_ADMITTED], batch->slots, batch->count, pinned);
        mark_unadmitted(batch, &table->sets[SET_UNADMITTED], pinned);
    }
}

void shard_sweep_begin(row_shard *shard, uint32_t table)
{
    mark_pins(&shard->tables[table], true);
}

void shard_sweep_end(row_shard *shard, uint32_t table)
{
    mark_pins(&shard->tables[table], false);
}

uint64_t shard_scan_span(const row_shard *shard, uint32_t table)
{
    const row_table *rows = &shard->tables[table];
    size_t fitting = rows_per_write(shard, record_size(table_shape(rows), true));
    return UINT64_MAX / (table_rows(rows) / MIN(fitting, 4096) + 1);
}

static inline uint64_t key_at(const row_ranking *ranking, const row_set *set, uint32_t slot)
{
    const row_meta *meta = &row_set_meta(set)[slot];
    if (meta->pinned) return KEY_STAYS;
    return ranking_key(ranking, &set->shape, meta->hash, &meta->usage, row_set_weights(set, slot));
}

/* Keeps the items whose rows' keys are low enough, and sorts them by position. */
static size_t select_rows(const row_set *set, row_ranking ranking, uint64_t highest_key,
                          sort_item *items, size_t count)
{
    size_t selected = 0;
    /* In one burst, as in the index. One scan's metadata fits in the CPU's cache. */
    for (size_t i = 0; i < count; i++) prefetch_line(&row_set_meta(set)[items[i].value]);
    for (size_t i = 0; i < count; i++) {
        sort_item item = items[i];
        items[selected] = (sort_item){item.key * set->index.hash_scale, item.value};
        selected += key_at(&ranking, set, (uint32_t)item.value) <= highest_key;
    }
    sort_items(items, selected);
    return selected;
}

status shard_scan(const row_shard *shard, uint32_t table, const row_ranking *ranking,
                  uint64_t first, uint64_t last, uint64_t highest_key, row_scan *scan)
{
    ASSERT(shard->tables[table].sweeping);
    scan->count = 0;
    for (int which = 0; which < SETS; which++) {
        const row_set *set = &shard->tables[table].sets[which];
        size_t count;
        if (!set->count) continue;
        TRY(index_scan(&set->index, row_set_meta(set), first, last, &scan->scratch, &count));
        count = select_rows(set, *ranking, highest_key, scan->scratch.data, count);
        TRY(buffer_extend(&scan->memory, (scan->count + count) * sizeof(scanned_row)));
        scan->rows = scan->memory.data;
        scanned_row row = {.bytes = (uint32_t)row_set_row_bytes(set), .set = (uint8_t)which};
        for (size_t i = 0; i < count; i++) {
            row.slot = (uint32_t)((const sort_item *)scan->scratch.data)[i].value;
            row.hash = row_set_meta(set)[row.slot].hash;
            row.key = key_at(ranking, set, row.slot);
            scan->rows[scan->count++] = row;
        }
    }
    return STATUS_OK;
}

typedef struct leaving_rows {
    const row_table *table;
    const scanned_row *victims;
    size_t count, prefetched;
} leaving_rows;

static void save_victim(void *context, size_t index, row_record *record)
{
    leaving_rows *job = context;
    const scanned_row *rows = job->victims;
    /* In bursts, so that their misses of the TLB overlap. */
    if (index >= job->prefetched) {
        job->prefetched = MIN(index + BURST, job->count);
        for (const scanned_row *row = rows + index; row < rows + job->prefetched; row++)
            if (row->spills) row_set_prefetch(&job->table->sets[row->set], row->slot);
    }
    row_set_save(&job->table->sets[rows[index].set], rows[index].slot, record);
}

status table_write_victims(row_table *table, disk_tier *tier, const scanned_row *victims,
                           size_t count, row_change *changes)
{
    size_t spills = 0, expired = 0;
    for (size_t i = 0; i < count; i++) {
        const scanned_row *row = &victims[i];
        const row_set *set = &table->sets[row->set];
        spills += row->spills;
        expired += row->key == KEY_EXPIRED;
        changes[i] = (row_change){row->hash, .kind = row->spills ? CHANGE_LEAVE : CHANGE_DELETE};
        if (row->spills && row_set_meta(set)[row->slot].dirty)
            changes[i] =
                (row_change){row->hash, (uint32_t)record_size(&set->shape, true), CHANGE_SPILL};
    }
    if (spills || (count && !tier_is_empty(tier)))
        TRY(tier_write(tier, table->number, changes, count, save_victim,
                       &(leaving_rows){table, victims, count, 0}));
    counter_add(&table->counters.spilled, spills);
    counter_add(&table->counters.dropped, count - spills);
    counter_add(&table->counters.expired, expired);
    return STATUS_OK;
}

status shard_evict(row_shard *shard, uint32_t table, row_scan *victims, bool exactly)
{
    row_table *rows = &shard->tables[table];
    TRY(buffer_reserve(&victims->scratch, victims->count * sizeof(row_change)));
    uint64_t *hashes = victims->scratch.data;
    for (size_t i = 0; i < victims->count; i++) hashes[i] = victims->rows[i].hash;
    if (shard->capture) capture_leaving(shard, table, hashes, victims->count);
    if (!shard_is_cache(shard))
        TRY(table_write_victims(rows, shard->tier, victims->rows, victims->count,
                                victims->scratch.data));
    for (int which = 0; which < SETS; which++) {
        row_set *set = &rows->sets[which];
        uint32_t *slots = victims->scratch.data;
        size_t count = 0;
        for (size_t i = 0; i < victims->count; i++) {
            if (victims->rows[i].set != which) continue;
            ASSERT(!row_set_meta(set)[victims->rows[i].slot].pinned);
            slots[count++] = victims->rows[i].slot;
        }
        row_set_remove(set, slots, count);
        row_set_trim_rows(set, exactly);
    }
    return STATUS_OK;
}

void shard_trim(row_shard *shard, uint32_t table, bool exactly)
{
    for (int set = 0; set < SETS; set++) row_set_trim(&shard->tables[table].sets[set], exactly);
}

status shard_expire_on_disk(row_shard *shard, const expiry_rule *rules)
{
    expiry_rule *by_number;
    bool any = false;
    for (uint32_t t = 0; t < shard->table_count; t++) any |= expiry_is_set(&rules[t].limits);
    if (!any) return STATUS_OK;
    TRY(ALLOC(by_number, shard->table_count));
    for (uint32_t t = 0; t < shard->table_count; t++) by_number[shard->tables[t].number] = rules[t];
    status result = tier_expire(shard->tier, by_number);
    free(by_number);
    for (uint32_t t = 0; t < shard->table_count && result == STATUS_OK; t++)
        shard->tables[t].pending_rule = (expiry_rule){0};
    return result;
}
