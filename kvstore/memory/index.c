#include "kvstore/memory/index.h"

enum { ROWS_PER_BUCKET = 4, AHEAD = 16, BURST = 128 };

row_index index_empty(uint64_t hash_scale)
{
    row_index index = {.probe = index_best_probe(), .hash_scale = hash_scale};
    index.twos = (unsigned)__builtin_ctzll(hash_scale);
    index.odd = index.inverse = hash_scale >> index.twos;
    /* Newton's method: each turn doubles the number of low bits that are right. */
    for (int turn = 0; turn < 5; turn++) index.inverse *= 2 - index.odd * index.inverse;
    return index;
}

/* This leaves about 4% of the rows in chains. */
static size_t buckets_for(size_t rows)
{
    return rows / ROWS_PER_BUCKET + 1;
}

size_t index_bytes_for(size_t rows)
{
    return buckets_for(rows) * sizeof(bucket);
}

size_t index_bytes(const row_index *index)
{
    return index->bucket_count * sizeof(bucket);
}

/* ---- Adding and removing ---- */

static inline void set_way(bucket *home, unsigned way, uint64_t tag, uint32_t slot)
{
    home->entries[way] = tag | slot >> NIBBLE;
    home->nibbles ^= (bucket_nibble(home, way) ^ (slot & 15)) << NIBBLE * way;
}

static inline void put(index_place place, row_meta *meta, uint32_t slot)
{
    unsigned used = bucket_used(place.home);
    if (used < BUCKET_WAYS) {
        place.home->entries[used] = place.tag | slot >> NIBBLE;
        place.home->nibbles += (slot & 15) << NIBBLE * used | 1U << USED_SHIFT;
    } else {
        meta[slot].next = place.home->overflow;
        place.home->overflow = slot;
    }
}

void index_add(row_index *index, row_meta *meta, uint32_t slot)
{
    ASSERT(slot >> NIBBLE <= index_slot_mask(index));
    put(place_of_hash(index, meta[slot].hash), meta, slot);
}

/* BUCKET_WAYS if the row is in the chain. */
static inline unsigned way_of(const row_index *index, index_place place)
{
    unsigned matches = bucket_matches(place.home, place.tag, index_slot_mask(index));
    return (unsigned)__builtin_ctz(matches | 1U << BUCKET_WAYS);
}

static void replace_link(bucket *home, row_meta *meta, uint32_t slot, uint32_t replacement)
{
    if (home->overflow == slot) {
        home->overflow = replacement;
        return;
    }
    uint32_t before = home->overflow;
    while (meta[before].next != slot) before = meta[before].next;
    meta[before].next = replacement;
}

void index_remove(row_index *index, row_meta *meta, uint32_t slot)
{
    index_place place = place_of_hash(index, meta[slot].hash);
    bucket *home = place.home;
    unsigned way = way_of(index, place);
    uint32_t promoted = home->overflow;
    if (way == BUCKET_WAYS) {
        replace_link(home, meta, slot, meta[slot].next);
    } else if (promoted != NO_SLOT) {
        set_way(home, way, place_of_hash(index, meta[promoted].hash).tag, promoted);
        home->overflow = meta[promoted].next;
    } else {
        unsigned last = bucket_used(home) - 1;
        set_way(home, way, home->entries[last], bucket_nibble(home, last));
        set_way(home, last, 0, NO_SLOT);
        home->nibbles -= 1U << USED_SHIFT;
    }
}

void index_move(row_index *index, row_meta *meta, uint32_t from, uint32_t to)
{
    index_place place = place_of_hash(index, meta[from].hash);
    unsigned way = way_of(index, place);
    if (way == BUCKET_WAYS)
        replace_link(place.home, meta, from, to);
    else
        set_way(place.home, way, place.tag, to);
    meta[to] = meta[from];
}

/* ---- Splitting and merging ---- */

/* The bucket that gives up rows when bucket `number` comes into use. */
static uint32_t parent_of(uint32_t number)
{
    return number >> 1 >> __builtin_ctz(number);
}

static void add_chain(row_index *index, row_meta *meta, uint32_t head)
{
    for (uint32_t slot = head, next; slot != NO_SLOT; slot = next) {
        next = meta[slot].next;
        index_add(index, meta, slot);
    }
}

/* A tag's first bit chooses the half. No branch asks, as it is a coin toss. */
static void split_next(row_index *index, row_meta *meta)
{
    uint64_t slot_mask = index_slot_mask(index);
    uint32_t added = index->bucket_count++;
    bucket *halves[2] = {bucket_at(index, parent_of(added)), bucket_at(index, added)};
    bucket old = *halves[0];
    *halves[0] = *halves[1] = (bucket){0};
    for (unsigned way = 0; way < BUCKET_WAYS; way++) {
        uint64_t entry = old.entries[way];
        bucket *half = halves[entry >> 63];
        unsigned used = bucket_used(half);
        half->entries[used] = (entry & ~slot_mask) << 1 | (entry & slot_mask);
        half->nibbles += bucket_nibble(&old, way) << NIBBLE * used |
                         (uint32_t)(way < bucket_used(&old)) << USED_SHIFT;
    }
    add_chain(index, meta, old.overflow);
}

static void merge_last(row_index *index, row_meta *meta)
{
    uint32_t removed = --index->bucket_count;
    uint64_t slot_mask = index_slot_mask(index);
    bucket *home = bucket_at(index, parent_of(removed));
    const bucket *upper = bucket_at(index, removed);
    for (unsigned way = 0; way < BUCKET_WAYS; way++)
        home->entries[way] =
            (home->entries[way] & ~slot_mask) >> 1 | (home->entries[way] & slot_mask);
    for (unsigned way = 0; way < bucket_used(upper); way++) {
        uint64_t tag = (upper->entries[way] & ~slot_mask) >> 1 | UINT64_C(1) << 63;
        put((index_place){home, tag}, meta, bucket_slot(upper, way, slot_mask));
    }
    add_chain(index, meta, upper->overflow);
}

/* The chains are fetched a link at a time, so that their misses overlap. */
static void fetch_with_chains(const row_index *index, const row_meta *meta, const uint32_t *numbers,
                              size_t count)
{
    uint32_t links[BURST];
    for (size_t i = 0; i < count; i++) prefetch_line(bucket_at(index, numbers[i]));
    size_t chains = 0;
    for (size_t i = 0; i < count; i++) {
        links[chains] = bucket_at(index, numbers[i])->overflow;
        chains += links[chains] != NO_SLOT;
    }
    while (chains) {
        for (size_t i = 0; i < chains; i++) prefetch_line(&meta[links[i]]);
        size_t longer = 0;
        for (size_t i = 0; i < chains; i++) {
            links[longer] = meta[links[i]].next;
            longer += links[longer] != NO_SLOT;
        }
        chains = longer;
    }
}

void index_expand(row_index *index, row_meta *meta, size_t rows)
{
    if (!index->bucket_count) index->bucket_count = 1;
    for (size_t wanted = buckets_for(rows); index->bucket_count < wanted;) {
        uint32_t parents[BURST], next = index->bucket_count;
        /* No more than there are, so that every parent exists already. */
        size_t count = MIN(MIN(wanted - next, next), BURST);
        for (uint32_t i = 0; i < count; i++) parents[i] = parent_of(next + i);
        fetch_with_chains(index, meta, parents, count);
        while (count--) split_next(index, meta);
    }
}

void index_contract(row_index *index, row_meta *meta, size_t rows)
{
    for (size_t wanted = buckets_for(rows); index->bucket_count > wanted;) {
        if (index->bucket_count > AHEAD)
            prefetch_line(bucket_at(index, parent_of(index->bucket_count - AHEAD)));
        merge_last(index, meta);
    }
}

/* ---- Scanning ---- */

static status make_room(buffer *items, size_t count)
{
    size_t bytes = 2 * (count + BUCKET_WAYS) * sizeof(sort_item);
    return bytes <= items->capacity ? STATUS_OK : buffer_extend(items, bytes);
}

/* Appends a bucket's ways whatever their positions, and returns how many are in use. */
static inline size_t list_ways(const row_index *index, const bucket *home, uint32_t cell,
                               sort_item *restrict items)
{
    int level = index_level(index);
    uint32_t unsplit = cell_is_unsplit(cell, index->bucket_count);
    uint64_t prefix = (uint64_t)(cell & ~unsplit) << (63 - level);
    uint64_t slot_mask = index_slot_mask(index);
    for (unsigned way = 0; way < BUCKET_WAYS; way++) {
        uint64_t key = prefix | (home->entries[way] & ~slot_mask) >> (level + 1 - unsplit);
        items[way] = (sort_item){hash_of_key(index, key), bucket_slot(home, way, slot_mask)};
    }
    return bucket_used(home);
}

static size_t keep_in_range(sort_item *items, size_t count, uint64_t hash_scale, uint64_t first,
                            uint64_t last)
{
    size_t kept = 0;
    for (size_t i = 0; i < count; i++) {
        items[kept] = items[i];
        kept += items[i].key * hash_scale - first <= last - first;
    }
    return kept;
}

status index_scan(const row_index *index, const row_meta *meta, uint64_t first, uint64_t last,
                  buffer *items, size_t *count)
{
    const row_index copy = *index; /* which no store can change, so it stays in registers */
    uint32_t buckets = copy.bucket_count;
    uint32_t first_cell = cell_of(first, index_level(&copy));
    uint32_t last_cell = cell_of(last, index_level(&copy));
    size_t found = 0;
    for (uint32_t cell = first_cell; cell <= last_cell;) {
        uint32_t cells[BURST], numbers[BURST];
        size_t listed = 0;
        for (; listed < BURST && cell <= last_cell; listed++) {
            cells[listed] = cell;
            numbers[listed] = bucket_of_cell(cell, buckets);
            cell = (cell | cell_is_unsplit(cell, buckets)) + 1;
        }
        fetch_with_chains(&copy, meta, numbers, listed);
        for (size_t i = 0; i < listed; i++) {
            const bucket *home = bucket_at(&copy, numbers[i]);
            TRY(make_room(items, found));
            found += list_ways(&copy, home, cells[i], (sort_item *)items->data + found);
            for (uint32_t slot = home->overflow; slot != NO_SLOT; slot = meta[slot].next) {
                TRY(make_room(items, found));
                ((sort_item *)items->data)[found++] = (sort_item){meta[slot].hash, slot};
            }
        }
    }
    *count = keep_in_range(items->data, found, copy.hash_scale, first, last);
    return STATUS_OK;
}

bool index_check_invariants(const row_index *index, const row_meta *meta, size_t rows)
{
    size_t entries = 0;
    for (uint32_t number = 0; number < index->bucket_count; number++) {
        const bucket *home = bucket_at(index, number);
        unsigned used = bucket_used(home);
        if (used > BUCKET_WAYS || (used < BUCKET_WAYS && home->overflow)) return false;
        for (unsigned way = used; way < BUCKET_WAYS; way++)
            if (home->entries[way] || bucket_nibble(home, way)) return false;
        entries += used;
        for (uint32_t slot = home->overflow; slot != NO_SLOT; slot = meta[slot].next)
            if (++entries > rows) return false;
    }
    for (uint32_t slot = 1; slot <= rows; slot++) {
        uint32_t found;
        if (index_find(index, meta, &meta[slot].hash, 1, &found) || found != slot) return false;
    }
    return entries == rows;
}
