/* Draws a sweep: QPS, hit rate and disk traffic at each value. */
#pragma once

#include "bench/base/gnuplot.h"

/* The figures of a value that gave no result are NaN. */
typedef struct sweep_point {
    char value[128];
    double qps, hit_rate;
    double read_bytes, written_bytes; /* in a step, over all ranks */
} sweep_point;

status sweep_plot_write(const char *key, const char *subtitle, const sweep_point *points,
                        size_t count, plot_file *file);
