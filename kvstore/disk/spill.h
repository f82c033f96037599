/* Turns a write buffer into row files, and applies its changes. */
#pragma once

#include "kvstore/disk/state.h"
#include "kvstore/row/record_map.h"

/* A buffer may hold a row twice: as it was captured, and as it was changed later. So a key has a
 * bit above its table, which is set for the later change. An entry's kind is a change_kind. */
enum { NOT_CAPTURED = 1 << 16 };

static inline uint32_t buffered_table(uint32_t table, change_kind kind)
{
    return kind == CHANGE_CAPTURE ? table : table | NOT_CAPTURED;
}

static inline uint32_t table_of_entry(const map_entry *entry)
{
    return entry->table % NOT_CAPTURED;
}

/* How far a buffer has got. Zero it, and set `address` to the first of one for each entry. */
typedef struct spill_progress {
    uint64_t address; /* for the next row to apply */
    size_t applied;   /* entries */
    row_file *file;   /* that is being filled */
} spill_progress;

/* The captured rows come first, in a file of their own. After a failure, call it again to go on. */
status spill_buffer(disk_state *state, file_store *files, const record_map *map,
                    spill_progress *progress);
