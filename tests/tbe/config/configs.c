#include "tests/tbe/config/configs.h"

#include <stdio.h>

ebb_config *config_of(const char *yaml)
{
    ebb_config *config;
    assert_ok(ebb_config_create(&config));
    assert_ok(ebb_config_parse(config, yaml));
    return config;
}

settings resolve_and_destroy(ebb_config *config)
{
    char *json, *again;
    assert_ok(ebb_config_describe(config, &json));
    ebb_config *read_back = config_of(json);
    assert_ok(ebb_config_describe(read_back, &again));
    assert_string_equal(json, again);
    settings resolved;
    assert_ok(settings_resolve(config, &resolved));
    free(again);
    free(json);
    ebb_config_destroy(read_back);
    ebb_config_destroy(config);
    return resolved;
}

ebb_status load_bytes(ebb_config *config, const void *bytes, size_t count)
{
    char *folder = temp_folder_create(), *path;
    assert_true(asprintf(&path, "%s/config.yaml", folder) > 0);
    FILE *file = fopen(path, "wb");
    assert_int_equal(fwrite(bytes, 1, count, file), count);
    assert_int_equal(fclose(file), 0);
    ebb_status result = ebb_config_load(config, path);
    free(path);
    temp_folder_remove(folder);
    return result;
}

ebb_status check_config(const char *yaml)
{
    ebb_config *config = config_of("");
    char *json = NULL;
    ebb_status result = ebb_config_parse(config, yaml);
    if (result == EBB_OK) result = ebb_config_describe(config, &json);
    free(json);
    ebb_config_destroy(config);
    return result;
}
