#pragma once

#include "tbe/config/settings.h"

status config_copy(const ebb_config *config, ebb_config **copy);

/* Counts the tables that have a dim. A policy may leave a table's dim to a later layer. */
uint32_t config_defined_tables(const ebb_config *config);
