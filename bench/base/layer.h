/* Writes a mode's layers of config. They are JSON, so a user's names and paths stay text. */
#pragma once

#include "kvstore/base/json.h"

json_writer layer_begin(void);

/* Closes all that is still open. The caller frees the text's bytes. */
text layer_end(json_writer *layer);

/* Adds a key whose value is a number with a unit, such as "100B" or "5 steps". */
void layer_amount(json_writer *layer, const char *key, double amount, const char *unit);

/* Adds `section: {key: value}`. */
void layer_section(json_writer *layer, const char *section, const char *key, const char *value);
