#include "tbe/checkpoint/convert_tables.h"

#include "kvstore/base/json.h"
#include "tbe/config/inherit.h"

#include <stdlib.h>

typedef struct table_changes {
    const ebb_convert_options *options;
    pair_list rename, dtypes, optimizers;
    settings stored, kept; /* `kept` borrows its names */
    json_writer types; /* a config's layer, so that the config checks the dtypes and optimizers */
} table_changes;

static bool is_kept(const ebb_convert_options *options, const char *name)
{
    for (size_t i = 0; options->tables && i < options->num_tables; i++)
        if (strcmp(options->tables[i], name) == 0) return true;
    return !options->tables;
}

static status check_list(const table_changes *job, const manifest *stored, pair_list list,
                         const char *what)
{
    TRY(pairs_check(list, what));
    for (size_t i = 0; i < list.count; i++) {
        TRY(conversion_find_source(stored, list.pairs[i].name, &(uint32_t){0}));
        if (!is_kept(job->options, list.pairs[i].name))
            return FAIL(STATUS_INVALID_ARGUMENT, "%s names \"%s\", which `tables` leaves out", what,
                        list.pairs[i].name);
    }
    return STATUS_OK;
}

static status check_names(const table_changes *job, const manifest *stored)
{
    const ebb_convert_options *options = job->options;
    if (options->tables && !options->num_tables)
        return FAIL(STATUS_INVALID_ARGUMENT, "`tables` is empty, but a checkpoint needs one");
    for (size_t i = 0; options->tables && i < options->num_tables; i++) {
        if (!options->tables[i]) return FAIL(STATUS_INVALID_ARGUMENT, "tables holds a NULL");
        TRY(conversion_find_source(stored, options->tables[i], &(uint32_t){0}));
    }
    TRY(check_list(job, stored, job->rename, "rename"));
    TRY(check_list(job, stored, job->dtypes, "dtype"));
    return check_list(job, stored, job->optimizers, "optimizer");
}

static void add_type(json_writer *types, const char *key, const char *own, const char *common)
{
    if (own || common) json_string(types, key, own ? own : common);
}

static status keep_table(table_changes *job, uint32_t t)
{
    settings *kept = &job->kept;
    table_settings table = job->stored.tables[t];
    const char *old = table.name, *renamed = pairs_find(job->rename, old);
    if (renamed) table.name = (char *)renamed;
    for (uint32_t other = 0; other < kept->table_count; other++)
        if (strcmp(kept->tables[other].name, table.name) == 0)
            return FAIL(STATUS_INVALID_ARGUMENT,
                        "two tables would be named \"%s\": rename both, or leave one out",
                        table.name);
    for (uint32_t f = 0; f < job->stored.feature_count; f++) {
        feature_settings feature = job->stored.features[f];
        if (feature.table != t) continue;
        /* By default a table's one feature has its name. */
        if (strcmp(feature.name, old) == 0) feature.name = table.name;
        feature.table = kept->table_count;
        kept->features[kept->feature_count++] = feature;
    }
    kept->tables[kept->table_count++] = table;
    json_open(&job->types, NULL, JSON_OBJECT);
    json_string(&job->types, "name", table.name);
    add_type(&job->types, "dtype", pairs_find(job->dtypes, old), job->options->dtype);
    add_type(&job->types, "optimizer", pairs_find(job->optimizers, old), job->options->optimizer);
    json_close(&job->types);
    return STATUS_OK;
}

static status list_tables(table_changes *job)
{
    TRY(ALLOC(job->kept.tables, job->stored.table_count));
    TRY(ALLOC(job->kept.features, job->stored.feature_count));
    json_open(&job->types, NULL, JSON_OBJECT);
    json_open(&job->types, "tables", JSON_ARRAY);
    for (uint32_t t = 0; t < job->stored.table_count; t++)
        if (is_kept(job->options, job->stored.tables[t].name)) TRY(keep_table(job, t));
    json_close(&job->types);
    json_close(&job->types);
    text_append_bytes(&job->types.out, "", 1);
    return job->types.out.result;
}

status convert_tables(const manifest *stored, const ebb_convert_options *options,
                      table_catalog *catalog)
{
    table_changes job = {options,
                         {options->rename, options->num_rename},
                         {options->dtypes, options->num_dtypes},
                         .optimizers = {options->optimizers, options->num_optimizers}};
    char *kept = NULL;
    status result = check_names(&job, stored);
    if (result == STATUS_OK) result = settings_of_text(stored->config, &job.stored);
    if (result == STATUS_OK) result = list_tables(&job);
    if (result == STATUS_OK) result = settings_describe(&job.kept, DESCRIBE_TABLES, &kept);
    if (result == STATUS_OK) result = config_create(&catalog->given);
    if (result == STATUS_OK) result = (status)ebb_config_parse(catalog->given, kept);
    if (result == STATUS_OK)
        result = (status)ebb_config_parse(catalog->given, job.types.out.bytes.data);
    if (result == STATUS_OK) result = settings_resolve(catalog->given, &catalog->config);
    if (result == STATUS_OK) result = catalog_index(catalog, false);
    free(kept);
    buffer_free(&job.types.out.bytes);
    free(job.kept.tables);
    free(job.kept.features);
    settings_free(&job.stored);
    return result;
}
