/* Cached rows on their way to the host. One kernel chooses them, and after a wait another lists
 * them by segment: each table has one for bare headers and then one for whole records. So the host
 * finds many rows of one table at once, and can share the copying among threads. */
#pragma once

#include "kvstore/cuda/sets.cuh"

extern "C" {
#include "kvstore/row/upper_request.h"
}

struct alignas(8) choice {
    uint32_t slot = NOT_CACHED;
    uint16_t table = 0;
    uint8_t sent = 0; /* the dirty flags that the transfer clears: none, DIRTY_USAGE or both */
    bool leaves = false;

    __device__ uint32_t segment() const
    {
        return 2 * table + (sent != DIRTY_USAGE);
    }
};

/* A tally: the latest stamp among the rows that leave the cache; the rows that were chosen, which
 * may be more than there is room for; and then each segment's rows. */
enum { NEWEST_LOSS, CHOSEN, FIRST_SEGMENT };

struct writeback {
    uint32_t segments, room;
    device_array<counter> tally;
    pinned_array<counter> host_tally;
    device_array<choice> choices; /* in no fixed order */
    device_array<uint32_t> list;  /* slots */
    uint32_t chosen, listed;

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

/* Makes room to choose that many rows at a time. */
status writeback_reserve(writeback *rows, work_queue *queue, uint32_t table_count, uint32_t room);

/* Comes before the kernel that chooses. */
status writeback_start(writeback *rows, work_queue *queue);

/* Once the host has the tally, lists the chosen rows that are to be sent. */
status writeback_list(writeback *rows, work_queue *queue);

/* Marks the chosen rows clean, and takes those that leave out of the cache. */
status writeback_finish(writeback *rows, work_queue *queue, cache_view cache);

/* Packs the next stretch of the list into the buffer: at least one row, if any is left. */
status writeback_pack(writeback *rows, work_queue *queue, const cached_table *host_tables,
                      cache_view cache, uint32_t team_size, size_t most_bytes);

/* The transfer, once it is in the host's buffer. */
returned_rows writeback_received(const writeback *rows, bool may_repeat);
