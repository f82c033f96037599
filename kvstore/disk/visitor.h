/* How the disk tier hands rows over. */
#pragma once

#include "kvstore/base/status.h"
#include "kvstore/row/record.h"

/* Work on many keys goes in pieces of at most this many. */
enum { PIECE_ROWS = 64 };

/* `record` lasts for the call. */
typedef status (*row_visitor)(void *context, uint64_t tag, const row_record *record,
                              uint64_t address);

typedef enum stream_kind {
    STREAM_ALL,
    STREAM_RESIDENT, /* the rows that were in memory */
    STREAM_NEW       /* a reader's rows in the runs that its last checkpoint lacked */
} stream_kind;

typedef struct streamed_row {
    uint32_t table;
    uint64_t hash, address;
    const row_record *record;
} streamed_row;

/* *resident says whether the row was in memory, and the visitor sets whether it is now. */
typedef status (*stream_visitor)(void *context, const streamed_row *row, bool *resident);
