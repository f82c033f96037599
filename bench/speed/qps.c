/* The qps mode: the store and a baseline take turns on the same batches. */
#include "bench/base/ranks.h"
#include "bench/modes.h"
#include "bench/speed/own_tables.h"
#include "bench/speed/trial.h"
#include "kvstore/base/crc32c.h"

#include <stdlib.h>

#define BASELINES "auto|none|dense|rocksdb|traffic"

enum { BASELINE_AUTO, BASELINE_NONE, BASELINE_DENSE, BASELINE_ROCKSDB, BASELINE_TRAFFIC };
enum { STORE, BASELINE, SIDES };
enum {
    WINDOWS = 10,
    COMPARED_STEPS = 3,
    /* A baseline has no rounds, so its warm-up is short. After this many steps, RocksDB has filled
       its cache and is compacting. */
    BASELINE_WARMUP = 30,
    /* Untimed at the start of a turn, to win the CPU's caches back from the other side. */
    LEAD_IN = 2,
    /* With all rows in memory, a longer run would show nothing more. */
    MOST_STEADY_STEPS = 300
};

typedef struct qps_options {
    unsigned workload, baseline;
    workload load;
    uint64_t turn;
    const char *device;
    bool prefetch, no_prefetch, no_lookup, no_reference;
} qps_options;

#define AT(field) offsetof(qps_options, field)

static const flag qps_flags[] = {
    {"workload", FLAG_CHOICE, AT(workload), WORKLOAD_NAMES,
     "(hot, or the tables of --config); the next group of flags overrides its parameters", 0, 0},
    {"peer", FLAG_CHOICE, AT(baseline), BASELINES,
     "auto: none with a memory limit, rocksdb with a share, else dense", 0, 0},
    {"device", FLAG_STRING, AT(device), "cpu|cuda:N", "(cpu)", 0, 0},
    {"steps", FLAG_COUNT, AT(load.steps), "N", "timed steps (300; drift 3000; tiered 100)", 1, 1e8},
    {"warmup", FLAG_COUNT, AT(load.warmup), "N", "steps before those (20; tiered 200)", 0, 1e8},
    {"turn", FLAG_COUNT, AT(turn), "N", "timed steps in a turn (20)", 1, 1e8},
    {"direct-reads", FLAG_SWITCH, AT(load.direct_reads), "", "read from disk past the page cache",
     0, 0},
    {"prefetch", FLAG_SWITCH, AT(prefetch), "", "prefetch each next batch (with a memory share)", 0,
     0},
    {"no-prefetch", FLAG_SWITCH, AT(no_prefetch), "", "do not prefetch, even with a memory share",
     0, 0},
    {"no-lookup", FLAG_SWITCH, AT(no_lookup), "", "time training steps only", 0, 0},
    {"no-reference", FLAG_SWITCH, AT(no_reference), "",
     "after a run that evicted, do not time one with enough memory", 0, 0},
    {0}};

typedef struct qps_run {
    qps_options options;
    store_engine store;
    timeline line;
    engine *baseline;
    feeder baseline_feed;
    size_t sides;
    double *seconds[SIDES]; /* of each step */
    double *ratios;         /* of each turn */
    own_tables own;
    double step_seconds; /* the store's mean, in training */
    bool evicted;
    double needed_bytes; /* to have all rows in memory, on all ranks */
} qps_run;

static status time_step(qps_run *run, size_t side, bool training, bool recorded, double *seconds)
{
    if (side == BASELINE)
        return feeder_time(&run->baseline_feed, run->baseline,
                           training ? run->baseline->train : run->baseline->lookup, seconds);
    if (!training)
        return feeder_time(&run->store.feed, &run->store.base, run->store.base.lookup, seconds);
    step_sample sample;
    TRY(recorded ? timeline_step(&run->line, &run->store)
                 : store_engine_time_step(&run->store, &sample));
    *seconds = recorded ? run->line.samples[run->line.count - 1].seconds : sample.seconds;
    return STATUS_OK;
}

static status run_untimed(qps_run *run, size_t side, bool training, size_t steps)
{
    double unused;
    for (size_t step = 0; step < steps; step++) TRY(time_step(run, side, training, false, &unused));
    return STATUS_OK;
}

static status take_turn(qps_run *run, size_t side, bool training, size_t first, size_t end,
                        double *total)
{
    (void)ranks_max(0);
    TRY(run_untimed(run, side, training, run->sides > 1 ? LEAD_IN : 0));
    double sum = 0;
    for (size_t step = first; step < end; step++) {
        TRY(time_step(run, side, training, true, &run->seconds[side][step]));
        sum += run->seconds[side][step];
    }
    *total = ranks_max(sum);
    return STATUS_OK;
}

static status time_in_turns(qps_run *run, bool training, size_t steps, report *results)
{
    size_t turns = divide_up(steps, run->options.turn);
    double totals[SIDES] = {0};
    for (size_t turn = 0; turn < turns; turn++) {
        size_t first = turn * run->options.turn, end = MIN(first + run->options.turn, steps);
        double taken[SIDES] = {0};
        for (size_t side = 0; side < run->sides; side++) {
            TRY(take_turn(run, side, training, first, end, &taken[side]));
            totals[side] += taken[side];
        }
        run->ratios[turn] = taken[BASELINE] / taken[STORE];
    }
    if (training) run->step_seconds = totals[STORE] / (double)steps;
    report_section(results, training ? "training" : "lookup");
    for (size_t side = 0; side < run->sides; side++) {
        summary seconds = summarize(run->seconds[side], steps);
        seconds.mean = totals[side] / (double)steps; /* the slowest rank's */
        report_section(results, side == STORE ? "ebbkv" : "peer");
        report_step_times(results, &run->options.load, &seconds);
        report_end(results);
    }
    if (run->baseline) {
        summary ratios = summarize(run->ratios, turns);
        report_spread(results, "speed_over_peer", &ratios);
    }
    report_end(results);
    return STATUS_OK;
}

/* The largest difference between the outputs that the two sides have just given. */
static status output_difference(qps_run *run, double *difference)
{
    size_t count = workload_output_floats(&run->options.load);
    const bench_device *device = run->baseline_feed.device;
    float *both;
    TRY(ALLOC(both, 2 * count));
    status result = device->copy(both, run->store.feed.data.output, count * sizeof *both);
    if (result == STATUS_OK)
        result = device->copy(both + count, run->baseline_feed.data.output, count * sizeof *both);
    *difference = 0;
    for (size_t i = 0; i < count; i++) {
        double gap = fabsf(both[i] - both[count + i]);
        *difference = isnan(gap) ? INFINITY : fmax(*difference, gap);
    }
    free(both);
    return result;
}

/* Reports the checksum of this rank's last output, which depends on every update so far. */
static status report_output_crc(qps_run *run, report *results)
{
    size_t bytes = workload_output_floats(&run->options.load) * sizeof(float);
    char *output;
    TRY(ALLOC(output, bytes));
    status result = run->store.feed.device->copy(output, run->store.feed.data.output, bytes);
    report_count(results, "output_crc", crc32c(0, output, bytes));
    free(output);
    return result;
}

static status open_baseline(qps_run *run, const common_options *common, report *results)
{
    const workload *load = &run->options.load;
    const bench_device *device = run->store.feed.device;
    baseline_open_fn *const opens[] = {[BASELINE_DENSE] = device->open_dense,
                                       [BASELINE_ROCKSDB] = rocksdb_baseline_open,
                                       [BASELINE_TRAFFIC] = traffic_limit_open};
    TRY(opens[run->options.baseline](load, (unsigned)common->threads, &run->baseline));
    TRY(feeder_init(&run->baseline_feed, load, device, true));
    TRY(feeder_start(&run->baseline_feed, common->seed));
    for (size_t side = 0; side < SIDES; side++) TRY(run_untimed(run, side, true, COMPARED_STEPS));
    /* Outputs can match only on one rank with no new ids: a baseline learns from one rank's
     * batches, and gives a new id the row of the id that retired. */
    double difference = NAN;
    if (ranks_count() == 1 && load->new_ids == 0 && run->options.baseline != BASELINE_TRAFFIC)
        TRY(output_difference(run, &difference));
    if (isinf(difference)) return FAIL(STATUS_NOT_FINITE, "an output is not finite");
    report_real(results, "output_difference", difference);
    return STATUS_OK;
}

static status warm_up(qps_run *run, const common_options *common)
{
    const workload *load = &run->options.load;
    TRY(run_untimed(run, STORE, true, load->warmup));
    if (!run->baseline) return STATUS_OK;
    if (load->new_ids > 0) return run_untimed(run, BASELINE, true, load->warmup);
    TRY(run_untimed(run, BASELINE, true, MIN(load->warmup, BASELINE_WARMUP)));
    TRY(feeder_start(&run->store.feed, ~common->seed));
    return feeder_start(&run->baseline_feed, ~common->seed);
}

static status report_row_bytes(qps_run *run, report *results)
{
    double counted, resident;
    TRY(store_engine_row_bytes(&run->store, &counted, &resident));
    report_real(results, "bytes_per_row", counted);
    report_real(results, "resident_bytes_per_row", resident);
    return STATUS_OK;
}

static status report_share_in_memory(const qps_run *run, report *results)
{
    ebb_table_stats totals;
    TRY(bench_store_totals(&run->store.opened, &totals));
    double in_memory = ranks_sum((double)totals.rows_in_memory);
    double on_disk = ranks_sum((double)totals.rows_on_disk);
    report_real(results, "share_in_memory", in_memory / fmax(in_memory + on_disk, 1));
    return STATUS_OK;
}

/* Sets `evicted`, and `needed_bytes`: the memory that all rows would take. */
static status measure_needed_memory(qps_run *run)
{
    row_traffic whole;
    TRY(row_traffic_read(&run->store, &whole));
    run->evicted = whole.rounds + whole.emergencies > 0;
    double bytes = 0;
    for (size_t table = 0; table < run->options.load.tables; table++) {
        const char *name;
        ebb_table_stats stats;
        TRY(table_stats_at(run->store.opened.store, table, &name, &stats));
        double mean = (double)stats.row_bytes / (double)MAX(stats.rows_in_memory, 1);
        bytes += mean * (double)(stats.rows_in_memory + stats.rows_on_disk + stats.dropped);
    }
    run->needed_bytes = ranks_sum(bytes);
    return STATUS_OK;
}

/* Steps between rounds are slowed by misses too, so only a second run shows the whole cost. */
static status report_reference(const qps_run *run, const common_options *common, report *results)
{
    workload load = run->options.load;
    if (!load.log) load.steps = MIN(load.steps, MOST_STEADY_STEPS);
    text layer = workload_without_limits(&load);
    common_options unlimited = *common;
    unlimited.last_layer = layer.bytes.data;
    trial_options options = {.device = run->options.device, .needed_bytes = run->needed_bytes};
    trial reference;
    status result = layer.result;
    if (result == STATUS_OK) result = trial_run(&load, &unlimited, &options, &reference);
    buffer_free(&layer.bytes);
    TRY(result);
    double seconds = reference.ran && !reference.evicted ? reference.seconds.mean : NAN;
    report_section(results, "with_enough_memory");
    report_real(results, "qps", qps_at(&load, seconds));
    report_real(results, "times_faster", run->step_seconds / seconds);
    report_end(results);
    return STATUS_OK;
}

static status measure(qps_run *run, const common_options *common, report *results)
{
    const qps_options *options = &run->options;
    const workload *load = &options->load;
    TRY(timeline_init(&run->line, load->steps, WINDOWS));
    TRY(ALLOC(run->ratios, divide_up(load->steps, options->turn)));
    for (size_t side = 0; side < run->sides; side++) TRY(ALLOC(run->seconds[side], load->steps));
    TRY(store_engine_open(&run->store, load, common, options->device, NULL));
    run->store.prefetch = options->prefetch || (load->memory_share > 0 && !options->no_prefetch);
    report_flag(results, "prefetch", run->store.prefetch);
    TRY(bench_store_report_settings(&run->store.opened, results));
    if (!load->log) TRY(report_row_bytes(run, results));
    if (run->sides > 1) TRY(open_baseline(run, common, results));
    TRY(warm_up(run, common));

    ebb_store_stats before = {.size = sizeof before}, after = before;
    TRY_EBB(ebb_stats(run->store.opened.store, &before));
    row_traffic traffic;
    TRY(row_traffic_read(&run->store, &traffic));
    TRY(time_in_turns(run, true, load->steps, results));
    TRY_EBB(ebb_stats(run->store.opened.store, &after));
    TRY(row_traffic_since(&run->store, &traffic));
    report_real(results, "hit_rate", row_traffic_hit_rate(&traffic));
    TRY(report_share_in_memory(run, results));
    if (load->log) TRY(report_row_bytes(run, results)); /* its tables were empty at first */
    TRY(measure_needed_memory(run));
    TRY(report_output_crc(run, results));
    if (!options->no_lookup)
        TRY(time_in_turns(run, false, MIN(load->steps, MOST_STEADY_STEPS), results));

    report_section(results, "eviction");
    report_count(results, "rounds", after.rounds - before.rounds);
    report_count(results, "emergencies", ranks_sum_counts(after.emergencies - before.emergencies));
    report_real(results, "disk_wait_seconds", after.disk_wait_seconds - before.disk_wait_seconds);
    timeline_report_rounds(&run->line, load, results);
    report_end(results);
    uint64_t spilled = after.disk_spilled_bytes - before.disk_spilled_bytes;
    if (spilled) {
        report_section(results, "disk");
        report_bytes(results, "bytes", after.disk_bytes);
        report_bytes(results, "live_bytes", after.disk_live_bytes);
        report_real(results, "written_over_spilled",
                    (double)(after.disk_written_bytes - before.disk_written_bytes) /
                        (double)spilled);
        report_end(results);
    }
    if (after.rounds > 0) timeline_report_windows(&run->line, load, results);
    return bench_store_report_ranks(&run->store.opened, results);
}

static status choose_baseline(qps_options *options, const common_options *common)
{
    const workload *load = &options->load;
    if (load->parts && options->baseline == BASELINE_AUTO) options->baseline = BASELINE_NONE;
    if (load->parts && options->baseline != BASELINE_NONE)
        return FAIL(STATUS_INVALID_ARGUMENT, "a --peer runs only the named workloads");
    bool limited = common->memory_limits ? strcmp(common->memory_limits, "auto") != 0
                                         : load->memory_limit != NULL;
    bool fits_rocksdb = load->memory_share > 0 && load->new_ids == 0 && ranks_count() == 1 &&
                        strcmp(options->device, "cpu") == 0;
    if (options->baseline == BASELINE_AUTO && !limited && load->memory_share == 0)
        options->baseline = BASELINE_DENSE;
    if (options->baseline == BASELINE_AUTO)
        options->baseline = !limited && fits_rocksdb ? BASELINE_ROCKSDB : BASELINE_NONE;
    if (options->baseline != BASELINE_NONE && limited)
        return FAIL(STATUS_INVALID_ARGUMENT, "a peer's memory would count against the store's "
                                             "limit; give --peer none or --memory-limit auto");
    if (options->baseline == BASELINE_TRAFFIC && strcmp(options->device, "cpu") != 0)
        return FAIL(STATUS_INVALID_ARGUMENT, "--peer traffic needs the CPU");
    if (options->baseline == BASELINE_ROCKSDB && !fits_rocksdb)
        return FAIL(STATUS_INVALID_ARGUMENT, "--peer rocksdb needs one rank, the CPU, no new ids, "
                                             "and a --memory-share for its block cache");
    return STATUS_OK;
}

static status run_and_report(qps_run *run, invocation *call)
{
    qps_options *options = &run->options;
    if (options->prefetch && options->no_prefetch)
        return FAIL(STATUS_INVALID_ARGUMENT, "give --prefetch or --no-prefetch, but not both");
    TRY(own_tables_open(&run->own, call, &options->load, true));
    TRY(choose_baseline(options, &call->options));
    call->running = true;

    run->sides = options->baseline == BASELINE_NONE ? 1 : SIDES;
    report *results = &call->results;
    own_tables_report(&run->own, &options->load, choice_at(WORKLOAD_NAMES, options->workload).chars,
                      results);
    report_count(results, "threads", call->options.threads);
    report_string(results, "device", options->device);
    report_string(results, "peer", choice_at(BASELINES, options->baseline).chars);
    report_flag(results, "direct_reads", options->load.direct_reads);
    status result = store_engine_close(&run->store, measure(run, &call->options, results));
    if (run->baseline) run->baseline->close(run->baseline);
    feeder_free(&run->baseline_feed);
    TRY(result);
    if (!run->evicted || options->no_reference) return STATUS_OK;
    return report_reference(run, &call->options, results);
}

status qps_mode(invocation *call)
{
    qps_run run = {.options = {.turn = 20, .device = "cpu"}};
    qps_options *options = &run.options;
    flag_group groups[] = {{qps_flags, options},
                           {workload_flags, &options->load},
                           {own_table_flags, &run.own},
                           {log_flags, &run.own.source.clicks},
                           {common_flags, &call->options}};
    command line = {"Usage: ebbkv-bench qps [FLAG...]\n\n"
                    "Times training steps (forward, backward, step) and lookups: of a workload, in "
                    "turns with a peer,\nor of the tables of --config.",
                    groups, COUNT_OF(groups), NULL};
    TRY(invocation_parse(call, &line));
    if (call->wants_help) return STATUS_OK;
    /* Parse again, so that the flags override the named workload's parameters. */
    options->load = workload_named(options->workload);
    TRY(invocation_parse(call, &line));

    status result = run_and_report(&run, call);
    own_tables_close(&run.own);
    timeline_free(&run.line);
    for (size_t side = 0; side < SIDES; side++) free(run.seconds[side]);
    free(run.ratios);
    return result;
}
