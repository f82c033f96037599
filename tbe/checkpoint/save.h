/* Writing a checkpoint, on all ranks or on none. */
#pragma once

#include "kvstore/checkpoint/database.h"
#include "tbe/store/parts.h"

typedef struct save_request {
    live_database *database;
    const writer_lock *own_lock; /* on the store's path, or NULL */
    const char *path;
    bool is_copy;      /* the path is not the store's own */
    bool is_elsewhere; /* it links files, but not under the store's own path */
} save_request;

/* Collective, inside a call that has agreed already. `own` is this rank's result so far. `step` may
 * be NULL. */
status checkpoint_save(const row_parts *parts, const save_request *request, status own,
                       uint64_t *step);
