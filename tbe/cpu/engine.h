/* The engine for `device: cpu`. */
#ifndef TBE_CPU_ENGINE_H
#define TBE_CPU_ENGINE_H

#include "tbe/batch/engine.h"

status cpu_engine_open(const row_parts *parts, engine **opened);

#endif
