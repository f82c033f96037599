/* Records by table and hash, appended to one block of memory and emptied all at once. */
#pragma once

#include "kvstore/base/slab.h"
#include "kvstore/row/record.h"

typedef struct map_entry {
    uint64_t hash;
    uint64_t offset;
    uint32_t table;
    uint32_t size : 24; /* of its record */
    uint32_t kind : 8;  /* its owner's */
} map_entry;

/* Zero it to start. */
typedef struct record_map {
    slab entries, records, cells;
    size_t count;
    size_t record_bytes;
    size_t cell_count;
} record_map;

void record_map_free(record_map *map);
void record_map_clear(record_map *map);

/* Gives back the memory that the entries and the records leave unused. */
void record_map_trim(record_map *map);

/* What the contents would take with this much more, and what the map holds in all. */
size_t record_map_size_with(const record_map *map, size_t count, size_t record_bytes);
size_t record_map_bytes(const record_map *map);

/* Makes room, so that this many puts cannot fail. Earlier pointers into the map go stale. */
status record_map_reserve(record_map *map, size_t count, size_t record_bytes);

/* Adds or replaces an entry, whose record the caller fills. */
map_entry *record_map_put(record_map *map, uint32_t table, uint64_t hash, size_t size);

/* NULL if there is none. */
map_entry *record_map_find(const record_map *map, uint32_t table, uint64_t hash);
void record_map_prefetch(const record_map *map, uint32_t table, uint64_t hash);

static inline map_entry *record_map_entry(const record_map *map, size_t index)
{
    return (map_entry *)map->entries.base + index;
}

static inline void *record_map_value(const record_map *map, const map_entry *entry)
{
    return (char *)map->records.base + entry->offset;
}
