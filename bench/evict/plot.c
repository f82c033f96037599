#include "bench/evict/plot.h"

enum { MAX_POINTS = 820 /* two for each pixel */, ANY_RANK = -1 };

/* A long run has several steps to a point. */
static void add_points(text *out, const trace *run, const workload *load)
{
    size_t stride = divide_up(run->steps, MAX_POINTS);
    double now = 0;
    for (size_t first = 0; first < run->steps; first += stride) {
        size_t end = MIN(first + stride, run->steps);
        double mean = timeline_summary(&run->job, first, end, ALL_STEPS).mean;
        double length = mean * (double)(end - first);
        text_append(out, "%e %e", now + length / 2, qps_at(load, mean));
        for (size_t rank = 0; rank < run->ranks; rank++)
            text_append(out, " %e", (double)run->residents[rank * run->steps + end - 1] / MIB);
        text_append(out, "\n");
        now += length;
    }
    text_append(out, "\n\n"); /* ends an index of the block */
}

/* Adds a line for each stretch of steps in which `rank` is in a round. */
static void add_rounds(text *out, int column, const trace *run, int rank)
{
    const step_sample *samples = rank == ANY_RANK ? run->job.samples : trace_rank(run, rank);
    double now = 0, start = 0;
    for (size_t step = 0; step < run->steps; step++) {
        if (!step || !samples[step - 1].in_round) start = now;
        now += run->job.samples[step].seconds;
        bool ends = step + 1 == run->steps || !samples[step + 1].in_round;
        if (samples[step].in_round && ends)
            text_append(out, "%d %d %e %e\n", column, rank, start, now);
    }
}

status rounds_plot_write(const rounds_plot *picture, plot_file *file)
{
    static const char *const heading_variables[PLOT_COLUMNS] = {"heading0", "heading1"};
    const trace *runs = picture->runs;
    text out = {0};
    gnuplot_define_string(&out, "title", picture->title);
    gnuplot_define_string(&out, "subtitle", picture->subtitle);
    double seconds = 0;
    for (int column = 0; column < PLOT_COLUMNS; column++) {
        round_cost cost = trace_cost(&runs[column]);
        seconds = fmax(seconds, cost.seconds);
        char loss[160];
        (void)snprintf(loss, sizeof loss, "%s loses %.1f%% of its time to rounds",
                       picture->headings[column], 100 * cost.lost_seconds / cost.seconds);
        gnuplot_define_string(&out, heading_variables[column],
                              isnan(cost.lost_seconds) ? picture->headings[column] : loss);
    }
    text_append(&out, "ranks = %zu\nseconds = %e\n$points << END\n", runs->ranks, seconds);
    for (int column = 0; column < PLOT_COLUMNS; column++)
        add_points(&out, &runs[column], picture->load);
    text_append(&out, "END\n$rounds << END\n");
    for (int column = 0; column < PLOT_COLUMNS; column++)
        for (int rank = ANY_RANK; rank < (int)runs->ranks; rank++)
            add_rounds(&out, column, &runs[column], rank);
    text_append(&out, "END\n");
    return plot_file_write(file, &out, rounds_gp);
}
