/* `ebbkv export`: writes a checkpoint's tables as .npy files. */
#include "kvstore/checkpoint/reader.h"
#include "tbe/checkpoint/choose.h"
#include "tbe/cli/commands.h"
#include "tbe/cli/npy.h"
#include "tbe/config/words.h"

#include <ebbkv.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { CHUNK_FLOATS = 1 << 20, MAX_CHUNK_ROWS = 1 << 14, MAX_STEM_BYTES = 200 };
enum { SALVAGE_BUDGET = 256 * MIB };

typedef struct file_stem {
    char chars[MAX_STEM_BYTES + 32];
} file_stem;

/* Escapes a table's name as a URL would, so that it is one plain, visible file name. A long name
 * is cut, and told apart by its table's index. */
static file_stem stem_of(const char *name, size_t index)
{
    static const char plain[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_";
    file_stem stem;
    size_t length = 0;
    const char *at = name;
    for (; *at && length < MAX_STEM_BYTES; at++) {
        bool is_plain = strchr(plain, *at) || (at != name && strchr(".-", *at));
        length += (size_t)snprintf(stem.chars + length, sizeof stem.chars - length,
                                   is_plain ? "%c" : "%%%02X", (unsigned char)*at);
    }
    if (*at) (void)snprintf(stem.chars + length, sizeof stem.chars - length, "~%zu", index);
    return stem;
}

/* A readonly store gives the rows in the order of their hashes, but only from a checkpoint that is
 * whole. So --skip-damaged takes them straight from the files, in the order that they have there.
 */
typedef struct row_source {
    chosen_checkpoint chosen;
    ebb_store *store; /* or the next two */
    checkpoint_reader files;
    uint64_t *damaged; /* by table */
} row_source;

typedef struct table_export {
    const stored_table *stored;
    npy_file id_file, row_file;
    uint64_t *ids;
    ebb_rows rows;
    uint64_t not_admitted, damaged;
} table_export;

/* `values` is NULL for an id that has no vector. */
static status append_row(table_export *table, uint64_t id, const float *values)
{
    table->not_admitted += !values;
    if (!values) return STATUS_OK;
    TRY(npy_append(&table->id_file, &id));
    return npy_append(&table->row_file, values);
}

static status copy_rows(ebb_store *store, table_export *table)
{
    size_t dim = table->stored->shape.dim, capacity = MIN(CHUNK_FLOATS / dim, MAX_CHUNK_ROWS),
           count;
    TRY(ALLOC(table->ids, capacity));
    TRY(ALLOC(table->rows.values, capacity * dim));
    TRY(ALLOC(table->rows.admitted, capacity));
    for (ebb_cursor cursor = {0}; !cursor.done;) {
        TRY((status)ebb_items(store, table->stored->name, &cursor, capacity, table->ids,
                              &table->rows, &count));
        for (size_t i = 0; i < count; i++)
            TRY(append_row(table, table->ids[i],
                           table->rows.admitted[i] ? &table->rows.values[i * dim] : NULL));
    }
    return STATUS_OK;
}

static status salvage_row(void *context, const streamed_row *row, bool *resident)
{
    table_export *table = context;
    float values[ROW_MAX_DIM];
    const char *weights = record_weights(row->record);
    *resident = false;
    if (weights) widen_weights(weights, &table->stored->shape, values);
    return append_row(table, id_of_hash(row->hash), weights ? values : NULL);
}

static status salvage_rows(row_source *source, uint32_t number, table_export *table)
{
    row_stream stream = {ALL_HASHES, .only_table = &number, salvage_row, table, source->damaged};
    TRY(reader_stream(source->files.rows, &stream, false));
    table->damaged = source->damaged[number];
    return STATUS_OK;
}

static status write_files(row_source *source, const char *folder, uint32_t index,
                          table_export *table)
{
    file_stem stem = stem_of(table->stored->name, index);
    file_path path;
    TRY(folder_create(folder));
    TRY(path_format(&path, "%s/%s.ids.npy", folder, stem.chars));
    TRY(npy_create(&table->id_file, path.chars, 0));
    TRY(path_format(&path, "%s/%s.rows.npy", folder, stem.chars));
    TRY(npy_create(&table->row_file, path.chars, table->stored->shape.dim));
    TRY(source->store ? copy_rows(source->store, table) : salvage_rows(source, index, table));
    TRY(npy_finish(&table->id_file));
    TRY(npy_finish(&table->row_file));
    TRY(npy_publish(&table->id_file));
    return npy_publish(&table->row_file);
}

static void report_table(const table_export *table, report *out)
{
    text_append(&out->plain, "%s: %" PRIu64 " rows of dim %u in %s and %s\n", table->stored->name,
                table->id_file.rows, table->stored->shape.dim, table->id_file.path.chars,
                table->row_file.path.chars);
    if (table->not_admitted)
        text_append(&out->plain, "  left out %" PRIu64 " ids that have no vector yet\n",
                    table->not_admitted);
    if (table->damaged)
        text_append(&out->plain, "  left out %" PRIu64 " damaged rows\n", table->damaged);
    json_open(&out->json, table->stored->name, JSON_OBJECT);
    json_count(&out->json, "rows", table->id_file.rows);
    json_count(&out->json, "dim", table->stored->shape.dim);
    json_count(&out->json, "not_admitted", table->not_admitted);
    json_count(&out->json, "damaged", table->damaged);
    json_string(&out->json, "ids_file", table->id_file.path.chars);
    json_string(&out->json, "rows_file", table->row_file.path.chars);
    json_close(&out->json);
}

static status export_tables(row_source *source, const request *asked, report *out)
{
    nearest_name nearest = {.typed = asked->table};
    bool found = false;
    for (uint32_t i = 0; i < source->chosen.stored.table_count; i++) {
        table_export table = {&source->chosen.stored.tables[i], .rows.size = sizeof table.rows};
        if (asked->table && strcmp(asked->table, table.stored->name) != 0) {
            nearest_name_offer(&nearest, table.stored->name);
            continue;
        }
        found = true;
        status result = write_files(source, asked->out, i, &table);
        if (result == STATUS_OK) report_table(&table, out);
        npy_close(&table.id_file);
        npy_close(&table.row_file);
        free(table.ids);
        free(table.rows.values);
        free(table.rows.admitted);
        TRY(result);
    }
    if (found) return STATUS_OK;
    return FAIL(STATUS_INVALID_ARGUMENT, "there is no table \"%s\". %s%s%s", asked->table,
                nearest.name ? "Did you mean " : "`ebbkv info` lists them",
                nearest.name ? nearest.name : "", nearest.name ? "?" : ".");
}

static status open_source(const request *asked, row_source *source)
{
    const manifest *stored = &source->chosen.stored;
    TRY(checkpoint_choose(NULL, STATUS_OK, asked->step, true, &source->chosen));
    if (asked->skip_damaged) {
        source->files = (checkpoint_reader){.only_streamed = true, .unverified = true};
        TRY(ALLOC(source->damaged, stored->table_count));
        return checkpoint_advise(source->chosen.path, source->chosen.id,
                                 checkpoint_reader_open(&source->chosen, 0, stored->ranks - 1,
                                                        &(disk_settings){.budget = SALVAGE_BUDGET},
                                                        NULL, &source->files));
    }
    ebb_open_options options = {
        .size = sizeof options, .path = asked->subject, .step = &stored->step, .readonly = true};
    ebb_config *config;
    TRY((status)ebb_config_create(&config));
    status result = (status)ebb_open(config, &options, &source->store);
    ebb_config_destroy(config);
    if (result == STATUS_CORRUPT)
        status_set_message("%s. --skip-damaged exports the rows that are whole", status_message());
    return result;
}

static status export_checkpoint(const request *asked, row_source *source, report *out)
{
    TRY(open_source(asked, source));
    uint64_t step = source->chosen.stored.step;
    text_append(&out->plain, "From the checkpoint at step %" PRIu64 ":\n", step);
    json_count(&out->json, "step", step);
    json_open(&out->json, "tables", JSON_OBJECT);
    status result = export_tables(source, asked, out);
    json_close(&out->json);
    return result;
}

status run_export(const request *asked, report *out)
{
    row_source source = {.chosen = NO_CHECKPOINT(asked->subject)};
    failure outcome;
    failure_capture(&outcome, export_checkpoint(asked, &source, out));
    (void)ebb_close(source.store, false);
    checkpoint_reader_close(&source.files);
    checkpoint_release(&source.chosen);
    free(source.damaged);
    return failure_raise(&outcome);
}
