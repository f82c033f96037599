/* Gives the rows that were used while a time was held back that time: see tbe/store/clock.h. */
#pragma once

#include "tbe/store/clock.h"
#include "tbe/store/parts.h"

/* Rows that a GPU caches are used without the host's knowledge, so `on_gpu` searches all rows.
 * After a failure some rows keep the old time. */
status restamp_rows(const row_parts *parts, clock_guard *guard, bool on_gpu);
