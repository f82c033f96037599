/* A row as it lies in GPU memory and crosses the bus, and how the cache asks the host for rows.
 *
 *     | header | weights | h or m | v |
 *       32 B     each part padded to 16 bytes, and the whole to 32: one sector of GPU memory
 *
 * A record names its row, so a buffer of records needs no index. */
#pragma once

#include "kvstore/base/status.h"
#include "kvstore/row/row.h"

typedef struct record_header {
    row_usage usage;
    uint64_t hash;
    uint32_t table;
    float rowwise;
} record_header;

SHARED_INLINE uint32_t padded_weight_bytes(const row_shape *shape)
{
    return (uint32_t)round_up(shape->dim * dtype_size(shape->type), 16);
}

SHARED_INLINE uint32_t padded_float_bytes(const row_shape *shape)
{
    return (uint32_t)round_up(shape->dim * sizeof(float), 16);
}

SHARED_INLINE uint32_t record_state_parts(const row_shape *shape)
{
    return (shape->state_floats > 0) + (shape->state_floats > shape->dim);
}

/* From the start of the weights. */
SHARED_INLINE uint32_t record_state_offset(const row_shape *shape, uint32_t part)
{
    return padded_weight_bytes(shape) + part * padded_float_bytes(shape);
}

SHARED_INLINE uint32_t device_record_bytes(const row_shape *shape)
{
    uint32_t body = record_state_offset(shape, record_state_parts(shape));
    return (uint32_t)round_up(sizeof(record_header) + body, 32);
}

typedef enum row_purpose { FOR_TRAINING, FOR_READING, FOR_UPDATE, FOR_PREFETCH } row_purpose;

/* What one call adds to a row's count and score. */
typedef struct row_use {
    uint32_t count;
    float score;
} row_use;

/* A row that the cache lacks. */
typedef struct row_request {
    uint64_t hash;
    row_use use; /* FOR_TRAINING only */
    uint32_t table;
    uint32_t has_slot; /* the cache has made room for it */
} row_request;

typedef enum reply_kind {
    REPLY_NONE,     /* unknown, or not admitted */
    REPLY_UNCACHED, /* a record for this call alone: it has no slot, or is not in host memory */
    REPLY_RECORD,   /* a record to keep */
    REPLY_NEW       /* a header to keep. The device works out the rest */
} reply_kind;

typedef struct row_reply {
    uint64_t offset;
    reply_kind kind;
} row_reply;
