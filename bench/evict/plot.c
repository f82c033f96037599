#include "bench/evict/plot.h"

#include <stdio.h>

/* In pixels. */
enum {
    WIDTH = 960,
    LEFT = 78,
    COLUMN_WIDTH = 410,
    COLUMN_GAP = 38,
    QPS_TOP = 116,
    QPS_HEIGHT = 170,
    LANES_TOP = QPS_TOP + QPS_HEIGHT + 32,
    LANES_HEIGHT = 40,
    MEMORY_TOP = LANES_TOP + LANES_HEIGHT + 32,
    MEMORY_HEIGHT = 120,
    HEIGHT = MEMORY_TOP + MEMORY_HEIGHT + 48,
    MAX_POINTS = 2 * COLUMN_WIDTH
};

#define STYLE                                                                                      \
    "text{font:12px Helvetica,Arial,sans-serif;fill:#57606a}"                                      \
    ".title{font-size:17px;font-weight:bold;fill:#1f2328}"                                         \
    ".heading{font-size:14px;font-weight:bold;fill:#1f2328}"                                       \
    ".tick{text-anchor:end}.time{text-anchor:middle}"                                              \
    "line{stroke:#e1e4e8}polyline{fill:none;stroke-linejoin:round}"

static const char *rank_colour(size_t rank)
{
    static const char *const colours[] = {"#0072b2", "#d55e00", "#009e73", "#cc79a7",
                                          "#e69f00", "#56b4e9", "#7b5fb0", "#7f7f7f"};
    return colours[rank % COUNT_OF(colours)];
}

/* From `low` to `high`, with a tick at each multiple of `tick`. */
typedef struct axis {
    double low, high, tick;
} axis;

static axis axis_over(double low, double high)
{
    double rough = fmax(high - low, 1e-9) / 5, power = pow(10, floor(log10(rough)));
    double tick = power * (rough <= 2 * power ? 2 : rough <= 5 * power ? 5 : 10);
    return (axis){tick * floor(low / tick), tick * (floor(high / tick) + 1), tick};
}

static double along(const axis *range, double value, double length)
{
    return (value - range->low) / (range->high - range->low) * length;
}

typedef struct column {
    text *svg;
    const plot *picture;
    const trace *run;
    double left;
    axis seconds, qps, mebibytes;
} column;

static void put_text(text *svg, double x, double y, const char *style, const char *words)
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

static void put_tick(text *svg, double x, double y, const char *style, double value)
{
    label number;
    double scale = value >= 1e6 ? 1e6 : value >= 1e3 ? 1e3 : 1;
    (void)snprintf(number.chars, sizeof number.chars, "%g%s", value / scale,
                   scale == 1e6   ? "M"
                   : scale == 1e3 ? "k"
                                  : "");
    put_text(svg, x, y, style, number.chars);
}

static double x_at(const column *at, double seconds)
{
    return at->left + along(&at->seconds, seconds, COLUMN_WIDTH);
}

static void draw_grid(const column *at, const axis *range, double top, double height,
                      const char *name)
{
    put_text(at->svg, at->left, top - 8, "name", name);
    for (long tick = lround(range->low / range->tick); tick <= lround(range->high / range->tick);
         tick++) {
        double value = (double)tick * range->tick, y = top + height - along(range, value, height);
        text_append(at->svg, "<line x1=\"%.1f\" x2=\"%.1f\" y1=\"%.1f\" y2=\"%.1f\"/>\n", at->left,
                    at->left + COLUMN_WIDTH, y, y);
        if (at->left == LEFT) put_tick(at->svg, LEFT - 8, y + 4, "tick", value);
    }
}

/* A rectangle over each stretch of `samples` that is in a round. */
static void draw_rounds(const column *at, const step_sample *samples, double top, double height,
                        const char *colour)
{
    double now = 0, start = 0;
    for (size_t step = 0; step < at->run->steps; step++) {
        if (!step || !samples[step - 1].in_round) start = now;
        now += at->run->job.samples[step].seconds;
        bool ends = step + 1 == at->run->steps || !samples[step + 1].in_round;
        if (samples[step].in_round && ends)
            text_append(at->svg,
                        "<rect x=\"%.1f\" y=\"%.1f\" width=\"%.1f\" height=\"%.1f\" "
                        "fill=\"%s\"/>\n",
                        x_at(at, start), top, fmax(x_at(at, now) - x_at(at, start), 1), height,
                        colour);
    }
}

/* Draws the job's QPS if `residents` is NULL, and otherwise that rank's memory. A long run has
 * several steps to a point. */
static void draw_curve(const column *at, const uint64_t *residents, const char *colour,
                       double width)
{
    size_t steps = at->run->steps, stride = divide_up(steps, MAX_POINTS);
    double now = 0;
    text_append(at->svg, "<polyline stroke=\"%s\" stroke-width=\"%.1f\" points=\"", colour, width);
    for (size_t first = 0; first < steps; first += stride) {
        size_t end = MIN(first + stride, steps);
        double mean = timeline_summary(&at->run->job, first, end, ALL_STEPS).mean;
        double y = residents
                       ? MEMORY_TOP + MEMORY_HEIGHT -
                             along(&at->mebibytes, (double)residents[end - 1] / MIB, MEMORY_HEIGHT)
                       : QPS_TOP + QPS_HEIGHT -
                             along(&at->qps, qps_at(at->picture->load, mean), QPS_HEIGHT);
        double length = mean * (double)(end - first);
        text_append(at->svg, "%.1f,%.1f ", x_at(at, now + length / 2), y);
        now += length;
    }
    text_append(at->svg, "\"/>\n");
}

static void draw_lanes(const column *at)
{
    size_t ranks = at->run->ranks;
    double height = (double)LANES_HEIGHT / (double)ranks;
    put_text(at->svg, at->left, LANES_TOP - 8, "name", "Eviction rounds");
    for (size_t rank = 0; rank < ranks; rank++) {
        double top = LANES_TOP + height * (double)rank;
        draw_rounds(at, trace_rank(at->run, rank), top, height * 0.85, rank_colour(rank));
        label name;
        (void)snprintf(name.chars, sizeof name.chars, "rank %u", (unsigned)rank);
        if (at->left == LEFT && (ranks <= 3 || rank == 0 || rank + 1 == ranks))
            put_text(at->svg, LEFT - 8, top + height * 0.425 + 4, "tick", name.chars);
    }
}

static void draw_column(const column *at, const char *heading)
{
    round_cost cost = trace_cost(at->run);
    char words[160];
    (void)snprintf(words, sizeof words, "%s loses %.1f%% of its time to rounds", heading,
                   100 * cost.lost_seconds / cost.seconds);
    put_text(at->svg, at->left, QPS_TOP - 32, "heading",
             isnan(cost.lost_seconds) ? heading : words);
    draw_rounds(at, at->run->job.samples, QPS_TOP, QPS_HEIGHT, "#fdeccb");
    draw_grid(at, &at->qps, QPS_TOP, QPS_HEIGHT, "Samples a second, shaded while any rank evicts");
    draw_curve(at, NULL, "#1f2328", 1.3);
    draw_lanes(at);
    draw_grid(at, &at->mebibytes, MEMORY_TOP, MEMORY_HEIGHT, "Resident memory of each rank, MiB");
    /* Rank 0 is drawn wider, so that it still shows under a rank that keeps in step with it. */
    for (size_t rank = 0; rank < at->run->ranks; rank++)
        draw_curve(at, at->run->residents + rank * at->run->steps, rank_colour(rank),
                   rank ? 1.3 : 2.8);
    for (long tick = 0; (double)tick * at->seconds.tick <= at->seconds.high; tick++) {
        double seconds = (double)tick * at->seconds.tick;
        put_tick(at->svg, x_at(at, seconds), MEMORY_TOP + MEMORY_HEIGHT + 17, "time", seconds);
    }
    put_text(at->svg, at->left + COLUMN_WIDTH / 2.0, HEIGHT - 13, "time", "Seconds");
}

/* The columns share their axes. */
static void fit_axes(const plot *picture, column *at)
{
    double seconds = 0, qps = 0, least = INFINITY, most = 0;
    for (const trace *run = picture->runs; run < picture->runs + PLOT_COLUMNS; run++) {
        summary steps = timeline_summary(&run->job, 0, run->steps, ALL_STEPS);
        seconds = fmax(seconds, steps.mean * (double)run->steps);
        qps = fmax(qps, qps_at(picture->load, steps.least));
        for (size_t i = 0; i < run->ranks * run->steps; i++) {
            least = fmin(least, (double)run->residents[i] / MIB);
            most = fmax(most, (double)run->residents[i] / MIB);
        }
    }
    at->seconds = axis_over(0, seconds);
    at->seconds.high = seconds;
    at->qps = axis_over(0, qps);
    at->mebibytes = axis_over(least, fmax(most, least + 1));
}

void plot_draw(const plot *picture, text *svg)
{
    text_append(svg,
                "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"%d\" height=\"%d\" "
                "viewBox=\"0 0 %d %d\">\n<style>" STYLE "</style>\n"
                "<rect width=\"100%%\" height=\"100%%\" fill=\"#fff\"/>\n",
                WIDTH, HEIGHT, WIDTH, HEIGHT);
    put_text(svg, LEFT, 30, "title", picture->title);
    put_text(svg, LEFT, 50, "subtitle", picture->subtitle);
    column at = {.svg = svg, .picture = picture};
    fit_axes(picture, &at);
    for (size_t index = 0; index < PLOT_COLUMNS; index++) {
        at.run = &picture->runs[index];
        at.left = (double)(LEFT + index * (COLUMN_WIDTH + COLUMN_GAP));
        draw_column(&at, picture->headings[index]);
    }
    text_append(svg, "</svg>\n");
}
