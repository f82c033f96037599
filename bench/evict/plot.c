#include "bench/evict/plot.h"

#include "bench/base/svg.h"

/* In pixels. */
enum {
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

typedef struct column {
    text *svg;
    const plot *picture;
    const trace *run;
    double left;
    axis seconds, qps, mebibytes;
} column;

static double x_at(const column *at, double seconds)
{
    return at->left + axis_place(&at->seconds, seconds, COLUMN_WIDTH);
}

static void draw_grid(const column *at, const axis *range, double top, double height,
                      const char *name)
{
    svg_grid(at->svg, (svg_box){at->left, top, COLUMN_WIDTH, height}, range, name);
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
        double y =
            residents
                ? MEMORY_TOP + MEMORY_HEIGHT -
                      axis_place(&at->mebibytes, (double)residents[end - 1] / MIB, MEMORY_HEIGHT)
                : QPS_TOP + QPS_HEIGHT -
                      axis_place(&at->qps, qps_at(at->picture->load, mean), QPS_HEIGHT);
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
    svg_text(at->svg, at->left, LANES_TOP - 8, "name", "Eviction rounds");
    for (size_t rank = 0; rank < ranks; rank++) {
        double top = LANES_TOP + height * (double)rank;
        draw_rounds(at, trace_rank(at->run, rank), top, height * 0.85, svg_colour(rank));
        label name;
        (void)snprintf(name.chars, sizeof name.chars, "rank %u", (unsigned)rank);
        if (at->left == SVG_LEFT && (ranks <= 3 || rank == 0 || rank + 1 == ranks))
            svg_text(at->svg, SVG_LEFT - 8, top + height * 0.425 + 4, "tick", name.chars);
    }
}

static void draw_column(const column *at, const char *heading)
{
    round_cost cost = trace_cost(at->run);
    char words[160];
    (void)snprintf(words, sizeof words, "%s loses %.1f%% of its time to rounds", heading,
                   100 * cost.lost_seconds / cost.seconds);
    svg_text(at->svg, at->left, QPS_TOP - 32, "heading",
             isnan(cost.lost_seconds) ? heading : words);
    draw_rounds(at, at->run->job.samples, QPS_TOP, QPS_HEIGHT, "#fdeccb");
    draw_grid(at, &at->qps, QPS_TOP, QPS_HEIGHT, "Samples a second, shaded while any rank evicts");
    draw_curve(at, NULL, "#1f2328", 1.3);
    draw_lanes(at);
    draw_grid(at, &at->mebibytes, MEMORY_TOP, MEMORY_HEIGHT, "Resident memory of each rank, MiB");
    /* Rank 0 is drawn wider, so that it still shows under a rank that keeps in step with it. */
    for (size_t rank = 0; rank < at->run->ranks; rank++)
        draw_curve(at, at->run->residents + rank * at->run->steps, svg_colour(rank),
                   rank ? 1.3 : 2.8);
    for (long tick = 0; (double)tick * at->seconds.tick <= at->seconds.high; tick++) {
        double seconds = (double)tick * at->seconds.tick;
        svg_number(at->svg, x_at(at, seconds), MEMORY_TOP + MEMORY_HEIGHT + 17, "time", seconds);
    }
    svg_text(at->svg, at->left + COLUMN_WIDTH / 2.0, HEIGHT - 13, "time", "Seconds");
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
    svg_begin(svg, HEIGHT, picture->title, picture->subtitle);
    column at = {.svg = svg, .picture = picture};
    fit_axes(picture, &at);
    for (size_t index = 0; index < PLOT_COLUMNS; index++) {
        at.run = &picture->runs[index];
        at.left = (double)(SVG_LEFT + index * (COLUMN_WIDTH + COLUMN_GAP));
        draw_column(&at, picture->headings[index]);
    }
    svg_end(svg);
}
