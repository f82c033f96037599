/* The engine for `device: cuda:N`, as libebbkv sees it. It checks each call, and passes it on to
 * libebbkv_cuda. */
#pragma once

#include "tbe/batch/engine.h"

/* Close the engine even after a failure. */
status device_engine_open(const row_parts *parts, engine **opened);
