/* Finding many hashes in the index at once, in passes that each do one thing. */
#include "kvstore/base/wide.h"
#include "kvstore/memory/index.h"
#include "kvstore/row/half.h"

#ifdef __x86_64__
#include <immintrin.h>
#define AVX2_TARGET __attribute__((target("avx2,bmi,bmi2")))
#endif

enum { BURST = 64, BLOCK = 4096, FEW = 4 };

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

LOOP_BODY void fetch_buckets(const row_index *index, const uint32_t *numbers, size_t count)
{
    for (size_t i = 0; i < count; i++) prefetch_line(bucket_at(index, numbers[i]));
}

/* All chains advance one link at a time, so that their cache misses overlap. */
static void follow_chains(const row_meta *meta, const uint64_t *hashes, uint32_t *slots,
                          uint16_t *listed, size_t count)
{
    while (count) {
        size_t still_listed = 0;
        for (size_t i = 0; i < count; i++) prefetch_line(&meta[slots[listed[i]]]);
        for (size_t i = 0; i < count; i++) {
            uint16_t at = listed[i];
            uint32_t slot = slots[at], next = meta[slot].next;
            uint32_t differs = meta[slot].hash != hashes[at];
            slots[at] = slot ^ ((slot ^ next) & -differs);
            listed[still_listed] = at;
            still_listed += differs & (next != NO_SLOT);
        }
        count = still_listed;
    }
}

/* The lowest way wins, so a free one cannot hide the row whose tag is 0. */
LOOP_BODY uint32_t look_in_bucket(const bucket *home, unsigned matches, uint64_t slot_mask)
{
    uint32_t slot = bucket_slot(home, matches ? __builtin_ctz(matches) : 0, slot_mask);
    uint32_t head = home->overflow;
    __asm__("" : "+r"(slot), "+r"(head)); /* both are loaded, so that no branch is needed */
    return matches ? slot : head;
}

/* Until a hash is looked for, its place in `slots` holds its bucket's number. As in the kernels,
 * cores with AVX-512 do best with prefetches in bursts, and older ones with a steady flow. */
LOOP_BODY void find_block(row_index index, const row_meta *meta, const uint64_t *hashes,
                          size_t count, uint32_t *slots, match_fn *match, bool in_bursts)
{
    uint64_t slot_mask = index_slot_mask(&index);
    uint64_t tags[2][BURST];
    uint16_t chained[BLOCK];
    size_t chained_count = 0;
    place_hashes(index, hashes, MIN(count, BURST), slots, tags[0]);
    fetch_buckets(&index, slots, MIN(count, BURST));
    for (size_t first = 0, turn = 0; first < count; first += BURST, turn ^= 1) {
        size_t end = MIN(count, first + BURST), ahead = MIN(count - end, BURST);
        place_hashes(index, hashes + end, ahead, slots + end, tags[!turn]);
        if (in_bursts) fetch_buckets(&index, slots + end, ahead);
        for (size_t i = first; i < end; i++) {
            if (!in_bursts && i + BURST < count) prefetch_line(bucket_at(&index, slots[i + BURST]));
            const bucket *home = bucket_at(&index, slots[i]);
            unsigned matches = match(home, tags[turn][i - first], slot_mask);
            uint32_t slot = slots[i] = look_in_bucket(home, matches, slot_mask);
            chained[chained_count] = (uint16_t)i;
            chained_count += !matches & (slot != NO_SLOT);
        }
    }
    follow_chains(meta, hashes, slots, chained, chained_count);
}

LOOP_BODY size_t find_all(const row_index *index, const row_meta *meta, const uint64_t *hashes,
                          size_t count, uint32_t *slots, match_fn *match, bool in_bursts)
{
    size_t absent = 0;
    for (size_t first = 0; first < count; first += BLOCK) {
        size_t length = MIN(count - first, BLOCK);
        find_block(*index, meta, hashes + first, length, slots + first, match, in_bursts);
        uint32_t zeros = 0;
        for (size_t i = first; i < first + length; i++) zeros += slots[i] == NO_SLOT;
        absent += zeros;
    }
    return absent;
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

WIDE_TARGET static size_t find_avx512(const row_index *index, const row_meta *meta,
                                      const uint64_t *hashes, size_t count, uint32_t *slots)
{
    return find_all(index, meta, hashes, count, slots, match_avx512, true);
}

AVX2_TARGET static size_t find_avx2(const row_index *index, const row_meta *meta,
                                    const uint64_t *hashes, size_t count, uint32_t *slots)
{
    return find_all(index, meta, hashes, count, slots, match_avx2, false);
}
#endif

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
        uint32_t slot = look_in_bucket(place.home, matches, slot_mask);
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
#ifdef __x86_64__
    if (index->probe == PROBE_AVX512) return find_avx512(index, meta, hashes, count, slots);
    if (index->probe == PROBE_AVX2) return find_avx2(index, meta, hashes, count, slots);
#endif
    return find_all(index, meta, hashes, count, slots, bucket_matches, false);
}

void index_prefetch(const row_index *index, const uint64_t *hashes, size_t count)
{
    const bucket *homes[BURST];
    for (size_t first = 0; first < count; first += BURST) {
        size_t length = MIN(count - first, BURST);
        for (size_t i = 0; i < length; i++) homes[i] = place_of_hash(index, hashes[first + i]).home;
        for (size_t i = 0; i < length; i++) prefetch_line(homes[i]);
    }
}
