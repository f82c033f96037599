/* What the plots share: a page, text, and axes with round ticks. Lengths are in pixels. */
#pragma once

#include "kvstore/base/text.h"

#include <stdio.h>

/* From `low` to `high`, with a tick at each multiple of `tick`. */
typedef struct axis {
    double low, high, tick;
} axis;

axis axis_over(double low, double high);

static inline double axis_place(const axis *range, double value, double length)
{
    return (value - range->low) / (range->high - range->low) * length;
}

typedef struct svg_box {
    double left, top, width, height;
} svg_box;

enum { SVG_WIDTH = 960, SVG_LEFT = 78 };

void svg_begin(text *svg, int height, const char *title, const char *subtitle);
void svg_end(text *svg);

/* `style` is name, heading, tick (ends at x) or time (centred on x). */
void svg_text(text *svg, double x, double y, const char *style, const char *words);
void svg_number(text *svg, double x, double y, const char *style, double value);

/* A named box with a line at each tick. A box at SVG_LEFT has their numbers too. */
void svg_grid(text *svg, svg_box box, const axis *range, const char *name);

/* Colours that colour-blind readers can tell apart. */
const char *svg_colour(size_t index);

/* Opened before a run, so that a bad path costs no time. Only rank 0 has a `file`. */
typedef struct svg_file {
    const char *path; /* NULL: no plot is wanted */
    FILE *file;
} svg_file;

status svg_file_open(svg_file *plot);

/* Frees `svg`, and closes the file. */
status svg_file_write(svg_file *plot, text *svg);
void svg_file_close(svg_file *plot);
