/* What the ranks put into a check. The only reduction is an int64 sum, so each rank fills a record
 * of its own and leaves the others zero, while the tables' records simply add up:
 *
 *     | rank_record x ranks | table_record x tables |
 */
#pragma once

#include "eviction/monitor.h"

/* Sizes are in bytes, and growth is gross and per step. */
typedef struct rank_record {
    /* See memory_reading. Both count as free what the store holds only in passing, and as taken
     * what must stay free for the disk tier and the code. */
    int64_t shared_free;
    int64_t limit_free;
    int64_t pool;
    int64_t total;
    int64_t share;      /* of the total, after the other ranks that it is shared with */
    int64_t peak_bytes; /* that the trainer takes within a step, and that look free between steps */

    int64_t store_bytes;
    int64_t evictable_bytes;
    int64_t owed_bytes; /* what the running round has yet to free */
    int64_t growth_bytes;

    int64_t rows;
    int64_t ids_per_step;
    int64_t second;     /* the store's clock */
    int64_t has_failed; /* its round has, and no rank has been told yet */

    int64_t readiness; /* see evictor */
} rank_record;

typedef struct table_record {
    int64_t rows;
    int64_t owed_rows;
    int64_t growth_rows;
    int64_t growth_bytes;
} table_record;

typedef struct check_records {
    rank_record *ranks;
    uint32_t rank_count;
    table_record *tables;
    uint32_t table_count;
} check_records;

static inline size_t records_bytes(uint32_t ranks, uint32_t tables)
{
    return ranks * sizeof(rank_record) + tables * sizeof(table_record);
}

static inline check_records records_over(void *memory, uint32_t ranks, uint32_t tables)
{
    rank_record *first = memory;
    return (check_records){first, ranks, (table_record *)(first + ranks), tables};
}

/* Fills in all but what a running round owes, as of the monitor's last reading. Table counts are
 * multiplied by `table_scale`, for a rank that decides alone to stand in for all. */
void record_fill(const memory_monitor *monitor, uint32_t table_scale, rank_record *rank,
                 table_record *tables);
