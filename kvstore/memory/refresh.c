#include "kvstore/memory/refresh.h"

#include "kvstore/base/bitmap.h"
#include "kvstore/memory/fill.h"

#include <stdlib.h>

/* A row costs about FETCH_COST times as much to fetch as to meet in a stream. */
enum { BLOCK = 1024, AGES = 1024, FETCH_COST = 8, AHEAD = 8 };

/* Bitmaps by slot. */
typedef struct stale_set {
    uint64_t *stale;
    uint64_t *wanted; /* the stale rows that may have a new version, which is not yet loaded */
    size_t words;
} stale_set;

/* The row's record follows this header. */
typedef struct new_version {
    uint32_t table, slot, address_low;
} new_version;

struct cache_refresh {
    row_shard *shard;
    disk_reader *next;
    const uint32_t *numbers;
    uint32_t *table_of_number; /* UINT32_MAX for a table that the store lacks */
    uint32_t number_count;
    stale_set (*sets)[SETS]; /* by table */
    bool needs_search;       /* rows have moved since the bitmaps were made */
    uint64_t wanted_rows;
    uint64_t bytes_by_age[AGES]; /* that the wanted rows' new versions take */

    slab versions;
    size_t version_bytes, room;
};

static size_t version_size(const row_set *set)
{
    return sizeof(new_version) + record_size(&set->shape, true);
}

static row_set *set_of(const cache_refresh *self, uint32_t table, int set)
{
    return &self->shard->tables[table].sets[set];
}

/* Lists up to BLOCK of the bits in the words below *end, highest first, and lowers *end. */
static size_t next_bits(const uint64_t *bitmap, size_t *end, uint32_t *slots)
{
    size_t count = 0;
    while (*end && count + 64 <= BLOCK) {
        for (uint64_t word = bitmap[--*end]; word;) {
            int bit = 63 - __builtin_clzll(word);
            slots[count++] = (uint32_t)(*end * 64 + (size_t)bit);
            word ^= UINT64_C(1) << bit;
        }
    }
    return count;
}

/* From the top down, so that no row that is still to go is moved. */
static void remove_rows(row_set *set, const uint64_t *bitmap, size_t words)
{
    uint32_t slots[BLOCK];
    while (words) row_set_remove(set, slots, next_bits(bitmap, &words, slots));
    row_set_trim(set, true);
}

/* ---- Finding the stale rows ---- */

static uint32_t age_of(const cache_refresh *self, const row_meta *meta)
{
    return MIN(self->shard->cache_clock - fill_last_lookup(meta), AGES - 1);
}

static void find_stale_in(cache_refresh *self, uint32_t table, int which)
{
    const row_set *set = set_of(self, table, which);
    const stale_set *found = &self->sets[table][which];
    /* After a rename, the same files may hold another table's rows under this name. */
    bool is_renumbered = self->numbers[table] != self->shard->tables[table].number;
    memset(found->stale, 0, 2 * found->words * sizeof(uint64_t));
    for (uint32_t slot = 1; slot <= set->count; slot++) {
        const row_meta *meta = &row_set_meta(set)[slot];
        const cached_usage *cached = &meta->cached;
        known_row row = {meta->hash,
                         cached->address_low,
                         {{cached->last_step, cached->last_second}, .count = cached->count},
                         row_set_weights(set, slot)};
        row_verdict change =
            is_renumbered ? ROW_MAY_DIFFER : reader_compare(self->next, self->numbers[table], &row);
        if (change == ROW_SAME) continue;
        bit_flip(found->stale, slot);
        if (change == ROW_EXPIRED || which == SET_UNADMITTED) continue;
        bit_flip(found->wanted, slot);
        self->wanted_rows++;
        self->bytes_by_age[age_of(self, meta)] += version_size(set);
    }
}

static void find_stale(cache_refresh *self)
{
    self->wanted_rows = 0;
    memset(self->bytes_by_age, 0, sizeof self->bytes_by_age);
    for (uint32_t t = 0; t < self->shard->table_count; t++)
        for (int set = 0; set < SETS; set++) find_stale_in(self, t, set);
}

status cache_refresh_begin(row_shard *shard, disk_reader *next, const uint32_t *numbers,
                           cache_refresh **begun)
{
    TRY(ALLOC(*begun, 1));
    cache_refresh *self = *begun;
    self->shard = shard;
    self->next = next;
    self->numbers = numbers;
    for (uint32_t t = 0; t < shard->table_count; t++)
        self->number_count = MAX(self->number_count, numbers[t] + 1);
    TRY(ALLOC(self->table_of_number, self->number_count));
    memset(self->table_of_number, 0xff, self->number_count * sizeof(uint32_t));
    TRY(ALLOC(self->sets, shard->table_count));
    for (uint32_t t = 0; t < shard->table_count; t++) {
        self->table_of_number[numbers[t]] = t;
        for (int set = 0; set < SETS; set++) {
            stale_set *found = &self->sets[t][set];
            found->words = set_of(self, t, set)->count / 64 + 1;
            TRY(ALLOC(found->stale, 2 * found->words));
            found->wanted = found->stale + found->words;
        }
    }
    find_stale(self);
    return STATUS_OK;
}

void cache_refresh_free(cache_refresh *self)
{
    if (!self) return;
    for (uint32_t t = 0; self->sets && t < self->shard->table_count; t++)
        for (int set = 0; set < SETS; set++) free(self->sets[t][set].stale);
    free(self->sets);
    free(self->table_of_number);
    slab_free(&self->versions);
    free(self);
}

/* ---- Making room ---- */

/* Leaves `wanted` set for the rows above that age, and for `bytes` of those at it. */
static void keep_oldest(cache_refresh *self, uint32_t table, uint32_t age, int64_t *bytes)
{
    const row_set *set = set_of(self, table, SET_ADMITTED);
    uint64_t *wanted = self->sets[table][SET_ADMITTED].wanted;
    for (uint32_t slot = 1; slot <= set->count; slot++) {
        if (!bit_at(wanted, slot)) continue;
        uint32_t own = age_of(self, &row_set_meta(set)[slot]);
        if (own == age && *bytes > 0)
            *bytes -= (int64_t)version_size(set);
        else if (own <= age)
            bit_flip(wanted, slot);
    }
}

void cache_refresh_fit(cache_refresh *self, size_t room)
{
    int64_t excess = -(int64_t)room;
    for (uint32_t age = 0; age < AGES; age++) excess += (int64_t)self->bytes_by_age[age];
    self->room = room;
    if (excess <= 0) return;
    /* A row that goes needs no room for a new version, and gives its own to another's. */
    int64_t left = (excess + 1) / 2;
    self->room += (size_t)left;
    uint32_t age = AGES - 1;
    for (; left > (int64_t)self->bytes_by_age[age]; age--) left -= (int64_t)self->bytes_by_age[age];
    for (uint32_t t = 0; t < self->shard->table_count; t++) {
        const stale_set *found = &self->sets[t][SET_ADMITTED];
        keep_oldest(self, t, age, &left);
        remove_rows(set_of(self, t, SET_ADMITTED), found->wanted, found->words);
    }
    self->needs_search = true;
}

/* ---- Loading ---- */

static status set_aside(cache_refresh *self, uint32_t table, uint32_t slot,
                        const row_record *record, uint64_t address)
{
    uint64_t *wanted = self->sets[table][SET_ADMITTED].wanted;
    size_t size = version_size(set_of(self, table, SET_ADMITTED));
    if (!bit_at(wanted, slot)) return STATUS_OK;
    bit_flip(wanted, slot);
    if (!record_weights(record) || self->version_bytes + size > self->room) return STATUS_OK;
    TRY(slab_grow(&self->versions, self->version_bytes + size));
    new_version *version = (new_version *)((char *)self->versions.base + self->version_bytes);
    *version = (new_version){table, slot, (uint32_t)address};
    memcpy(version + 1, record, size - sizeof *version);
    self->version_bytes += size;
    bit_flip(self->sets[table][SET_ADMITTED].stale, slot);
    return STATUS_OK;
}

static status take_streamed(void *context, const streamed_row *row, bool *resident)
{
    cache_refresh *self = context;
    *resident = false;
    uint32_t slot,
        table = row->table < self->number_count ? self->table_of_number[row->table] : UINT32_MAX;
    if (table == UINT32_MAX) return STATUS_OK;
    row_set_find(set_of(self, table, SET_ADMITTED), &row->hash, 1, &slot);
    return set_aside(self, table, slot, row->record, row->address);
}

typedef struct fetch_block {
    cache_refresh *self;
    uint32_t table;
    uint32_t slots[BLOCK];
} fetch_block;

static status take_fetched(void *context, uint64_t place, const row_record *record,
                           uint64_t address)
{
    const fetch_block *block = context;
    return set_aside(block->self, block->table, block->slots[place], record, address);
}

static status fetch_wanted(cache_refresh *self, uint32_t table)
{
    const stale_set *found = &self->sets[table][SET_ADMITTED];
    const row_meta *meta = row_set_meta(set_of(self, table, SET_ADMITTED));
    fetch_block block = {.self = self, .table = table};
    for (size_t words = found->words; words;) {
        uint64_t hashes[BLOCK] = {0};
        size_t count = next_bits(found->wanted, &words, block.slots);
        for (size_t i = 0; i < count; i++) hashes[i] = meta[block.slots[i]].hash;
        TRY(reader_fetch(self->next, self->numbers[table], hashes, count, take_fetched, &block));
    }
    return STATUS_OK;
}

status cache_refresh_load(cache_refresh *self)
{
    if (self->needs_search) find_stale(self);
    if (!self->wanted_rows) return STATUS_OK;
    row_stream stream = {self->shard->owned, .visit = take_streamed, .context = self};
    if (reader_count_new(self->next, self->shard->reader) / FETCH_COST < self->wanted_rows)
        TRY(reader_stream(self->next, &stream, self->shard->reader));
    /* What is left has been erased, or lies in a file that both checkpoints have. */
    for (uint32_t t = 0; t < self->shard->table_count; t++) TRY(fetch_wanted(self, t));
    return STATUS_OK;
}

/* ---- Applying ---- */

static const new_version *version_at(const cache_refresh *self, size_t *offset)
{
    const new_version *version = (const new_version *)((char *)self->versions.base + *offset);
    *offset += version_size(set_of(self, version->table, SET_ADMITTED));
    return version;
}

void cache_refresh_apply(cache_refresh *self)
{
    for (size_t offset = 0, ahead = 0, lead = 0; offset < self->version_bytes; lead--) {
        for (; lead < AHEAD && ahead < self->version_bytes; lead++) {
            const new_version *later = version_at(self, &ahead);
            row_set_prefetch(set_of(self, later->table, SET_ADMITTED), later->slot);
        }
        const new_version *version = version_at(self, &offset);
        row_set *set = set_of(self, version->table, SET_ADMITTED);
        row_meta *meta = &row_set_meta(set)[version->slot];
        uint32_t last_lookup = fill_last_lookup(meta);
        row_set_load(set, version->slot, (const row_record *)(version + 1));
        fill_label(meta, version->address_low, last_lookup);
    }
    for (uint32_t t = 0; t < self->shard->table_count; t++)
        for (int set = 0; set < SETS; set++)
            remove_rows(set_of(self, t, set), self->sets[t][set].stale, self->sets[t][set].words);
}
