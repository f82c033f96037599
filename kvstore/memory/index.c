#include "kvstore/memory/index.h"

#include "kvstore/base/wide.h"
#include "kvstore/row/half.h"

enum { BUCKET_WAYS = 5, PROBE_BURST = 128, PROBE_BLOCK = 4096, SCAN_AHEAD = 16 };

#define IN_CHAIN (UINT32_C(1) << 31)

/* Free ways come last, with hash 0 and NO_SLOT. Only a full bucket has a chain. */
typedef struct bucket {
    uint64_t hashes[BUCKET_WAYS];
    uint32_t slots[BUCKET_WAYS];
    uint32_t overflow;
} bucket;

_Static_assert(sizeof(bucket) == 64 && sizeof(row_meta) == 32, "each packs into cache lines");

/* 2.75 rows a bucket, which leaves about 7% of them in chains. */
static size_t buckets_for(size_t rows)
{
    return rows * 4 / 11 + 1;
}

static int level_of(uint32_t bucket_count)
{
    return 31 - __builtin_clz(bucket_count);
}

/* A cell is a leading 1 followed by the first level + 1 bits of a position. */
static uint64_t cell_of(uint64_t position, int level)
{
    return position >> (63 - level) | UINT64_C(2) << level;
}

static uint32_t bucket_of_cell(uint64_t cell, uint32_t bucket_count)
{
    uint64_t unsplit = cell >> 1 >= bucket_count;
    cell &= ~unsplit;
    return (uint32_t)(cell >> 1 >> __builtin_ctzll(cell));
}

static uint32_t bucket_number(const row_index *index, uint64_t hash)
{
    uint64_t cell = cell_of(hash * index->hash_scale, level_of(index->bucket_count));
    return bucket_of_cell(cell, index->bucket_count);
}

static bucket *bucket_at(const row_index *index, size_t number)
{
    return (bucket *)index->buckets.base + number;
}

static bucket *home_of(const row_index *index, uint64_t hash)
{
    return bucket_at(index, bucket_number(index, hash));
}

size_t index_bytes_for(size_t rows)
{
    return buckets_for(rows) * sizeof(bucket);
}

size_t index_bytes(const row_index *index)
{
    return index->bucket_count * sizeof(bucket);
}

void index_prefetch(const row_index *index, uint64_t hash)
{
    __builtin_prefetch(home_of(index, hash));
}

/* The hash's slot or, with IN_CHAIN set, the head of the chain that may hold it. The lowest way
 * wins, so a free one cannot hide the row whose hash is 0. */
static inline uint32_t look_in_bucket(const bucket *home, uint64_t hash)
{
    uint32_t slot = home->overflow | IN_CHAIN;
    for (int way = BUCKET_WAYS - 1; way >= 0; way--) {
        uint32_t candidate = home->slots[way];
        __asm__("" : "+r"(candidate)); /* loaded in any case, so that no branch is needed */
        slot = home->hashes[way] == hash ? candidate : slot;
    }
    return slot;
}

/* All chains advance one link at a time, so that their cache misses overlap. */
static void follow_chains(const row_meta *meta, const uint64_t *hashes, uint32_t *slots,
                          uint32_t *listed, size_t count)
{
    for (size_t i = 0; i < count; i++) slots[listed[i]] &= ~IN_CHAIN;
    while (count) {
        size_t still_listed = 0;
        for (size_t i = 0; i < count; i++) __builtin_prefetch(&meta[slots[listed[i]]]);
        for (size_t i = 0; i < count; i++) {
            uint32_t at = listed[i];
            uint32_t slot = slots[at];
            uint32_t goes_on = (slot != NO_SLOT) & (meta[slot].hash != hashes[at]);
            slots[at] = slot ^ ((slot ^ meta[slot].next) & -goes_on);
            listed[still_listed] = at;
            still_listed += goes_on;
        }
        count = still_listed;
    }
}

/* As bucket_number, in a form that vectorizes: a float's exponent counts the trailing zeros. */
WIDE_TARGET static void number_buckets_wide(row_index index, const uint64_t *hashes, size_t first,
                                            size_t end, uint32_t *numbers)
{
    int level = level_of(index.bucket_count);
    for (size_t i = first; i < end; i++) {
        uint32_t cell =
            (uint32_t)(hashes[i] * index.hash_scale >> 32) >> (31 - level) | 2U << level;
        uint32_t unsplit = cell >> 1 >= index.bucket_count;
        cell &= ~unsplit;
        numbers[i] = cell >> ((bits_of_float((float)(int32_t)(cell & -cell)) >> 23) - 126);
    }
}

/* Leaves the buckets' numbers in `slots`. The prefetches have a loop of their own: one that misses
 * the TLB holds up all after it, so only those that lie close together overlap. */
static void fetch_buckets(row_index index, const uint64_t *hashes, size_t first, size_t end,
                          uint32_t *slots)
{
    if (CPU_IS_WIDE())
        number_buckets_wide(index, hashes, first, end, slots);
    else
        for (size_t i = first; i < end; i++) slots[i] = bucket_number(&index, hashes[i]);
    for (size_t i = first; i < end; i++) __builtin_prefetch(bucket_at(&index, slots[i]));
}

static void find_block(const row_index *index, const row_meta *meta, const uint64_t *hashes,
                       size_t count, uint32_t *slots)
{
    const bucket *buckets = bucket_at(index, 0);
    uint32_t chained[PROBE_BLOCK];
    size_t chained_count = 0;
    fetch_buckets(*index, hashes, 0, MIN(count, PROBE_BURST), slots);
    for (size_t first = 0; first < count; first += PROBE_BURST) {
        size_t end = MIN(count, first + PROBE_BURST);
        fetch_buckets(*index, hashes, end, MIN(count, end + PROBE_BURST), slots);
        for (size_t i = first; i < end; i++) {
            uint32_t slot = look_in_bucket(&buckets[slots[i]], hashes[i]);
            slots[i] = slot;
            chained[chained_count] = (uint32_t)i;
            if (slot & IN_CHAIN) chained_count++;
        }
    }
    follow_chains(meta, hashes, slots, chained, chained_count);
}

size_t index_find(const row_index *index, const row_meta *meta, const uint64_t *hashes,
                  size_t count, uint32_t *slots)
{
    size_t absent = 0;
    for (size_t first = 0; first < count; first += PROBE_BLOCK) {
        size_t length = MIN(count - first, PROBE_BLOCK);
        find_block(index, meta, hashes + first, length, slots + first);
        uint32_t zeros = 0;
        for (size_t i = first; i < first + length; i++) zeros += slots[i] == NO_SLOT;
        absent += zeros;
    }
    return absent;
}

/* BUCKET_WAYS if the slot is in no way. */
static int way_of(const bucket *home, uint32_t slot)
{
    unsigned matches = 1U << BUCKET_WAYS;
    for (int way = 0; way < BUCKET_WAYS; way++)
        matches |= (unsigned)(home->slots[way] == slot) << way;
    return __builtin_ctz(matches);
}

static void place(bucket *home, row_meta *meta, uint64_t hash, uint32_t slot)
{
    int way = way_of(home, NO_SLOT);
    if (way < BUCKET_WAYS) {
        home->hashes[way] = hash;
        home->slots[way] = slot;
    } else {
        meta[slot].next = home->overflow;
        home->overflow = slot;
    }
}

void index_add(row_index *index, row_meta *meta, uint32_t slot)
{
    place(home_of(index, meta[slot].hash), meta, meta[slot].hash, slot);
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
    bucket *home = home_of(index, meta[slot].hash);
    int way = way_of(home, slot);
    if (way == BUCKET_WAYS) {
        replace_link(home, meta, slot, meta[slot].next);
        return;
    }
    int last = way_of(home, NO_SLOT) - 1;
    home->hashes[way] = home->hashes[last];
    home->slots[way] = home->slots[last];
    /* Slot 0's metadata is zeros, so without a chain this frees the last way. */
    uint32_t promoted = home->overflow;
    home->hashes[last] = meta[promoted].hash;
    home->slots[last] = promoted;
    home->overflow = meta[promoted].next;
}

void index_move(row_index *index, row_meta *meta, uint32_t from, uint32_t to)
{
    bucket *home = home_of(index, meta[from].hash);
    int way = way_of(home, from);
    if (way == BUCKET_WAYS)
        replace_link(home, meta, from, to);
    else
        home->slots[way] = to;
    meta[to] = meta[from];
}

/* Empties a bucket, and puts each of its rows where it now belongs. */
static void redistribute(row_index *index, row_meta *meta, uint32_t number)
{
    bucket old = *bucket_at(index, number);
    *bucket_at(index, number) = (bucket){0};
    for (int way = 0; way < BUCKET_WAYS; way++)
        if (old.slots[way] != NO_SLOT)
            place(home_of(index, old.hashes[way]), meta, old.hashes[way], old.slots[way]);
    for (uint32_t slot = old.overflow, next; slot != NO_SLOT; slot = next) {
        next = meta[slot].next;
        index_add(index, meta, slot);
    }
}

/* The bucket that gives up rows when bucket `number` comes into use. */
static uint32_t parent_of(uint32_t number)
{
    return number >> 1 >> __builtin_ctz(number);
}

void index_expand(row_index *index, row_meta *meta, size_t rows)
{
    if (!index->bucket_count) index->bucket_count = 1;
    for (size_t wanted = buckets_for(rows); index->bucket_count < wanted;) {
        uint32_t added = index->bucket_count++;
        __builtin_prefetch(bucket_at(index, parent_of(added + 2 * SCAN_AHEAD)));
        if (added > 2 * SCAN_AHEAD)
            __builtin_prefetch(&meta[bucket_at(index, parent_of(added + SCAN_AHEAD))->overflow]);
        redistribute(index, meta, parent_of(added));
    }
}

void index_contract(row_index *index, row_meta *meta, size_t rows)
{
    for (size_t wanted = buckets_for(rows); index->bucket_count > wanted;)
        redistribute(index, meta, --index->bucket_count);
}

typedef struct scan {
    uint64_t hash_scale, first, span;
    buffer *items;
    size_t count;
} scan;

static void collect(scan *found, uint64_t hash, uint32_t slot)
{
    ((sort_item *)found->items->data)[found->count] = (sort_item){hash, slot};
    found->count += (slot != NO_SLOT) & (hash * found->hash_scale - found->first <= found->span);
}

static status make_room(scan *found)
{
    size_t bytes = 2 * (found->count + BUCKET_WAYS) * sizeof(sort_item);
    return bytes <= found->items->capacity ? STATUS_OK : buffer_extend(found->items, bytes);
}

status index_scan(const row_index *index, const row_meta *meta, uint64_t first, uint64_t last,
                  buffer *items, size_t *count)
{
    scan found = {index->hash_scale, first, last - first, items, 0};
    uint32_t buckets = index->bucket_count;
    int level = level_of(buckets);
    uint64_t first_cell = cell_of(first, level);
    uint64_t last_cell = cell_of(last, level);
    for (uint64_t cell = first_cell; cell <= last_cell; cell++) {
        bool shares_previous_bucket = (cell & 1) && cell >> 1 >= buckets && cell != first_cell;
        if (shares_previous_bucket) continue;
        if (cell + 4 * SCAN_AHEAD <= last_cell) {
            __builtin_prefetch(bucket_at(index, bucket_of_cell(cell + 4 * SCAN_AHEAD, buckets)));
            const bucket *near = bucket_at(index, bucket_of_cell(cell + 2 * SCAN_AHEAD, buckets));
            __builtin_prefetch(&meta[near->overflow]);
            near = bucket_at(index, bucket_of_cell(cell + SCAN_AHEAD, buckets));
            __builtin_prefetch(&meta[meta[near->overflow].next]);
        }
        const bucket *home = bucket_at(index, bucket_of_cell(cell, buckets));
        TRY(make_room(&found));
        for (int way = 0; way < BUCKET_WAYS; way++)
            collect(&found, home->hashes[way], home->slots[way]);
        for (uint32_t slot = home->overflow; slot != NO_SLOT; slot = meta[slot].next) {
            TRY(make_room(&found));
            collect(&found, meta[slot].hash, slot);
        }
    }
    *count = found.count;
    return STATUS_OK;
}

bool index_check_invariants(const row_index *index, const row_meta *meta, size_t rows)
{
    size_t entries = 0;
    for (uint32_t number = 0; number < index->bucket_count; number++) {
        const bucket *home = bucket_at(index, number);
        for (int way = 0; way < BUCKET_WAYS; way++) {
            uint32_t follower = way + 1 < BUCKET_WAYS ? home->slots[way + 1] : home->overflow;
            if (home->slots[way] == NO_SLOT && (home->hashes[way] || follower)) return false;
            entries += home->slots[way] != NO_SLOT;
        }
        for (uint32_t slot = home->overflow; slot != NO_SLOT; slot = meta[slot].next)
            if (++entries > rows) return false;
    }
    for (uint32_t slot = 1; slot <= rows; slot++) {
        uint32_t found;
        if (index_find(index, meta, &meta[slot].hash, 1, &found) || found != slot) return false;
    }
    return entries == rows;
}
