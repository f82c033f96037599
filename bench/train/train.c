/* The train mode: a model that predicts each batch, and then learns from it. */
#include "bench/base/layer.h"
#include "bench/base/measure.h"
#include "bench/base/ranks.h"
#include "bench/modes.h"
#include "bench/train/model.h"
#include "bench/train/quality.h"
#include "bench/train/retrieval.h"
#include "bench/train/rounds.h"
#include "bench/train/source.h"
#include "kvstore/base/clock.h"
#include "kvstore/row/row.h"

#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

enum { GENERATED_SAMPLES = 2000000 };

/* For `order: score`: rows that were clicked are worth more than rows that were only shown. */
static const float SHOWN_SCORE = 1, CLICKED_SCORE = 2;

#define TASKS "click|retrieval"
enum { TASK_CLICK, TASK_RETRIEVAL };

typedef struct train_options {
    source_options source;
    unsigned task, dtype;
    uint64_t dim, hash_rows;
    const char *predictions;
    bool progress;
} train_options;

#define AT(field) offsetof(train_options, field)

static const flag train_flags[] = {
    {"task", FLAG_CHOICE, AT(task), TASKS, "whether a user clicks, or which item (click)", 0, 0},
    {"dim", FLAG_COUNT, AT(dim), "N", "numbers in a row (16)", 1, ROW_MAX_DIM},
    {"dtype", FLAG_CHOICE, AT(dtype), DTYPES, "of those numbers (fp32)", 0, 0},
    {"batch", FLAG_COUNT, AT(source.batch), "N", "examples in a step, over all ranks (256)", 1,
     1e6},
    {"samples", FLAG_COUNT, AT(source.samples), "N", "stop after N (a whole log; 2M generated)", 1,
     1e15},
    {"liked", FLAG_REAL, AT(source.clicks.liked), "RATING",
     "the least that counts as a click (1 of 1, 4 of 5, or 8 of 10)", -1e9, 1e9},
    {"hash-rows", FLAG_COUNT, AT(hash_rows), "N", "the hashing trick: all ids share N rows", 1,
     1e15},
    {"predictions", FLAG_STRING, AT(predictions), "FILE", "write each label and prediction", 0, 0},
    {"progress", FLAG_SWITCH, AT(progress), "", "show progress even if stderr is no terminal", 0,
     0},
    {0}};

/* A batch, and this rank's share of it as the store takes it. */
typedef struct shared_batch {
    example_batch examples;
    size_t first, count;
    uint64_t *ids;
    float *scores;
    ebb_input input;
} shared_batch;

typedef struct trainer {
    train_options options;
    example_source source;
    click_model model;
    bench_store opened;
    shared_batch batches[2];
    size_t share;     /* the most examples of a batch that one rank takes */
    int64_t *offsets; /* 0, 1, 2, ...: every bag has one id */
    float *rows, *sums, *own_logits, *logits;
    retrieval_model towers;
    quality tally;
    round_log rounds;
    uint64_t steps, examples;
    double start, last_shown;
} trainer;

static size_t logits_of_example(const trainer *run)
{
    return run->options.task == TASK_RETRIEVAL ? RETRIEVAL_LOGITS : 1;
}

/* The field that names the table of `field`. */
static size_t table_field(const trainer *run, size_t field)
{
    return run->options.task == TASK_RETRIEVAL && field == PREVIOUS_FIELD ? ITEM_FIELD : field;
}

static status allocate(trainer *run)
{
    size_t fields = run->model.fields, batch = run->options.source.batch;
    size_t share = run->share = divide_up(batch, ranks_count());
    for (shared_batch *at = run->batches; at < run->batches + COUNT_OF(run->batches); at++) {
        TRY(ALLOC(at->examples.labels, batch));
        TRY(ALLOC(at->examples.ids, batch * fields));
        TRY(ALLOC(at->ids, share * fields));
        TRY(ALLOC(at->scores, share * fields));
    }
    TRY(ALLOC(run->offsets, share * fields + 1));
    for (size_t bag = 0; bag <= share * fields; bag++) run->offsets[bag] = (int64_t)bag;
    TRY(ALLOC(run->rows, share * fields * run->model.dim));
    TRY(ALLOC(run->sums, run->model.dim));
    if (run->options.task == TASK_RETRIEVAL)
        TRY(retrieval_open(&run->towers, run->model.dim, share));
    TRY(ALLOC(run->own_logits, share * logits_of_example(run)));
    return ALLOC(run->logits, share * logits_of_example(run) * ranks_count());
}

static void trainer_free(trainer *run)
{
    for (shared_batch *at = run->batches; at < run->batches + COUNT_OF(run->batches); at++) {
        free(at->examples.labels);
        free(at->examples.ids);
        free(at->ids);
        free(at->scores);
    }
    free(run->offsets);
    free(run->rows);
    free(run->sums);
    free(run->own_logits);
    free(run->logits);
    retrieval_close(&run->towers);
    quality_close(&run->tally);
    source_close(&run->source);
}

/* A table for each field or, for the hashing trick, one that they all share. */
static status open_store(trainer *run, const common_options *common)
{
    const log_schema *schema = &run->source.schema;
    size_t dim = run->model.dim;
    bool hashed = run->options.hash_rows > 0, retrieves = run->options.task == TASK_RETRIEVAL;
    json_writer layer = layer_begin();
    json_open(&layer, "optimizer", JSON_OBJECT);
    json_string(&layer, "type", retrieves ? "rowwise_adagrad" : "adagrad");
    label lr;
    (void)snprintf(lr.chars, sizeof lr.chars, "%.6f",
                   retrieves ? RETRIEVAL_RATE : model_learning_rate(&run->model));
    json_literal(&layer, "lr", lr.chars);
    json_close(&layer);
    json_open(&layer, "tables", JSON_ARRAY);
    for (size_t table = 0; table < (hashed ? 1 : schema->field_count); table++) {
        if (table_field(run, table) != table) continue;
        json_open(&layer, NULL, JSON_OBJECT);
        json_string(&layer, "name", hashed ? "hashed" : schema->names[table]);
        json_count(&layer, "dim", dim);
        json_string(&layer, "dtype", choice_at(DTYPES, run->options.dtype).chars);
        json_open(&layer, "features", JSON_ARRAY);
        for (size_t field = 0; field < schema->field_count; field++)
            if (hashed || table_field(run, field) == table)
                json_string(&layer, NULL, schema->names[field]);
        json_close(&layer);
        json_close(&layer);
    }
    text defaults = layer_end(&layer);
    status result = bench_store_open(&run->opened, common, (mode_layers){.defaults = &defaults},
                                     schema->field_count, (uint32_t)dim);
    buffer_free(&defaults.bytes);
    TRY(result);
    if (ranks_count() > 1 && bench_store_has(&run->opened, "routing", "caller"))
        return FAIL(STATUS_BAD_CONFIG, "train needs routing: auto, since it does not route ids");
    return STATUS_OK;
}

static status read_batch(trainer *run, shared_batch *batch)
{
    TRY(source_next(&run->source, &batch->examples));
    size_t fields = run->model.fields, total = batch->examples.count;
    batch->first = MIN(ranks_self() * run->share, total);
    batch->count = MIN(run->share, total - batch->first);
    for (size_t field = 0, at = 0; field < fields; field++) {
        for (size_t i = batch->first; i < batch->first + batch->count; i++, at++) {
            uint64_t id = batch->examples.ids[i * fields + field], rows = run->options.hash_rows;
            batch->ids[at] = rows ? hash_combine(table_field(run, field), id) % rows : id;
            batch->scores[at] = batch->examples.labels[i] ? CLICKED_SCORE : SHOWN_SCORE;
        }
    }
    batch->input = (ebb_input){.size = sizeof batch->input,
                               .ids = batch->ids,
                               .num_ids = batch->count * fields,
                               .offsets = run->offsets,
                               .num_offsets = batch->count * fields + 1,
                               .scores = batch->scores};
    return STATUS_OK;
}

/* Fills own_logits, and replaces the rows with their gradient. */
static void predict(trainer *run, const shared_batch *batch)
{
    /* The store averages gradients over the ranks. This weight turns that into the batch's sum. */
    float weight = (float)ranks_count();
    size_t fields = run->model.fields, width = fields * run->model.dim;
    if (run->options.task == TASK_RETRIEVAL) {
        retrieval_predict(&run->towers, batch->examples.ids + batch->first * fields, batch->count,
                          run->rows, weight, run->own_logits);
        return;
    }
    for (size_t i = 0; i < batch->count; i++)
        run->own_logits[i] = model_predict(&run->model, run->rows + i * width, run->sums,
                                           batch->examples.labels[batch->first + i], weight);
}

static status tally_retrieval(trainer *run, size_t count)
{
    static const uint8_t labels[RETRIEVAL_LOGITS] = {1, 0};
    for (const float *pair = run->logits; count--; pair += RETRIEVAL_LOGITS)
        if (!isnan(pair[1])) TRY(quality_add(&run->tally, pair, labels, RETRIEVAL_LOGITS));
    return STATUS_OK;
}

static status learn(trainer *run, const shared_batch *batch)
{
    ebb_store *store = run->opened.store;
    const example_batch *examples = &batch->examples;
    size_t floats = batch->count * run->model.fields * run->model.dim;
    ebb_output output = {.size = sizeof output, .pooled = run->rows, .pooled_len = floats};
    ebb_gradient gradient = {.size = sizeof gradient, .pooled = run->rows, .pooled_len = floats};
    TRY_EBB(ebb_forward(store, &batch->input, &output, &gradient.batch));
    predict(run, batch);
    TRY_EBB(ebb_backward(store, &gradient, 1, 1));
    bool round_started;
    TRY_EBB(ebb_step(store, run->source.schema.has_times ? &examples->time : NULL, &round_started));
    run->steps++;
    run->examples += examples->count;
    TRY(round_log_observe(&run->rounds, store, round_started));

    ranks_gather(run->own_logits, run->share * logits_of_example(run) * sizeof(float), run->logits);
    if (run->options.task == TASK_RETRIEVAL)
        return ranks_self() == 0 ? tally_retrieval(run, examples->count) : STATUS_OK;
    model_learn_bias(&run->model, run->logits, examples->labels, examples->count);
    if (ranks_self() != 0) return STATUS_OK;
    return quality_add(&run->tally, run->logits, examples->labels, examples->count);
}

static void show_progress(trainer *run)
{
    double now = monotonic_seconds();
    if (!run->options.progress || now < run->last_shown + 0.2) return;
    run->last_shown = now;
    (void)fprintf(stderr,
                  "\r%" PRIu64 " examples, %.0f a second, log loss %.4f, %s, %" PRIu64
                  " rounds\033[K",
                  run->examples, (double)run->examples / (now - run->start), run->tally.recent_loss,
                  size_label((int64_t)resident_bytes()).chars, run->rounds.count);
}

static status learn_all(trainer *run)
{
    shared_batch *current = &run->batches[0], *next = &run->batches[1];
    TRY(read_batch(run, current));
    while (current->examples.count) {
        TRY(read_batch(run, next));
        TRY_EBB(ebb_prefetch(run->opened.store, &next->input));
        TRY(learn(run, current));
        show_progress(run);
        shared_batch *done = current;
        current = next;
        next = done;
    }
    return STATUS_OK;
}

/* Of the first table: as the store holds a row, and as a plain array would, with no metadata or
 * index. */
static status report_row_bytes(const trainer *run, report *results)
{
    ebb_table_info table = {.size = sizeof table};
    TRY_EBB(ebb_table_at(run->opened.store, 0, &table));
    ebb_table_stats stats = {.size = sizeof stats};
    TRY_EBB(ebb_stats_table(run->opened.store, table.name, &stats));
    report_real(results, "bytes_per_row", (double)stats.row_bytes / (double)stats.rows_in_memory);
    report_count(results, "plain_bytes_per_row",
                 table.dim * (table.dtype == EBB_FP32 ? sizeof(float) : sizeof(uint16_t)) +
                     table.state_dim * sizeof(float));
    return STATUS_OK;
}

static status report_run(trainer *run, double seconds, report *results)
{
    const log_schema *schema = &run->source.schema;
    report_string(results, "format", schema->format_name);
    if (run->options.source.files.count && !isnan(run->source.clicks.options.liked))
        report_real(results, "liked", run->source.clicks.options.liked);
    report_count(results, "examples", run->examples);
    report_count(results, "steps", run->steps);
    report_count(results, "world_size", ranks_count());
    if (ranks_self() == 0) TRY(quality_report(&run->tally, results));
    report_real(results, "seconds", seconds);
    report_real(results, "qps", (double)run->examples / seconds);
    report_bytes(results, "peak_resident", (uint64_t)ranks_max((double)peak_resident_bytes()));
    TRY(report_row_bytes(run, results));
    TRY(bench_store_report_ranks(&run->opened, results));
    return round_log_report(&run->rounds, run->opened.store, results);
}

static status train(trainer *run, invocation *call)
{
    TRY(source_open(&run->source, &run->options.source, call->options.seed));
    run->model = (click_model){.fields = run->source.schema.field_count, .dim = run->options.dim};
    TRY(allocate(run));
    if (ranks_self() == 0) TRY(quality_open(&run->tally, run->options.predictions));
    TRY(open_store(run, &call->options));
    run->start = run->last_shown = monotonic_seconds();
    status result = learn_all(run);
    if (run->last_shown > run->start) (void)fputs("\r\033[K", stderr);
    TRY(result);
    return report_run(run, monotonic_seconds() - run->start, &call->results);
}

status train_mode(invocation *call)
{
    trainer run = {
        .options = {.dim = 16,
                    .source = {.batch = 256, .clicks = {.liked = NAN, .notes = stderr}}}};
    source_options *source = &run.options.source;
    flag_group groups[] = {
        {train_flags, &run.options}, {log_flags, &source->clicks}, {common_flags, &call->options}};
    command line = {"Usage: ebbkv-bench train [FLAG...] [FILE...]\n\n"
                    "Trains a model on logs of clicks or ratings, which may "
                    "be gzipped.\nThe file - is standard input. Without a file it generates a "
                    "stream whose ids drift.",
                    groups, COUNT_OF(groups), &source->files};
    TRY(invocation_parse(call, &line));
    if (call->wants_help) return STATUS_OK;
    if (!source->files.count && (source->clicks.sort || !isnan(source->clicks.liked)))
        return FAIL(STATUS_INVALID_ARGUMENT, "--sort and --liked need a file of ratings");
    if (!source->files.count && source->clicks.columns)
        return FAIL(STATUS_INVALID_ARGUMENT, "--columns needs a file; - is standard input");
    source->retrieval = source->clicks.ids_only = run.options.task == TASK_RETRIEVAL;
    if (!source->files.count && source->retrieval)
        return FAIL(STATUS_INVALID_ARGUMENT, "--task retrieval needs a file of users and items");
    if (!source->samples) source->samples = source->files.count ? UINT64_MAX : GENERATED_SAMPLES;
    run.options.progress = ranks_self() == 0 && (run.options.progress || isatty(STDERR_FILENO));
    call->running = true;

    status result = bench_store_close(&run.opened, train(&run, call));
    call->failed_together = run.source.failed;
    trainer_free(&run);
    return result;
}
