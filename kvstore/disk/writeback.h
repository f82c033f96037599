/* Rows on their way to disk. The caller fills one bounded map while a thread writes the other.
 * Both can be read, and a map is emptied only once a run has it, so a failed write loses nothing:
 * it is tried again whenever a caller needs the room. */
#pragma once

#include "kvstore/disk/collector.h"

typedef struct writeback writeback;

status writeback_create(run_set *set, collector *upkeep, size_t map_bytes, writeback **created);

/* Discards what is not yet written. */
void writeback_destroy(writeback *self);
void writeback_resize(writeback *self, size_t map_bytes);

/* Opens a cut in the set, for the buffered rows too. */
status writeback_open_cut(writeback *self);

/* Writes the rows from before the cut. Unlike writeback_drain, it may run beside puts. */
status writeback_write_earlier(writeback *self);

/* Whether that many more bytes would leave half a map free, or the thread has nothing to do. */
bool writeback_has_room(writeback *self, size_t record_bytes);

/* Waits for room for that many puts and leaves, and stays locked until writeback_end. More than a
 * map's worth is taken too, alone. A put of size 0 deletes. */
status writeback_begin(writeback *self, size_t count, size_t record_bytes);
row_record *writeback_put(writeback *self, uint32_t table, uint64_t hash, size_t size,
                          bool resident);
row_record *writeback_put_earlier(writeback *self, uint32_t table, uint64_t hash, size_t size);
void writeback_leave(writeback *self, uint32_t table, uint64_t hash);
void writeback_expect(const writeback *self, uint32_t table, uint64_t hash, bool earlier);
void writeback_end(writeback *self);

/* As run_set_release, but the thread may do it a little later. */
void writeback_release(writeback *self, uint32_t table, const uint64_t *hashes,
                       const uint64_t *addresses, size_t count);

/* Writes everything, and frees the maps' memory. */
status writeback_drain(writeback *self);

/* Visits the buffered rows, and leaves in `wanted`, in order, those that are neither buffered nor
 * deleted. Such a row has the address TOMBSTONE, which is no run's and later than any. */
status writeback_read(writeback *self, uint32_t table, sort_item *wanted, size_t *count,
                      row_visitor visit, void *context);

/* Appends, as keys, the hashes of the buffered rows in the range. */
status writeback_list(writeback *self, uint32_t table, hash_range range, buffer *items,
                      size_t *count);

/* The table's buffered rows that are not resident. */
uint64_t writeback_count(writeback *self, uint32_t table);
size_t writeback_bytes(writeback *self);
