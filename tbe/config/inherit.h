/* What a config leaves to a checkpoint's. A reader has the checkpoint's tables, with the settings
 * that its own config names. */
#pragma once

#include "tbe/config/settings.h"

/* Resolves a config of one layer, such as a checkpoint's. */
status settings_of_text(const char *yaml, settings *resolved);

/* `stored` is a checkpoint's config. If `own` gives no table a dim, the reader has all the stored
 * tables, and otherwise those that `own` names. *whole gets `own` and one more layer, and
 * `resolved` its settings. Zero both to start, and free them even after a failure. */
status config_inherit(const ebb_config *own, const char *stored, ebb_config **whole,
                      settings *resolved);

/* Refuses `next` unless a lookup means the same under both. */
status settings_check_serves_alike(const settings *served, const settings *next);
