/* The engine for `device: cpu`. */
#pragma once

#include "tbe/batch/engine.h"

status cpu_engine_open(const row_parts *parts, engine **opened);
