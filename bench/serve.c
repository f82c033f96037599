/* The serve mode: a reader's first open, its refreshes, and the lookups that go on beside them. */
#include "bench/base/measure.h"
#include "bench/base/ranks.h"
#include "bench/base/zipf.h"
#include "bench/filling.h"
#include "bench/modes.h"
#include "kvstore/base/clock.h"
#include "kvstore/base/threads.h"
#include "kvstore/row/row.h"

#include <stdatomic.h>
#include <stdlib.h>

enum { MOST_SAMPLES = 1 << 20 };

typedef struct serve_run {
    uint64_t rows, dim, repeats, batch;
    double changed, exponent, seconds;
    const char *parent;

    file_path path;
    text layer;
    bench_store trainer, reader;
    zipf law;

    background thread; /* looks up without a rest; thread.lock guards the fields below */
    double *samples;   /* seconds for each lookup */
    size_t sample_count;
    failure failed;
} serve_run;

#define AT(field) offsetof(serve_run, field)

static const flag serve_flags[] = {
    {"rows", FLAG_COUNT, AT(rows), "N", "of the table (8M)", 1, UINT32_MAX},
    {"dim", FLAG_COUNT, AT(dim), "N", "of a row (64)", 1, ROW_MAX_DIM},
    {"changed", FLAG_REAL, AT(changed), "SHARE", "of the rows, between refreshes (1%)", 0, 1},
    {"repeats", FLAG_COUNT, AT(repeats), "N", "refreshes (5)", 1, 1000},
    {"batch", FLAG_COUNT, AT(batch), "N", "ids in a lookup (1000)", 1, 1e7},
    {"zipf", FLAG_REAL, AT(exponent), "S", "the exponent of the ids' law (1.05)", 0, 10},
    {"seconds", FLAG_REAL, AT(seconds), "S", "of lookups before and after a refresh (1)", 0.01, 60},
    {"folder", FLAG_STRING, AT(parent), "DIR", "where to make the store, then remove it (TMPDIR)",
     0, 0},
    {0}};

static status keep_looking_up(serve_run *run, single_ids *call)
{
    TRY(single_ids_init(call, run->batch, (uint32_t)run->dim));
    uint64_t state = 1;
    for (bool stopping = false; !stopping;) {
        single_ids_draw(call, &run->law, &state);
        double started = monotonic_seconds();
        TRY_EBB(ebb_lookup(run->reader.store, &call->input, &call->output));
        double took = monotonic_seconds() - started;
        pthread_mutex_lock(&run->thread.lock);
        if (run->sample_count < MOST_SAMPLES) run->samples[run->sample_count++] = took;
        stopping = run->thread.stopping;
        pthread_mutex_unlock(&run->thread.lock);
    }
    return STATUS_OK;
}

static void *look_up_behind(void *argument)
{
    serve_run *run = argument;
    single_ids call = {0};
    status result = keep_looking_up(run, &call);
    pthread_mutex_lock(&run->thread.lock);
    failure_capture(&run->failed, result);
    pthread_mutex_unlock(&run->thread.lock);
    single_ids_free(&call);
    return NULL;
}

/* Summarizes the times of the lookups that have ended since the last call. */
static status take_samples(serve_run *run, summary *seconds)
{
    pthread_mutex_lock(&run->thread.lock);
    *seconds = summarize(run->samples, run->sample_count);
    run->sample_count = 0;
    status result = failure_raise(&run->failed);
    pthread_mutex_unlock(&run->thread.lock);
    return result;
}

static status publish(serve_run *run, double share, uint64_t seed)
{
    TRY(overwrite_rows(run->trainer.store, run->rows, (uint32_t)run->dim, share, seed));
    return from_library(ebb_checkpoint(run->trainer.store, NULL, NULL));
}

static status time_refresh(serve_run *run, double open_seconds, report *results)
{
    summary before, during, after;
    TRY(take_samples(run, &before));
    sleep_seconds(run->seconds);
    TRY(take_samples(run, &before));
    double started = monotonic_seconds();
    TRY_EBB(ebb_refresh(run->reader.store, NULL));
    double took = monotonic_seconds() - started;
    TRY(take_samples(run, &during));
    sleep_seconds(run->seconds);
    TRY(take_samples(run, &after));
    report_row(results);
    report_real(results, "seconds", took);
    report_real(results, "over_open", took / open_seconds);
    report_real(results, "p99_ms_before", 1e3 * before.p99);
    report_real(results, "p99_ms_after", 1e3 * after.p99);
    report_real(results, "p99_ratio", after.p99 / before.p99);
    report_real(results, "longest_ms", 1e3 * fmax(during.most, after.most));
    report_end(results);
    return STATUS_OK;
}

static status measure(serve_run *run, invocation *call)
{
    static const text none;
    report *results = &call->results;
    mode_layers layers = {&none, {&run->layer}};
    run->layer = describe_table((uint32_t)run->dim, run->path.chars);
    TRY(zipf_init(&run->law, (uint32_t)run->rows, run->exponent));
    TRY(ALLOC(run->samples, MOST_SAMPLES));
    /* The user's flags apply to the reader, and not to the trainer. */
    TRY(bench_store_open(&run->trainer, &(common_options){.threads = 1}, layers, 1,
                         (uint32_t)run->dim));
    TRY(publish(run, 1, call->options.seed));

    double started = monotonic_seconds();
    TRY(bench_store_open(&run->reader, &call->options, layers, 1, (uint32_t)run->dim));
    double open_seconds = monotonic_seconds() - started;
    report_count(results, "rows", run->rows);
    report_real(results, "changed", run->changed);
    report_real(results, "open_seconds", open_seconds);

    TRY(background_start(&run->thread, 1, look_up_behind, run));
    report_table(results, "refreshes");
    for (uint64_t i = 1; i <= run->repeats; i++) {
        TRY(publish(run, run->changed, hash_combine(call->options.seed, i)));
        TRY(time_refresh(run, open_seconds, results));
    }
    report_end(results);
    ebb_table_stats totals;
    TRY(bench_store_totals(&run->reader, &totals));
    report_count(results, "rows_in_memory", totals.rows_in_memory);
    report_count(results, "disk_reads", totals.disk_reads);
    return STATUS_OK;
}

status serve_mode(invocation *call)
{
    serve_run run = {
        8000000, 64, 5, 1000, 0.01, 1.05, 1, .parent = temporary_folder(), .reader.readonly = true};
    flag_group groups[] = {{serve_flags, &run}, {common_flags, &call->options}};
    command line = {
        "Usage: ebbkv-bench serve [FLAG...]\n\n"
        "Times a reader's first open, and its refreshes after a trainer in the same process has\n"
        "changed a share of the rows. A thread looks rows up without a rest, and its 99th\n"
        "percentile is taken before and after each refresh. The flags for memory and threads\n"
        "are the reader's.",
        groups, COUNT_OF(groups), NULL};
    TRY(invocation_parse(call, &line));
    if (call->wants_help) return STATUS_OK;
    if (ranks_count() > 1) return FAIL(STATUS_INVALID_ARGUMENT, "serve runs on one rank");
    call->running = true;
    TRY(bench_folder_create(run.parent, &run.path));

    background_init(&run.thread);
    status result = measure(&run, call);
    background_destroy(&run.thread);
    result = bench_store_close(&run.trainer, bench_store_close(&run.reader, result));
    (void)folder_remove(run.path.chars);
    buffer_free(&run.layer.bytes);
    zipf_free(&run.law);
    free(run.samples);
    return result;
}
