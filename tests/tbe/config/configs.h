/* Short ways to build configs in tests. */
#pragma once

#include "tbe/config/settings.h"
#include "tests/support/testing.h"

/* A config of one layer, which must be accepted. */
ebb_config *config_of(const char *yaml);

/* Destroys the config. Also checks that its description reads back to the same description. */
settings resolve_and_destroy(ebb_config *config);

/* Loads `bytes` from a file named config.yaml. */
ebb_status load_bytes(ebb_config *config, const void *bytes, size_t count);

/* Parses a text and then checks it as a whole. */
ebb_status check_config(const char *yaml);
