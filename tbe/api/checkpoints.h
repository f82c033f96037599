#pragma once

#include "tbe/api/call.h"

/* These two are collective, inside a call that has agreed already. The first completes a background
 * checkpoint, if one is under way. The second then takes one under the store's path. */
status finish_checkpoint(ebb_store *store);
status take_checkpoint(ebb_store *store);

/* A step's part in a background checkpoint. `so_far` is the step's own result, which a failure of
 * the checkpoint replaces. */
status advance_checkpoint(ebb_store *store, status so_far);
