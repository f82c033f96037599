/* How the disk tier hands rows over. */
#pragma once

#include "kvstore/base/status.h"
#include "kvstore/row/record.h"

/* Work on many keys goes in pieces of at most this many. */
enum { PIECE_ROWS = 64 };

/* `record` lasts for the call. */
typedef status (*row_visitor)(void *context, uint64_t tag, const row_record *record,
                              uint64_t address);

/* *resident says whether the row was in memory, and the visitor sets whether it is now. */
typedef status (*stream_visitor)(void *context, uint32_t table, uint64_t hash,
                                 const row_record *record, bool *resident);
