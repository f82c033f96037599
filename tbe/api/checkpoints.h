#pragma once

#include "tbe/api/call.h"

/* Collective, inside a call that has agreed already. `dir` and `step` may be NULL. */
status take_checkpoint(ebb_store *store, const char *dir, uint64_t *step);
