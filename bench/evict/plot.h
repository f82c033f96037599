/* Draws runs side by side as SVG: QPS, each rank's rounds, and each rank's memory, over time. */
#pragma once

#include "bench/evict/trace.h"

enum { PLOT_COLUMNS = 2 };

typedef struct plot {
    const char *title, *subtitle;
    const char *headings[PLOT_COLUMNS];
    const trace *runs; /* PLOT_COLUMNS of them */
    const workload *load;
} plot;

void plot_draw(const plot *picture, text *svg);
