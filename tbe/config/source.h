/* A config keeps the text of its layers, so that one of them can be replaced. */
#pragma once

#include "tbe/config/layer.h"

/* One layer's input. */
typedef struct layer_source {
    const char *name; /* for messages; may be empty */
    const char *file; /* the absolute path that it was read from, or NULL */
    const char *yaml;
    size_t length;
    layer_target target;
} layer_source;

/* Adds the layer, or after a failure nothing. */
status config_add_layer(ebb_config *config, const layer_source *source);

/* Adds all of another config's layers, or after a failure some. */
status config_add_layers(ebb_config *config, const ebb_config *added);

/* Makes a config of `base`'s layers and then `added`'s. A file of `added` also takes the place of
 * its own earlier layers, so the keys that it no longer has are gone. Free the result even after a
 * failure. */
status config_lay_over(const ebb_config *base, const ebb_config *added, ebb_config **laid);

/* Whether no layer has set any key. */
bool config_is_empty(const ebb_config *config);
