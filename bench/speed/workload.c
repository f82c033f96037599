#include "bench/speed/workload.h"

#include "bench/base/ranks.h"
#include "bench/base/zipf.h"

#include <inttypes.h>
#include <stdio.h>

#define AT(field) offsetof(workload, field)

const flag workload_flags[] = {
    {"tables", FLAG_COUNT, AT(tables), "N", "tables, named t0, t1, ...", 1, 4096},
    {"rows", FLAG_COUNT, AT(rows), "N", "live ids of each table", 1, MAX_TABLE_ROWS},
    {"dim", FLAG_COUNT, AT(dim), "N", "floats in a row", 1, ROW_MAX_DIM},
    {"batch", FLAG_COUNT, AT(batch), "N", "samples in each rank's batch", 1, MAX_BATCH_IDS},
    {"bag", FLAG_COUNT, AT(bag), "N", "ids of a sample in each table", 1, MAX_BATCH_IDS},
    {"zipf", FLAG_REAL, AT(zipf), "EXPONENT", "how skewed the ids are; 0 is uniform", 0, 4},
    {"new-ids", FLAG_REAL, AT(new_ids), "SHARE", "ids of a batch that were never seen before", 0,
     1},
    {"memory-share", FLAG_REAL, AT(memory_share), "SHARE",
     "MEM_UTIL, as a share of the rows' bytes; 0 is off", 0, 100},
    {"optimizer", FLAG_CHOICE, AT(optimizer), OPTIMIZERS, "(rowwise_adagrad)", 0, 0},
    {"dtype", FLAG_CHOICE, AT(dtype), DTYPES, "(fp32)", 0, 0},
    {"pooling", FLAG_CHOICE, AT(pooling), POOLINGS, "(sum)", 0, 0},
    {0}};

#define INITIALIZER(name, TABLES, ROWS, DIM, BATCH, BAG, ZIPF, NEW_IDS, LIMIT, SHARE, OPTIMIZER,   \
                    POOLING, WARMUP, STEPS)                                                        \
    {.tables = (TABLES),                                                                           \
     .rows = (ROWS),                                                                               \
     .dim = (DIM),                                                                                 \
     .batch = (BATCH),                                                                             \
     .bag = (BAG),                                                                                 \
     .zipf = (ZIPF),                                                                               \
     .new_ids = (NEW_IDS),                                                                         \
     .memory_limit = (LIMIT),                                                                      \
     .memory_share = (SHARE),                                                                      \
     .optimizer = OPTIMIZER_##OPTIMIZER,                                                           \
     .pooling = POOLING_##POOLING,                                                                 \
     .warmup = (WARMUP),                                                                           \
     .steps = (STEPS)},

workload workload_named(workload_name name)
{
    static const workload named[] = {WORKLOADS(INITIALIZER)};
    return named[name];
}

status workload_check(const workload *load)
{
    double sample_ids = 0;
    for (size_t table = 0; table < load->tables; table++)
        sample_ids += (double)workload_part(load, table)->bag;
    if (sample_ids * (double)load->batch > MAX_BATCH_IDS)
        return FAIL(STATUS_INVALID_ARGUMENT,
                    "--tables, --batch and --bag make a batch of more than %d ids", MAX_BATCH_IDS);
    return STATUS_OK;
}

optimizer_settings workload_optimizer(const workload *load)
{
    return (optimizer_settings){
        .type = load->optimizer, .lr = 0.01, .eps = 1e-8, .beta1 = 0.9, .beta2 = 0.999};
}

uint64_t workload_memory_bytes(const workload *load)
{
    uint64_t row_bytes = 0;
    for (size_t table = 0; table < load->tables; table++) {
        const workload *part = workload_part(load, table);
        row_bytes += part->rows * part->dim * dtype_bits(part->dtype) / 8;
    }
    return (uint64_t)(load->memory_share * (double)row_bytes / ranks_count());
}

static label numbered_name(size_t table)
{
    label name;
    (void)snprintf(name.chars, sizeof name.chars, "t%zu", table);
    return name;
}

json_writer workload_begin_defaults(const workload *load)
{
    json_writer layer = layer_begin();
    if (load->memory_limit) layer_section(&layer, "memory", "limit", load->memory_limit);
    return layer;
}

void workload_put_table(const workload *load, const char *name, json_writer *layer)
{
    json_open(layer, NULL, JSON_OBJECT);
    json_string(layer, "name", name);
    json_count(layer, "dim", load->dim);
    json_string(layer, "dtype", choice_at(DTYPES, load->dtype).chars);
    json_string(layer, "pooling", choice_at(POOLINGS, load->pooling).chars);
    json_close(layer);
}

static text default_layer(const workload *load)
{
    if (load->table_layer) {
        text copy = {0};
        text_append(&copy, "%s", load->table_layer);
        return copy;
    }
    json_writer layer = workload_begin_defaults(load);
    if (load->parts) return layer_end(&layer);
    json_open(&layer, "tables", JSON_ARRAY);
    for (size_t table = 0; table < load->tables; table++)
        workload_put_table(load, numbered_name(table).chars, &layer);
    return layer_end(&layer);
}

void workload_config(const workload *load, const char *device, text *defaults, text *fixed)
{
    *defaults = default_layer(load);
    json_writer layer = layer_begin();
    if (device) json_string(&layer, "device", device);
    if (load->direct_reads) layer_section(&layer, "disk", "direct_reads", "true");
    /* The config's path has real checkpoints, which a run would resume and then replace. */
    if (load->parts)
        json_string(&layer, "path", NULL);
    else
        layer_section(&layer, "optimizer", "type", choice_at(OPTIMIZERS, load->optimizer).chars);
    if (load->memory_share > 0) {
        json_open(&layer, "eviction", JSON_OBJECT);
        json_open(&layer, "triggers", JSON_OBJECT);
        json_open(&layer, "MEM_UTIL", JSON_OBJECT);
        layer_amount(&layer, "above", (double)workload_memory_bytes(load), "B");
    }
    *fixed = layer_end(&layer);
}

void workload_open_table(const workload *load, size_t table, json_writer *layer)
{
    json_open(layer, NULL, JSON_OBJECT);
    json_string(layer, "name", load->parts ? load->parts[table].name : numbered_name(table).chars);
}

text workload_without_limits(const workload *load)
{
    json_writer layer = layer_begin();
    layer_section(&layer, "memory", "limit", "auto");
    json_literal(&layer, "eviction",
                 "{\"triggers\": {\"FREE_MEM\": {\"below\": \"10%\", \"target\": \"15%\"}, "
                 "\"MEM_UTIL\": \"off\", \"ID_COUNT\": \"off\", \"ITERATION\": \"off\"}, "
                 "\"expire\": {}}");
    json_open(&layer, "tables", JSON_ARRAY);
    for (size_t table = 0; table < load->tables; table++) {
        workload_open_table(load, table, &layer);
        json_literal(&layer, "eviction", "{\"triggers\": {\"ID_COUNT\": \"off\"}, \"expire\": {}}");
        json_close(&layer);
    }
    return layer_end(&layer);
}

static void report_row_type(const workload *load, report *results)
{
    report_string(results, "optimizer", choice_at(OPTIMIZERS, load->optimizer).chars);
    report_string(results, "dtype", choice_at(DTYPES, load->dtype).chars);
}

static void report_parts(const workload *load, report *results)
{
    report_table(results, "table_list");
    for (const workload *part = load->parts; part < load->parts + load->tables; part++) {
        report_row(results);
        report_string(results, "name", part->name);
        if (!load->log) report_count(results, "rows", part->rows);
        report_count(results, "dim", part->dim);
        report_row_type(part, results);
        report_count(results, "features", part->feature_count);
        report_count(results, "ids_per_sample", part->bag);
        report_end(results);
    }
    report_end(results);
}

void workload_report(const workload *load, report *results)
{
    report_count(results, "tables", load->tables);
    if (load->parts) {
        report_parts(load, results);
    } else {
        report_count(results, "rows", load->rows);
        report_count(results, "dim", load->dim);
        report_count(results, "bag", load->bag);
        report_row_type(load, results);
        report_string(results, "pooling", choice_at(POOLINGS, load->pooling).chars);
    }
    report_count(results, "batch", load->batch);
    if (!load->log) report_real(results, "zipf", load->zipf);
    if (!load->log) report_real(results, "new_ids", load->new_ids);
    report_count(results, "world_size", ranks_count());
}

const float *workload_first_row(uint64_t id)
{
    /* Rows are overlapping slices of one random array, since drawing billions of values would take
     * longer than the run. */
    enum { STARTS = 8192 };
    static float values[STARTS + ROW_MAX_DIM];
    static uint64_t state;
    if (!state)
        for (size_t i = 0; i < COUNT_OF(values); i++)
            values[i] = (float)(0.02 * fraction_of_bits(draw_bits(&state)) - 0.01);
    return values + id % STARTS;
}
