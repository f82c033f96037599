/* `ebbkv export`: streams a checkpoint's tables through a readonly store into .npy files. */
#include "kvstore/base/arith.h"
#include "tbe/cli/commands.h"
#include "tbe/cli/npy.h"
#include "tbe/config/words.h"

#include <ebbkv.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { CHUNK_FLOATS = 1 << 20, MAX_CHUNK_ROWS = 1 << 14, MAX_STEM_BYTES = 200 };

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

typedef struct table_export {
    ebb_table_info info;
    npy_file id_file, row_file;
    uint64_t *ids;
    ebb_rows rows;
    uint64_t not_admitted;
} table_export;

static status copy_rows(ebb_store *store, table_export *table)
{
    size_t dim = table->info.dim, capacity = MIN(CHUNK_FLOATS / dim, MAX_CHUNK_ROWS), count;
    TRY(ALLOC(table->ids, capacity));
    TRY(ALLOC(table->rows.values, capacity * dim));
    TRY(ALLOC(table->rows.admitted, capacity));
    for (ebb_cursor cursor = {0}; !cursor.done;) {
        TRY((status)ebb_items(store, table->info.name, &cursor, capacity, table->ids, &table->rows,
                              &count));
        for (size_t i = 0; i < count; i++) {
            table->not_admitted += !table->rows.admitted[i];
            if (!table->rows.admitted[i]) continue;
            TRY(npy_append(&table->id_file, &table->ids[i]));
            TRY(npy_append(&table->row_file, &table->rows.values[i * dim]));
        }
    }
    return STATUS_OK;
}

static status write_files(ebb_store *store, const char *folder, size_t index, table_export *table)
{
    file_stem stem = stem_of(table->info.name, index);
    file_path path;
    TRY(folder_create(folder));
    TRY(path_format(&path, "%s/%s.ids.npy", folder, stem.chars));
    TRY(npy_create(&table->id_file, path.chars, 0));
    TRY(path_format(&path, "%s/%s.rows.npy", folder, stem.chars));
    TRY(npy_create(&table->row_file, path.chars, table->info.dim));
    TRY(copy_rows(store, table));
    TRY(npy_finish(&table->id_file));
    TRY(npy_finish(&table->row_file));
    TRY(npy_publish(&table->id_file));
    return npy_publish(&table->row_file);
}

static void report_table(const table_export *table, report *out)
{
    text_append(&out->plain, "%s: %" PRIu64 " rows of dim %u in %s and %s\n", table->info.name,
                table->id_file.rows, table->info.dim, table->id_file.path.chars,
                table->row_file.path.chars);
    if (table->not_admitted)
        text_append(&out->plain, "  left out %" PRIu64 " ids that have no vector yet\n",
                    table->not_admitted);
    json_open(&out->json, table->info.name, JSON_OBJECT);
    json_count(&out->json, "rows", table->id_file.rows);
    json_count(&out->json, "dim", table->info.dim);
    json_count(&out->json, "not_admitted", table->not_admitted);
    json_string(&out->json, "ids_file", table->id_file.path.chars);
    json_string(&out->json, "rows_file", table->row_file.path.chars);
    json_close(&out->json);
}

static status export_tables(ebb_store *store, const request *asked, report *out)
{
    nearest_name nearest = {.typed = asked->table};
    bool found = false;
    for (size_t i = 0; i < ebb_table_count(store); i++) {
        table_export table = {.info.size = sizeof table.info, .rows.size = sizeof table.rows};
        TRY((status)ebb_table_at(store, i, &table.info));
        if (asked->table && strcmp(asked->table, table.info.name) != 0) {
            nearest_name_offer(&nearest, table.info.name);
            continue;
        }
        found = true;
        status result = write_files(store, asked->out, i, &table);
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

static status export_store(ebb_store *store, const request *asked, report *out)
{
    ebb_store_stats stats = {.size = sizeof stats};
    TRY((status)ebb_stats(store, &stats));
    text_append(&out->plain, "From the checkpoint at step %" PRIu64 ":\n", stats.step);
    json_count(&out->json, "step", stats.step);
    json_open(&out->json, "tables", JSON_OBJECT);
    status result = export_tables(store, asked, out);
    json_close(&out->json);
    return result;
}

status run_export(const request *asked, report *out)
{
    ebb_open_options options = {
        .size = sizeof options, .path = asked->subject, .step = asked->step, .readonly = true};
    ebb_config *config;
    ebb_store *store;
    TRY((status)ebb_config_create(&config));
    status result = (status)ebb_open(config, &options, &store);
    ebb_config_destroy(config);
    TRY(result);
    failure outcome;
    failure_capture(&outcome, export_store(store, asked, out));
    (void)ebb_close(store, false);
    return failure_raise(&outcome);
}
