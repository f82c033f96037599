#include "tbe/batch/resident.h"

#include "kvstore/row/half.h"
#include "tbe/store/store.h"

enum { AHEAD = 16, BLOCK = 256, BURST = 512, STAGGERED_BATCHES = 16 };

static uint32_t table_index(const ebb_store *store, const row_claim *claim)
{
    return (uint32_t)(claim->table - store->shard.tables);
}

status resident_locate(ebb_store *store, row_claim *claim, uint32_t table, const uint64_t *hashes,
                       size_t count)
{
    TRY(claim_find(claim, &store->shard.tables[table], hashes, count));
    return claim_fetch(claim, store->shard.cold);
}

static size_t rows_to_add(const ebb_store *store, const row_claim *claim, int set, bool may_wait)
{
    may_wait |= store->policies[table_index(store, claim)].admit_after > 1;
    if (set == SET_UNADMITTED) return may_wait ? claim->miss_count : 0;
    /* Tables that grow alike would all map a new huge page in the same step. So each reserves a
     * different number of batches ahead. */
    size_t ahead = claim->miss_count * (table_index(store, claim) % STAGGERED_BATCHES);
    return claim->miss_count + MIN(ahead, claim->table->sets[set].count / 128);
}

static row_claim *claim_at(row_claim *claims, size_t stride, size_t index)
{
    return (row_claim *)((char *)claims + index * stride);
}

static status make_room(ebb_store *store, row_claim *claims, size_t stride, size_t count,
                        bool any_may_wait)
{
    size_t growth = 0;
    for (size_t i = 0; i < count; i++) {
        const row_claim *claim = claim_at(claims, stride, i);
        for (int set = 0; set < SETS && claim->miss_count; set++)
            growth += row_set_growth(&claim->table->sets[set],
                                     rows_to_add(store, claim, set, any_may_wait));
    }
    TRY(headroom_take(&store->room, growth));
    for (size_t i = 0; i < count; i++) {
        const row_claim *claim = claim_at(claims, stride, i);
        for (int set = 0; set < SETS && claim->miss_count; set++)
            TRY(row_set_reserve(&claim->table->sets[set],
                                rows_to_add(store, claim, set, any_may_wait)));
    }
    return STATUS_OK;
}

status resident_reserve(ebb_store *store, row_claim *claims, size_t stride, size_t count,
                        bool any_may_wait)
{
    for (size_t i = 0; i < count; i++) claim_hold(claim_at(claims, stride, i));
    status result = make_room(store, claims, stride, count, any_may_wait);
    for (size_t i = 0; result != STATUS_OK && i < count; i++)
        claim_release(claim_at(claims, stride, i));
    return result;
}

typedef struct committer {
    ebb_store *store;
    row_claim *claim;
    const row_uses *uses;
    decay_rule decay;
    moment now;
    uint32_t admit_after;
    /* New vectors, initialized a block at a time. */
    uint32_t fresh_slots[BLOCK];
    uint64_t fresh_hashes[BLOCK];
    size_t fresh_count;
} committer;

static inline void touch(const committer *job, row_usage *usage, size_t place)
{
    const row_uses *uses = job->uses;
    usage_touch(usage, &job->decay, job->now, uses->counts ? (float)uses->counts[place] : 0,
                uses->scores ? uses->scores[place] : 0);
}

static void touch_hits(const committer *job)
{
    row_meta *meta = row_set_meta(&job->claim->table->sets[SET_ADMITTED]);
    const uint32_t *slots = claim_slots(job->claim);
    size_t count = job->claim->count;
    for (size_t first = 0; first < count; first += BURST) {
        size_t end = MIN(count, first + BURST);
        for (size_t i = first; i < end; i++) __builtin_prefetch(&meta[slots[i]]);
        for (size_t i = first; i < end; i++) {
            if (slots[i] == NO_SLOT) continue;
            touch(job, &meta[slots[i]].usage, i);
            meta[slots[i]].dirty = true;
        }
    }
}

static void initialize_fresh(committer *job)
{
    uint32_t table = table_index(job->store, job->claim);
    row_view rows = row_set_view(&job->claim->table->sets[SET_ADMITTED]);
    job->store->kernels->initialize(&rows, job->fresh_slots, job->fresh_hashes, job->fresh_count,
                                    &job->store->config.tables[table].init,
                                    job->store->table_keys[table]);
    job->fresh_count = 0;
}

/* Returns whether the row now has a vector. */
static bool commit_miss(committer *job, const claim_miss *miss, uint32_t unadmitted_slot)
{
    row_table *table = job->claim->table;
    uint64_t hash = job->claim->hashes[miss->place];
    const row_record *record = claim_record(job->claim, miss);
    row_usage usage = {0};
    if (record) usage = record->usage;
    if (unadmitted_slot != NO_SLOT)
        usage = row_set_meta(&table->sets[SET_UNADMITTED])[unadmitted_slot].usage;
    touch(job, &usage, miss->place);

    bool had_vector = record && record_weights(record);
    bool admitted = had_vector || (job->uses->admitted ? job->uses->admitted[miss->place]
                                                       : usage.count >= (float)job->admit_after);
    int set = admitted ? SET_ADMITTED : SET_UNADMITTED;
    uint32_t slot =
        admitted || unadmitted_slot == NO_SLOT ? table_add(table, set, hash) : unadmitted_slot;
    if (had_vector) {
        row_set_load(&table->sets[set], slot, record);
    } else if (admitted) {
        job->fresh_slots[job->fresh_count] = slot;
        job->fresh_hashes[job->fresh_count++] = hash;
        if (job->fresh_count == BLOCK) initialize_fresh(job);
    }
    row_meta *meta = &row_set_meta(&table->sets[set])[slot];
    meta->usage = usage;
    meta->dirty = true;
    if (admitted) claim_slots(job->claim)[miss->place] = slot;
    return admitted;
}

static void commit_misses(committer *job)
{
    row_claim *claim = job->claim;
    row_set *unadmitted = &claim->table->sets[SET_UNADMITTED];
    const claim_miss *misses = claim->misses.data;
    const uint64_t *hashes = claim->miss_hashes.data;
    uint32_t *unadmitted_slots = claim->miss_slots.data;
    /* Found anew, as making room may have moved them. */
    if (claim->unadmitted_count)
        row_set_find(unadmitted, hashes, claim->miss_count, unadmitted_slots);

    size_t promoted = 0;
    for (size_t i = 0; i < claim->miss_count; i++) {
        if (i + AHEAD < claim->miss_count)
            index_prefetch(&claim->table->sets[SET_ADMITTED].index, hashes[i + AHEAD]);
        uint32_t unadmitted_slot = misses[i].unadmitted ? unadmitted_slots[i] : NO_SLOT;
        if (commit_miss(job, &misses[i], unadmitted_slot) && misses[i].unadmitted)
            unadmitted_slots[promoted++] = unadmitted_slot;
    }
    initialize_fresh(job);
    row_set_remove(unadmitted, unadmitted_slots, promoted);
    claim->miss_count = claim->record_count = claim->unadmitted_count = 0;
}

void resident_commit(ebb_store *store, row_claim *claim, const row_uses *uses)
{
    const table_policy *policy = &store->policies[table_index(store, claim)];
    committer job;
    job.store = store;
    job.claim = claim;
    job.uses = uses;
    job.decay = policy->decay;
    job.now = store->shard.now;
    job.admit_after = policy->admit_after;
    job.fresh_count = 0;
    claim_refresh(claim);
    touch_hits(&job);
    if (claim->miss_count) commit_misses(&job);
}

void resident_count(const row_claim *claim, bool inserting)
{
    table_counters *counters = &claim->table->counters;
    counter_add(&counters->memory_hits, claim->count - claim->miss_count + claim->unadmitted_count);
    counter_add(&counters->disk_reads, claim->record_count);
    counter_add(inserting ? &counters->inserts : &counters->unknown,
                claim->miss_count - claim->unadmitted_count - claim->record_count);
}

static const claim_miss *miss_at(const row_claim *claim, uint32_t place)
{
    const claim_miss *miss = claim->misses.data;
    for (size_t left = claim->miss_count; left > 1; left -= left / 2)
        if (miss[left / 2].place <= place) miss += left / 2;
    return miss;
}

void resident_gather(const ebb_store *store, const row_claim *claim, const uint32_t *places,
                     size_t count, uint32_t *slots, float *out)
{
    for (size_t i = 0; i < count; i++) slots[i] = claim_slots(claim)[places ? places[i] : i];
    row_view rows = row_set_view(&claim->table->sets[SET_ADMITTED]);
    store->kernels->gather(&rows, slots, NULL, count, out);

    for (size_t i = 0; claim->record_count && i < count; i++) {
        if (slots[i] != NO_SLOT) continue;
        const row_record *record =
            claim_record(claim, miss_at(claim, places ? places[i] : (uint32_t)i));
        if (record && record_weights(record))
            widen_weights(record_weights(record), &rows.shape, out + i * rows.shape.dim);
    }
}

static size_t keep_absent(const row_set *set, uint64_t *hashes, size_t count)
{
    size_t absent = 0;
    for (size_t first = 0; first < count; first += 4 * BLOCK) {
        uint32_t slots[4 * BLOCK];
        size_t length = MIN(count - first, COUNT_OF(slots));
        row_set_find(set, hashes + first, length, slots);
        for (size_t i = 0; i < length; i++) {
            hashes[absent] = hashes[first + i];
            absent += slots[i] == NO_SLOT;
        }
    }
    return absent;
}

status resident_prefetch(ebb_store *store, uint32_t table, uint64_t *hashes, size_t count)
{
    const row_table *rows = &store->shard.tables[table];
    for (int set = 0; set < SETS; set++)
        if (rows->sets[set].count) count = keep_absent(&rows->sets[set], hashes, count);
    return tier_prefetch_add(store->shard.cold, rows->number, hashes, count);
}

status resident_prefetch_hints(ebb_store *store, sort_item *hints, size_t total, uint64_t *hashes)
{
    sort_items(hints, total);
    tier_prefetch_begin(store->shard.cold);
    for (size_t i = 0, count = 0; i < total; i++) {
        hashes[count++] = hints[i].value;
        if (i + 1 < total && hints[i + 1].key == hints[i].key) continue;
        TRY(resident_prefetch(store, (uint32_t)hints[i].key, hashes, count));
        count = 0;
    }
    return tier_prefetch_submit(store->shard.cold);
}
