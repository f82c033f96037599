/* The tables that `convert` writes. */
#pragma once

#include "tbe/checkpoint/conversion.h"

/* Fills a zeroed catalog with the checkpoint's tables, as the options change them. Free it even
 * after a failure. */
status convert_tables(const manifest *stored, const ebb_convert_options *options,
                      table_catalog *catalog);
