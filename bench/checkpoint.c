/* The checkpoint mode: a full checkpoint, those after a few rows changed, and a resume. */
#include "bench/base/ranks.h"
#include "bench/base/zipf.h"
#include "bench/modes.h"
#include "kvstore/base/clock.h"
#include "kvstore/base/files.h"
#include "kvstore/row/hash.h"
#include "kvstore/row/row.h"

#include <stdio.h>
#include <stdlib.h>

enum { CHUNK_ROWS = 4096 };

typedef struct checkpoint_run {
    uint64_t rows, dim, repeats;
    double changed;
    const char *parent;

    file_path path;
    text layer;
    bench_store opened;
    float *values;
} checkpoint_run;

#define AT(field) offsetof(checkpoint_run, field)

static const flag checkpoint_flags[] = {
    {"rows", FLAG_COUNT, AT(rows), "N", "over all ranks (8M)", 1, 1e12},
    {"dim", FLAG_COUNT, AT(dim), "N", "of a row (64)", 1, ROW_MAX_DIM},
    {"changed", FLAG_REAL, AT(changed), "SHARE", "of the rows, between checkpoints (1%)", 0, 1},
    {"repeats", FLAG_COUNT, AT(repeats), "N", "checkpoints after the first (3)", 1, 1000},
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

/* Overwrites a random share of the rows, and ends a step. */
static status change_rows(checkpoint_run *run, double share, uint64_t seed)
{
    ebb_store *store = run->opened.store;
    ebb_rows rows = {.size = sizeof rows, .values = run->values};
    uint64_t ids[CHUNK_ROWS];
    size_t count = 0;
    for (uint64_t id = 0; id < run->rows; id++) {
        ids[count] = id;
        count += fraction_of_bits(hash_combine(seed, id)) < share &&
                 hash_owner(hash_of_id(id), ranks_count()) == ranks_self();
        if (count < CHUNK_ROWS && id + 1 < run->rows) continue;
        TRY_EBB(ebb_write(store, "rows", ids, count, &rows));
        count = 0;
    }
    return from_library(ebb_step(store, NULL, NULL));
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
    before = ranks_count_up(before);
    double started = monotonic_seconds();
    TRY_EBB(ebb_checkpoint(run->opened.store, NULL, NULL));
    taken->seconds = ranks_max(monotonic_seconds() - started);
    TRY(bytes_written(&after));
    taken->bytes = ranks_count_up(after) - before;
    return STATUS_OK;
}

static status open_store(checkpoint_run *run, const common_options *options)
{
    static const text no_defaults;
    return bench_store_open(&run->opened, options, (mode_layers){&no_defaults, {&run->layer}}, 1,
                            (uint32_t)run->dim);
}

static status measure(checkpoint_run *run, invocation *call)
{
    report *results = &call->results;
    text_append(&run->layer, "tables: [{name: rows, dim: %u}]\npath: ", (unsigned)run->dim);
    text_append_json(&run->layer, run->path.chars);
    TRY(ALLOC(run->values, CHUNK_ROWS * run->dim));
    for (size_t i = 0; i < CHUNK_ROWS * run->dim; i++)
        run->values[i] = (float)(hash_of_id(i) >> 40) * 0x1p-24F;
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

    TRY(bench_store_close(&run->opened, STATUS_OK));
    double started = monotonic_seconds();
    TRY(open_store(run, &call->options));
    report_real(results, "resume_seconds", ranks_max(monotonic_seconds() - started));
    return STATUS_OK;
}

status checkpoint_mode(invocation *call)
{
    checkpoint_run run = {8000000, 64, 3, 0.01, .parent = temporary_folder()};
    flag_group groups[] = {{checkpoint_flags, &run}, {common_flags, &call->options}};
    command line = {
        "Usage: ebbkv-bench checkpoint [FLAG...]\n\n"
        "Fills a table, and times its first checkpoint, those after a share of the rows "
        "changed, and a resume.",
        groups, COUNT_OF(groups), NULL};
    TRY(invocation_parse(call, &line));
    if (call->wants_help) return STATUS_OK;
    call->running = true;
    TRY(bench_folder_create(run.parent, &run.path));

    status result = bench_store_close(&run.opened, measure(&run, call));
    /* A barrier, so that the folder is removed only once every rank has closed its files. */
    if (result == STATUS_OK) ranks_count_up(0);
    if (ranks_self() == 0) (void)folder_remove(run.path.chars);
    buffer_free(&run.layer.bytes);
    free(run.values);
    return result;
}
