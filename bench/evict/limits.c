#include "bench/evict/limits.h"

#include "bench/base/measure.h"
#include "bench/base/ranks.h"

#include <inttypes.h>

enum { CHECKS_PER_PERIOD = 20, COUNTS_PER_PERIOD = 2, SPREADS_PER_PERIOD = 10 };

/* A table that passes its count a check later than the others would get a round of its own. So
 * ID_COUNT has few checks, and every table passes its count midway between two. */
static uint64_t check_interval(const limits *sizes, unsigned trigger)
{
    uint64_t checks =
        trigger == ID_COUNT ? MAX(COUNTS_PER_PERIOD, ranks_count()) : CHECKS_PER_PERIOD;
    return MAX(sizes->period / checks, 2);
}

static status count_rows(const store_engine *store, size_t table, double *rows)
{
    const char *name;
    ebb_table_stats stats;
    TRY(table_stats_at(store->opened.store, table, &name, &stats));
    *rows = ranks_sum((double)stats.rows_in_memory);
    return STATUS_OK;
}

static status watch_growth(limits *sizes, store_engine *store)
{
    const workload *load = sizes->load;
    uint64_t period = sizes->period, interval = check_interval(sizes, ID_COUNT);
    uint64_t nearly = MAX(period / interval, 1) * interval - interval / 2;
    /* Growth changes as the ranks' ids drift apart, so skip to the batches of the middle of a run.
     */
    for (uint64_t step = period; step < (load->warmup + load->steps) / 2; step++)
        TRY(feeder_advance(&store->feed));
    ebb_table_stats first, second;
    TRY(store_engine_run_untimed(store, period));
    TRY(bench_store_totals(&store->opened, &first));
    for (size_t i = 0; i < load->tables; i++)
        TRY(count_rows(store, i, &sizes->tables[i].one_period));
    TRY(store_engine_run_untimed(store, nearly));
    for (size_t i = 0; i < load->tables; i++)
        TRY(count_rows(store, i, &sizes->tables[i].nearly_two));
    TRY(store_engine_run_untimed(store, period - nearly));
    for (size_t i = 0; i < load->tables; i++)
        TRY(count_rows(store, i, &sizes->tables[i].two_periods));
    TRY(bench_store_totals(&store->opened, &second));
    ebb_store_stats stats = {.size = sizeof stats};
    TRY_EBB(ebb_stats(store->opened.store, &stats));
    if (stats.rounds + stats.emergencies > 0)
        return FAIL(STATUS_NO_MEMORY,
                    "the rows of two periods do not fit in memory; lower --period");
    sizes->resident = ranks_max((double)resident_bytes());
    sizes->store_bytes = ranks_max((double)stats.store_bytes);
    sizes->period_bytes = ranks_max((double)second.row_bytes - (double)first.row_bytes);
    return STATUS_OK;
}

status limits_measure(limits *sizes, const common_options *common)
{
    TRY(ALLOC(sizes->tables, sizes->load->tables));
    text layer = workload_without_limits(sizes->load);
    common_options unlimited = *common;
    unlimited.last_layer = layer.bytes.data;
    store_engine store = {0};
    status result = layer.result;
    if (result == STATUS_OK)
        result = store_engine_open_empty(&store, sizes->load, &unlimited, "cpu", NULL);
    buffer_free(&layer.bytes);
    return store_engine_close(&store, result == STATUS_OK ? watch_growth(sizes, &store) : result);
}

void limits_free(limits *sizes)
{
    free(sizes->tables);
}

status limits_check(const limits *sizes, unsigned trigger)
{
    double least = 4 * MIB; /* memory is taken and given back in pages of 2 MiB */
    if (trigger == ITERATION || (trigger == ID_COUNT && sizes->period_bytes > 0)) return STATUS_OK;
    if (sizes->period_bytes >= least) return STATUS_OK;
    return FAIL(STATUS_INVALID_ARGUMENT,
                "a period adds %s of rows to a rank, and a memory trigger needs %s to keep to it; "
                "raise --period, --batch or --new-ids, or use --trigger ID_COUNT",
                size_label((int64_t)sizes->period_bytes).chars, size_label((int64_t)least).chars);
}

/* What FREE_MEM counts beside the rows: a step's peak, and RocksDB or the reserve for starting it.
 */
static double headroom(const limits *sizes)
{
    return sizes->action == ACTION_SPILL ? 24 * MIB : 12 * MIB;
}

uint64_t limits_warmup(const limits *sizes, unsigned trigger)
{
    /* Rows may fill the headroom first, which delays the first round. A log may be too short for a
     * longer warm-up. */
    bool is_later = trigger == FREE_MEM && !sizes->load->log;
    double periods = is_later ? floor(headroom(sizes) / sizes->period_bytes) : 0;
    return sizes->load->warmup + (uint64_t)periods * sizes->period;
}

/* Adds a trigger with a threshold and a target, or turns the trigger off. */
static void put_trigger(json_writer *policy, const char *name, bool on, const char *threshold_key,
                        double threshold, double target, const char *unit)
{
    if (!on) {
        json_string(policy, name, "off");
        return;
    }
    json_open(policy, name, JSON_OBJECT);
    layer_amount(policy, threshold_key, threshold, unit);
    layer_amount(policy, "target", target, unit);
    json_close(policy);
}

/* Overrides each table's action, and its ID_COUNT, which is off unless it is the trigger. */
static void put_tables(const limits *sizes, unsigned trigger, json_writer *policy)
{
    json_open(policy, "tables", JSON_ARRAY);
    for (size_t table = 0; table < sizes->load->tables; table++) {
        const table_growth *rows = &sizes->tables[table];
        workload_open_table(sizes->load, table, policy);
        json_open(policy, "eviction", JSON_OBJECT);
        json_string(policy, "action", choice_at(ACTIONS, sizes->action).chars);
        json_open(policy, "triggers", JSON_OBJECT);
        put_trigger(policy, "ID_COUNT", trigger == ID_COUNT && rows->nearly_two > rows->one_period,
                    "above", rows->nearly_two, rows->one_period, "");
        for (int open = 0; open < 3; open++) json_close(policy);
    }
    json_close(policy);
}

text limits_policy(const limits *sizes, unsigned trigger, unsigned sync)
{
    uint64_t period = sizes->period, interval = check_interval(sizes, trigger);
    double bytes = sizes->period_bytes, below = fmax(bytes, 64 * MIB);
    json_writer policy = layer_begin();
    put_tables(sizes, trigger, &policy);
    json_open(&policy, "memory", JSON_OBJECT);
    if (trigger == FREE_MEM)
        layer_amount(&policy, "limit", sizes->resident + headroom(sizes) + below, "B");
    else
        json_string(&policy, "limit", "auto");
    json_close(&policy);

    json_open(&policy, "eviction", JSON_OBJECT);
    json_string(&policy, "sync", choice_at(SYNC_NAMES, sync).chars);
    json_string(&policy, "action", choice_at(ACTIONS, sizes->action).chars);
    json_count(&policy, "check_interval", interval);
    /* Short rounds leave steps in between, against which their cost is measured. */
    json_count(&policy, "spread", MAX(period / MAX(SPREADS_PER_PERIOD, 3 * ranks_count()), 1));
    if (trigger == ITERATION) {
        json_open(&policy, "expire", JSON_OBJECT);
        layer_amount(&policy, "ttl", 2 * (double)period, " steps");
        json_close(&policy);
    }
    json_open(&policy, "triggers", JSON_OBJECT);
    json_string(&policy, "ID_COUNT", "off");
    if (trigger == FREE_MEM)
        put_trigger(&policy, "FREE_MEM", true, "below", below, below + bytes, "B");
    put_trigger(&policy, "MEM_UTIL", trigger == MEM_UTIL, "above", sizes->store_bytes,
                sizes->store_bytes - bytes, "B");
    if (trigger == ITERATION) {
        json_open(&policy, "ITERATION", JSON_OBJECT);
        json_count(&policy, "every", round_up(period, interval));
    } else {
        json_string(&policy, "ITERATION", "off");
    }
    return layer_end(&policy);
}
