/* A row as it lies in GPU memory and crosses the bus, and how the cache asks the host for rows.
 *
 *     | header | weights | h or m | v |
 *       32 B     each part padded to 16 bytes, and the whole to 32: one sector of GPU memory
 */
#pragma once

#include "kvstore/base/status.h"
#include "kvstore/row/row.h"

enum { SECTOR_BYTES = 32 };

/* The bytes that a slot of the cache takes beside its record. */
enum { SLOT_OVERHEAD = 10 };

typedef struct record_header {
    row_usage usage;
    uint64_t hash;
    uint32_t table;
    float rowwise;
} record_header;

SHARED_INLINE uint32_t padded_weight_bytes(const row_shape *shape)
{
    return (uint32_t)round_up(shape_packed_bytes(shape), 16);
}

SHARED_INLINE uint32_t padded_float_bytes(const row_shape *shape)
{
    return (uint32_t)round_up(shape->dim * sizeof(float), 16);
}

SHARED_INLINE uint32_t record_state_parts(const row_shape *shape)
{
    return (shape->state_floats > 0) + (shape->state_floats > shape->dim);
}

/* The offset of a part of the optimizer's state, from the start of the weights. */
SHARED_INLINE uint32_t record_state_offset(const row_shape *shape, uint32_t part)
{
    return padded_weight_bytes(shape) + part * padded_float_bytes(shape);
}

SHARED_INLINE uint32_t device_record_bytes(const row_shape *shape)
{
    uint32_t body = record_state_offset(shape, record_state_parts(shape));
    return (uint32_t)round_up(sizeof(record_header) + body, SECTOR_BYTES);
}

typedef enum row_purpose { FOR_TRAINING, FOR_READING, FOR_UPDATE, FOR_PREFETCH } row_purpose;

/* What one call adds to a row's count and score. */
typedef struct row_use {
    uint32_t count;
    float score;
} row_use;

/* The rows that the cache lacks. They are distinct, and in table order. */
typedef struct row_requests {
    row_purpose purpose;
    const uint32_t *table_starts; /* ends with the number of rows */
    const uint64_t *hashes;
    const uint32_t *counts; /* counts and scores are set only FOR_TRAINING */
    const float *scores;
    const uint8_t *has_slot; /* whether the cache has made room for the row */
} row_requests;

typedef enum reply_kind {
    REPLY_NONE,     /* unknown, or not admitted */
    REPLY_UNCACHED, /* a record for this call alone: it has no slot, or is not in host memory */
    REPLY_RECORD,   /* a record to keep */
    REPLY_NEW       /* a header to keep. The device works out the rest */
} reply_kind;

typedef struct row_reply {
    uint32_t sector; /* at which its record starts, from its table's first */
    reply_kind kind;
} row_reply;

typedef struct reply_arrays {
    row_reply *replies;      /* by request */
    uint32_t *table_sectors; /* at which each table's records start */
    char *records;
} reply_arrays;

/* Cached rows that the last forward pass used, from a sample of the hashes, as they were before. */
typedef struct sampled_hits {
    const record_header *rows;
    uint32_t count, step;
} sampled_hits;

/* What the cache gives the host to answer. The arrays stay valid until the call ends. */
typedef struct miss_list {
    row_requests requests;
    reply_arrays answers;
    sampled_hits hits;
} miss_list;

typedef struct reply_totals {
    size_t bytes; /* of the records */
    uint32_t uncached, absent;
} reply_totals;

/* Records of one table and one size, end to end. Bare headers carry only the rows' usage. */
typedef struct record_span {
    uint64_t offset;
    uint32_t first, count; /* among all the spans' rows */
    uint32_t table, record_bytes;
} record_span;

/* Rows that come back from the cache. */
typedef struct returned_rows {
    const record_span *spans; /* in order. Some may be empty */
    uint32_t span_count, count;
    const uint64_t *hashes;
    const char *records;
    uint32_t *slots; /* room for the host to work, by row */
    bool may_repeat;
} returned_rows;
