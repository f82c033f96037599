#include "bench/base/svg.h"

#include "bench/base/ranks.h"
#include "kvstore/base/arith.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define STYLE                                                                                      \
    "text{font:12px Helvetica,Arial,sans-serif;fill:#57606a}"                                      \
    ".title{font-size:17px;font-weight:bold;fill:#1f2328}"                                         \
    ".heading{font-size:14px;font-weight:bold;fill:#1f2328}"                                       \
    ".tick{text-anchor:end}.time{text-anchor:middle}"                                              \
    "line{stroke:#e1e4e8}polyline{fill:none;stroke-linejoin:round}"

const char *svg_colour(size_t index)
{
    static const char *const colours[] = {"#0072b2", "#d55e00", "#009e73", "#cc79a7",
                                          "#e69f00", "#56b4e9", "#7b5fb0", "#7f7f7f"};
    return colours[index % COUNT_OF(colours)];
}

axis axis_over(double low, double high)
{
    double rough = fmax(high - low, 1e-9) / 5, power = pow(10, floor(log10(rough)));
    double tick = power * (rough <= 2 * power ? 2 : rough <= 5 * power ? 5 : 10);
    return (axis){tick * floor(low / tick), tick * (floor(high / tick) + 1), tick};
}

void svg_text(text *svg, double x, double y, const char *style, const char *words)
{
    text_append(svg, "<text x=\"%.1f\" y=\"%.1f\" class=\"%s\">", x, y, style);
    for (const unsigned char *at = (const unsigned char *)words; *at; at++) {
        if (strchr("<>&\"'", *at))
            text_append(svg, "&#%d;", *at);
        else
            text_append(svg, "%c", *at < ' ' ? ' ' : *at); /* XML has no control characters */
    }
    text_append(svg, "</text>\n");
}

void svg_number(text *svg, double x, double y, const char *style, double value)
{
    label number;
    double scale = value >= 1e6 ? 1e6 : value >= 1e3 ? 1e3 : 1;
    (void)snprintf(number.chars, sizeof number.chars, "%g%s", value / scale,
                   scale == 1e6   ? "M"
                   : scale == 1e3 ? "k"
                                  : "");
    svg_text(svg, x, y, style, number.chars);
}

void svg_grid(text *svg, svg_box box, const axis *range, const char *name)
{
    svg_text(svg, box.left, box.top - 8, "name", name);
    for (long tick = lround(range->low / range->tick); tick <= lround(range->high / range->tick);
         tick++) {
        double value = (double)tick * range->tick;
        double y = box.top + box.height - axis_place(range, value, box.height);
        text_append(svg, "<line x1=\"%.1f\" x2=\"%.1f\" y1=\"%.1f\" y2=\"%.1f\"/>\n", box.left,
                    box.left + box.width, y, y);
        if (box.left == SVG_LEFT) svg_number(svg, SVG_LEFT - 8, y + 4, "tick", value);
    }
}

void svg_begin(text *svg, int height, const char *title, const char *subtitle)
{
    text_append(svg,
                "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"%d\" height=\"%d\" "
                "viewBox=\"0 0 %d %d\">\n<style>" STYLE "</style>\n"
                "<rect width=\"100%%\" height=\"100%%\" fill=\"#fff\"/>\n",
                SVG_WIDTH, height, SVG_WIDTH, height);
    svg_text(svg, SVG_LEFT, 30, "title", title);
    svg_text(svg, SVG_LEFT, 50, "subtitle", subtitle);
}

void svg_end(text *svg)
{
    text_append(svg, "</svg>\n");
}

static status cannot_write(const svg_file *plot)
{
    return FAIL(STATUS_IO_ERROR, "cannot write %s: %s", plot->path, strerror(errno));
}

status svg_file_open(svg_file *plot)
{
    if (!plot->path || ranks_self() != 0) return STATUS_OK;
    plot->file = fopen(plot->path, "we");
    return plot->file ? STATUS_OK : cannot_write(plot);
}

status svg_file_write(svg_file *plot, text *svg)
{
    char *all;
    TRY(text_finish(svg, &all));
    bool written = fputs(all, plot->file) >= 0;
    free(all);
    written &= fclose(plot->file) == 0;
    plot->file = NULL;
    return written ? STATUS_OK : cannot_write(plot);
}

void svg_file_close(svg_file *plot)
{
    if (plot->file) (void)fclose(plot->file);
    plot->file = NULL;
}
