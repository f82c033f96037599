/* The compaction filter, which drops the rows that their table's rule expires. */
#pragma once

#include "kvstore/base/status.h"
#include "kvstore/disk/record_map.h"

#include <pthread.h>
#include <rocksdb/c.h>

typedef struct disk_expiry {
    const row_shape *shapes; /* by table number */
    uint32_t table_count;
    pthread_mutex_t lock;
    expiry_rule *rules; /* guarded by it */
} disk_expiry;

/* Adds the filter to `options`. It and `shapes` must outlive the databases opened with those. */
status disk_expiry_init(disk_expiry *self, const row_shape *shapes, uint32_t table_count,
                        rocksdb_options_t *options);

/* It may be all zeros. */
void disk_expiry_free(disk_expiry *self);

void disk_expiry_set(disk_expiry *self, uint32_t table, const expiry_rule *rule);
