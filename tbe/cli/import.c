/* `ebbkv import`: streams .npy files through a trainer into a new checkpoint. */
#include "kvstore/checkpoint/contents.h"
#include "tbe/cli/commands.h"
#include "tbe/cli/npy_input.h"
#include "tbe/config/settings.h"

#include <ebbkv.h>
#include <inttypes.h>
#include <stdlib.h>

enum { CHUNK_FLOATS = 1 << 18, MAX_CHUNK_ROWS = 1 << 13 };

typedef struct table_import {
    const request *asked;
    npy_input id_file, row_file;
    ebb_config *config;
    ebb_store *store;
    uint64_t *ids;
    float *values;
} table_import;

static status open_files(table_import *job)
{
    const npy_input *ids = &job->id_file, *rows = &job->row_file;
    TRY(npy_open_ids(&job->id_file, job->asked->ids));
    TRY(npy_open_rows(&job->row_file, job->asked->rows));
    if (ids->rows != rows->rows)
        return FAIL(STATUS_INVALID_ARGUMENT, "%s has %" PRIu64 " ids, but %s has %" PRIu64 " rows",
                    ids->path, ids->rows, rows->path, rows->rows);
    if (!rows->columns || rows->columns > ROW_MAX_DIM)
        return FAIL(STATUS_INVALID_ARGUMENT,
                    "%s has %" PRIu64 " columns, but a dim is from 1 to %d", rows->path,
                    rows->columns, ROW_MAX_DIM);
    return STATUS_OK;
}

static status add_stored_tables(const table_import *job, bool *has_checkpoint)
{
    checkpoint_id id;
    manifest stored = {0};
    int pin = NO_PIN;
    status result = checkpoint_find(job->asked->subject, NULL, &id, &pin);
    *has_checkpoint = result == STATUS_OK && id.serial;
    if (*has_checkpoint) result = checkpoint_read_manifest(job->asked->subject, id, &stored);
    if (*has_checkpoint && result == STATUS_OK)
        result = (status)ebb_config_parse(job->config, stored.config);
    manifest_free(&stored);
    checkpoint_unpin(&pin);
    return result;
}

static status add_table(const table_import *job, bool has_checkpoint)
{
    const request *asked = job->asked;
    uint32_t columns = (uint32_t)job->row_file.columns, dim = 0;
    bool is_named = false;
    settings so_far;
    TRY(settings_resolve_policy(job->config, &so_far));
    for (uint32_t t = 0; t < so_far.table_count && !is_named; t++) {
        is_named = strcmp(so_far.tables[t].name, asked->table) == 0;
        if (is_named) dim = so_far.tables[t].shape.dim;
    }
    settings_free(&so_far);
    /* A trainer refuses a checkpoint with a table that it lacks, so a slip must not add one. */
    if (!is_named && has_checkpoint)
        return FAIL(STATUS_INVALID_ARGUMENT,
                    "there is no table \"%s\". `ebbkv info` lists them, and --config can add one",
                    asked->table);
    if (dim && dim != columns)
        return FAIL(STATUS_INVALID_ARGUMENT, "table \"%s\" has dim %u, but %s has %u columns",
                    asked->table, dim, asked->rows, columns);
    return (status)ebb_config_add_table(job->config, asked->table, columns);
}

static status open_store(table_import *job)
{
    const request *asked = job->asked;
    bool has_checkpoint;
    TRY((status)ebb_config_create(&job->config));
    TRY(add_stored_tables(job, &has_checkpoint));
    if (asked->config) TRY((status)ebb_config_load(job->config, asked->config));
    TRY((status)ebb_config_set(job->config, "device", "cpu"));
    TRY(add_table(job, has_checkpoint));
    ebb_open_options options = {.size = sizeof options, .path = asked->subject};
    return (status)ebb_open(job->config, &options, &job->store);
}

static status copy_rows(table_import *job)
{
    size_t dim = job->row_file.columns, capacity = MIN(CHUNK_FLOATS / dim, MAX_CHUNK_ROWS);
    TRY(ALLOC(job->ids, capacity));
    TRY(ALLOC(job->values, capacity * dim));
    for (uint64_t first = 0; first < job->id_file.rows; first += capacity) {
        size_t count = MIN(job->id_file.rows - first, capacity);
        TRY(npy_read_ids(&job->id_file, count, job->ids));
        TRY(npy_read_rows(&job->row_file, count, job->values));
        for (size_t i = 0; i < count * dim; i++)
            if (!isfinite(job->values[i]))
                return FAIL(STATUS_INVALID_ARGUMENT, "row %" PRIu64 " of %s is not finite",
                            first + i / dim, job->asked->rows);
        TRY((status)ebb_write(job->store, job->asked->table, job->ids, count,
                              &(ebb_rows){.size = sizeof(ebb_rows), .values = job->values}));
    }
    return STATUS_OK;
}

static status report_folder(const char *path, report *out)
{
    checkpoint_id *ids;
    size_t count;
    file_path folder;
    TRY(checkpoint_list(path, &ids, &count));
    status result = checkpoint_folder(path, count ? ids[count - 1] : (checkpoint_id){0}, &folder);
    free(ids);
    TRY(result);
    text_append(&out->plain, "To undo the import, remove %s\n", folder.chars);
    json_string(&out->json, "folder", folder.chars);
    return STATUS_OK;
}

static status import_table(table_import *job, report *out)
{
    uint64_t step;
    TRY(open_files(job));
    TRY(open_store(job));
    TRY(copy_rows(job));
    ebb_checkpoint_options beside = {.size = sizeof beside, .no_replace = true};
    TRY((status)ebb_checkpoint_with(job->store, &beside, &step));
    text_append(&out->plain,
                "%s: %" PRIu64 " rows of dim %" PRIu64 " are in the checkpoint at step %" PRIu64
                "\n",
                job->asked->table, job->row_file.rows, job->row_file.columns, step);
    json_string(&out->json, "table", job->asked->table);
    json_count(&out->json, "rows", job->row_file.rows);
    json_count(&out->json, "dim", job->row_file.columns);
    json_count(&out->json, "step", step);
    return report_folder(job->asked->subject, out);
}

/* An import takes no steps, so all of its spills count as emergencies, and none is news. */
static void log_warnings(void *context, int level, const char *message)
{
    (void)context;
    if (level == EBB_LOG_WARNING && !strstr(message, ": emergency "))
        (void)fprintf(stderr, "ebbkv: warning: %s\n", message);
}

status run_import(const request *asked, report *out)
{
    ebb_set_log(log_warnings, NULL);
    table_import job = {.asked = asked};
    failure outcome;
    failure_capture(&outcome, import_table(&job, out));
    (void)ebb_close(job.store, false);
    ebb_config_destroy(job.config);
    npy_input_close(&job.id_file);
    npy_input_close(&job.row_file);
    free(job.ids);
    free(job.values);
    return failure_raise(&outcome);
}
