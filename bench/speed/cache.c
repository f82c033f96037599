/* The cache mode: a GPU's step times as its cache shrinks. As in NVIDIA's DynamicEmb benchmark, the
 * same batches first warm the cache and are then timed. The cache holds a share of the rows that
 * those batches touch. */
#include "bench/base/measure.h"
#include "bench/base/ranks.h"
#include "bench/modes.h"
#include "bench/speed/store_engine.h"
#include "kvstore/cuda/device_record.h"

#include <inttypes.h>
#include <stdio.h>

#define CASES "every|all|100|80|dense"

/* The shape behind NVIDIA's figures for a cache: `sequence`, with tables that start empty and are
 * too large for a GPU. Only this mode has it, since the others first fill every row. */
#define NAME_AND_BAR(name, ...) #name "|"
#define CACHE_WORKLOADS WORKLOADS(NAME_AND_BAR) "dynamicemb"
#define PLUS_ONE(...) +1 // NOLINT(bugprone-macro-parentheses)
enum { DYNAMICEMB = WORKLOADS(PLUS_ONE), DYNAMICEMB_ROWS = 25000000 };

enum { EVERY_CASE, ALL_ROWS, ALL_TOUCHED, MOST_TOUCHED, DENSE, MOST_LOOKUPS = 30 };

typedef struct cache_options {
    unsigned workload, only;
    workload load;
    const char *device;
    bool no_lookup;
} cache_options;

#define AT(field) offsetof(cache_options, field)

static const flag cache_flags[] = {
    {"workload", FLAG_CHOICE, AT(workload), CACHE_WORKLOADS,
     "(sequence); the next group of flags overrides its parameters", 0, 0},
    {"device", FLAG_STRING, AT(device), "cuda:N", "(cuda:0)", 0, 0},
    {"case", FLAG_CHOICE, AT(only), CASES,
     "all rows cached, a percentage of those touched, or the dense kernels", 0, 0},
    {"steps", FLAG_COUNT, AT(load.steps), "N", "batches (the workload's)", 1, 1e6},
    {"no-lookup", FLAG_SWITCH, AT(no_lookup), "", "time no lookups, and no prefetch", 0, 0},
    {0}};

static status count_touched(const workload *load, uint64_t seed, uint64_t *touched)
{
    id_stream stream = {0};
    uint64_t *ids = NULL;
    uint32_t *rows = NULL;
    bool *seen = NULL;
    status result = stream_init(&stream, load);
    if (result == STATUS_OK) result = ALLOC(ids, workload_batch_ids(load));
    if (result == STATUS_OK) result = ALLOC(rows, workload_batch_ids(load));
    if (result == STATUS_OK) result = ALLOC(seen, load->tables * load->rows);
    stream_seed(&stream, seed);
    for (uint64_t step = 0; result == STATUS_OK && step < load->steps; step++) {
        stream_draw(&stream, ids, rows);
        for (size_t i = 0; i < workload_batch_ids(load); i++) {
            bool *row = &seen[i / workload_table_ids(load) * load->rows + rows[i] - 1];
            *touched += !*row;
            *row = true;
        }
    }
    stream_free(&stream);
    free(ids);
    free(rows);
    free(seen);
    return result;
}

static status time_batches(feeder *feed, engine *timed, bool training, uint64_t steps,
                           uint64_t seed, summary *milliseconds)
{
    double *times;
    TRY(ALLOC(times, steps));
    status result = feeder_start(feed, seed);
    for (size_t i = 0; result == STATUS_OK && i < steps; i++) {
        result = feeder_time(feed, timed, training ? timed->train : timed->lookup, &times[i]);
        times[i] *= 1e3;
    }
    *milliseconds = summarize(times, steps);
    free(times);
    return result;
}

static status count_hits(ebb_store *store, double *hits, double *rows)
{
    *hits = *rows = 0;
    for (size_t index = 0; store && index < ebb_table_count(store); index++) {
        const char *name;
        ebb_table_stats stats;
        TRY(table_stats_at(store, index, &name, &stats));
        *hits += (double)stats.device_hits;
        *rows += (double)(stats.device_hits + stats.memory_hits + stats.disk_reads + stats.inserts);
    }
    return STATUS_OK;
}

/* `store` is NULL for the dense kernels. */
static status report_case(const cache_options *options, invocation *call, const char *name,
                          feeder *feed, engine *timed, store_engine *store)
{
    ebb_store *handle = store ? store->opened.store : NULL;
    uint64_t steps = options->load.steps, seed = call->options.seed;
    summary training, pipelined = {.median = NAN}, lookup = {.median = NAN};
    double hits[2], rows[2];
    TRY(time_batches(feed, timed, true, steps, seed, &training));
    TRY(count_hits(handle, &hits[0], &rows[0]));
    TRY(time_batches(feed, timed, true, steps, seed, &training));
    TRY(count_hits(handle, &hits[1], &rows[1]));
    if (store && !options->no_lookup) {
        store->prefetch = true;
        TRY(time_batches(feed, timed, true, steps, seed, &pipelined));
        store->prefetch = false;
    }
    if (!options->no_lookup)
        TRY(time_batches(feed, timed, false, MIN(steps, MOST_LOOKUPS), seed, &lookup));
    report *results = &call->results;
    report_row(results);
    report_string(results, "cached", name);
    report_real(results, "hit_rate", (hits[1] - hits[0]) / (rows[1] - rows[0]));
    report_real(results, "step_misses",
                store ? (rows[1] - rows[0] - hits[1] + hits[0]) / (double)steps : NAN);
    report_real(results, "step_mean_ms", training.mean);
    report_real(results, "step_median_ms", training.median);
    report_real(results, "step_max_ms", training.most);
    report_real(results, "pipelined_median_ms", pipelined.median);
    report_real(results, "lookup_median_ms", lookup.median);
    report_end(results);
    return STATUS_OK;
}

static status cache_every_row(store_engine *store)
{
    const workload *load = store->load;
    feeder *feed = &store->feed;
    size_t each = workload_table_ids(load), count = workload_batch_ids(load);
    for (uint64_t first = 0; first < load->rows; first += each) {
        for (size_t i = 0; i < count; i++)
            feed->host_ids[i] = workload_id(i / each, MIN(first + i % each, load->rows - 1));
        TRY(feed->device->copy(feed->ids[feed->current], feed->host_ids, count * sizeof(uint64_t)));
        TRY(store->base.lookup(&store->base, &feed->data));
        TRY(feed->device->finish());
    }
    return STATUS_OK;
}

static status time_store(const cache_options *options, invocation *call, const char *name,
                         uint64_t slots, bool all_rows)
{
    const workload *load = &options->load;
    uint32_t dim = (uint32_t)load->dim;
    row_shape shape = {dim, (dtype)load->dtype, optimizer_state_floats(load->optimizer, dim)};
    char layer[64];
    (void)snprintf(layer, sizeof layer, "memory: {device: %" PRIu64 "B}\n",
                   slots * (device_record_bytes(&shape) + SLOT_OVERHEAD));
    store_engine store = {0};
    status result = store_engine_open_empty(&store, load, &call->options, options->device, layer);
    if (result == STATUS_OK && options->workload != DYNAMICEMB) result = store_engine_fill(&store);
    if (result == STATUS_OK && all_rows) result = cache_every_row(&store);
    if (result == STATUS_OK)
        result = report_case(options, call, name, &store.feed, &store.base, &store);
    return store_engine_close(&store, result);
}

static status time_dense(const cache_options *options, invocation *call)
{
    const bench_device *device;
    engine *dense = NULL;
    feeder feed = {0};
    TRY(bench_device_find(options->device, &device));
    status result = device->open_dense(&options->load, 1, &dense);
    if (result == STATUS_OK) result = feeder_init(&feed, &options->load, device, true);
    if (result == STATUS_OK)
        result = report_case(options, call, "dense kernels", &feed, dense, NULL);
    if (dense) dense->close(dense);
    feeder_free(&feed);
    return result;
}

static bool applies(const cache_options *options, unsigned which)
{
    return options->workload != DYNAMICEMB || (which != ALL_ROWS && which != DENSE);
}

static bool is_wanted(const cache_options *options, unsigned which)
{
    return options->only == EVERY_CASE ? applies(options, which) : options->only == which;
}

static status measure(const cache_options *options, invocation *call)
{
    const workload *load = &options->load;
    uint64_t touched = 0;
    TRY(count_touched(load, call->options.seed, &touched));
    report_count(&call->results, "rows_touched", touched);
    report_table(&call->results, "cases");
    /* The cache gets twice as many slots as there are rows, so that few of its sets overflow. */
    if (is_wanted(options, ALL_ROWS))
        TRY(time_store(options, call, "all rows", 2 * load->tables * load->rows, true));
    if (is_wanted(options, ALL_TOUCHED))
        TRY(time_store(options, call, "100% of touched", touched, false));
    if (is_wanted(options, MOST_TOUCHED))
        TRY(time_store(options, call, "80% of touched", touched * 4 / 5, false));
    if (is_wanted(options, DENSE)) TRY(time_dense(options, call));
    report_end(&call->results);
    return STATUS_OK;
}

status cache_mode(invocation *call)
{
    cache_options options = {.workload = WORKLOAD_sequence, .device = "cuda:0"};
    flag_group groups[] = {
        {cache_flags, &options}, {workload_flags, &options.load}, {common_flags, &call->options}};
    command line = {"Usage: ebbkv-bench cache [FLAG...]\n\n"
                    "Times a GPU's training steps and lookups, with a warm cache of several sizes.",
                    groups, COUNT_OF(groups), NULL};
    TRY(invocation_parse(call, &line));
    if (call->wants_help) return STATUS_OK;
    /* Parse again, so that the flags override the named workload's parameters. */
    options.load =
        workload_named(options.workload == DYNAMICEMB ? WORKLOAD_sequence : options.workload);
    if (options.workload == DYNAMICEMB) options.load.rows = DYNAMICEMB_ROWS;
    TRY(invocation_parse(call, &line));
    TRY(workload_check(&options.load));
    if (strcmp(options.device, "cpu") == 0 || ranks_count() > 1 || options.load.new_ids > 0)
        return FAIL(STATUS_INVALID_ARGUMENT, "the cache mode needs a GPU, one rank and no new ids");
    if (!applies(&options, options.only))
        return FAIL(STATUS_INVALID_ARGUMENT,
                    "dynamicemb never makes all of its rows, so --case must be 100 or 80");
    call->running = true;

    report_string(&call->results, "workload", choice_at(CACHE_WORKLOADS, options.workload).chars);
    workload_report(&options.load, &call->results);
    report_count(&call->results, "threads", call->options.threads);
    report_count(&call->results, "steps", options.load.steps);
    return measure(&options, call);
}
