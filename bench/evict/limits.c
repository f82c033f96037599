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
    text layer = {0};
    workload_without_limits(sizes->load, &layer);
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

/* Overrides each table's action, and its ID_COUNT, which is off unless it is the trigger. */
static void write_tables(const limits *sizes, unsigned trigger, text *policy)
{
    text_append(policy, "tables:\n");
    for (size_t table = 0; table < sizes->load->tables; table++) {
        const table_growth *rows = &sizes->tables[table];
        workload_open_table(sizes->load, table, policy);
        text_append(policy, ", eviction: {action: %s, triggers: {ID_COUNT: ",
                    choice_at(ACTIONS, sizes->action).chars);
        if (trigger == ID_COUNT && rows->nearly_two > rows->one_period)
            text_append(policy, "{above: %.0f, target: %.0f}}}}\n", rows->nearly_two,
                        rows->one_period);
        else
            text_append(policy, "off}}}\n");
    }
}

void limits_write_policy(const limits *sizes, unsigned trigger, unsigned sync, text *policy)
{
    uint64_t period = sizes->period, interval = check_interval(sizes, trigger);
    double bytes = sizes->period_bytes, below = fmax(bytes, 64 * MIB);
    if (trigger == FREE_MEM)
        text_append(policy, "memory: {limit: %.0fB}\n", sizes->resident + headroom(sizes) + below);
    else
        text_append(policy, "memory: {limit: auto}\n");
    text_append(policy, "eviction:\n  sync: %s\n  action: %s\n  check_interval: %" PRIu64 "\n",
                choice_at(SYNC_NAMES, sync).chars, choice_at(ACTIONS, sizes->action).chars,
                interval);
    /* Short rounds leave steps in between, against which their cost is measured. */
    text_append(policy, "  spread: %" PRIu64 "\n",
                MAX(period / MAX(SPREADS_PER_PERIOD, 3 * ranks_count()), 1));
    if (trigger == ITERATION)
        text_append(policy, "  expire: {ttl: %" PRIu64 " steps}\n", 2 * period);
    text_append(policy, "  triggers:\n    ID_COUNT: off\n");
    if (trigger == FREE_MEM)
        text_append(policy, "    FREE_MEM: {below: %.0fB, target: %.0fB}\n", below, below + bytes);
    if (trigger == MEM_UTIL)
        text_append(policy, "    MEM_UTIL: {above: %.0fB, target: %.0fB}\n", sizes->store_bytes,
                    sizes->store_bytes - bytes);
    else
        text_append(policy, "    MEM_UTIL: off\n");
    if (trigger == ITERATION)
        text_append(policy, "    ITERATION: {every: %" PRIu64 "}\n", round_up(period, interval));
    else
        text_append(policy, "    ITERATION: off\n");
    write_tables(sizes, trigger, policy);
}
