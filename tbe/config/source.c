#include "tbe/config/source.h"

#include <sys/stat.h>

/* A layer_source in a config's `sources`. Its strings are offsets in the config's own, or 0. */
typedef struct kept_source {
    uint32_t name, file, yaml, table, dotted_key;
    uint32_t length;
} kept_source;

static size_t source_count(const ebb_config *config)
{
    return config->sources.used / sizeof(kept_source);
}

static const char *string_or_null(const ebb_config *config, uint32_t offset)
{
    return offset ? draft_string(config, offset) : NULL;
}

static layer_source source_at(const ebb_config *config, size_t index)
{
    const kept_source *kept = (const kept_source *)config->sources.bytes.data + index;
    return (layer_source){
        draft_string(config, kept->name),
        string_or_null(config, kept->file),
        draft_string(config, kept->yaml),
        kept->length,
        {string_or_null(config, kept->table), string_or_null(config, kept->dotted_key)}};
}

static status keep_source(ebb_config *config, const layer_source *in, kept_source *kept)
{
    if (in->file) TRY(draft_add_string(config, in->file, &kept->file));
    if (in->target.table) TRY(draft_add_string(config, in->target.table, &kept->table));
    if (in->target.dotted_key)
        TRY(draft_add_string(config, in->target.dotted_key, &kept->dotted_key));
    kept->yaml = (uint32_t)config->strings.used;
    kept->length = (uint32_t)in->length;
    TRY(pool_append(&config->strings, in->yaml, in->length));
    return pool_append(&config->sources, kept, sizeof *kept);
}

static status read_and_merge(ebb_config *config, const layer_source *in, document *tree,
                             layer *added)
{
    kept_source kept = {0};
    TRY(draft_add_string(config, in->name, &kept.name));
    status result = document_parse(tree, in->yaml, in->length);
    if (result == STATUS_BAD_CONFIG)
        return REFUSE(config, (origin){kept.name, tree->error_line}, in->target.table, KEY_ROOT,
                      "%s%s%s", in->target.dotted_key ? in->target.dotted_key : "",
                      in->target.dotted_key ? ": " : "", status_message());
    TRY(result);
    TRY(layer_read(config, tree, kept.name, in->target, added));
    TRY(keep_source(config, in, &kept));
    return draft_merge(config, added);
}

status config_add_layer(ebb_config *config, const layer_source *source)
{
    size_t strings = config->strings.used, features = config->features.used;
    size_t sources = config->sources.used;
    document tree = {0};
    layer added = {0};
    status result = read_and_merge(config, source, &tree, &added);
    if (result != STATUS_OK) {
        config->strings.used = strings;
        config->features.used = features;
        config->sources.used = sources;
    }
    buffer_free(&added.tables.bytes);
    document_free(&tree);
    return result;
}

status config_add_layers(ebb_config *config, const ebb_config *added)
{
    for (size_t i = 0; i < source_count(added); i++) {
        layer_source source = source_at(added, i);
        TRY(config_add_layer(config, &source));
    }
    return STATUS_OK;
}

bool config_is_empty(const ebb_config *config)
{
    for (config_key key = KEY_ROOT + 1; key < KEY_COUNT; key++)
        if (config->merged.top.values[key].is_set) return false;
    return !layer_table_count(&config->merged);
}

/* By where the names lead now, as an editor or a mounted volume replaces the file itself. */
static bool is_same_file(const char *a, const char *b)
{
    struct stat first, second;
    if (!a || !b) return false;
    return strcmp(a, b) == 0 || (stat(a, &first) == 0 && stat(b, &second) == 0 &&
                                 first.st_dev == second.st_dev && first.st_ino == second.st_ino);
}

/* The first of a config's layers that came from that file, or SIZE_MAX. */
static size_t find_file(const ebb_config *config, const char *file)
{
    for (size_t i = 0; file && i < source_count(config); i++)
        if (is_same_file(source_at(config, i).file, file)) return i;
    return SIZE_MAX;
}

/* A file keeps its first place, as that sets the order of its tables. */
static status replace_files(const ebb_config *base, const ebb_config *added, ebb_config **laid)
{
    TRY(config_create(laid));
    for (size_t i = 0; i < source_count(base); i++) {
        layer_source source = source_at(base, i);
        size_t anew = find_file(added, source.file);
        if (anew != SIZE_MAX && find_file(base, source.file) < i) continue;
        if (anew != SIZE_MAX) source = source_at(added, anew);
        TRY(config_add_layer(*laid, &source));
    }
    return STATUS_OK;
}

status config_lay_over(const ebb_config *base, const ebb_config *added, ebb_config **laid)
{
    bool replaces = false;
    for (size_t i = 0; i < source_count(added); i++)
        replaces |= find_file(base, source_at(added, i).file) != SIZE_MAX;
    TRY(replaces ? replace_files(base, added, laid) : config_copy(base, laid));
    return config_add_layers(*laid, added);
}
