/* Changes on their way to disk, in a queue of buffers. The caller fills the newest, while a thread
 * writes the oldest. All can be read, and a buffer goes only once it has been applied. So a failed
 * write loses nothing: it is tried again whenever a caller needs the room. */
#pragma once

#include "kvstore/disk/collector.h"
#include "kvstore/disk/prefetch.h"

typedef struct writeback writeback;

/* It holds two buffers of `buffer_bytes`, or more that are smaller. */
status writeback_create(disk_state *state, file_store *files, const disk_tables *tables,
                        collector *upkeep, size_t buffer_bytes, writeback **created);

/* Discards what is not yet written. */
void writeback_destroy(writeback *self);
void writeback_resize(writeback *self, size_t buffer_bytes);

/* Waits for room, and takes all the changes or none. More than a buffer's worth is taken too. */
status writeback_add(writeback *self, uint32_t table, const row_change *changes, size_t count,
                     record_source fill, void *context);

/* Whether that many more bytes would leave half a buffer free, or the thread has nothing to do. */
bool writeback_has_room(writeback *self, size_t record_bytes);

/* As state_release, but the thread may do it a little later. */
void writeback_release(writeback *self, uint32_t table, const uint64_t *hashes,
                       const uint64_t *addresses, size_t count);

/* Gives the changes so far their addresses, and starts to write them. It never waits. */
void writeback_seal(writeback *self);

/* Waits until the changes so far have been applied, and if `freeing`, gives the buffers' memory
 * back. It may run beside writeback_add. */
status writeback_flush(writeback *self, bool freeing);

/* Has the state's view opened once the changes so far have been applied, and before any later one.
 * writeback_take_view is as state_take_view. */
status writeback_request_view(writeback *self);
snapshot *writeback_take_view(writeback *self);

/* Visits the buffered rows that `rules` do not expire, as UNWRITTEN. Leaves those wanted that no
 * buffer knows of. */
status writeback_read(writeback *self, const rule_set *rules, wanted_rows *wanted);

/* Appends, as keys, the hashes of the buffered rows in the range. */
status writeback_list(writeback *self, uint32_t table, hash_range range, buffer *items,
                      size_t *count);

/* The table's buffered rows that are not resident. */
uint64_t writeback_count(writeback *self, uint32_t table);

/* Sets spilled_bytes, write_buffer_bytes and in_flight_bytes, and adds to memory_bytes. */
void writeback_measure(writeback *self, disk_usage *usage);
