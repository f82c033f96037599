#include "kvstore/memory/table.h"

#include "kvstore/memory/row_batch.h"

#include <stdlib.h>

enum { AHEAD = 16 };

status table_init(row_table *table, const row_shape *shape, uint32_t ranks)
{
    *table = (row_table){0};
    TRY(row_set_init(&table->sets[SET_ADMITTED], shape, ranks));
    return row_set_init(&table->sets[SET_UNADMITTED], &(row_shape){0}, ranks);
}

void table_free(row_table *table)
{
    for (int set = 0; set < SETS; set++) row_set_free(&table->sets[set]);
}

uint64_t table_row_bytes(const row_table *table)
{
    uint64_t bytes = 0;
    for (int set = 0; set < SETS; set++)
        bytes += table->sets[set].count * row_set_row_bytes(&table->sets[set]);
    return bytes;
}

uint64_t table_bytes(const row_table *table)
{
    return row_set_bytes(&table->sets[SET_ADMITTED]) + row_set_bytes(&table->sets[SET_UNADMITTED]);
}

void table_trim(row_table *table, bool exactly)
{
    for (int set = 0; set < SETS; set++) row_set_trim(&table->sets[set], exactly);
}

uint32_t table_add(row_table *table, int set, uint64_t hash)
{
    table->rows_added++;
    table->bytes_added += row_set_row_bytes(&table->sets[set]);
    return row_set_add(&table->sets[set], hash);
}

row_meta *table_add_record(row_table *table, uint64_t hash, const row_record *record)
{
    int set = record_weights(record) ? SET_ADMITTED : SET_UNADMITTED;
    uint32_t slot = table_add(table, set, hash);
    row_set_load(&table->sets[set], slot, record);
    row_meta *meta = &row_set_meta(&table->sets[set])[slot];
    meta->dirty = false;
    return meta;
}

static size_t set_record_size(const row_set *set)
{
    return record_size(&set->shape, true);
}

static void put_rows(const row_table *table, const row_set *set, cold_tier *cold,
                     const uint32_t *slots, size_t count, uint32_t flags)
{
    for (size_t i = 0; i < count; i++) {
        if (i + AHEAD < count) row_set_prefetch(set, slots[i + AHEAD]);
        row_meta *meta = &row_set_meta(set)[slots[i]];
        row_set_save(set, slots[i], flags,
                     tier_put(cold, table->number, meta->hash, set_record_size(set)));
        meta->dirty = false;
    }
}

status table_evict(row_table *table, int set, cold_tier *cold, const uint32_t *slots,
                   size_t spill_count, size_t count)
{
    row_set *rows = &table->sets[set];
    if (spill_count || (count && !tier_is_empty(cold))) {
        TRY(tier_write_begin(cold, count, spill_count * set_record_size(rows)));
        /* Clean rows are written too, since their copies are marked as resident. */
        put_rows(table, rows, cold, slots, spill_count, 0);
        for (size_t i = spill_count; i < count; i++)
            tier_delete(cold, table->number, row_set_meta(rows)[slots[i]].hash);
        tier_write_end(cold);
    }
    row_set_remove(rows, slots, count);
    counter_add(&table->counters.spilled, spill_count);
    counter_add(&table->counters.dropped, count - spill_count);
    return STATUS_OK;
}

static status delete_cold(const row_table *table, cold_tier *cold, const uint64_t *hashes,
                          size_t count)
{
    if (tier_is_empty(cold)) return STATUS_OK;
    TRY(tier_write_begin(cold, count, 0));
    for (size_t i = 0; i < count; i++) tier_delete(cold, table->number, hashes[i]);
    tier_write_end(cold);
    return STATUS_OK;
}

status table_erase(row_table *table, cold_tier *cold, const uint64_t *hashes, size_t count)
{
    uint32_t *slots;
    TRY(ALLOC(slots, count));
    status result = delete_cold(table, cold, hashes, count);
    for (int set = 0; set < SETS && result == STATUS_OK; set++) {
        row_set_find(&table->sets[set], hashes, count, slots);
        size_t found = 0;
        for (size_t i = 0; i < count; i++)
            if (slots[i] != NO_SLOT) slots[found++] = slots[i];
        row_set_remove(&table->sets[set], slots, found);
    }
    free(slots);
    table_trim(table, false);
    /* Now, before the same ids can come back as new rows. */
    for (row_claim *claim = table->claims; claim; claim = claim->next) claim_refresh(claim);
    return result;
}

uint64_t table_piece_span(const row_table *table, const cold_tier *cold)
{
    size_t rows = CLAMP(tier_write_unit(cold) / record_size(table_shape(table), true), 1, 4096);
    return UINT64_MAX / (table_rows(table) / rows + 1);
}

static status save_dirty_piece(const row_table *table, const row_set *set, cold_tier *cold,
                               uint64_t first, uint64_t last, buffer *found)
{
    const row_meta *meta = row_set_meta(set);
    size_t count;
    TRY(index_scan(&set->index, meta, first, last, found, &count));
    const sort_item *items = found->data;
    uint32_t *dirty = (uint32_t *)(items + count); /* the room meant for sorting */
    size_t dirty_count = 0;
    for (size_t i = 0; i < count; i++) {
        if (i + 2 * AHEAD < count) __builtin_prefetch(&meta[items[i + 2 * AHEAD].value]);
        dirty[dirty_count] = (uint32_t)items[i].value;
        dirty_count += meta[items[i].value].dirty;
    }
    if (!dirty_count) return STATUS_OK;
    TRY(tier_write_begin(cold, dirty_count, dirty_count * set_record_size(set)));
    put_rows(table, set, cold, dirty, dirty_count, RECORD_RESIDENT);
    tier_write_end(cold);
    return STATUS_OK;
}

status table_save_dirty(row_table *table, cold_tier *cold)
{
    /* Makes open batches refresh their claims, which marks their rows dirty again. */
    table->sets[SET_ADMITTED].moves++;
    uint64_t span = table_piece_span(table, cold);
    buffer found = {0};
    status result = STATUS_OK;
    for (uint64_t first = 0, last = 0; last != UINT64_MAX && result == STATUS_OK;
         first = last + 1) {
        last = first + MIN(span, UINT64_MAX - first);
        for (int set = 0; set < SETS && result == STATUS_OK; set++)
            result = save_dirty_piece(table, &table->sets[set], cold, first, last, &found);
    }
    buffer_free(&found);
    return result;
}
