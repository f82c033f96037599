/* Streams a checkpoint into a new one with other tables, dtypes or optimizers. */
#pragma once

#include "kvstore/base/status.h"

#include <ebbkv.h>

/* As ebb_convert. Zero `counts` to start. */
status checkpoint_convert(const char *source, const char *dest, const ebb_convert_options *options,
                          ebb_converted *counts);
