/* How rows pass into the disk tier, and out of it. */
#pragma once

#include "kvstore/base/status.h"
#include "kvstore/row/hash.h"
#include "kvstore/row/record.h"

/* Work on many keys goes in pieces of at most this many. */
enum { PIECE_ROWS = 64 };

/* Every row that is written gets an address of its own, and later rows get higher ones. A row in a
 * write buffer has none yet, and goes by UNWRITTEN, which lies in no file. */
#define NO_ADDRESS UINT64_C(0)
#define UNWRITTEN ((UINT64_C(1) << 48) - 1)

/* ---- In ---- */

typedef enum change_kind {
    CHANGE_SPILL,   /* a dirty row leaves memory */
    CHANGE_LOAD,    /* a row from a checkpoint is written, and stays in memory */
    CHANGE_CAPTURE, /* the same for a dirty row, as it was when the checkpoint view was opened */
    CHANGE_LEAVE,   /* a clean row leaves memory, so its copy is now the only one */
    CHANGE_DELETE,
    CHANGE_ERASE /* deletes a row, and has the next checkpoint purge its bytes */
} change_kind;

typedef struct row_change {
    uint64_t hash;
    uint32_t size; /* of its record. 0 for the last three kinds */
    change_kind kind;
} row_change;

/* Writes the record of the change at that index. */
typedef void (*record_source)(void *context, size_t index, row_record *record);

/* ---- Out ---- */

/* `record` lasts for the call. */
typedef status (*row_visitor)(void *context, uint64_t tag, const row_record *record,
                              uint64_t address);

typedef struct streamed_row {
    uint32_t table;
    uint64_t hash, address;
    const row_record *record;
} streamed_row;

/* *resident says whether the row was in memory, and the visitor sets whether it is now. */
typedef status (*stream_visitor)(void *context, const streamed_row *row, bool *resident);

/* Zero it to start. */
typedef struct stream_position {
    uint32_t shard;
    uint64_t next; /* in that shard */
} stream_position;

typedef struct row_stream {
    hash_range range;
    bool only_resident;         /* the rows that were in memory */
    const uint32_t *only_table; /* or NULL */
    stream_visitor visit;
    void *context;
    uint64_t *damaged; /* by table: counts the damaged rows. If NULL, the first one is an error */
    /* Or NULL. It needs `only_table`. If the visitor gives STATUS_INTERRUPTED, the next stream with
     * this position starts at that same row. */
    stream_position *position;
} row_stream;
