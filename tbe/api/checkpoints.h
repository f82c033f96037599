#pragma once

#include "tbe/api/call.h"

/* Completes a background checkpoint, if one is under way. It is collective, inside a call that has
 * agreed already. */
status finish_checkpoint(ebb_store *store);

/* Takes a checkpoint under the store's path. Call finish_checkpoint first. */
status take_checkpoint(ebb_store *store, bool at_exit);

/* A step's part in a background checkpoint. `so_far` is the step's own result, which a failure of
 * the checkpoint replaces. */
status advance_checkpoint(ebb_store *store, status so_far);
