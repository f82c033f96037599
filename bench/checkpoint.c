/* The checkpoint mode: a full checkpoint, those after a few rows changed, one in the background,
 * and a resume. */
#include "bench/base/measure.h"
#include "bench/base/ranks.h"
#include "bench/filling.h"
#include "bench/modes.h"
#include "kvstore/base/clock.h"
#include "kvstore/base/files.h"
#include "kvstore/row/hash.h"
#include "kvstore/row/row.h"

#include <stdio.h>
#include <stdlib.h>

enum { WARM_UP_STEPS = 10, USUAL_STEPS = 300 };

typedef struct checkpoint_run {
    uint64_t rows, dim, repeats, batch;
    double changed, exponent;
    const char *parent;

    file_path path;
    text layer;
    bench_store opened;
    zipf law;
    uint64_t random;
    single_ids call;
    float *gradient;
} checkpoint_run;

#define AT(field) offsetof(checkpoint_run, field)

static const flag checkpoint_flags[] = {
    {"rows", FLAG_COUNT, AT(rows), "N", "over all ranks (8M)", 1, UINT32_MAX},
    {"dim", FLAG_COUNT, AT(dim), "N", "of a row (64)", 1, ROW_MAX_DIM},
    {"changed", FLAG_REAL, AT(changed), "SHARE", "of the rows, between checkpoints (1%)", 0, 1},
    {"repeats", FLAG_COUNT, AT(repeats), "N", "checkpoints after the first (3)", 1, 1000},
    {"batch", FLAG_COUNT, AT(batch), "N", "ids in a step, beside a background checkpoint (64k)", 1,
     1e8},
    {"zipf", FLAG_REAL, AT(exponent), "S", "the exponent of those ids' law (1.05)", 0, 10},
    {"folder", FLAG_STRING, AT(parent), "DIR", "where to make the store, then remove it (TMPDIR)",
     0, 0},
    {0}};

/* All that the process has written, RocksDB's compactions included. */
static status bytes_written(uint64_t *bytes)
{
    buffer contents = {0};
    size_t size;
    status result = file_read("/proc/self/io", 4 * KIB, &contents, &size);
    const char *field = result == STATUS_OK ? memmem(contents.data, size, "wchar:", 6) : NULL;
    *bytes = field ? strtoull(field + 6, NULL, 10) : 0;
    buffer_free(&contents);
    return result;
}

static status change_rows(checkpoint_run *run, double share, uint64_t seed)
{
    return overwrite_rows(run->opened.store, run->rows, (uint32_t)run->dim, share, seed);
}

typedef struct cost {
    double seconds;
    uint64_t bytes;
} cost;

static status time_checkpoint(checkpoint_run *run, cost *taken)
{
    uint64_t before;
    uint64_t after;
    TRY(bytes_written(&before));
    before = ranks_sum_counts(before);
    double started = monotonic_seconds();
    TRY_EBB(ebb_checkpoint(run->opened.store, NULL, NULL));
    taken->seconds = ranks_max(monotonic_seconds() - started);
    TRY(bytes_written(&after));
    taken->bytes = ranks_sum_counts(after) - before;
    return STATUS_OK;
}

/* ---- In the background ---- */

typedef struct step_times {
    uint64_t count;
    double total, longest;
} step_times;

static status train_step(checkpoint_run *run, step_times *times)
{
    ebb_store *store = run->opened.store;
    single_ids_draw(&run->call, &run->law, &run->random);
    ebb_gradient gradient = {.size = sizeof gradient,
                             .pooled = run->gradient,
                             .pooled_len = run->call.output.pooled_len};
    double started = monotonic_seconds();
    TRY_EBB(ebb_forward(store, &run->call.input, &run->call.output, &gradient.batch));
    TRY_EBB(ebb_backward(store, &gradient, 1, 1));
    TRY_EBB(ebb_step(store, NULL, NULL));
    double took = ranks_max(monotonic_seconds() - started);
    *times = (step_times){times->count + 1, times->total + took, fmax(times->longest, took)};
    return STATUS_OK;
}

static status train_until_listed(checkpoint_run *run, uint64_t step, step_times *times)
{
    for (bool listed = false; !listed;) {
        TRY(train_step(run, times));
        uint64_t steps[1024];
        size_t count;
        TRY_EBB(ebb_checkpoints(run->opened.store, steps, COUNT_OF(steps), &count));
        listed = ranks_sum_counts(count && steps[MIN(count, COUNT_OF(steps)) - 1] == step);
    }
    return STATUS_OK;
}

static status time_background(checkpoint_run *run, double blocking_seconds, uint64_t seed,
                              report *results)
{
    TRY(zipf_init(&run->law, (uint32_t)run->rows, run->exponent));
    TRY(single_ids_init(&run->call, run->batch, (uint32_t)run->dim));
    TRY(ALLOC(run->gradient, run->call.output.pooled_len));
    for (size_t i = 0; i < run->call.output.pooled_len; i++) run->gradient[i] = 1e-3F;
    run->random = hash_combine(seed, ranks_self());
    TRY(change_rows(run, 1, seed));
    step_times usual = {0}, during = {0};
    for (int step = 0; step < WARM_UP_STEPS; step++) TRY(train_step(run, &(step_times){0}));
    for (int step = 0; step < USUAL_STEPS; step++) TRY(train_step(run, &usual));

    uint64_t step;
    ebb_checkpoint_options options = {.size = sizeof options, .no_wait = true};
    double started = monotonic_seconds();
    TRY_EBB(ebb_checkpoint_with(run->opened.store, &options, &step));
    double call_seconds = ranks_max(monotonic_seconds() - started);
    TRY(train_until_listed(run, step, &during));
    double seconds = monotonic_seconds() - started;
    TRY_EBB(ebb_wait_checkpoint(run->opened.store, NULL));

    double mean = usual.total / (double)usual.count;
    double pause = fmax(call_seconds, during.longest - mean);
    report_section(results, "background");
    report_real(results, "seconds", seconds);
    report_count(results, "steps", during.count);
    report_real(results, "usual_step_ms", 1e3 * mean);
    report_real(results, "call_ms", 1e3 * call_seconds);
    report_real(results, "longest_pause_ms", 1e3 * pause);
    report_real(results, "pause_over_first", pause / blocking_seconds);
    report_real(results, "qps_kept", mean * (double)during.count / (during.total + call_seconds));
    report_bytes(results, "peak_resident_bytes", peak_resident_bytes());
    report_end(results);
    return STATUS_OK;
}

/* ---- The run ---- */

static status open_store(checkpoint_run *run, const common_options *options)
{
    static const text no_defaults;
    return bench_store_open(&run->opened, options, (mode_layers){&no_defaults, {&run->layer}}, 1,
                            (uint32_t)run->dim);
}

static status measure(checkpoint_run *run, invocation *call)
{
    report *results = &call->results;
    run->layer = describe_table((uint32_t)run->dim, run->path.chars);
    TRY(open_store(run, &call->options));
    report_count(results, "rows", run->rows);
    report_real(results, "changed", run->changed);

    report_table(results, "checkpoints");
    cost first = {0};
    for (uint64_t i = 0; i <= run->repeats; i++) {
        cost taken;
        TRY(change_rows(run, i ? run->changed : 1, hash_combine(call->options.seed, i)));
        TRY(time_checkpoint(run, &taken));
        if (!i) first = taken;
        report_row(results);
        report_real(results, "seconds", taken.seconds);
        report_bytes(results, "bytes", taken.bytes);
        report_real(results, "time_over_first", taken.seconds / first.seconds);
        report_real(results, "bytes_over_first", (double)taken.bytes / (double)first.bytes);
        report_end(results);
    }
    report_end(results);

    TRY(time_background(run, first.seconds, call->options.seed + 1, results));

    TRY(bench_store_close(&run->opened, STATUS_OK));
    double started = monotonic_seconds();
    TRY(open_store(run, &call->options));
    report_real(results, "resume_seconds", ranks_max(monotonic_seconds() - started));
    return STATUS_OK;
}

status checkpoint_mode(invocation *call)
{
    checkpoint_run run = {8000000, 64, 3, 65536, 0.01, 1.05, .parent = temporary_folder()};
    flag_group groups[] = {{checkpoint_flags, &run}, {common_flags, &call->options}};
    command line = {
        "Usage: ebbkv-bench checkpoint [FLAG...]\n\n"
        "Fills a table (by default 2.3 GiB, in memory and on disk), and times its first\n"
        "checkpoint, and those after a random share of the rows changed. Then it overwrites all\n"
        "rows and trains: first alone, and then beside a background checkpoint until that is\n"
        "listed. A pause is the call itself, or what a step takes beyond the usual mean. Last,\n"
        "it resumes from the page cache. Bytes are all that the process wrote, which counts a\n"
        "new row twice: its file is drafted in memory, and then copied.",
        groups, COUNT_OF(groups), NULL};
    TRY(invocation_parse(call, &line));
    if (call->wants_help) return STATUS_OK;
    call->running = true;
    TRY(bench_folder_create(run.parent, &run.path));

    status result = bench_store_close(&run.opened, measure(&run, call));
    /* A barrier, so that the folder is removed only once every rank has closed its files. */
    if (result == STATUS_OK) ranks_sum_counts(0);
    if (ranks_self() == 0) (void)folder_remove(run.path.chars);
    buffer_free(&run.layer.bytes);
    zipf_free(&run.law);
    single_ids_free(&run.call);
    free(run.gradient);
    return result;
}
