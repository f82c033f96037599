/* Config. Each call adds one layer, or nothing. */
#include "kvstore/base/files.h"
#include "tbe/config/source.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { READ_BYTES = 1 << 16 };

static ebb_status null_argument(const char *call)
{
    return (ebb_status)FAIL(STATUS_INVALID_ARGUMENT, "%s: an argument is NULL", call);
}

void ebb_config_destroy(ebb_config *config)
{
    config_free(config);
}

ebb_status ebb_config_create(ebb_config **config)
{
    if (!config) return null_argument(__func__);
    return (ebb_status)config_create(config);
}

static status cannot_read(const char *file)
{
    return FAIL(STATUS_IO_ERROR, "cannot read the config %s: %m", file);
}

/* Stops once it has more than a config may hold, so that an endless file is refused too. */
static status read_all(int descriptor, const char *file, pool *contents)
{
    while (contents->used <= DOCUMENT_MAX_BYTES) {
        TRY(buffer_extend(&contents->bytes, contents->used + READ_BYTES));
        ssize_t count = read(descriptor, (char *)contents->bytes.data + contents->used, READ_BYTES);
        if (count == 0) break;
        if (count < 0 && errno != EINTR) return cannot_read(file);
        if (count > 0) contents->used += (size_t)count;
    }
    return STATUS_OK;
}

ebb_status ebb_config_load(ebb_config *config, const char *file)
{
    if (!config || !file) return null_argument(__func__);
    status local = path_check_local(file);
    if (local != STATUS_OK) return (ebb_status)local;
    int descriptor = open(file, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) return (ebb_status)cannot_read(file);
    pool contents = {0};
    file_path absolute;
    status result = read_all(descriptor, file, &contents);
    (void)close(descriptor);
    /* A file with no absolute name is only never recognized again. */
    layer_source source = {file,
                           path_absolute(&absolute, file) == STATUS_OK ? absolute.chars : NULL,
                           contents.bytes.data,
                           contents.used,
                           {0}};
    if (result == STATUS_OK) result = config_add_layer(config, &source);
    buffer_free(&contents.bytes);
    return (ebb_status)result;
}

ebb_status ebb_config_parse(ebb_config *config, const char *yaml)
{
    if (!config || !yaml) return null_argument(__func__);
    return (ebb_status)config_add_layer(config,
                                        &(layer_source){"config", NULL, yaml, strlen(yaml), {0}});
}

/* Splits NAME.KEY in place, where the name may hold dots. Returns the key, or NULL if it is all
 * name. With a typo in the key, splits after a table that exists, or else at the first dot. */
static const char *split_table_key(const ebb_config *config, char *name)
{
    char *first = strchr(name, '.'), *split = NULL;
    for (char *dot = first; dot && !split; dot = strchr(dot + 1, '.'))
        if (is_table_key(dot + 1)) split = dot;
    if (!split && (!first || layer_find_table(config, &config->merged, name))) return NULL;
    for (char *dot = first; dot && !split; dot = strchr(dot + 1, '.')) {
        *dot = '\0';
        if (layer_find_table(config, &config->merged, name)) split = dot;
        *dot = '.';
    }
    if (!split) split = first;
    *split = '\0';
    return split + 1;
}

ebb_status ebb_config_set(ebb_config *config, const char *key, const char *value)
{
    static const char table_prefix[] = "tables.";
    if (!config || !key || !value) return null_argument(__func__);
    layer_source in = {"", NULL, value, strlen(value), {NULL, key}};
    if (strncmp(key, table_prefix, strlen(table_prefix)) != 0)
        return (ebb_status)config_add_layer(config, &in);
    char name[2 * MAX_NAME_BYTES];
    (void)snprintf(name, sizeof name, "%s", key + strlen(table_prefix));
    in.target = (layer_target){name, split_table_key(config, name)};
    return (ebb_status)config_add_layer(config, &in);
}

ebb_status ebb_config_add_table(ebb_config *config, const char *name, uint32_t dim)
{
    if (!config || !name) return null_argument(__func__);
    printed value = print_number(dim);
    return (ebb_status)config_add_layer(
        config, &(layer_source){"", NULL, value.chars, strlen(value.chars), {name, "dim"}});
}

ebb_status ebb_config_describe(const ebb_config *config, char **json)
{
    if (!config || !json) return null_argument(__func__);
    *json = NULL;
    settings resolved;
    status result = settings_resolve(config, &resolved);
    if (result != STATUS_OK) return (ebb_status)result;
    result = settings_describe(&resolved, DESCRIBE_ALL, json);
    settings_free(&resolved);
    return (ebb_status)result;
}
