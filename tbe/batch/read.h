/* Rows from any tier into a caller's arrays, without changing where they are. */
#pragma once

#include "tbe/store/parts.h"

status read_rows(const row_parts *parts, uint32_t table, const uint64_t *ids, size_t count,
                 const ebb_rows *out);

/* Moves the cursor only if it succeeds. */
status read_items(const row_parts *parts, uint32_t table, ebb_cursor *cursor, size_t capacity,
                  uint64_t *ids, const ebb_rows *out, size_t *count);
