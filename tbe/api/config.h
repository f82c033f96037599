#ifndef TBE_API_CONFIG_H
#define TBE_API_CONFIG_H

#include "tbe/config/settings.h"

status config_copy(const ebb_config *config, ebb_config **copy);

/* The tables that have a dim. A policy may mention others, and leave their dims to a later layer.
 */
uint32_t config_defined_tables(const ebb_config *config);

#endif
