/* Compiles every kernel for the instruction set of the file that includes it. */
#pragma once

#include "tbe/kernels/backward.h"
#include "tbe/kernels/forward.h"

#define KERNELS_NAMED(variant_name)                                                                \
    {                                                                                              \
        .name = (variant_name), .pool = pool, .gather = gather, .initialize = initialize,          \
        .update = update, .reduce = reduce, .pack = pack, .dot = dot, .all_finite = all_finite     \
    }
