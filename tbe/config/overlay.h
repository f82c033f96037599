/* Lays a policy over the config of a running store. */
#pragma once

#include "tbe/config/settings.h"

/* Zero it to start. Free it even after a failure. */
typedef struct overlay {
    ebb_config *given; /* the store's layers, and then the policy's */
    settings resolved;
} overlay;

/* Refuses a policy that would change anything but what settings_take_policy copies. `running` is
 * `base`, resolved, with the rates that a checkpoint has given it. */
status overlay_create(const ebb_config *base, const settings *running, const ebb_config *policy,
                      overlay *laid);
void overlay_free(overlay *laid);

/* Copies `eviction`, the tables' `eviction`, `memory.limit` and `disk.limit`. */
void settings_take_policy(settings *into, const settings *from);
