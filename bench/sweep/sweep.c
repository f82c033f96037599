/* The sweep mode: the same batches on a new store for each value of one config key. */
#include "bench/base/ranks.h"
#include "bench/speed/own_tables.h"
#include "bench/speed/trial.h"
#include "bench/sweep/plot.h"

#include <inttypes.h>

#define MEMORY_LIMIT "memory.limit"

enum { MAX_POINTS = 32, WARMUP = 200 };

typedef struct sweep_run {
    unsigned workload;
    workload load;
    const char *key, *values;
    trial_options each;
    plot_file plot;

    own_tables own;
    common_options common; /* the last of common.settings is KEY=VALUE for the current point */
    text setting;
    sweep_point points[MAX_POINTS];
    size_t count;
} sweep_run;

#define AT(field) offsetof(sweep_run, field)

static const flag sweep_flags[] = {
    {"key", FLAG_STRING, AT(key), "KEY", "the config key to vary (memory.limit)", 0, 0},
    {"values", FLAG_STRING, AT(values), "VALUE,...",
     "(for memory.limit: auto, and room for 3/4, 1/2, 1/4 and 1/8 of the rows)", 0, 0},
    {"plot", FLAG_STRING, AT(plot.path), "FILE.svg", "draw the results, with gnuplot", 0, 0},
    {"workload", FLAG_CHOICE, AT(workload), WORKLOAD_NAMES,
     "(hot, or the tables of --config); the next group of flags overrides its parameters", 0, 0},
    {"device", FLAG_STRING, AT(each.device), "cpu|cuda:N", "(cpu)", 0, 0},
    {"steps", FLAG_COUNT, AT(load.steps), "N", "timed steps for each value (as in qps)", 1, 1e8},
    {"warmup", FLAG_COUNT, AT(load.warmup), "N", "steps before those (200)", 0, 1e8},
    {"prefetch", FLAG_SWITCH, AT(each.prefetch), "", "prefetch each next batch", 0, 0},
    {0}};

/* A comma inside brackets or braces belongs to its value. */
static size_t value_length(const char *values)
{
    size_t length = 0;
    for (int depth = 0; values[length] && (depth > 0 || values[length] != ','); length++)
        depth += (strchr("[{", values[length]) != NULL) - (strchr("]}", values[length]) != NULL);
    return length;
}

static status split_values(sweep_run *run, const char *values)
{
    for (const char *at = values;; at++) {
        at += strspn(at, " ");
        size_t length = value_length(at);
        if (run->count == MAX_POINTS || !length || length >= sizeof run->points->value)
            return FAIL(STATUS_INVALID_ARGUMENT,
                        "--values: expected up to %d values of 1 to %zu characters, not '%s'",
                        MAX_POINTS, sizeof run->points->value - 1, values);
        memcpy(run->points[run->count++].value, at, length);
        at += length;
        if (!*at) return STATUS_OK;
    }
}

static status choose_value(sweep_run *run, const char *value)
{
    run->setting.length = 0;
    text_append(&run->setting, "%s=%s", run->key, value);
    word_list *sets = &run->common.settings;
    sets->words[sets->count - 1] = run->setting.bytes.data;
    return run->setting.result;
}

/* Every value must give the same features and dims, since the batches are laid out only once. */
static bool has_same_layout(const workload *load, const settings *resolved)
{
    if (resolved->feature_count != workload_feature_count(load)) return false;
    for (size_t i = 0; i < resolved->feature_count; i++) {
        workload_feature feature = workload_feature_at(load, i);
        const feature_settings *now = &resolved->features[i];
        if (feature.dim != resolved->tables[now->table].shape.dim) return false;
        if ((feature.pooling == POOLING_NONE) != (now->pool == POOLING_NONE)) return false;
    }
    return true;
}

/* All values are checked before the first run, so that a typo in a late value wastes no runs. */
static status check_value(sweep_run *run, const char *value)
{
    TRY(choose_value(run, value));
    text defaults, fixed;
    workload_config(&run->load, NULL, &defaults, &fixed);
    settings resolved;
    status result =
        bench_config_resolve(&run->common, (mode_layers){&defaults, {&fixed}}, &resolved);
    buffer_free(&defaults.bytes);
    buffer_free(&fixed.bytes);
    TRY(result);
    bool is_same = has_same_layout(&run->load, &resolved);
    settings_free(&resolved);
    if (is_same) return STATUS_OK;
    return FAIL(STATUS_BAD_CONFIG, "%s=%s changes the shape of the output; run qps for each value",
                run->key, value);
}

/* Each limit leaves room for a share of the rows, beside the process and RocksDB. By default a
 * round ends with 15% of the limit free. */
static void add_memory_limits(sweep_run *run, const trial *unlimited)
{
    static const double shares[] = {0.75, 0.5, 0.25, 0.125};
    double rows = unlimited->resident - unlimited->empty_resident;
    for (size_t i = 0; i < COUNT_OF(shares); i++) {
        double bytes = (unlimited->empty_resident + 32 * MIB + shares[i] * rows) / 0.85;
        sweep_point *point = &run->points[run->count++];
        (void)snprintf(point->value, sizeof point->value, "%.0fMiB", ceil(bytes / MIB));
    }
}

static void report_point(const sweep_run *run, sweep_point *point, const trial *done,
                         report *results)
{
    const row_traffic *traffic = &done->traffic;
    double known = done->ran ? 1 : NAN, steps = known * (double)run->load.steps;
    point->qps = qps_at(&run->load, known * done->seconds.mean);
    point->hit_rate = known * row_traffic_hit_rate(traffic);
    point->read_bytes = traffic->read_bytes / steps;
    point->written_bytes = traffic->written_bytes / steps;
    report_row(results);
    report_string(results, "value", point->value);
    report_real(results, "qps", point->qps);
    report_real(results, "p99_ms", known * done->seconds.p99 * 1e3);
    report_real(results, "hit_rate", point->hit_rate);
    report_real(results, "read_mib_per_step", point->read_bytes / MIB);
    report_real(results, "written_mib_per_step", point->written_bytes / MIB);
    report_real(results, "rounds", known * traffic->rounds);
    report_real(results, "emergencies", known * traffic->emergencies);
    report_real(results, "resident_mib", known * done->resident / MIB);
    report_end(results);
}

static status measure_point(sweep_run *run, sweep_point *point, report *results)
{
    TRY(choose_value(run, point->value));
    trial done;
    status result = trial_run(&run->load, &run->common, &run->each, &done);
    /* On one rank, running out of memory is a result. On several it stops the sweep, since one rank
     * may have failed alone. */
    if (result == STATUS_NO_MEMORY && ranks_count() == 1)
        (void)fprintf(stderr, "ebbkv-bench: %s=%s: %s\n", run->key, point->value, status_message());
    else if (result != STATUS_OK)
        return FAIL(result, "%s=%s: %s", run->key, point->value, status_message());
    report_point(run, point, &done, results);
    if (!run->values && run->count == 1 && done.ran) add_memory_limits(run, &done);
    return STATUS_OK;
}

static status write_plot(sweep_run *run)
{
    const workload *load = &run->load;
    char subtitle[256];
    (void)snprintf(subtitle, sizeof subtitle,
                   "%" PRIu64 " table%s on %u rank%s, %zu ids a rank and step, %" PRIu64
                   " steps for each value, %s prefetch.",
                   load->tables, load->tables > 1 ? "s" : "", ranks_count(),
                   ranks_count() > 1 ? "s" : "", workload_batch_ids(load), load->steps,
                   run->each.prefetch ? "with" : "without");
    return sweep_plot_write(run->key, subtitle, run->points, run->count, &run->plot);
}

static status measure(sweep_run *run, invocation *call)
{
    bool of_memory = strcmp(run->key, MEMORY_LIMIT) == 0;
    if (!run->values && !of_memory)
        return FAIL(STATUS_INVALID_ARGUMENT, "--key %s needs --values", run->key);
    if (of_memory && call->options.memory_limits)
        return FAIL(STATUS_INVALID_ARGUMENT, "give the memory limits to sweep as --values");
    if (call->options.settings.count == MAX_LISTED_WORDS)
        return FAIL(STATUS_INVALID_ARGUMENT, "--set is given too many times");
    TRY(split_values(run, run->values ? run->values : "auto"));
    TRY(own_tables_open(&run->own, call, &run->load, true));
    call->running = true;

    run->common = call->options;
    run->common.settings.count++;
    for (size_t i = 0; i < run->count; i++) TRY(check_value(run, run->points[i].value));
    TRY(invocation_fail_together(call, plot_file_open(&run->plot)));
    report *results = &call->results;
    own_tables_report(&run->own, &run->load, choice_at(WORKLOAD_NAMES, run->workload).chars,
                      results);
    report_count(results, "threads", call->options.threads);
    report_string(results, "device", run->each.device);
    report_flag(results, "prefetch", run->each.prefetch);
    report_string(results, "key", run->key);
    report_table(results, "points");
    for (size_t i = 0; i < run->count; i++) TRY(measure_point(run, &run->points[i], results));
    report_end(results);
    return run->plot.file ? write_plot(run) : STATUS_OK;
}

status sweep_mode(invocation *call)
{
    sweep_run run = {.key = MEMORY_LIMIT, .each.device = "cpu"};
    flag_group groups[] = {{sweep_flags, &run},
                           {workload_flags, &run.load},
                           {own_table_flags, &run.own},
                           {log_flags, &run.own.source.clicks},
                           {common_flags, &call->options}};
    command line = {
        "Usage: ebbkv-bench sweep [FLAG...]\n\n"
        "Gives training QPS, the hit rate and disk traffic against the memory limit, or "
        "against any\none config key.",
        groups, COUNT_OF(groups), NULL};
    TRY(invocation_parse(call, &line));
    if (call->wants_help) return STATUS_OK;
    /* Parse again, so that the flags override the named workload's parameters. */
    run.load = workload_named(run.workload);
    run.load.warmup = WARMUP;
    TRY(invocation_parse(call, &line));

    status result = measure(&run, call);
    plot_file_close(&run.plot);
    buffer_free(&run.setting.bytes);
    own_tables_close(&run.own);
    return result;
}
