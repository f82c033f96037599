/* Runs gnuplot for --plot. A mode defines its results as gnuplot variables and data blocks, and its
 * script, a .gp file, draws them. */
#pragma once

#include "kvstore/base/text.h"

#include <stdio.h>

typedef struct plot_file {
    const char *path; /* NULL: no plot is wanted */
    FILE *file;       /* only on rank 0 */
} plot_file;

/* Collective. Call it before the run: it fails on every rank if rank 0 cannot run gnuplot or write
 * the file. An existing file keeps its contents until plot_file_write. */
status plot_file_open(plot_file *plot);

/* Runs `definitions`, style.gp and `script`, and writes the SVG. Frees `definitions`, and closes
 * the file. */
status plot_file_write(plot_file *plot, text *definitions, const char *script);
void plot_file_close(plot_file *plot);

/* Appends the line `VARIABLE = STRING`. A label made from the variable shows exactly `words`. Do
 * not give such a variable to a tic, which takes its label as a format. */
void gnuplot_define_string(text *definitions, const char *variable, const char *words);

/* The .gp files, which CMake builds in. */
extern const char style_gp[], rounds_gp[], sweep_gp[];
