/* Draws two runs side by side: QPS, each rank's rounds, and each rank's memory, over time. */
#pragma once

#include "bench/base/gnuplot.h"
#include "bench/evict/trace.h"

enum { PLOT_COLUMNS = 2 };

typedef struct rounds_plot {
    const char *title, *subtitle;
    const char *headings[PLOT_COLUMNS];
    const trace *runs; /* PLOT_COLUMNS of them */
    const workload *load;
} rounds_plot;

status rounds_plot_write(const rounds_plot *picture, plot_file *file);
