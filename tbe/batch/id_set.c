#include "tbe/batch/id_set.h"

#include "kvstore/base/wide.h"
#include "kvstore/row/hash.h"

#include <string.h>

enum { BLOCK = 256, AHEAD = 16 };

static size_t cells_for(size_t total)
{
    size_t cells = 16;
    while (cells < 2 * total) cells *= 2;
    return cells;
}

size_t id_set_cell_bytes(size_t total)
{
    return cells_for(total) * sizeof(uint32_t);
}

status id_set_reserve(id_set *set, size_t total)
{
    return buffer_reserve(&set->memory, (total + 1) * (sizeof(uint64_t) + 2 * sizeof(uint32_t)));
}

status id_set_begin(id_set *set, size_t total, buffer *cells)
{
    TRY(id_set_reserve(set, total));
    TRY(buffer_reserve(cells, id_set_cell_bytes(total)));
    set->count = set->total = 0;
    set->hashes = set->memory.data;
    set->counts = (uint32_t *)(set->hashes + total + 1);
    set->places = set->counts + total + 1;
    set->cells = cells->data;
    set->cell_mask = cells_for(total) - 1;
    memset(set->cells, 0xff, id_set_cell_bytes(total));
    memset(set->counts, 0, total * sizeof *set->counts);
    return STATUS_OK;
}

void id_set_add_hashes(id_set *set, const uint64_t *hashes, size_t count)
{
    uint64_t *restrict distinct = set->hashes;
    uint32_t *restrict counts = set->counts;
    uint32_t *restrict places = set->places + set->total;
    uint32_t *restrict cells = set->cells;
    size_t mask = set->cell_mask;
    uint32_t next = (uint32_t)set->count;
    for (size_t i = 0; i < count; i++) {
        if (i + AHEAD < count) __builtin_prefetch(&cells[hashes[i + AHEAD] & mask]);
        /* Whether a hash is new is unpredictable, so no branch asks. It is written to the next
         * place in any case, which is where an empty cell, all ones, then leads. */
        uint64_t hash = hashes[i];
        distinct[next] = hash;
        size_t cell = hash & mask;
        uint32_t place = MIN(cells[cell], next);
        while (__builtin_expect(distinct[place] != hash, 0)) {
            cell = (cell + 1) & mask;
            place = MIN(cells[cell], next);
        }
        cells[cell] = places[i] = place;
        counts[place]++;
        next += place == next;
    }
    set->count = next;
    set->total += count;
}

LOOP_BODY void hash_each(const uint64_t *ids, size_t count, uint64_t *hashes)
{
    for (size_t i = 0; i < count; i++) hashes[i] = hash_of_id(ids[i]);
}

WIDE_TARGET static void hash_wide(const uint64_t *ids, size_t count, uint64_t *hashes)
{
    hash_each(ids, count, hashes);
}

void hash_ids(const uint64_t *ids, size_t count, uint64_t *hashes)
{
    if (CPU_IS_WIDE())
        hash_wide(ids, count, hashes);
    else
        hash_each(ids, count, hashes);
}

void id_set_add_ids(id_set *set, const uint64_t *ids, size_t count)
{
    uint64_t hashes[BLOCK];
    for (size_t first = 0; first < count; first += BLOCK) {
        size_t length = MIN(count - first, BLOCK);
        hash_ids(ids + first, length, hashes);
        id_set_add_hashes(set, hashes, length);
    }
}

bool id_set_has_ids(const id_set *set, size_t first, const uint64_t *ids, size_t count)
{
    uint64_t hashes[BLOCK], differences = 0;
    for (size_t done = 0; done < count && !differences; done += BLOCK) {
        size_t length = MIN(count - done, BLOCK);
        const uint32_t *places = set->places + first + done;
        hash_ids(ids + done, length, hashes);
        for (size_t i = 0; i < length; i++) differences |= hashes[i] ^ set->hashes[places[i]];
    }
    return !differences;
}

status id_set_of_ids(id_set *set, const uint64_t *ids, size_t count)
{
    buffer cells = {0};
    status result = id_set_begin(set, count, &cells);
    if (result == STATUS_OK) id_set_add_ids(set, ids, count);
    buffer_free(&cells);
    return result;
}

void id_set_free(id_set *set)
{
    buffer_free(&set->memory);
}
