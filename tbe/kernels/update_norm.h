/* The statistic `update_norm`: how far recent updates have moved a sample of a table's rows. Each
 * engine takes the samples in its own way. */
#pragma once

#include "kvstore/row/row.h"

#include <float.h>

/* The mean forgets a sample over about this many later ones. */
enum { UPDATE_NORM_SAMPLES = 64 };

/* Zero it to start. */
typedef struct update_norm {
    double mean_square;
    uint32_t samples;
} update_norm;

/* `square` is the squared length of one row's change. */
static inline void update_norm_add(update_norm *norm, float square)
{
    norm->samples += norm->samples < UPDATE_NORM_SAMPLES;
    norm->mean_square += (MIN(square, FLT_MAX) - norm->mean_square) / norm->samples;
}
