#include "bench/evict/trace.h"

#include "bench/base/ranks.h"

#include <stdlib.h>

status trace_gather(trace *whole, const timeline *line)
{
    size_t steps = whole->steps = line->count, ranks = whole->ranks = ranks_count();
    TRY(ALLOC(whole->samples, ranks * steps));
    TRY(ALLOC(whole->residents, ranks * steps));
    TRY(timeline_init(&whole->job, steps, 1));
    ranks_gather(line->samples, steps * sizeof *line->samples, whole->samples);
    ranks_gather(line->residents, steps * sizeof *line->residents, whole->residents);
    whole->job.count = steps;
    for (size_t step = 0; step < steps; step++) {
        whole->job.samples[step] = whole->samples[step];
        for (size_t rank = 1; rank < ranks; rank++)
            whole->job.samples[step].in_round |= trace_rank(whole, rank)[step].in_round;
    }
    return STATUS_OK;
}

void trace_free(trace *whole)
{
    free(whole->samples);
    free(whole->residents);
    timeline_free(&whole->job);
    *whole = (trace){0};
}

round_cost trace_cost(const trace *whole)
{
    round_cost cost = {.inside = timeline_summary(&whole->job, 0, whole->steps, INSIDE_ROUNDS),
                       .between = timeline_summary(&whole->job, 0, whole->steps, BETWEEN_ROUNDS)};
    for (size_t step = 0; step < whole->steps; step++) {
        const step_sample *sample = &whole->job.samples[step];
        cost.seconds += sample->seconds;
        if (sample->in_round) cost.lost_seconds += sample->seconds - cost.between.mean;
        size_t starts = 0;
        for (size_t rank = 0; rank < whole->ranks; rank++)
            starts += trace_rank(whole, rank)[step].round_started;
        cost.rounds += (double)starts / (double)whole->ranks;
        cost.together += starts == whole->ranks;
    }
    cost.together /= cost.rounds;
    return cost;
}

/* Raises `delays` to the ebb_step times of the round that starts at samples[start]. The round is
 * placed at `offset`, and wraps around at `period`. */
static void replay_round(const trace *whole, size_t start, double *delays, size_t period,
                         size_t offset)
{
    size_t end = (start / whole->steps + 1) * whole->steps;
    for (size_t at = start; at < end && whole->samples[at].in_round; at++) {
        if (at > start && whole->samples[at].round_started) break;
        double *delay = &delays[(offset + at - start) % period];
        *delay = fmax(*delay, whole->samples[at].step_call_seconds);
    }
}

status trace_project(const trace *whole, size_t ranks, double phase, double *share)
{
    enum { CYCLES = 100 };
    round_cost cost = trace_cost(whole);
    *share = NAN;
    if (cost.rounds == 0) return STATUS_OK;
    size_t period = (size_t)round((double)whole->steps / cost.rounds), rounds = 0;
    buffer memory = {0};
    TRY(buffer_reserve(&memory, (period + whole->ranks * whole->steps) * sizeof(double)));
    double *delays = memory.data, lost = 0;
    uint64_t *starts = (uint64_t *)(delays + period), random = 0;
    for (size_t at = 0; at < whole->ranks * whole->steps; at++)
        if (whole->samples[at].round_started) starts[rounds++] = at;
    for (size_t cycle = 0; cycle < CYCLES; cycle++) {
        memset(delays, 0, period * sizeof *delays);
        for (size_t rank = 0; rank < ranks; rank++)
            replay_round(whole, starts[multiply_high(draw_bits(&random), rounds)], delays, period,
                         (size_t)(phase * (double)(period * rank) / (double)ranks));
        for (size_t step = 0; step < period; step++) lost += delays[step];
    }
    buffer_free(&memory);
    *share = 1 / (1 + lost / (CYCLES * (double)period * cost.between.mean));
    return STATUS_OK;
}
