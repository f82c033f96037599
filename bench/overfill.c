/* The overfill mode: many times the memory limit goes into a store, and a reader gives it back. */
#include "bench/base/layer.h"
#include "bench/base/measure.h"
#include "bench/base/ranks.h"
#include "bench/filling.h"
#include "bench/modes.h"
#include "kvstore/base/clock.h"
#include "kvstore/row/hash.h"
#include "kvstore/row/row.h"

#include <inttypes.h>
#include <stdlib.h>

enum { CHUNK_ROWS = 1024, STAGES = 10, MOST_LOOKUPS = 1000000 };

typedef struct overfill_run {
    uint64_t dim;
    double times;
    const char *parent;

    uint64_t rows;
    text layer;
    bench_store opened;
    uint64_t ids[CHUNK_ROWS];
    float *values;
} overfill_run;

#define AT(field) offsetof(overfill_run, field)

static const flag overfill_flags[] = {
    {"times", FLAG_REAL, AT(times), "N", "the rows' weights, over the memory limit (100)", 2, 1e6},
    {"dim", FLAG_COUNT, AT(dim), "N", "of a row (128)", 1, ROW_MAX_DIM},
    {"folder", FLAG_STRING, AT(parent), "DIR", "where to make the store, then remove it (TMPDIR)",
     0, 0},
    {0}};

static float weight_of(uint64_t id, size_t element)
{
    return (float)((hash_of_id(id) >> 44) + element);
}

static status check_rows(const overfill_run *run, size_t count)
{
    for (size_t i = 0; i < count; i++)
        for (size_t element = 0; element < run->dim; element++)
            if (run->ids[i] >= run->rows ||
                run->values[i * run->dim + element] != weight_of(run->ids[i], element))
                return FAIL(STATUS_CORRUPT, "row %" PRIu64 " came back wrong", run->ids[i]);
    return STATUS_OK;
}

/* Times an ebb_write and an ebb_step for each chunk of rows. Generating the rows is not timed. */
static status insert(overfill_run *run, uint64_t first, uint64_t end, double *seconds)
{
    for (; first < end; first += CHUNK_ROWS) {
        size_t count = MIN(end - first, CHUNK_ROWS);
        for (size_t i = 0; i < count; i++) {
            run->ids[i] = first + i;
            for (size_t element = 0; element < run->dim; element++)
                run->values[i * run->dim + element] = weight_of(first + i, element);
        }
        double started = monotonic_seconds();
        ebb_rows rows = {.size = sizeof rows, .values = run->values};
        TRY_EBB(ebb_write(run->opened.store, "rows", run->ids, count, &rows));
        TRY_EBB(ebb_step(run->opened.store, NULL, NULL));
        *seconds += monotonic_seconds() - started;
    }
    return STATUS_OK;
}

static status fill(overfill_run *run, report *results)
{
    ebb_store_stats stats = {.size = sizeof stats};
    TRY_EBB(ebb_stats(run->opened.store, &stats));
    run->rows = (uint64_t)(run->times * (double)stats.total_bytes) / (run->dim * sizeof(float));
    report_bytes(results, "memory_limit", stats.total_bytes);
    report_count(results, "rows", run->rows);

    /* The stages start with the first spill. */
    uint64_t start = 0;
    for (double unused = 0; !stats.disk_spilled_bytes && start + CHUNK_ROWS < run->rows;) {
        TRY(insert(run, start, start + CHUNK_ROWS, &unused));
        start += CHUNK_ROWS;
        TRY_EBB(ebb_stats(run->opened.store, &stats));
    }
    double costs[STAGES];
    report_table(results, "stages");
    for (uint64_t stage = 0, first = start; stage < STAGES; stage++) {
        uint64_t end = start + (run->rows - start) * (stage + 1) / STAGES;
        double seconds = 0;
        TRY(insert(run, first, end, &seconds));
        TRY_EBB(ebb_stats(run->opened.store, &stats));
        costs[stage] = seconds / (double)(end - first);
        report_row(results);
        report_count(results, "rows", first = end);
        report_real(results, "us_per_row", costs[stage] * 1e6);
        report_bytes(results, "disk_bytes", stats.disk_bytes);
        report_bytes(results, "peak_resident", peak_resident_bytes());
        report_count(results, "emergencies", stats.emergencies);
        report_end(results);
    }
    report_end(results);
    report_real(results, "last_over_first", costs[STAGES - 1] / costs[0]);
    report_real(results, "written_over_spilled",
                (double)stats.disk_written_bytes / (double)stats.disk_spilled_bytes);
    return STATUS_OK;
}

static status list_all(overfill_run *run, report *results)
{
    double started = monotonic_seconds();
    ebb_rows rows = {.size = sizeof rows, .values = run->values};
    ebb_cursor cursor = {0};
    uint64_t listed = 0, missing = 0; /* the sum of the hashes that have not come back */
    for (uint64_t id = 0; id < run->rows; id++) missing += hash_of_id(id);
    for (size_t count = 1; count; listed += count) {
        TRY_EBB(ebb_items(run->opened.store, "rows", &cursor, CHUNK_ROWS, run->ids, &rows, &count));
        TRY(check_rows(run, count));
        for (size_t i = 0; i < count; i++) missing -= hash_of_id(run->ids[i]);
    }
    if (listed != run->rows || missing)
        return FAIL(STATUS_CORRUPT,
                    "the reader lists %" PRIu64 " rows, which are not those written", listed);
    report_count(results, "rows_listed", listed);
    report_real(results, "us_per_listed_row",
                (monotonic_seconds() - started) * 1e6 / (double)listed);
    return STATUS_OK;
}

static status look_up(overfill_run *run, uint64_t seed, report *results)
{
    int64_t offsets[CHUNK_ROWS + 1];
    for (size_t i = 0; i <= CHUNK_ROWS; i++) offsets[i] = (int64_t)i;
    ebb_input input = {.size = sizeof input,
                       .ids = run->ids,
                       .num_ids = CHUNK_ROWS,
                       .offsets = offsets,
                       .num_offsets = CHUNK_ROWS + 1};
    ebb_output output = {
        .size = sizeof output, .pooled = run->values, .pooled_len = CHUNK_ROWS * run->dim};
    double started = monotonic_seconds();
    uint64_t done = 0;
    while (done < MIN(run->rows, MOST_LOOKUPS)) {
        for (size_t i = 0; i < CHUNK_ROWS; i++)
            run->ids[i] = multiply_high(hash_combine(seed, done++), run->rows);
        TRY_EBB(ebb_lookup(run->opened.store, &input, &output));
        TRY(check_rows(run, CHUNK_ROWS));
    }
    report_real(results, "us_per_lookup", (monotonic_seconds() - started) * 1e6 / (double)done);
    return STATUS_OK;
}

static status open_store(overfill_run *run, const common_options *options, bool readonly)
{
    json_writer layer = layer_begin();
    layer_section(&layer, "memory", "limit", "160MiB");
    text defaults = layer_end(&layer);
    run->opened.readonly = readonly;
    status result = bench_store_open(&run->opened, options, (mode_layers){&defaults, {&run->layer}},
                                     1, (uint32_t)run->dim);
    buffer_free(&defaults.bytes);
    return result;
}

static status measure(overfill_run *run, const char *path, invocation *call)
{
    report *results = &call->results;
    run->layer = describe_table((uint32_t)run->dim, path);
    TRY(ALLOC(run->values, CHUNK_ROWS * run->dim));
    TRY(open_store(run, &call->options, false));
    TRY(fill(run, results));
    TRY(bench_store_close(&run->opened, STATUS_OK));
    report_bytes(results, "peak_resident_after_checkpoint", peak_resident_bytes());

    alloc_purge();
    report_section(results, "reader");
    double started = monotonic_seconds();
    TRY(open_store(run, &call->options, true));
    report_real(results, "open_seconds", monotonic_seconds() - started);
    TRY(list_all(run, results));
    TRY(look_up(run, call->options.seed, results));
    report_end(results);
    report_bytes(results, "peak_resident", peak_resident_bytes());
    return STATUS_OK;
}

status overfill_mode(invocation *call)
{
    overfill_run run = {.dim = 128, .times = 100, .parent = temporary_folder()};
    flag_group groups[] = {{overfill_flags, &run}, {common_flags, &call->options}};
    command line = {
        "Usage: ebbkv-bench overfill [FLAG...]\n\n"
        "Writes many times the memory limit (160MiB) into one table, with a write and a step\n"
        "for each 1,024 rows. Gives the time of a row in each tenth of the way from the first\n"
        "spill. A reader with the same limit then checks every row by items, and a million\n"
        "random ones by lookup. The default needs 18 GiB of disk.",
        groups, COUNT_OF(groups), NULL};
    TRY(invocation_parse(call, &line));
    if (call->wants_help) return STATUS_OK;
    if (ranks_count() > 1) return FAIL(STATUS_INVALID_ARGUMENT, "overfill runs on one rank");
    call->running = true;
    file_path path;
    TRY(bench_folder_create(run.parent, &path));
    status result = bench_store_close(&run.opened, measure(&run, path.chars, call));
    (void)folder_remove(path.chars);
    buffer_free(&run.layer.bytes);
    free(run.values);
    return result;
}
