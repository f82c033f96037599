/* The evict mode: what rounds cost ranks in lockstep, when they evict together and each alone. */
#include "bench/base/ranks.h"
#include "bench/evict/plot.h"
#include "bench/modes.h"
#include "eviction/policy.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>

#define TRIGGERS "FREE_MEM|MEM_UTIL|ID_COUNT|ITERATION|all"
#define ACTIONS "spill|drop"

enum { FREE_MEM, MEM_UTIL, ID_COUNT, ITERATION, ALL_TRIGGERS };
enum { ALL_REDUCE, LOCAL, SYNCS };
enum { CHECKS_PER_PERIOD = 20, SPREADS_PER_PERIOD = 10, MAX_REPEATS = 100 };

static const char *const sync_names[SYNCS] = {"all_reduce", "local"};

typedef struct evict_options {
    workload load;
    unsigned trigger, action;
    uint64_t period, repeats;
    double phase, dense_ms;
    const char *plot_path;
} evict_options;

#define AT(field) offsetof(evict_options, field)

static const flag evict_flags[] = {
    {"trigger", FLAG_CHOICE, AT(trigger), TRIGGERS, "(all)", 0, 0},
    {"action", FLAG_CHOICE, AT(action), ACTIONS, "(drop)", 0, 0},
    {"period", FLAG_COUNT, AT(period), "N", "about this many steps from round to round (100)", 4,
     1e6},
    {"phase", FLAG_REAL, AT(phase), "SHARE",
     "rank r of R starts SHARE * r / R of a period nearer its limit (1)", 0, 1},
    {"dense-ms", FLAG_REAL, AT(dense_ms), "MS", "sleep in each step, in place of a dense model (0)",
     0, 1e5},
    {"steps", FLAG_COUNT, AT(load.steps), "N", "timed steps in each run (8 periods)", 1, 1e7},
    {"repeats", FLAG_COUNT, AT(repeats), "N", "of each pair of runs; the median pair is shown (1)",
     1, MAX_REPEATS},
    {"plot", FLAG_STRING, AT(plot_path), "FILE.svg", "draw the first trigger's runs", 0, 0},
    {0}};

/* What the largest rank takes before it has grown, from which the limits are set. */
typedef struct footprint {
    double resident, store_bytes;
    double period_rows;  /* rows that a table gains on each rank in a period */
    double period_bytes; /* bytes that all tables gain on each rank in a period */
    double table_rows;   /* over all ranks */
} footprint;

typedef struct evict_run {
    evict_options options;
    common_options common;
    footprint size;
    store_engine store;
    timeline line;
    trace pairs[MAX_REPEATS][SYNCS];
    uint64_t emergencies[MAX_REPEATS][SYNCS];
    FILE *plot_file;
} evict_run;

static status run_untimed(store_engine *store, size_t steps)
{
    step_sample unused;
    for (size_t step = 0; step < steps; step++) TRY(store_engine_time_step(store, &unused));
    return STATUS_OK;
}

static status measure_footprint(evict_run *run)
{
    const workload *load = &run->options.load;
    TRY(store_engine_open(&run->store, load, &run->common, "cpu", NULL));
    TRY(run_untimed(&run->store, 2));
    double row_bytes, unused;
    TRY(store_engine_row_bytes(&run->store, &row_bytes, &unused));
    ebb_store_stats stats = {.size = sizeof stats};
    TRY_EBB(ebb_stats(run->store.opened.store, &stats));
    footprint *size = &run->size;
    size->resident = ranks_max((double)resident_bytes());
    size->store_bytes = ranks_max((double)stats.store_bytes);
    size->period_rows = load->new_ids * (double)(workload_table_ids(load) * run->options.period);
    size->period_bytes = size->period_rows * (double)load->tables * row_bytes;
    size->table_rows = (double)load->rows * (run->store.routed ? 1 : ranks_count());
    return STATUS_OK;
}

/* Each trigger fires after two periods of growth, and frees one period's. */
static void write_policy(const evict_run *run, unsigned trigger, unsigned sync, text *policy)
{
    const footprint *size = &run->size;
    uint64_t period = run->options.period, interval = MAX(period / CHECKS_PER_PERIOD, 2);
    double bytes = size->period_bytes, rows = size->period_rows * ranks_count();
    double below = fmax(bytes, 64 * MIB);
    if (trigger == FREE_MEM)
        text_append(policy, "memory: {limit: %.0fB}\n", size->resident + 2 * bytes + below);
    text_append(policy, "eviction:\n  sync: %s\n  action: %s\n  check_interval: %" PRIu64 "\n",
                sync_names[sync], choice_at(ACTIONS, run->options.action).chars, interval);
    /* Short rounds leave steps in between, against which their cost is measured. */
    text_append(policy, "  spread: %" PRIu64 "\n",
                MAX(period / MAX(SPREADS_PER_PERIOD, 3 * ranks_count()), 1));
    if (trigger == ITERATION)
        text_append(policy, "  expire: {ttl: %" PRIu64 " steps}\n", 2 * period);
    text_append(policy, "  triggers:\n    %s: ", choice_at(TRIGGERS, trigger).chars);
    if (trigger == FREE_MEM)
        text_append(policy, "{below: %.0fB, target: %.0fB}\n", below, below + bytes);
    if (trigger == MEM_UTIL)
        text_append(policy, "{above: %.0fB, target: %.0fB}\n", size->store_bytes + 2 * bytes,
                    size->store_bytes + bytes);
    if (trigger == ID_COUNT)
        text_append(policy, "{above: %.0f, target: %.0f}\n", size->table_rows + 2 * rows,
                    size->table_rows + rows);
    if (trigger == ITERATION)
        text_append(policy, "{every: %" PRIu64 "}\n", round_up(period, interval));
}

static status record(evict_run *run, const text *policy, trace *whole, uint64_t *emergencies)
{
    const evict_options *options = &run->options;
    store_engine *store = &run->store;
    TRY(policy->result);
    TRY(timeline_init(&run->line, options->load.steps, options->load.steps));
    TRY(store_engine_open(store, &options->load, &run->common, "cpu", policy->bytes.data));
    store->lockstep = true;
    store->prefetch = options->action == ACTION_SPILL;
    double ahead = options->phase * ranks_self() / ranks_count();
    TRY(store_engine_add_unused_rows(store, (uint64_t)(ahead * run->size.period_rows)));
    /* Two periods of growth and the first round, which differs from the rest. */
    TRY(run_untimed(store, 2 * options->period + 3 * options->period / 4));
    store->dense_seconds = options->dense_ms / 1e3;
    while (run->line.count < options->load.steps) TRY(timeline_step(&run->line, store));
    ebb_store_stats stats = {.size = sizeof stats};
    TRY_EBB(ebb_stats(store->opened.store, &stats));
    *emergencies = ranks_count_up(stats.emergencies);
    return trace_gather(whole, &run->line);
}

static status run_pairs(evict_run *run, unsigned trigger)
{
    for (size_t repeat = 0; repeat < run->options.repeats; repeat++) {
        for (unsigned sync = 0; sync < SYNCS; sync++) {
            text policy = {0};
            write_policy(run, trigger, sync, &policy);
            trace_free(&run->pairs[repeat][sync]);
            status result =
                record(run, &policy, &run->pairs[repeat][sync], &run->emergencies[repeat][sync]);
            buffer_free(&policy.bytes);
            timeline_free(&run->line);
            TRY(store_engine_close(&run->store, result));
        }
    }
    return STATUS_OK;
}

/* Reports all_reduce's loss over local's, and gives the repeat in which that is the median. */
static size_t report_loss_ratio(const evict_run *run, report *results)
{
    size_t repeats = run->options.repeats, chosen = 0;
    double ratios[MAX_REPEATS], sorted[MAX_REPEATS];
    for (size_t i = 0; i < repeats; i++) {
        double local = trace_cost(&run->pairs[i][LOCAL]).lost_seconds;
        ratios[i] =
            local > 0 ? trace_cost(&run->pairs[i][ALL_REDUCE]).lost_seconds / local : INFINITY;
        sorted[i] = ratios[i];
    }
    summary spread = summarize(sorted, repeats);
    report_spread(results, "loss_of_all_reduce_over_local", &spread);
    while (chosen + 1 < repeats && ratios[chosen] != sorted[repeats / 2]) chosen++;
    return chosen;
}

static void report_pair(const evict_run *run, size_t repeat, report *results)
{
    const workload *load = &run->options.load;
    round_cost costs[SYNCS];
    report_table(results, "runs");
    for (unsigned sync = 0; sync < SYNCS; sync++) {
        const round_cost *cost = &costs[sync];
        costs[sync] = trace_cost(&run->pairs[repeat][sync]);
        report_row(results);
        report_string(results, "sync", sync_names[sync]);
        report_real(results, "qps", qps_at(load, cost->seconds / (double)load->steps));
        report_real(results, "rounds", cost->rounds);
        report_real(results, "share_together", cost->together);
        report_real(results, "lost_seconds", cost->lost_seconds);
        report_real(results, "lost_percent", 100 * cost->lost_seconds / cost->seconds);
        report_count(results, "emergencies", run->emergencies[repeat][sync]);
        report_end(results);
    }
    report_end(results);
    report_table(results, "step_times");
    for (unsigned row = 0; row < 2 * SYNCS; row++) {
        report_row(results);
        report_string(results, "sync", sync_names[row / 2]);
        report_string(results, "rounds", row % 2 ? "between" : "inside");
        report_step_times(results, load,
                          row % 2 ? &costs[row / 2].between : &costs[row / 2].inside);
        report_end(results);
    }
    report_end(results);
}

static status report_projection(const trace *pair, double phase, report *results)
{
    static const size_t sizes[] = {64, 1024};
    report_table(results, "projection_not_measured");
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        double together, alone;
        TRY(trace_project(&pair[ALL_REDUCE], sizes[i], 0, &together));
        TRY(trace_project(&pair[LOCAL], sizes[i], phase, &alone));
        report_row(results);
        report_count(results, "ranks", sizes[i]);
        report_real(results, "all_reduce_qps_share", together);
        report_real(results, "local_qps_share", alone);
        report_end(results);
    }
    report_end(results);
    return STATUS_OK;
}

static status cannot_write_plot(const evict_run *run)
{
    return FAIL(STATUS_IO_ERROR, "cannot write %s: %s", run->options.plot_path, strerror(errno));
}

static status write_plot(evict_run *run, unsigned trigger, const trace *pair, double phase)
{
    const evict_options *options = &run->options;
    const workload *load = &options->load;
    char title[128], subtitle[512];
    (void)snprintf(title, sizeof title, "%s rounds on %u rank%s: together, and each alone",
                   choice_at(TRIGGERS, trigger).chars, ranks_count(), ranks_count() > 1 ? "s" : "");
    (void)snprintf(subtitle, sizeof subtitle,
                   "%" PRIu64 " tables of dim %" PRIu64 ", %zu ids a rank and step, %g%% new, "
                   "action: %s, %g ms of dense model. Ranks start %.2g of a period apart.",
                   load->tables, load->dim, workload_batch_ids(load), 100 * load->new_ids,
                   choice_at(ACTIONS, options->action).chars, options->dense_ms,
                   phase / ranks_count());
    text svg = {0};
    plot_draw(&(plot){title, subtitle, {"sync: all_reduce", "sync: local"}, pair, load}, &svg);
    char *all;
    TRY(text_finish(&svg, &all));
    bool written = fputs(all, run->plot_file) >= 0;
    free(all);
    written &= fclose(run->plot_file) == 0;
    run->plot_file = NULL;
    return written ? STATUS_OK : cannot_write_plot(run);
}

static status measure_trigger(evict_run *run, unsigned trigger, report *results)
{
    /* ITERATION goes by the step, so a head start in memory puts no rank out of phase. */
    double phase = trigger == ITERATION ? 0 : run->options.phase;
    TRY(run_pairs(run, trigger));
    report_section(results, choice_at(TRIGGERS, trigger).chars);
    report_real(results, "periods_between_ranks", phase / ranks_count());
    size_t shown = report_loss_ratio(run, results);
    report_pair(run, shown, results);
    TRY(report_projection(run->pairs[shown], phase, results));
    report_end(results);
    return run->plot_file ? write_plot(run, trigger, run->pairs[shown], phase) : STATUS_OK;
}

static status measure(evict_run *run, report *results)
{
    const evict_options *options = &run->options;
    if (options->plot_path && ranks_self() == 0 &&
        !(run->plot_file = fopen(options->plot_path, "we")))
        return cannot_write_plot(run);
    workload_report(&options->load, results);
    report_string(results, "action", choice_at(ACTIONS, options->action).chars);
    report_count(results, "period", options->period);
    report_count(results, "steps", options->load.steps);
    report_real(results, "dense_ms", options->dense_ms);
    TRY(store_engine_close(&run->store, measure_footprint(run)));
    for (unsigned trigger = 0; trigger < ALL_TRIGGERS; trigger++)
        if (options->trigger == ALL_TRIGGERS || options->trigger == trigger)
            TRY(measure_trigger(run, trigger, results));
    return STATUS_OK;
}

status evict_mode(invocation *call)
{
    evict_run run = {.options = {.load = workload_named(WORKLOAD_DRIFT),
                                 .trigger = ALL_TRIGGERS,
                                 .action = ACTION_DROP,
                                 .period = 100,
                                 .repeats = 1,
                                 .phase = 1}};
    workload *load = &run.options.load;
    /* With few live ids, rounds take only retired ones, and the tables grow at an even rate. */
    load->rows = 20000, load->memory_limit = NULL, load->steps = 0;
    flag_group groups[] = {
        {evict_flags, &run.options}, {workload_flags, load}, {common_flags, &call->options}};
    command line = {"Usage: [mpirun -n RANKS] ebbkv-bench evict [FLAG...]\n\n"
                    "Runs the drift workload through rounds of each trigger, with sync: all_reduce "
                    "and sync: local.\nIt sets the limits itself, to give a round every --period.",
                    groups, COUNT_OF(groups), NULL};
    TRY(invocation_parse(call, &line));
    if (call->wants_help) return STATUS_OK;
    TRY(workload_check(load));
    if (load->new_ids * (double)(workload_table_ids(load) * run.options.period) < 1)
        return FAIL(STATUS_INVALID_ARGUMENT, "--new-ids is too low for the tables to grow");
    if (call->options.memory_limits || load->memory_share > 0)
        return FAIL(STATUS_INVALID_ARGUMENT, "evict sets its own memory limits; use --period");
    if (!load->steps) load->steps = 8 * run.options.period;
    run.common = call->options;
    call->running = true;

    status result = measure(&run, &call->results);
    if (run.plot_file) (void)fclose(run.plot_file);
    for (size_t repeat = 0; repeat < run.options.repeats; repeat++)
        for (unsigned sync = 0; sync < SYNCS; sync++) trace_free(&run.pairs[repeat][sync]);
    return result;
}
