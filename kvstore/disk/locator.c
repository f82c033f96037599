#include "kvstore/disk/locator.h"

#include "kvstore/base/cache_line.h"

#include <stdlib.h>
#include <string.h>

enum { FIRST_SLOTS = 16, SPLIT_ENTRIES = 4096, FIND_BURST = 64 };
enum { EMPTY };

typedef struct __attribute__((packed)) leaf_entry {
    uint64_t key;
    uint32_t offset; /* from the base; or EMPTY */
} leaf_entry;

/* Linear probing that keeps the entries in key order, so that a miss ends as soon as a hit would.
 * Nothing wraps around: spare slots follow the homes, and the last one stays empty. */
typedef struct leaf {
    uint64_t first; /* hash */
    leaf_entry *entries;
    uint32_t homes, slots, count;
} leaf;

typedef struct table_leaves {
    buffer list;
    size_t count;
} table_leaves;

/* A leaf's hashes share their high bits, so a multiplication spreads them. It can be undone. */
static uint64_t key_of(uint64_t hash)
{
    return hash * UINT64_C(0x9e3779b97f4a7c15);
}

static uint64_t hash_of(const leaf_entry *entry)
{
    return entry->key * UINT64_C(0xf1de83e19937733d);
}

status locator_create(uint32_t table_count, uint64_t near, locator **created)
{
    TRY(alloc_zeroed(created, 1, sizeof(locator) + table_count * sizeof(table_leaves)));
    **created =
        (locator){(table_leaves *)(*created + 1), table_count, .base = near - (UINT64_C(1) << 31)};
    return STATUS_OK;
}

void locator_free(locator *self)
{
    for (uint32_t t = 0; self && t < self->table_count; t++) {
        table_leaves *table = &self->tables[t];
        for (size_t i = 0; i < table->count; i++) free(((leaf *)table->list.data)[i].entries);
        buffer_free(&table->list);
    }
    free(self);
}

bool locator_is_aging(const locator *self, uint64_t address)
{
    return address - self->base > UINT64_C(3) << 30;
}

static leaf *leaf_of(const table_leaves *table, uint64_t hash)
{
    leaf *found = table->list.data;
    for (size_t left = table->count; left > 1; left -= left / 2)
        found += found[left / 2].first <= hash ? left / 2 : 0;
    return found;
}

static leaf_entry *home_of(const leaf *part, uint64_t key)
{
    return part->entries + multiply_high(key, part->homes);
}

/* The key's entry, or the place where it belongs. */
static leaf_entry *probe(leaf_entry *at, uint64_t key)
{
    while (at->offset != EMPTY && at->key < key) at++;
    return at;
}

static uint64_t address_of(const locator *self, const leaf_entry *entry)
{
    return self->base + entry->offset;
}

/* The prefetches have a loop of their own, so that their misses of the TLB overlap. */
static void prefetch_homes(const table_leaves *table, const uint64_t *hashes, size_t count,
                           size_t lines, leaf_entry **homes)
{
    for (size_t i = 0; i < count; i++)
        homes[i] = home_of(leaf_of(table, hashes[i]), key_of(hashes[i]));
    for (size_t i = 0; i < count; i++)
        for (size_t line = 0; line < lines; line++)
            prefetch_line((const char *)homes[i] + line * CACHE_LINE);
}

void locator_prefetch(const locator *self, uint32_t table, const uint64_t *hashes, size_t count)
{
    leaf_entry *homes[FIND_BURST];
    for (size_t first = 0; self->tables[table].count && first < count; first += FIND_BURST)
        prefetch_homes(&self->tables[table], hashes + first, MIN(count - first, FIND_BURST), 3,
                       homes);
}

void locator_find(const locator *self, uint32_t table, const uint64_t *hashes, size_t count,
                  uint64_t *addresses)
{
    if (!self->count || !self->tables[table].count) return;
    for (size_t first = 0; first < count; first += FIND_BURST) {
        leaf_entry *homes[FIND_BURST];
        size_t length = MIN(count - first, FIND_BURST);
        prefetch_homes(&self->tables[table], hashes + first, length, 2, homes);
        for (size_t i = 0; i < length; i++) {
            uint64_t key = key_of(hashes[first + i]);
            const leaf_entry *entry = probe(homes[i], key);
            if (addresses[first + i] == NO_ADDRESS && entry->offset != EMPTY && entry->key == key)
                addresses[first + i] = address_of(self, entry);
        }
    }
}

/* Lays out those of a leaf's entries whose hashes are in the range. With no `into`, only counts
 * them, and finds the slots that they would take. */
static void lay_out(const leaf *from, hash_range range, leaf_entry *into, leaf *made)
{
    made->count = made->slots = 0;
    for (uint32_t slot = 0; slot < from->slots; slot++) {
        const leaf_entry *entry = &from->entries[slot];
        uint64_t hash = hash_of(entry);
        if (entry->offset == EMPTY || hash < range.first || hash > range.last) continue;
        made->slots = MAX(made->slots, (uint32_t)multiply_high(entry->key, made->homes));
        if (into) into[made->slots] = *entry;
        made->slots++;
        made->count++;
    }
}

/* A leaf starts three quarters full, and is rebuilt at nine tenths. */
static status rebuild(const leaf *from, hash_range range, uint32_t count, leaf *made)
{
    *made = (leaf){range.first, .homes = count + count / 3 + FIRST_SLOTS};
    lay_out(from, range, NULL, made);
    uint32_t slots = MAX(made->slots, made->homes) + FIRST_SLOTS + made->homes / 64;
    TRY(ALLOC(made->entries, slots));
    lay_out(from, range, made->entries, made);
    made->slots = slots;
    return STATUS_OK;
}

static uint64_t median_hash(const leaf *part)
{
    enum { SAMPLE = 63 };
    sort_item items[2 * SAMPLE];
    size_t count = 0;
    /* Key order is as good as random in the hashes. */
    for (const leaf_entry *entry = part->entries; count < SAMPLE; entry++)
        if (entry->offset != EMPTY) items[count++] = (sort_item){hash_of(entry), 0};
    sort_items(items, SAMPLE);
    return items[SAMPLE / 2].key;
}

/* Replaces a leaf by a larger one, or by two. */
static status make_room(locator *self, table_leaves *table, size_t index)
{
    TRY(buffer_extend(&table->list, (table->count + 1) * sizeof(leaf)));
    leaf *old = (leaf *)table->list.data + index;
    hash_range ranges[2] = {{old->first, UINT64_MAX}, {0, UINT64_MAX}};
    uint32_t counts[2] = {old->count, 0};
    size_t parts = old->count >= SPLIT_ENTRIES ? 2 : 1;
    leaf made[2] = {{0}};
    if (parts == 2) {
        ranges[1].first = median_hash(old);
        ranges[0].last = ranges[1].first - 1;
        lay_out(old, ranges[1], NULL, &made[1]);
        counts[1] = made[1].count;
        counts[0] -= counts[1];
    }
    for (size_t i = 0; i < parts; i++) {
        status result = rebuild(old, ranges[i], counts[i], &made[i]);
        if (result != STATUS_OK && i) free(made[0].entries);
        TRY(result);
    }
    self->bytes += ((uint64_t)made[0].slots + made[1].slots - old->slots) * sizeof(leaf_entry);
    free(old->entries);
    if (parts == 2) memmove(old + 2, old + 1, (table->count++ - index - 1) * sizeof(leaf));
    memcpy(old, made, parts * sizeof(leaf));
    return STATUS_OK;
}

/* False if the leaf has no room. */
static bool insert(locator *self, leaf *part, leaf_entry added)
{
    leaf_entry *at = probe(home_of(part, added.key), added.key), *gap = at;
    if (at->offset == EMPTY || at->key != added.key) {
        while (gap->offset != EMPTY) gap++;
        if (gap == part->entries + part->slots - 1 || part->count >= part->homes - part->homes / 10)
            return false;
        memmove(at + 1, at, (size_t)(gap - at) * sizeof *at);
        part->count++;
        self->count++;
    }
    *at = added;
    return true;
}

status locator_put(locator *self, uint32_t table, uint64_t hash, uint64_t address)
{
    uint64_t offset = address - self->base;
    if (offset == EMPTY || offset > UINT32_MAX)
        return FAIL(STATUS_IO_ERROR, "the index of rows on disk has not been written for too long");
    table_leaves *leaves = &self->tables[table];
    if (!leaves->count) {
        TRY(buffer_reserve(&leaves->list, sizeof(leaf)));
        TRY(rebuild(&(leaf){0}, ALL_HASHES, 0, leaves->list.data));
        self->bytes += ((leaf *)leaves->list.data)->slots * sizeof(leaf_entry);
        leaves->count = 1;
    }
    for (;;) {
        leaf *part = leaf_of(leaves, hash);
        if (insert(self, part, (leaf_entry){key_of(hash), (uint32_t)offset})) return STATUS_OK;
        TRY(make_room(self, leaves, (size_t)(part - (leaf *)leaves->list.data)));
    }
}

void locator_remove(locator *self, uint32_t table, uint64_t hash, uint64_t address)
{
    if (!self->tables[table].count) return;
    leaf *part = leaf_of(&self->tables[table], hash);
    uint64_t key = key_of(hash);
    leaf_entry *at = probe(home_of(part, key), key);
    if (at->offset == EMPTY || at->key != key || address_of(self, at) != address) return;
    for (; at[1].offset != EMPTY && home_of(part, at[1].key) <= at; at++) at[0] = at[1];
    at->offset = EMPTY;
    part->count--;
    self->count--;
}

status locator_scan(const locator *self, uint32_t table, hash_range *range, buffer *items,
                    size_t *count)
{
    range->last = UINT64_MAX;
    if (!self->count || !self->tables[table].count) return STATUS_OK;
    const table_leaves *leaves = &self->tables[table];
    const leaf *part = leaf_of(leaves, range->first);
    if (part + 1 < (leaf *)leaves->list.data + leaves->count) range->last = part[1].first - 1;
    TRY(buffer_extend(items, 2 * (*count + part->count) * sizeof(sort_item)));
    for (const leaf_entry *entry = part->entries; entry < part->entries + part->slots; entry++)
        if (entry->offset != EMPTY && hash_of(entry) >= range->first)
            ((sort_item *)items->data)[(*count)++] =
                (sort_item){hash_of(entry), address_of(self, entry)};
    return STATUS_OK;
}

status locator_visit(const locator *self,
                     status (*visit)(void *context, uint32_t table, uint64_t hash,
                                     uint64_t address),
                     void *context)
{
    buffer sorted = {0};
    status result = STATUS_OK;
    for (uint32_t t = 0; t < self->table_count; t++) {
        for (hash_range range = {0, 0}; range.last != UINT64_MAX && result == STATUS_OK;
             range.first = range.last + 1) {
            size_t count = 0;
            result = locator_scan(self, t, &range, &sorted, &count);
            sort_item *items = sorted.data;
            sort_items(items, count);
            for (size_t i = 0; i < count && result == STATUS_OK; i++)
                result = visit(context, t, items[i].key, items[i].value);
        }
    }
    buffer_free(&sorted);
    return result;
}
