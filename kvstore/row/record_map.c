#include "kvstore/row/record_map.h"

#include "kvstore/base/cache_line.h"
#include "kvstore/row/hash.h"

enum { MIN_CELLS = 1024 };

void record_map_free(record_map *map)
{
    slab_free(&map->entries);
    slab_free(&map->records);
    slab_free(&map->cells);
    *map = (record_map){0};
}

void record_map_clear(record_map *map)
{
    if (map->count) memset(map->cells.base, 0, map->cell_count * sizeof(uint32_t));
    map->count = map->record_bytes = 0;
}

void record_map_trim(record_map *map)
{
    slab_trim(&map->entries, map->count * sizeof(map_entry), true);
    slab_trim(&map->records, map->record_bytes + 1, true);
}

size_t record_map_size_with(const record_map *map, size_t count, size_t record_bytes)
{
    size_t overhead = sizeof(map_entry) + 4 * sizeof(uint32_t);
    return (map->count + count) * overhead + map->record_bytes + record_bytes;
}

size_t record_map_bytes(const record_map *map)
{
    return map->entries.committed + map->records.committed + map->cells.committed;
}

/* A cell holds its entry's index plus one, and in the bits above that, those of the key's mix. So a
 * search for an absent key rarely looks at an entry. */
static uint32_t mix_of(uint32_t table, uint64_t hash)
{
    return (uint32_t)hash_of_id(hash + table);
}

static uint32_t index_bits(const record_map *map)
{
    return (uint32_t)(map->cell_count - 1);
}

void record_map_prefetch(const record_map *map, uint32_t table, uint64_t hash)
{
    if (map->count)
        prefetch_line((uint32_t *)map->cells.base + (mix_of(table, hash) & index_bits(map)));
}

static map_entry *entry_of(const record_map *map, uint32_t cell)
{
    return record_map_entry(map, (cell & index_bits(map)) - 1);
}

/* The key's cell, or the empty one where it would go. */
static uint32_t *cell_of(const record_map *map, uint32_t table, uint64_t hash)
{
    uint32_t mix = mix_of(table, hash);
    for (uint32_t at = mix;; at++) {
        uint32_t *cell = (uint32_t *)map->cells.base + (at & index_bits(map));
        if (!*cell) return cell;
        if ((*cell ^ mix) & ~index_bits(map)) continue;
        const map_entry *entry = entry_of(map, *cell);
        if (entry->hash == hash && entry->table == table) return cell;
    }
}

static uint32_t cell_for(const record_map *map, uint32_t table, uint64_t hash, size_t index)
{
    return (mix_of(table, hash) & ~index_bits(map)) | (uint32_t)(index + 1);
}

status record_map_reserve(record_map *map, size_t count, size_t record_bytes)
{
    size_t entries = map->count + count;
    TRY(slab_grow(&map->entries, entries * sizeof(map_entry)));
    TRY(slab_grow(&map->records, map->record_bytes + record_bytes + 1));
    size_t cells = MAX(map->cell_count, MIN_CELLS);
    while (cells < 2 * entries) cells *= 2;
    if (cells == map->cell_count) return STATUS_OK;

    TRY(slab_grow(&map->cells, cells * sizeof(uint32_t)));
    memset(map->cells.base, 0, cells * sizeof(uint32_t));
    map->cell_count = cells;
    for (size_t i = 0; i < map->count; i++) {
        const map_entry *entry = record_map_entry(map, i);
        *cell_of(map, entry->table, entry->hash) = cell_for(map, entry->table, entry->hash, i);
    }
    return STATUS_OK;
}

map_entry *record_map_put(record_map *map, uint32_t table, uint64_t hash, size_t size)
{
    uint32_t *cell = cell_of(map, table, hash);
    if (!*cell) *cell = cell_for(map, table, hash, map->count++);
    map_entry *entry = entry_of(map, *cell);
    *entry = (map_entry){hash, map->record_bytes, table, (uint32_t)size, 0};
    map->record_bytes += size;
    return entry;
}

map_entry *record_map_find(const record_map *map, uint32_t table, uint64_t hash)
{
    uint32_t cell = map->count ? *cell_of(map, table, hash) : 0;
    return cell ? entry_of(map, cell) : NULL;
}
