/* Rows on their way to disk. The caller fills one bounded map while a thread writes the other.
 * Both can be read, and a map is emptied only once RocksDB has it, so a failed write loses nothing:
 * it is tried again whenever a caller needs the room. */
#pragma once

#include "kvstore/disk/reclaim.h"

typedef struct writeback writeback;

status writeback_create(disk_db *db, reclaimer *space, size_t map_bytes, writeback **created);

/* Discards what is not yet written. */
void writeback_destroy(writeback *self);

/* Waits for room, and gives the map to put that many records in. It stays locked until
 * writeback_end. More than a map's worth is taken too, alone. */
status writeback_begin(writeback *self, size_t count, size_t record_bytes, record_map **map);
void writeback_end(writeback *self);

/* Writes everything, and frees the maps' memory. */
status writeback_drain(writeback *self);

/* Gives the maps, newest first, locked until writeback_end. */
void writeback_inspect(writeback *self, const record_map *maps[2]);

size_t writeback_bytes(writeback *self);
