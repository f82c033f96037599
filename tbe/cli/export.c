/* `ebbkv export`: writes a checkpoint's tables as .npy files. */
#include "kvstore/checkpoint/reader.h"
#include "kvstore/reader/removed.h"
#include "tbe/checkpoint/choose.h"
#include "tbe/checkpoint/conversion.h"
#include "tbe/cli/commands.h"
#include "tbe/cli/npy.h"

#include <ebbkv.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { CHUNK_FLOATS = 1 << 20, MAX_CHUNK_ROWS = 1 << 14, MAX_STEM_BYTES = 200 };
enum { STREAM_BUDGET = 256 * MIB, REMOVED_CHUNK = 4096 };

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

/* A readonly store gives all rows, as floats and in the order of their hashes, from a checkpoint
 * that is whole. Any other export takes them straight from the files, in the order they have there.
 */
typedef struct row_source {
    chosen_checkpoint chosen, older;
    ebb_store *store; /* or the rest */
    checkpoint_reader files, older_files;
    uint64_t *damaged; /* by table, with --skip-damaged */
} row_source;

typedef struct table_export {
    const stored_table *stored;
    npy_file id_file, row_file, removed_file;
    uint64_t *ids;
    ebb_rows rows;
    uint64_t not_admitted, damaged;
} table_export;

/* `values` is NULL for an id that has no vector. An earlier export may have had one. */
static status append_row(table_export *table, uint64_t id, const void *values)
{
    table->not_admitted += !values;
    if (!values)
        return table->removed_file.stream ? npy_append(&table->removed_file, &id) : STATUS_OK;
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

static status stream_row(void *context, const streamed_row *row, bool *resident)
{
    table_export *table = context;
    float values[ROW_MAX_DIM];
    const char *weights = record_weights(row->record);
    bool widens = weights && table->row_file.type == NPY_FLOAT;
    *resident = false;
    if (widens) widen_weights(weights, &table->stored->shape, values);
    return append_row(table, id_of_hash(row->hash), widens ? (const void *)values : weights);
}

static status stream_rows(row_source *source, uint32_t number, table_export *table)
{
    removal_search search = {source->older_files.rows, source->files.rows,
                             manifest_find_table(&source->older.stored, table->stored->name),
                             number, .range = ALL_HASHES};
    row_stream stream = {ALL_HASHES, .only_table = &number, stream_row, table,
                         .damaged = source->damaged};
    TRY(reader_stream(search.newer, &stream, removals_base(&search)));
    if (source->damaged) table->damaged = source->damaged[number];
    for (size_t count = 1; search.older && count;) {
        uint64_t hashes[REMOVED_CHUNK];
        TRY(removals_next(&search, COUNT_OF(hashes), hashes, &count));
        for (size_t i = 0; i < count; i++)
            TRY(npy_append(&table->removed_file, &(uint64_t){id_of_hash(hashes[i])}));
    }
    return STATUS_OK;
}

static status write_files(row_source *source, const request *asked, uint32_t index,
                          table_export *table)
{
    const row_shape *shape = &table->stored->shape;
    if (asked->packed && shape->type == DTYPE_BF16)
        return FAIL(STATUS_INVALID_ARGUMENT,
                    "table \"%s\" is bf16, which FBGEMM's inference operator does not read: "
                    "`ebbkv convert` it first",
                    table->stored->name);
    file_stem stem = stem_of(table->stored->name, index);
    file_path path;
    TRY(folder_create(asked->out));
    TRY(path_format(&path, "%s/%s.ids.npy", asked->out, stem.chars));
    TRY(npy_create(&table->id_file, path.chars, NPY_ID, 0));
    TRY(path_format(&path, "%s/%s.rows.npy", asked->out, stem.chars));
    TRY(npy_create(&table->row_file, path.chars, asked->packed ? NPY_BYTE : NPY_FLOAT,
                   asked->packed ? (uint32_t)shape_packed_bytes(shape) : shape->dim));
    TRY(path_format(&path, "%s/%s.removed.npy", asked->out, stem.chars));
    if (asked->since) TRY(npy_create(&table->removed_file, path.chars, NPY_ID, 0));
    TRY(source->store ? copy_rows(source->store, table) : stream_rows(source, index, table));
    TRY(npy_finish(&table->id_file));
    TRY(npy_finish(&table->row_file));
    if (asked->since) TRY(npy_finish(&table->removed_file));
    if (asked->since) TRY(npy_publish(&table->removed_file));
    TRY(npy_publish(&table->id_file));
    return npy_publish(&table->row_file);
}

static void report_table(const table_export *table, report *out)
{
    text_append(&out->plain, "%s: %" PRIu64 " rows of dim %u in %s and %s\n", table->stored->name,
                table->id_file.rows, table->stored->shape.dim, table->id_file.path.chars,
                table->row_file.path.chars);
    if (table->removed_file.stream)
        text_append(&out->plain, "  %" PRIu64 " removed ids in %s\n", table->removed_file.rows,
                    table->removed_file.path.chars);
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
    if (table->removed_file.stream) {
        json_count(&out->json, "removed", table->removed_file.rows);
        json_string(&out->json, "removed_file", table->removed_file.path.chars);
    }
    json_close(&out->json);
}

static status export_tables(row_source *source, const request *asked, report *out)
{
    const manifest *stored = &source->chosen.stored;
    for (size_t t = 0; t < asked->table_count; t++)
        TRY(conversion_find_source(stored, asked->tables[t], &(uint32_t){0}));
    for (uint32_t i = 0; i < stored->table_count; i++) {
        table_export table = {&stored->tables[i], .rows.size = sizeof table.rows};
        bool is_wanted = !asked->table_count;
        for (size_t t = 0; t < asked->table_count; t++)
            is_wanted |= strcmp(asked->tables[t], table.stored->name) == 0;
        if (!is_wanted) continue;
        status result = write_files(source, asked, i, &table);
        if (result == STATUS_OK) report_table(&table, out);
        npy_close(&table.id_file);
        npy_close(&table.row_file);
        npy_close(&table.removed_file);
        free(table.ids);
        free(table.rows.values);
        free(table.rows.admitted);
        TRY(result);
    }
    return STATUS_OK;
}

static status open_files(const chosen_checkpoint *chosen, bool with_index, checkpoint_reader *files)
{
    disk_settings disk = {.budget = STREAM_BUDGET};
    status result = checkpoint_reader_open_unverified(chosen, 0, chosen->stored.ranks - 1, &disk,
                                                      with_index, files);
    return checkpoint_advise(chosen->path, chosen->id, result);
}

static status open_source(const request *asked, row_source *source)
{
    const manifest *stored = &source->chosen.stored;
    TRY(checkpoint_choose(NULL, STATUS_OK, asked->step, true, &source->chosen));
    if (asked->since) TRY(checkpoint_choose_since(*asked->since, &source->older));
    if (asked->since) TRY(open_files(&source->older, false, &source->older_files));
    if (asked->skip_damaged) TRY(ALLOC(source->damaged, stored->table_count));
    if (asked->skip_damaged || asked->since || asked->packed)
        return open_files(&source->chosen, asked->since, &source->files);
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
    row_source source = {NO_CHECKPOINT(asked->subject), .older = NO_CHECKPOINT(asked->subject)};
    failure outcome;
    failure_capture(&outcome, export_checkpoint(asked, &source, out));
    (void)ebb_close(source.store, false);
    checkpoint_reader_close(&source.files);
    checkpoint_reader_close(&source.older_files);
    checkpoint_release(&source.chosen);
    checkpoint_release(&source.older);
    free(source.damaged);
    return failure_raise(&outcome);
}
