#include "bench/speed/own_tables.h"

#include "bench/base/ranks.h"

#include <inttypes.h>
#include <stdlib.h>

#define AT(field) offsetof(own_tables, field)

enum { ROWS_OF, BAG_OF };

const flag own_table_flags[] = {
    [ROWS_OF] = {"rows-of", FLAG_LIST, AT(rows_of), "TABLE=N",
                 "--rows for one table of the config; may be repeated", 1, MAX_TABLE_ROWS},
    [BAG_OF] = {"bag-of", FLAG_LIST, AT(bags_of), "FEATURE=N",
                "--bag for one feature of the config; may be repeated", 1, MAX_BATCH_IDS},
    {"log", FLAG_LIST, AT(source.files), "FILE",
     "replay its ids into empty tables; may be repeated", 0, 0},
    {0}};

static bool is_given(const invocation *call, const char *name)
{
    return flags_have(call->word_count, call->words, name);
}

/* `names` is "first|second|...". */
static status refuse_flags(const invocation *call, const char *names, const char *reason)
{
    for (unsigned i = 0; choice_at(names, i).chars[0]; i++)
        if (is_given(call, choice_at(names, i).chars))
            return FAIL(STATUS_INVALID_ARGUMENT, "--%s %s", choice_at(names, i).chars, reason);
    return STATUS_OK;
}

static status check_flags(const invocation *call, bool from_config, bool from_log)
{
    if (from_log)
        TRY(refuse_flags(call, "workload|tables|rows|rows-of|bag|bag-of|zipf|new-ids|memory-share",
                         "cannot go with --log, which gives the ids"));
    else
        TRY(refuse_flags(call, "columns|sort", "needs a --log"));
    if (from_config)
        return refuse_flags(call, "tables|dim|optimizer|dtype|pooling",
                            "cannot change the config's tables; use --set, or name a --workload");
    return refuse_flags(call, "rows-of|bag-of",
                        "needs a --config that gives tables a dim, and no --workload");
}

/* Gives an error in a file the exit status of a failed run, and not that of a bad flag. */
static status as_failed_run(invocation *call, status result)
{
    call->running = result != STATUS_OK;
    return result;
}

static status read_log(own_tables *own, invocation *call, const workload *load, bool whole)
{
    source_options *options = &own->source;
    options->clicks.liked = NAN, options->clicks.ids_only = true, options->clicks.notes = stderr;
    options->batch = load->batch * ranks_count();
    options->samples = whole ? UINT64_MAX : (load->warmup + load->steps) * options->batch;
    example_source source = {0};
    status result = source_open(&source, options, 0);
    if (result == STATUS_OK) result = replay_record(&own->log, &source, load->batch);
    call->failed_together = source.failed;
    source_close(&source);
    return as_failed_run(call, result);
}

static status take_log(own_tables *own, invocation *call, workload *load, bool fits_log)
{
    bool whole = fits_log && !is_given(call, "steps");
    TRY(read_log(own, call, load, whole));
    uint64_t batches = own->log.batches;
    if (fits_log && !is_given(call, "warmup")) load->warmup = MIN(load->warmup, batches / 10);
    if (whole) load->steps = MAX(batches, load->warmup + 1) - load->warmup;
    load->log = &own->log;
    load->rows = 0, load->bag = 1, load->new_ids = 0;
    if (load->warmup + load->steps <= batches) return STATUS_OK;
    return FAIL(STATUS_INVALID_ARGUMENT,
                "the log has %" PRIu64 " batches of %" PRIu64 " samples, and the run needs %" PRIu64
                "; lower --batch or --steps",
                batches, own->source.batch, load->warmup + load->steps);
}

static status name_tables_for_fields(own_tables *own, workload *load)
{
    json_writer layer = workload_begin_defaults(load);
    layer_section(&layer, "optimizer", "type", choice_at(OPTIMIZERS, load->optimizer).chars);
    json_open(&layer, "tables", JSON_ARRAY);
    for (size_t field = 0; field < own->log.schema.field_count; field++)
        workload_put_table(load, own->log.schema.names[field], &layer);
    own->table_layer = layer_end(&layer);
    load->table_layer = own->table_layer.bytes.data;
    return own->table_layer.result;
}

/* Whether `word` is NAME=N for this `name`, which may itself contain an equals sign. */
static bool is_size_of(const char *word, const char *name)
{
    const char *equals = strrchr(word, '=');
    return equals && (size_t)(equals - word) == strlen(name) &&
           strncmp(word, name, strlen(name)) == 0;
}

static status set_size(own_tables *own, int which, const char *word)
{
    const settings *resolved = &own->resolved;
    flag spec = own_table_flags[which];
    spec.kind = FLAG_COUNT;
    for (size_t i = 0; which == ROWS_OF && i < resolved->table_count; i++)
        if (is_size_of(word, resolved->tables[i].name))
            return flags_read_number(&spec, strrchr(word, '=') + 1, &own->parts[i].rows);
    for (size_t i = 0; which == BAG_OF && i < resolved->feature_count; i++)
        if (is_size_of(word, resolved->features[i].name))
            return flags_read_number(&spec, strrchr(word, '=') + 1, &own->features[i].bag);
    return FAIL(STATUS_INVALID_ARGUMENT,
                "--%s: expected %s with a name from the config, such as %s, not '%s'", spec.name,
                spec.shown, which == ROWS_OF ? resolved->tables->name : resolved->features->name,
                word);
}

static status find_field(const log_schema *schema, const char *feature, size_t *field)
{
    *field = schema_find(schema, feature);
    if (*field != MAX_FIELDS) return STATUS_OK;
    char names[MAX_FIELDS * (MAX_FIELD_NAME + 2)];
    schema_list(schema, names, sizeof names);
    return FAIL(STATUS_INVALID_ARGUMENT,
                "the log has no field for the feature %s; name one with --columns. It has %s",
                feature, names);
}

static status make_parts(own_tables *own, workload *load)
{
    const settings *resolved = &own->resolved;
    TRY(ALLOC(own->parts, resolved->table_count));
    TRY(ALLOC(own->features, resolved->feature_count));
    for (size_t i = 0; i < resolved->table_count; i++) {
        const table_settings *table = &resolved->tables[i];
        own->parts[i] = (workload){.name = table->name,
                                   .first_table = i,
                                   .tables = 1,
                                   .rows = load->rows,
                                   .dim = table->shape.dim,
                                   .batch = load->batch,
                                   .zipf = load->zipf,
                                   .new_ids = load->new_ids,
                                   .optimizer = table->optimizer.type,
                                   .dtype = table->shape.type};
    }
    for (size_t i = 0; i < resolved->feature_count; i++) {
        const feature_settings *feature = &resolved->features[i];
        own->features[i] =
            (workload_feature){own->parts[feature->table].dim, load->bag, feature->pool, 0};
        if (load->log) TRY(find_field(&own->log.schema, feature->name, &own->features[i].field));
    }
    for (size_t i = 0; i < own->rows_of.count; i++)
        TRY(set_size(own, ROWS_OF, own->rows_of.words[i]));
    for (size_t i = 0; i < own->bags_of.count; i++)
        TRY(set_size(own, BAG_OF, own->bags_of.words[i]));
    for (size_t i = 0; i < resolved->feature_count; i++) {
        workload *part = &own->parts[resolved->features[i].table];
        part->bag += own->features[i].bag;
        part->feature_count++;
    }
    load->parts = own->parts, load->tables = resolved->table_count;
    load->features = own->features, load->feature_count = resolved->feature_count;
    return STATUS_OK;
}

status own_tables_open(own_tables *own, invocation *call, workload *load, bool fits_log)
{
    bool from_config = false, from_log = own->source.files.count > 0;
    if (!is_given(call, "workload"))
        TRY(as_failed_run(call, bench_config_has_tables(&call->options, &from_config)));
    TRY(check_flags(call, from_config, from_log));
    bool is_guess = call->options.config_file && !is_given(call, "workload") && ranks_self() == 0;
    if (is_guess && !from_config && !from_log)
        (void)fprintf(stderr,
                      "ebbkv-bench: %s gives no table a dim, so the tables are the default "
                      "workload's\n",
                      call->options.config_file);
    if (!from_config && !from_log) return workload_check(load);

    own->origin = from_log ? "log" : "config";
    if (from_log) TRY(take_log(own, call, load, fits_log));
    if (!from_config) TRY(name_tables_for_fields(own, load));
    mode_layers layers = {.defaults = &own->table_layer};
    TRY(as_failed_run(call, bench_config_resolve(&call->options, layers, &own->resolved)));
    TRY(make_parts(own, load));
    return workload_check(load);
}

void own_tables_close(own_tables *own)
{
    settings_free(&own->resolved);
    free(own->parts);
    free(own->features);
    replay_close(&own->log);
    buffer_free(&own->table_layer.bytes);
}

void own_tables_report(const own_tables *own, const workload *load, const char *name,
                       report *results)
{
    report_string(results, "workload", own->origin ? own->origin : name);
    workload_report(load, results);
    report_count(results, "warmup", load->warmup);
    report_count(results, "steps", load->steps);
}
