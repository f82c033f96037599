/* Gives the disk space of forgotten rows back. A background thread compacts a table once about a
 * quarter of it is deleted or expired, so the cost per forgotten row is bounded. */
#pragma once

#include "kvstore/disk/rocksdb/disk.h"

typedef struct reclaimer reclaimer;

/* `shapes` must outlive it. Destroy it even after a failure. */
status reclaimer_create(disk_db *db, const row_shape *shapes, uint32_t table_count,
                        reclaimer **created);
void reclaimer_destroy(reclaimer *self);

/* These are thread-safe, and ask for a look at the tables concerned. */
void reclaimer_note_written(reclaimer *self, const record_map *rows);
void reclaimer_note_rule(reclaimer *self, uint32_t table, const expiry_rule *rule);

/* Waits until nothing is left to look at, or the time is up. */
void reclaimer_wait(reclaimer *self, double seconds);
