/* Rows from a caller's arrays into the shard, all or none. */
#pragma once

#include "tbe/store/parts.h"

/* Refuses the first value that rows of this dtype cannot hold. */
status check_storable(dtype type, const float *values, size_t count);

status write_rows(const row_parts *parts, training_progress *progress, uint32_t table,
                  const uint64_t *ids, size_t count, const ebb_rows *in);

/* `found` may be NULL, which spares it the reads. */
status erase_rows(const row_parts *parts, uint32_t table, const uint64_t *ids, size_t count,
                  bool purge, uint64_t *found);
