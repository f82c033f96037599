/* Stores under a memory limit, and a test that puts many times the limit into one. */
#pragma once

#include "tests/support/stores.h"

/* Each rank gets that limit, and a share of the rows that is `times` as large. Checks the peak
 * resident set, the store's own count of its bytes, and every row. `comm` may be NULL. */
void overfill(const ebb_comm *comm, int64_t limit, int times);

/* One table, "t", under a limit that is `room` above the resident set. */
ebb_store *open_with_room(int64_t room, const char *eviction);
