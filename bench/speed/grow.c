/* The grow mode: whether any step, or the cost of an id or a row, depends on the table's size. */
#include "bench/base/ranks.h"
#include "bench/modes.h"
#include "bench/speed/timeline.h"

/* The time per id at a table size is the median of the last STEPS_AT_A_SIZE steps before it. */
enum { STEPS_AT_A_SIZE = 20, STAGES = 10 };

typedef struct stage {
    uint64_t rows;
    double id_nanoseconds, worst_seconds, counted_bytes, resident_bytes;
} stage;

static status grow_to(store_engine *store, timeline *line, size_t end, stage *reached)
{
    size_t first = line->count;
    while (line->count < end) TRY(timeline_step(line, store));
    ebb_table_stats totals;
    TRY(bench_store_totals(&store->opened, &totals));
    reached->rows = ranks_sum_counts(totals.rows_in_memory);
    summary last = timeline_summary(line, end - MIN(end, STEPS_AT_A_SIZE), end, ALL_STEPS);
    reached->id_nanoseconds = last.median * 1e9 / (double)workload_batch_ids(store->load);
    reached->worst_seconds = timeline_summary(line, first, end, ALL_STEPS).most;
    return store_engine_row_bytes(store, &reached->counted_bytes, &reached->resident_bytes);
}

static void report_stages(const stage *stages, report *results)
{
    const stage *first = &stages[0], *last = &stages[STAGES - 1];
    report_section(results, "at_ten_times_the_rows");
    report_real(results, "time_per_id", last->id_nanoseconds / first->id_nanoseconds);
    report_real(results, "bytes_per_row", last->counted_bytes / first->counted_bytes);
    report_end(results);
    report_table(results, "stages");
    for (const stage *at = first; at <= last; at++) {
        report_row(results);
        report_count(results, "rows", at->rows);
        report_real(results, "ns_per_id", at->id_nanoseconds);
        report_real(results, "max_ms", at->worst_seconds * 1e3);
        report_real(results, "bytes_per_row", at->counted_bytes);
        report_real(results, "resident_bytes_per_row", at->resident_bytes);
        report_end(results);
    }
    report_end(results);
}

static status measure(store_engine *store, timeline *line, const workload *load, invocation *call)
{
    TRY(timeline_init(line, load->steps, 1));
    TRY(store_engine_open(store, load, &call->options, "cpu", NULL));
    stage stages[STAGES];
    for (size_t i = 0; i < STAGES; i++)
        TRY(grow_to(store, line, load->steps * (i + 1) / STAGES, &stages[i]));
    summary seconds = timeline_summary(line, 0, line->count, ALL_STEPS);
    size_t worst = 0;
    while (line->samples[worst].seconds < seconds.most) worst++;
    report *results = &call->results;
    workload_report(load, results);
    report_count(results, "steps", load->steps);
    report_step_times(results, load, &seconds);
    report_count(results, "worst_step", worst + 1);
    report_real(results, "max_over_median", seconds.most / seconds.median);
    report_stages(stages, results);
    return bench_store_report_ranks(&store->opened, results);
}

status grow_mode(invocation *call)
{
    workload load = workload_named(WORKLOAD_uniform);
    load.tables = 1, load.rows = 40000000, load.batch = 16384, load.new_ids = 0.25;
    load.grows = true;
    flag_group groups[] = {{workload_flags, &load}, {common_flags, &call->options}};
    command line = {"Usage: ebbkv-bench grow [FLAG...]\n\n"
                    "Trains while tables grow from empty to --rows on each rank. By default: one "
                    "table, 40M rows of\ndim 64 (12 GiB), and batches of 16384 bags of 10, a "
                    "quarter of them new ids and the rest uniform.",
                    groups, COUNT_OF(groups), NULL};
    TRY(invocation_parse(call, &line));
    if (call->wants_help) return STATUS_OK;
    TRY(workload_check(&load));
    double steps = ceil((double)load.rows / (load.new_ids * (double)workload_table_ids(&load)));
    if (steps < STAGES || steps > 1e8)
        return FAIL(STATUS_INVALID_ARGUMENT,
                    "--rows, --new-ids, --batch and --bag make %g steps; expected %d to 100M",
                    steps, STAGES);
    load.steps = (uint64_t)steps;
    call->running = true;

    store_engine store = {0};
    timeline times = {0};
    status result = store_engine_close(&store, measure(&store, &times, &load, call));
    timeline_free(&times);
    return result;
}
