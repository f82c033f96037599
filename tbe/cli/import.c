/* `ebbkv import`: streams .npy files through a trainer into a new checkpoint. */
#include "kvstore/base/sort.h"
#include "tbe/checkpoint/choose.h"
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
    chosen_checkpoint start; /* its serial is 0 in a new path */
    ebb_config *config;
    ebb_store *store;
    uint64_t *ids;
    float *values;
    sort_item *distinct;
    uint64_t added; /* ids that had no row */
} table_import;

static status open_files(table_import *job)
{
    const npy_input *ids = &job->id_file, *rows = &job->row_file;
    if (job->asked->ids) TRY(npy_open_ids(&job->id_file, job->asked->ids));
    TRY(npy_open_rows(&job->row_file, job->asked->rows));
    if (job->asked->ids && ids->rows != rows->rows)
        return FAIL(STATUS_INVALID_ARGUMENT, "%s has %" PRIu64 " ids, but %s has %" PRIu64 " rows",
                    ids->path, ids->rows, rows->path, rows->rows);
    if (!rows->columns || rows->columns > ROW_MAX_DIM)
        return FAIL(STATUS_INVALID_ARGUMENT,
                    "%s has %" PRIu64 " columns, but a dim is from 1 to %d", rows->path,
                    rows->columns, ROW_MAX_DIM);
    return STATUS_OK;
}

static status add_table(const table_import *job)
{
    const request *asked = job->asked;
    uint32_t columns = (uint32_t)job->row_file.columns, dim = 0;
    bool is_named = false;
    settings so_far;
    TRY(settings_resolve_policy(job->config, &so_far));
    for (uint32_t t = 0; t < so_far.table_count && !is_named; t++) {
        is_named = strcmp(so_far.tables[t].name, asked->tables[0]) == 0;
        if (is_named) dim = so_far.tables[t].shape.dim;
    }
    settings_free(&so_far);
    /* A trainer refuses a checkpoint with a table that it lacks, so a slip must not add one. */
    if (!is_named && job->start.id.serial)
        return FAIL(STATUS_INVALID_ARGUMENT,
                    "there is no table \"%s\". `ebbkv info` lists them, and --config can add one",
                    asked->tables[0]);
    if (dim && dim != columns)
        return FAIL(STATUS_INVALID_ARGUMENT, "table \"%s\" has dim %u, but %s has %u columns",
                    asked->tables[0], dim, asked->rows, columns);
    return (status)ebb_config_add_table(job->config, asked->tables[0], columns);
}

static status open_store(table_import *job)
{
    const request *asked = job->asked;
    TRY((status)ebb_config_create(&job->config));
    TRY(checkpoint_choose(NULL, STATUS_OK, NULL, false, &job->start));
    if (job->start.id.serial) TRY((status)ebb_config_parse(job->config, job->start.stored.config));
    if (asked->config) TRY((status)ebb_config_load(job->config, asked->config));
    TRY((status)ebb_config_set(job->config, "device", "cpu"));
    TRY(add_table(job));
    ebb_open_options options = {.size = sizeof options, .path = asked->subject};
    return (status)ebb_open(job->config, &options, &job->store);
}

/* Call it before the chunk is written. */
static status count_added(table_import *job, size_t count)
{
    uint8_t found[MAX_CHUNK_ROWS];
    TRY((status)ebb_read(job->store, job->asked->tables[0], job->ids, count,
                         &(ebb_rows){.size = sizeof(ebb_rows), .found = found}));
    size_t absent = 0;
    for (size_t i = 0; i < count; i++)
        if (!found[i]) job->distinct[absent++] = (sort_item){job->ids[i], 0};
    sort_items(job->distinct, absent);
    job->added += drop_repeated_keys(job->distinct, absent);
    return STATUS_OK;
}

static status copy_rows(table_import *job)
{
    size_t dim = job->row_file.columns, capacity = MIN(CHUNK_FLOATS / dim, MAX_CHUNK_ROWS);
    TRY(ALLOC(job->ids, capacity));
    TRY(ALLOC(job->values, capacity * dim));
    TRY(ALLOC(job->distinct, 2 * capacity));
    for (uint64_t first = 0; first < job->row_file.rows; first += capacity) {
        size_t count = MIN(job->row_file.rows - first, capacity);
        for (size_t i = 0; i < count; i++) job->ids[i] = first + i;
        if (job->asked->ids) TRY(npy_read_ids(&job->id_file, count, job->ids));
        TRY(count_added(job, count));
        TRY(npy_read_rows(&job->row_file, count, job->values));
        for (size_t i = 0; i < count * dim; i++)
            if (!isfinite(job->values[i]))
                return FAIL(STATUS_INVALID_ARGUMENT, "row %" PRIu64 " of %s is not finite",
                            first + i / dim, job->asked->rows);
        TRY((status)ebb_write(job->store, job->asked->tables[0], job->ids, count,
                              &(ebb_rows){.size = sizeof(ebb_rows), .values = job->values}));
    }
    if (job->asked->ids) TRY(npy_check_end(&job->id_file));
    return npy_check_end(&job->row_file);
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
    uint64_t replaced = job->row_file.rows - job->added;
    text_append(&out->plain,
                "%s: added %" PRIu64 " rows of dim %" PRIu64 " to the checkpoint at step %" PRIu64
                "\n",
                job->asked->tables[0], job->added, job->row_file.columns, step);
    if (replaced)
        text_append(&out->plain,
                    "  %" PRIu64 " more replaced a row with the same id, of the table or from "
                    "earlier in the file\n",
                    replaced);
    json_string(&out->json, "table", job->asked->tables[0]);
    json_count(&out->json, "rows", job->row_file.rows);
    json_count(&out->json, "added", job->added);
    json_count(&out->json, "replaced", replaced);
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
    table_import job = {.asked = asked, .start = NO_CHECKPOINT(asked->subject)};
    failure outcome;
    failure_capture(&outcome, import_table(&job, out));
    (void)ebb_close(job.store, false);
    ebb_config_destroy(job.config);
    npy_input_close(&job.id_file);
    npy_input_close(&job.row_file);
    checkpoint_release(&job.start);
    free(job.distinct);
    free(job.ids);
    free(job.values);
    return failure_raise(&outcome);
}
