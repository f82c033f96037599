/* The evict mode: what rounds cost ranks in lockstep, when they evict together and each alone. */
#include "bench/base/ranks.h"
#include "bench/evict/limits.h"
#include "bench/evict/plot.h"
#include "bench/speed/own_tables.h"
#include "bench/speed/trial.h"

#include <inttypes.h>

enum { MAX_REPEATS = 100 };

typedef struct evict_options {
    workload load;
    unsigned workload, trigger, action;
    uint64_t period, repeats;
    double phase, dense_ms;
    plot_file plot;
} evict_options;

#define AT(field) offsetof(evict_options, field)

static const flag evict_flags[] = {
    {"workload", FLAG_CHOICE, AT(workload), WORKLOAD_NAMES,
     "whose tables and batch to take (drift, or the tables of --config)", 0, 0},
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
    {"plot", FLAG_STRING, AT(plot.path), "FILE.svg", "draw the first trigger's runs, with gnuplot",
     0, 0},
    {0}};

typedef struct evict_run {
    evict_options options;
    common_options common;
    own_tables own;
    limits sizes;
    store_engine store;
    timeline line;
    trace pairs[MAX_REPEATS][SYNCS];
    row_traffic traffic[MAX_REPEATS][SYNCS];
} evict_run;

/* Adds unused rows, more on each higher rank, so that the ranks reach their limits out of phase. */
static status add_head_start(evict_run *run)
{
    double ahead = run->options.phase * ranks_self() / ranks_count();
    for (size_t table = 0; table < run->options.load.tables; table++) {
        const table_growth *rows = &run->sizes.tables[table];
        double period_rows = (rows->two_periods - rows->one_period) / ranks_count();
        TRY(store_engine_add_unused_rows(&run->store, table, (uint64_t)(ahead * period_rows)));
    }
    return STATUS_OK;
}

static status warm_up(evict_run *run, unsigned trigger, unsigned sync)
{
    uint64_t steps = limits_warmup(&run->sizes, trigger);
    if (trigger == ID_COUNT) {
        /* Tables that first pass their counts at different checks would never share a round. */
        TRY(store_engine_run_untimed(&run->store, 2 * run->options.period));
        TRY_EBB(ebb_evict(run->store.opened.store));
        steps -= 2 * run->options.period;
    }
    /* A count that is summed over the ranks has no phase. */
    if (trigger != ID_COUNT || sync == LOCAL) TRY(add_head_start(run));
    return store_engine_run_untimed(&run->store, steps);
}

static status record(evict_run *run, const text *policy, unsigned trigger, size_t repeat,
                     unsigned sync, report *results)
{
    const evict_options *options = &run->options;
    store_engine *store = &run->store;
    TRY(policy->result);
    TRY(timeline_init(&run->line, options->load.steps, options->load.steps));
    TRY(store_engine_open_empty(store, &options->load, &run->common, "cpu", policy->bytes.data));
    if (!repeat && sync == ALL_REDUCE) TRY(bench_store_report_settings(&store->opened, results));
    store->lockstep = true;
    store->prefetch = options->action == ACTION_SPILL;
    TRY(warm_up(run, trigger, sync));
    store->dense_seconds = options->dense_ms / 1e3;
    row_traffic *traffic = &run->traffic[repeat][sync];
    TRY(row_traffic_read(store, traffic));
    double earlier_emergencies = traffic->emergencies;
    while (run->line.count < options->load.steps) TRY(timeline_step(&run->line, store));
    TRY(row_traffic_since(store, traffic));
    traffic->emergencies += earlier_emergencies;
    return trace_gather(&run->pairs[repeat][sync], &run->line);
}

static status run_pairs(evict_run *run, unsigned trigger, report *results)
{
    for (size_t repeat = 0; repeat < run->options.repeats; repeat++) {
        for (unsigned sync = 0; sync < SYNCS; sync++) {
            text policy = limits_policy(&run->sizes, trigger, sync);
            trace_free(&run->pairs[repeat][sync]);
            status result = record(run, &policy, trigger, repeat, sync, results);
            buffer_free(&policy.bytes);
            timeline_free(&run->line);
            TRY(store_engine_close(&run->store, result));
        }
    }
    return STATUS_OK;
}

/* Reports the ratio of all_reduce's lost time to local's. Returns the repeat with the median ratio.
 */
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
        report_string(results, "sync", choice_at(SYNC_NAMES, sync).chars);
        report_real(results, "qps", qps_at(load, cost->seconds / (double)load->steps));
        report_real(results, "rounds", cost->rounds);
        report_real(results, "share_together", cost->together);
        report_real(results, "lost_seconds", cost->lost_seconds);
        report_real(results, "lost_percent", 100 * cost->lost_seconds / cost->seconds);
        report_count(results, "emergencies", (uint64_t)run->traffic[repeat][sync].emergencies);
        report_real(results, "hit_rate", row_traffic_hit_rate(&run->traffic[repeat][sync]));
        report_end(results);
    }
    report_end(results);
    report_table(results, "step_times");
    for (unsigned row = 0; row < 2 * SYNCS; row++) {
        report_row(results);
        report_string(results, "sync", choice_at(SYNC_NAMES, row / 2).chars);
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

static status write_plot(evict_run *run, unsigned trigger, const trace *pair, double phase)
{
    const evict_options *options = &run->options;
    const workload *load = &options->load;
    char title[128], subtitle[512];
    (void)snprintf(title, sizeof title, "%s rounds on %u rank%s: together, and each alone",
                   choice_at(TRIGGERS, trigger).chars, ranks_count(), ranks_count() > 1 ? "s" : "");
    (void)snprintf(subtitle, sizeof subtitle,
                   "%" PRIu64 " table%s, %zu ids a rank and step, %s of rows a period, action: %s, "
                   "%g ms of dense model. Ranks start %.2g of a period apart.",
                   load->tables, load->tables > 1 ? "s" : "", workload_batch_ids(load),
                   size_label((int64_t)run->sizes.period_bytes).chars,
                   choice_at(ACTIONS, options->action).chars, options->dense_ms,
                   phase / ranks_count());
    rounds_plot picture = {title, subtitle, {"sync: all_reduce", "sync: local"}, pair, load};
    return rounds_plot_write(&picture, &run->options.plot);
}

static status measure_trigger(evict_run *run, unsigned trigger, report *results)
{
    /* ITERATION goes by the step, so a head start in memory puts no rank out of phase. */
    double phase = trigger == ITERATION ? 0 : run->options.phase;
    report_section(results, choice_at(TRIGGERS, trigger).chars);
    TRY(run_pairs(run, trigger, results));
    report_real(results, "periods_between_ranks", phase / ranks_count());
    size_t shown = report_loss_ratio(run, results);
    report_pair(run, shown, results);
    TRY(report_projection(run->pairs[shown], phase, results));
    report_end(results);
    return run->options.plot.file ? write_plot(run, trigger, run->pairs[shown], phase) : STATUS_OK;
}

static status measure(evict_run *run, invocation *call)
{
    evict_options *options = &run->options;
    report *results = &call->results;
    TRY(own_tables_open(&run->own, call, &options->load, false));
    const workload *load = &options->load;
    double new_ids = load->new_ids * (double)(workload_batch_ids(load) * options->period);
    if (!load->log && new_ids < (double)load->tables)
        return FAIL(STATUS_INVALID_ARGUMENT, "--new-ids is too low for the tables to grow");
    /* Each rank gets its own ids from the start. Shared ids would retire sooner in small tables
     * than in large ones, and the tables' growth rates would change during the run. */
    for (size_t i = 0; load->parts && i < load->tables; i++) run->own.parts[i].ranks_apart = true;
    call->running = true;

    TRY(invocation_fail_together(call, plot_file_open(&options->plot)));
    own_tables_report(&run->own, load, choice_at(WORKLOAD_NAMES, options->workload).chars, results);
    report_string(results, "action", choice_at(ACTIONS, options->action).chars);
    report_count(results, "period", options->period);
    report_real(results, "dense_ms", options->dense_ms);
    run->sizes = (limits){.load = load, .period = options->period, .action = options->action};
    TRY(limits_measure(&run->sizes, &run->common));
    TRY(invocation_fail_together(call, limits_check(&run->sizes, options->trigger)));
    report_bytes(results, "period_bytes", (uint64_t)run->sizes.period_bytes);
    for (unsigned trigger = 0; trigger < ALL_TRIGGERS; trigger++)
        if (options->trigger == ALL_TRIGGERS || options->trigger == trigger)
            TRY(measure_trigger(run, trigger, results));
    return STATUS_OK;
}

status evict_mode(invocation *call)
{
    evict_run run = {.options = {.workload = WORKLOAD_drift,
                                 .trigger = ALL_TRIGGERS,
                                 .action = ACTION_DROP,
                                 .period = 100,
                                 .repeats = 1,
                                 .phase = 1}};
    workload *load = &run.options.load;
    flag_group groups[] = {{evict_flags, &run.options},
                           {workload_flags, load},
                           {own_table_flags, &run.own},
                           {log_flags, &run.own.source.clicks},
                           {common_flags, &call->options}};
    command line = {"Usage: [mpirun -n RANKS] ebbkv-bench evict [FLAG...]\n\n"
                    "Runs drifting ids through rounds of each trigger, with sync: all_reduce "
                    "and sync: local.\nIt sets the limits itself, to give a round every --period.",
                    groups, COUNT_OF(groups), NULL};
    TRY(invocation_parse(call, &line));
    if (call->wants_help) return STATUS_OK;
    *load = workload_named(run.options.workload);
    /* With few live ids, rounds take only retired ones, and the tables grow at an even rate. */
    load->rows = 20000, load->new_ids = 0.01;
    load->memory_limit = NULL, load->memory_share = 0, load->steps = 0;
    TRY(invocation_parse(call, &line));
    if (call->options.memory_limits || load->memory_share > 0)
        return FAIL(STATUS_INVALID_ARGUMENT, "evict sets its own memory limits; use --period");
    if (!load->steps) load->steps = 8 * run.options.period;
    /* The warm-up covers two periods of growth, and the first round, which is unlike later rounds.
     */
    load->warmup = 2 * run.options.period + 3 * run.options.period / 4;
    run.common = call->options;

    status result = measure(&run, call);
    plot_file_close(&run.options.plot);
    for (size_t repeat = 0; repeat < run.options.repeats; repeat++)
        for (unsigned sync = 0; sync < SYNCS; sync++) trace_free(&run.pairs[repeat][sync]);
    limits_free(&run.sizes);
    own_tables_close(&run.own);
    return result;
}
