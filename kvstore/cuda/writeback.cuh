/* Cached rows on their way to the host. Kernels count the chosen rows, and after a wait list them.
 * The list is by segment: each table has one for bare headers and then one for whole records. So
 * the host finds many rows of one table at once, and can share the copying among threads. */
#pragma once

#include "kvstore/cuda/sets.cuh"

extern "C" {
#include "kvstore/row/ranking.h"
}

struct writeback {
    uint32_t segments;

    /* The latest stamp among the rows that leave the cache, and then each segment's rows. */
    device_array<counter> tally;
    pinned_array<counter> host_tally;
    device_array<uint32_t> list; /* slots */
    uint32_t listed;

    /* One transfer: a stretch of the list. */
    uint32_t first, count;
    host_array<record_span> spans; /* by segment */
    device_array<record_span> device_spans;
    size_t record_bytes;
    device_array<char> buffer; /* the records, and then their hashes */
    pinned_array<char> host_buffer;
    host_array<uint32_t> host_slots;

    size_t bytes() const
    {
        return record_bytes + count * sizeof(uint64_t);
    }
};

/* What a chooser makes of one of its candidates. */
struct choice {
    uint32_t slot = NOT_CACHED;
    uint8_t sent = 0; /* the dirty flags that the transfer clears: none, DIRTY_USAGE or both */
    bool leaves = false;
    uint32_t table = 0;

    __device__ uint32_t segment() const
    {
        return 2 * table + (sent != DIRTY_USAGE);
    }
};

status writeback_start(writeback *rows, work_queue *queue, uint32_t table_count);

/* After the counts' wait. Makes room for the list, and turns the tally into its cursors. */
status writeback_place(writeback *rows, work_queue *queue);

/* Packs the next stretch of the list into the buffer: at least one row, if any is left. */
status writeback_pack(writeback *rows, work_queue *queue, const cached_table *host_tables,
                      cache_view cache, uint32_t team_size, size_t most_bytes);

/* The transfer, once it is in the host's buffer. */
returned_rows writeback_received(const writeback *rows, bool may_repeat);
