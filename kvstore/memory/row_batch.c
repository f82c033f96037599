#include "kvstore/memory/row_batch.h"

enum { FIND_BLOCK = 1024 };

void claim_free(row_claim *claim)
{
    claim_release(claim);
    buffer_free(&claim->slots);
    buffer_free(&claim->misses);
    buffer_free(&claim->miss_hashes);
    buffer_free(&claim->miss_slots);
    buffer_free(&claim->records);
}

size_t claim_bytes(const row_claim *claim)
{
    return claim->slots.capacity + claim->misses.capacity + claim->miss_hashes.capacity +
           claim->miss_slots.capacity + claim->records.capacity;
}

static status list_misses(row_claim *claim)
{
    /* One spare entry, as the loop writes before it knows. */
    TRY(buffer_reserve(&claim->misses, (claim->miss_count + 1) * sizeof(claim_miss)));
    TRY(buffer_reserve(&claim->miss_hashes, (claim->miss_count + 1) * sizeof(uint64_t)));
    TRY(buffer_reserve(&claim->miss_slots, claim->miss_count * sizeof(uint32_t)));
    claim_miss *misses = claim->misses.data;
    uint64_t *hashes = claim->miss_hashes.data;
    const uint32_t *slots = claim_slots(claim);
    for (size_t i = 0, listed = 0; i < claim->count; i++) {
        misses[listed] = (claim_miss){(uint32_t)i, NO_RECORD, false};
        hashes[listed] = claim->hashes[i];
        listed += slots[i] == NO_SLOT;
    }
    const row_set *unadmitted = &claim->table->sets[SET_UNADMITTED];
    if (!unadmitted->count) return STATUS_OK;
    uint32_t *unadmitted_slots = claim->miss_slots.data;
    claim->unadmitted_count =
        claim->miss_count - row_set_find(unadmitted, hashes, claim->miss_count, unadmitted_slots);
    for (size_t i = 0; i < claim->miss_count; i++)
        misses[i].unadmitted = unadmitted_slots[i] != NO_SLOT;
    return STATUS_OK;
}

status claim_find(row_claim *claim, row_table *table, const uint64_t *hashes, size_t count)
{
    TRY(buffer_reserve(&claim->slots, count * sizeof(uint32_t)));
    const row_set *admitted = &table->sets[SET_ADMITTED];
    claim->table = table;
    claim->hashes = hashes;
    claim->count = count;
    claim->moves = admitted->moves;
    claim->unadmitted_count = claim->record_count = 0;
    claim->miss_count = row_set_find(admitted, hashes, count, claim_slots(claim));
    return claim->miss_count ? list_misses(claim) : STATUS_OK;
}

static status keep_record(void *context, uint64_t miss_index, const row_record *record)
{
    row_claim *claim = context;
    claim_miss *miss = (claim_miss *)claim->misses.data + miss_index;
    /* What is in memory is newer. */
    if (miss->unadmitted || miss->record != NO_RECORD) return STATUS_OK;
    const row_shape *shape = table_shape(claim->table);
    size_t stride = record_size(shape, true);
    TRY(buffer_extend(&claim->records, (claim->record_count + 1) * stride));
    miss->record = (uint32_t)claim->record_count++;
    memcpy((char *)claim->records.data + miss->record * stride, record,
           record_size(shape, record_weights(record)));
    return STATUS_OK;
}

status claim_fetch(row_claim *claim, cold_tier *cold)
{
    if (claim->miss_count == claim->unadmitted_count) return STATUS_OK;
    return tier_fetch(cold, claim->table->number, claim->miss_hashes.data, claim->miss_count,
                      keep_record, claim);
}

const row_record *claim_record(const row_claim *claim, const claim_miss *miss)
{
    if (miss->record == NO_RECORD) return NULL;
    size_t stride = record_size(table_shape(claim->table), true);
    return (const row_record *)((const char *)claim->records.data + miss->record * stride);
}

void claim_hold(row_claim *claim)
{
    claim->held = true;
    claim->next = claim->table->claims;
    claim->table->claims = claim;
}

void claim_release(row_claim *claim)
{
    if (!claim->held) return;
    row_claim **link = &claim->table->claims;
    while (*link != claim) link = &(*link)->next;
    *link = claim->next;
    claim->held = false;
}

static void pin_in_set(const row_claim *claim, row_set *set, bool pinned)
{
    for (size_t first = 0; set->count && first < claim->count; first += FIND_BLOCK) {
        uint32_t slots[FIND_BLOCK];
        size_t count = MIN(claim->count - first, FIND_BLOCK);
        row_set_find(set, claim->hashes + first, count, slots);
        for (size_t i = 0; i < count; i++) {
            if (slots[i] == NO_SLOT) continue;
            row_meta *meta = &row_set_meta(set)[slots[i]];
            meta->pinned = pinned;
            /* The sweep's rule may expire the copy on disk of a row that the pin saves. */
            meta->dirty = true;
        }
    }
}

void claims_pin(row_table *table, bool pinned)
{
    for (const row_claim *claim = table->claims; claim; claim = claim->next)
        for (int set = 0; set < SETS; set++) pin_in_set(claim, &table->sets[set], pinned);
}

void claim_refresh(row_claim *claim)
{
    row_set *admitted = &claim->table->sets[SET_ADMITTED];
    if (claim->moves == admitted->moves) return;
    claim->moves = admitted->moves;
    for (size_t first = 0; first < claim->count; first += FIND_BLOCK) {
        uint32_t found[FIND_BLOCK];
        uint32_t *slots = claim_slots(claim) + first;
        size_t count = MIN(claim->count - first, FIND_BLOCK);
        row_set_find(admitted, claim->hashes + first, count, found);
        for (size_t i = 0; i < count; i++) {
            if (slots[i] != NO_SLOT) slots[i] = found[i];
            if (slots[i] != NO_SLOT) row_set_meta(admitted)[slots[i]].dirty = true;
        }
    }
}
