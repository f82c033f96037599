/* Finding many hashes in the index at once, in passes that each do one thing. */
#include "kvstore/base/prefetch_tuner.h"
#include "kvstore/base/wide.h"
#include "kvstore/memory/index.h"
#include "kvstore/row/half.h"

#ifdef __x86_64__
#include <immintrin.h>
#define AVX2_TARGET __attribute__((target("avx2,bmi,bmi2")))
#endif

enum { GROUP = 64, MOST_LEAD = 2 * GROUP, MOST_CHAINED = 512, FEW = 4 };

typedef unsigned match_fn(const bucket *home, uint64_t tag, uint64_t slot_mask);

/* Leaves each hash's bucket number in `numbers`. A float's exponent counts the trailing zeros, so
 * that the loop vectorizes. */
LOOP_BODY void place_hashes(row_index index, const uint64_t *restrict hashes, size_t count,
                            uint32_t *restrict numbers, uint64_t *restrict tags)
{
    int level = index_level(&index);
    for (size_t i = 0; i < count; i++) {
        uint64_t key = key_of_hash(&index, hashes[i]);
        uint32_t cell = cell_of(key, level);
        uint32_t unsplit = cell_is_unsplit(cell, index.bucket_count);
        cell &= ~unsplit;
        numbers[i] = cell >> ((bits_of_float((float)(int32_t)(cell & -cell)) >> 23) - 126);
        tags[i] = unsplit ? key << level : key << level << 1;
    }
}

LOOP_BODY void fetch_buckets(const row_index *index, const uint32_t *numbers, size_t count,
                             bool to_l1)
{
    for (size_t i = 0; i < count; i++) prefetch_line_to(to_l1, bucket_at(index, numbers[i]));
}

typedef struct find_call {
    const row_index *index;
    const row_meta *meta;
    const uint64_t *hashes;
    uint32_t *slots;
    size_t absent;
} find_call;

/* The places of hashes whose slot is still a link of their bucket's chain. */
typedef struct chain_list {
    uint32_t places[MOST_CHAINED];
    size_t count;
} chain_list;

/* All chains advance one link at a time, so that their cache misses overlap. */
static void follow_chains(const find_call *call, chain_list *chained, bool to_l1)
{
    const row_meta *meta = call->meta;
    uint32_t *slots = call->slots, *listed = chained->places;
    for (size_t count = chained->count; count;) {
        size_t still_listed = 0;
        for (size_t i = 0; i < count; i++) prefetch_line_to(to_l1, &meta[slots[listed[i]]]);
        for (size_t i = 0; i < count; i++) {
            uint32_t at = listed[i], slot = slots[at], next = meta[slot].next;
            uint32_t differs = meta[slot].hash != call->hashes[at];
            slots[at] = slot ^ ((slot ^ next) & -differs);
            listed[still_listed] = at;
            still_listed += differs & (next != NO_SLOT);
        }
        count = still_listed;
    }
    chained->count = 0;
}

/* What a group of hashes read from their buckets. The loop that waits for the buckets only copies
 * these, so that the CPU gets far ahead in it. */
typedef struct bucket_reads {
    uint32_t ways[GROUP]; /* BUCKET_WAYS if no entry has the tag */
    uint64_t entries[GROUP];
    uint64_t ends[GROUP]; /* the nibbles, and above them the overflow */
} bucket_reads;

/* The lowest way wins, so a free one cannot hide the row whose tag is 0. */
LOOP_BODY void read_bucket(const bucket *home, unsigned matches, bucket_reads *reads, size_t i)
{
    const char *words = (const char *)home;
    size_t way = reads->ways[i] = (uint32_t)__builtin_ctz(matches | 1U << BUCKET_WAYS);
    memcpy(&reads->entries[i], words + way * sizeof(uint64_t), sizeof(uint64_t));
    memcpy(&reads->ends[i], words + offsetof(bucket, nibbles), sizeof(uint64_t));
}

/* Gives each hash its slot, or else its chain's head. Returns a bit for each one in a chain. */
LOOP_BODY uint64_t decode_reads(const bucket_reads *reads, size_t count, uint32_t slot_mask,
                                uint32_t *restrict slots)
{
    uint64_t in_chain = 0;
    for (size_t i = 0; i < count; i++) {
        uint32_t way = reads->ways[i], head = (uint32_t)(reads->ends[i] >> 32);
        uint32_t slot = ((uint32_t)reads->entries[i] & slot_mask) << NIBBLE |
                        ((uint32_t)reads->ends[i] >> NIBBLE * way & 15);
        slots[i] = way == BUCKET_WAYS ? head : slot;
        in_chain |= (uint64_t)((way == BUCKET_WAYS) & (head != NO_SLOT)) << i;
    }
    return in_chain;
}

/* Until a hash is looked for, its place in `slots` holds its bucket's number. */
LOOP_BODY void find_as(find_call *call, size_t first, size_t count, match_fn *match, bool to_l1,
                       bool spreads)
{
    const row_index index = *call->index;
    const uint64_t *hashes = call->hashes, slot_mask = index_slot_mask(&index);
    uint32_t *slots = call->slots;
    size_t lead = to_l1 ? MOST_LEAD : GROUP, end = first + count, placed = first;
    uint64_t tags[2 * MOST_LEAD]; /* a ring, by the distance from `first` */
    chain_list chained;
    chained.count = 0;
    for (size_t at = first; at < end; at += GROUP) {
        while (placed < MIN(at + lead + 1, end)) {
            size_t length = MIN(end - placed, lead);
            place_hashes(index, hashes + placed, length, slots + placed,
                         tags + (placed - first) % COUNT_OF(tags));
            if (!spreads || placed == first) fetch_buckets(&index, slots + placed, length, to_l1);
            placed += length;
        }
        size_t length = MIN(end - at, GROUP);
        const uint64_t *group_tags = tags + (at - first) % COUNT_OF(tags);
        bucket_reads reads;
        for (size_t i = 0; i < length; i++) {
            if (spreads && at + i + lead < end)
                fetch_buckets(&index, slots + at + i + lead, 1, to_l1);
            const bucket *home = bucket_at(&index, slots[at + i]);
            // NOLINTNEXTLINE(*CallAndMessage): the loop above has placed the whole group
            read_bucket(home, match(home, group_tags[i], slot_mask), &reads, i);
        }
        for (uint64_t bits = decode_reads(&reads, length, (uint32_t)slot_mask, slots + at); bits;
             bits &= bits - 1)
            chained.places[chained.count++] = (uint32_t)(at + (size_t)__builtin_ctzll(bits));
        if (chained.count + GROUP > MOST_CHAINED || at + length == end)
            follow_chains(call, &chained, to_l1);
    }
    uint32_t absent = 0;
    for (size_t i = first; i < end; i++) absent += slots[i] == NO_SLOT;
    call->absent += absent;
}

/* Each scheme gets a loop of its own. */
LOOP_BODY void find_part(find_call *call, size_t first, size_t count, prefetch_scheme scheme,
                         match_fn *match)
{
    if (scheme == (PREFETCH_TO_L1 | PREFETCH_SPREAD))
        find_as(call, first, count, match, true, true);
    else if (scheme == PREFETCH_SPREAD)
        find_as(call, first, count, match, false, true);
    else if (scheme == PREFETCH_TO_L1)
        find_as(call, first, count, match, true, false);
    else
        find_as(call, first, count, match, false, false);
}

static void find_portably(void *call, size_t first, size_t count, prefetch_scheme scheme)
{
    find_part(call, first, count, scheme, bucket_matches);
}

#ifdef __x86_64__
WIDE_TARGET static inline unsigned match_avx512(const bucket *home, uint64_t tag,
                                                uint64_t slot_mask)
{
    __m512i difference = _mm512_load_si512(home) ^ _mm512_set1_epi64((int64_t)tag);
    return _mm512_mask_cmple_epu64_mask(0x7f, difference, _mm512_set1_epi64((int64_t)slot_mask));
}

AVX2_TARGET static inline unsigned match_avx2(const bucket *home, uint64_t tag, uint64_t slot_mask)
{
    unsigned matches = 0;
    for (int half = 0; half < 2; half++) {
        __m256i tags = ((const __m256i *)home)[half] & _mm256_set1_epi64x((int64_t)~slot_mask);
        __m256i equal = _mm256_cmpeq_epi64(tags, _mm256_set1_epi64x((int64_t)tag));
        matches |= (unsigned)_mm256_movemask_pd((__m256d)equal) << 4 * half;
    }
    return matches & 0x7f;
}

WIDE_TARGET static void find_avx512(void *call, size_t first, size_t count, prefetch_scheme scheme)
{
    find_part(call, first, count, scheme, match_avx512);
}

AVX2_TARGET static void find_avx2(void *call, size_t first, size_t count, prefetch_scheme scheme)
{
    find_part(call, first, count, scheme, match_avx2);
}
#endif

/* By probe_kind. Until a long list has been timed, AVX-512 stands for the newer cores. */
static struct prober {
    tuned_loop *loop;
    prefetch_tuner tuner;
} probers[] = {{find_portably, {.best = PREFETCH_SPREAD}},
#ifdef __x86_64__
               {find_avx2, {.best = PREFETCH_SPREAD}},
               {find_avx512, {.best = PREFETCH_TO_L1}}
#endif
};

probe_kind index_best_probe(void)
{
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2"))
        return CPU_IS_WIDE() ? PROBE_AVX512 : PROBE_AVX2;
#endif
    return PROBE_PORTABLE;
}

/* Setting up the passes would cost more than they save. */
static size_t find_few(const row_index *index, const row_meta *meta, const uint64_t *hashes,
                       size_t count, uint32_t *slots)
{
    uint64_t slot_mask = index_slot_mask(index);
    size_t absent = 0;
    for (size_t i = 0; i < count; i++) {
        index_place place = place_of_hash(index, hashes[i]);
        unsigned matches = bucket_matches(place.home, place.tag, slot_mask);
        uint32_t slot = matches ? bucket_slot(place.home, __builtin_ctz(matches), slot_mask)
                                : place.home->overflow;
        while (!matches && slot != NO_SLOT && meta[slot].hash != hashes[i]) slot = meta[slot].next;
        slots[i] = slot;
        absent += slot == NO_SLOT;
    }
    return absent;
}

size_t index_find(const row_index *index, const row_meta *meta, const uint64_t *hashes,
                  size_t count, uint32_t *slots)
{
    if (count <= FEW) return find_few(index, meta, hashes, count, slots);
    struct prober *prober = &probers[index->probe];
    find_call call = {index, meta, hashes, slots, 0};
    tuner_run(&prober->tuner, count, count, prober->loop, &call);
    return call.absent;
}

void index_prefetch(const row_index *index, const uint64_t *hashes, size_t count)
{
    const bucket *homes[GROUP];
    for (size_t first = 0; first < count; first += GROUP) {
        size_t length = MIN(count - first, GROUP);
        for (size_t i = 0; i < length; i++) homes[i] = place_of_hash(index, hashes[first + i]).home;
        for (size_t i = 0; i < length; i++) prefetch_line(homes[i]);
    }
}
