#include "bench/speed/timeline.h"

#include "bench/base/ranks.h"

#include <stdlib.h>

status timeline_init(timeline *line, size_t steps, size_t windows)
{
    line->capacity = steps;
    line->window = divide_up(steps, windows);
    TRY(ALLOC(line->samples, steps));
    TRY(ALLOC(line->scratch, steps));
    return ALLOC(line->residents, windows);
}

void timeline_free(timeline *line)
{
    free(line->samples);
    free(line->scratch);
    free(line->residents);
    *line = (timeline){0};
}

status timeline_step(timeline *line, store_engine *store)
{
    size_t step = line->count++;
    TRY(store_engine_time_step(store, &line->samples[step]));
    if (line->count % line->window == 0 || line->count == line->capacity)
        line->residents[step / line->window] = resident_bytes();
    return STATUS_OK;
}

summary timeline_summary(const timeline *line, size_t first, size_t end, step_filter filter)
{
    size_t count = 0;
    for (size_t step = first; step < MIN(end, line->count); step++)
        if (filter == ALL_STEPS || line->samples[step].in_round == (filter == INSIDE_ROUNDS))
            line->scratch[count++] = line->samples[step].seconds;
    return summarize(line->scratch, count);
}

double qps_at(const workload *load, double step_seconds)
{
    return (double)(load->batch * ranks_count()) / step_seconds;
}

void report_step_times(report *results, const workload *load, const summary *seconds)
{
    double qps = qps_at(load, seconds->mean);
    report_real(results, "qps", qps);
    report_real(results, "ids_per_second",
                qps * (double)workload_batch_ids(load) / (double)load->batch);
    report_real(results, "p50_ms", seconds->median * 1e3);
    report_real(results, "p90_ms", seconds->p90 * 1e3);
    report_real(results, "p99_ms", seconds->p99 * 1e3);
    report_real(results, "max_ms", seconds->most * 1e3);
}

void report_spread(report *results, const char *key, const summary *ratios)
{
    report_section(results, key);
    report_real(results, "median", ratios->median);
    report_real(results, "least", ratios->least);
    report_real(results, "most", ratios->most);
    report_end(results);
}

void timeline_report_rounds(const timeline *line, const workload *load, report *results)
{
    size_t inside_steps = 0, first_round = line->count;
    double between_seconds = 0, step_call_seconds = 0;
    for (size_t step = 0; step < line->count; step++) {
        const step_sample *sample = &line->samples[step];
        if (sample->in_round && !inside_steps++) first_round = step;
        between_seconds += sample->in_round ? 0 : sample->seconds;
        step_call_seconds += sample->in_round ? 0 : sample->step_call_seconds;
    }
    summary all = timeline_summary(line, 0, line->count, ALL_STEPS);
    report_real(results, "p99_over_median", all.p99 / all.median);
    /* Between rounds, ebb_step has nothing to do but the check. */
    report_real(results, "check_percent", 100 * step_call_seconds / between_seconds);
    report_count(results, "steps_inside_rounds", inside_steps);
    /* Steps before the first round are left out: the tables are smaller then, and nothing is on
     * disk. */
    summary inside = timeline_summary(line, first_round, line->count, INSIDE_ROUNDS);
    summary between = timeline_summary(line, first_round, line->count, BETWEEN_ROUNDS);
    report_real(results, "qps_inside_rounds", qps_at(load, inside.mean));
    report_real(results, "qps_between_rounds", qps_at(load, between.mean));
    report_real(results, "inside_over_between", between.mean / inside.mean);
}

void timeline_report_windows(const timeline *line, const workload *load, report *results)
{
    report_table(results, "windows");
    for (size_t first = 0; first < line->count; first += line->window) {
        summary seconds = timeline_summary(line, first, first + line->window, ALL_STEPS);
        report_row(results);
        report_count(results, "end_step", MIN(first + line->window, line->count));
        report_step_times(results, load, &seconds);
        report_bytes(results, "resident", line->residents[first / line->window]);
        report_end(results);
    }
    report_end(results);
}
