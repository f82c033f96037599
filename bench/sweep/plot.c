#include "bench/sweep/plot.h"

#include "bench/base/svg.h"
#include "kvstore/base/arith.h"

#include <math.h>
#include <stddef.h>

/* In pixels. */
enum {
    PANEL_WIDTH = SVG_WIDTH - SVG_LEFT - 30,
    PANEL_HEIGHT = 130,
    PANEL_GAP = 44,
    FIRST_TOP = 92,
    BOTTOM = FIRST_TOP + 3 * PANEL_HEIGHT + 2 * PANEL_GAP,
    HEIGHT = BOTTOM + 52
};

typedef struct series {
    const char *name; /* for a panel with two */
    size_t offset;    /* in a sweep_point */
    double scale;
} series;

typedef struct panel {
    const char *name;
    series lines[2];
} panel;

typedef struct drawing {
    text *svg;
    const sweep_point *points;
    size_t count;
} drawing;

static double figure_at(const drawing *page, const series *line, size_t index)
{
    return line->scale * *(const double *)((const char *)&page->points[index] + line->offset);
}

/* Values need not be numbers, so they are evenly spaced, in the order that was given. */
static double x_at(const drawing *page, size_t index)
{
    return SVG_LEFT + PANEL_WIDTH * ((double)index + 0.5) / (double)page->count;
}

static void draw_series(const drawing *page, const series *line, const axis *range, double top,
                        const char *colour)
{
    double last_y = NAN;
    for (size_t i = 0; i < page->count; i++) {
        double y = top + PANEL_HEIGHT - axis_place(range, figure_at(page, line, i), PANEL_HEIGHT);
        if (!isnan(y) && !isnan(last_y))
            text_append(
                page->svg,
                "<polyline stroke=\"%s\" stroke-width=\"2\" points=\"%.1f,%.1f %.1f,%.1f\"/>\n",
                colour, x_at(page, i - 1), last_y, x_at(page, i), y);
        if (!isnan(y))
            text_append(page->svg, "<circle cx=\"%.1f\" cy=\"%.1f\" r=\"4\" fill=\"%s\"/>\n",
                        x_at(page, i), y, colour);
        last_y = y;
    }
}

static void draw_panel(const drawing *page, const panel *shown, double top)
{
    size_t lines = shown->lines[1].name ? 2 : 1;
    double most = 0;
    for (size_t line = 0; line < lines; line++)
        for (size_t i = 0; i < page->count; i++)
            most = fmax(most, figure_at(page, &shown->lines[line], i));
    /* A hit rate of 100% ends its axis. */
    axis range = axis_over(0, most > 0 ? most * (1 - 1e-9) : 1);
    svg_grid(page->svg, (svg_box){SVG_LEFT, top, PANEL_WIDTH, PANEL_HEIGHT}, &range, shown->name);
    for (size_t line = 0; line < lines; line++) {
        draw_series(page, &shown->lines[line], &range, top, svg_colour(line));
        if (lines == 1) continue;
        double x = SVG_LEFT + PANEL_WIDTH - 70.0 * (double)(lines - line);
        text_append(page->svg,
                    "<rect x=\"%.1f\" y=\"%.1f\" width=\"9\" height=\"9\" fill=\"%s\"/>\n", x,
                    top - 17, svg_colour(line));
        svg_text(page->svg, x + 14, top - 8, "name", shown->lines[line].name);
    }
}

void sweep_plot_draw(const char *key, const char *subtitle, const sweep_point *points, size_t count,
                     text *svg)
{
    static const panel panels[] = {
        {"Samples a second", {{NULL, offsetof(sweep_point, qps), 1}}},
        {"Hit rate, % of a batch's distinct ids", {{NULL, offsetof(sweep_point, hit_rate), 100}}},
        {"Disk traffic, MiB a step",
         {{"read", offsetof(sweep_point, read_bytes), 1.0 / MIB},
          {"written", offsetof(sweep_point, written_bytes), 1.0 / MIB}}}};
    drawing page = {svg, points, count};
    char title[256];
    (void)snprintf(title, sizeof title, "Training against %s", key);
    svg_begin(svg, HEIGHT, title, subtitle);
    for (size_t i = 0; i < COUNT_OF(panels); i++)
        draw_panel(&page, &panels[i], (double)(FIRST_TOP + i * (PANEL_HEIGHT + PANEL_GAP)));
    for (size_t i = 0; i < count; i++) {
        svg_text(svg, x_at(&page, i), BOTTOM + 18, "time", points[i].value);
        if (isnan(points[i].qps))
            svg_text(svg, x_at(&page, i), FIRST_TOP + PANEL_HEIGHT - 8, "time", "out of memory");
    }
    svg_text(svg, SVG_LEFT + PANEL_WIDTH / 2.0, HEIGHT - 13, "time", key);
    svg_end(svg);
}
