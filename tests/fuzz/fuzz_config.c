/* The input is up to three layers, split at form feeds. One that starts with = is =KEY=VALUE, for
 * ebb_config_set. A refused layer must change nothing, and a description must read back the same.
 */
#include "kvstore/base/status.h"
#include "tests/fuzz/fuzz.h"

#include <ebbkv.h>
#include <string.h>

enum { MAX_LAYERS = 3 };

/* The description, or else why there is none. */
static char *outcome(const ebb_config *config)
{
    char *json;
    ebb_status result = ebb_config_describe(config, &json);
    REQUIRE(result == EBB_OK || result == EBB_BAD_CONFIG);
    return result == EBB_OK ? json : strdup(status_message());
}

static void add_layer(ebb_config *config, char *layer)
{
    char *before = outcome(config);
    char *value = *layer == '=' ? strchr(layer + 1, '=') : NULL;
    if (value) *value++ = '\0';
    ebb_status result =
        value ? ebb_config_set(config, layer + 1, value) : ebb_config_parse(config, layer);
    if (result != EBB_OK) {
        REQUIRE(result == EBB_BAD_CONFIG && *status_message());
        char *after = outcome(config);
        REQUIRE(strcmp(before, after) == 0);
        free(after);
    }
    free(before);
}

static void check_reads_back(const char *json)
{
    ebb_config *config;
    REQUIRE(ebb_config_create(&config) == EBB_OK);
    REQUIRE(ebb_config_parse(config, json) == EBB_OK);
    char *again = outcome(config);
    REQUIRE(strcmp(json, again) == 0);
    free(again);
    ebb_config_destroy(config);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    ebb_config *config;
    REQUIRE(ebb_config_create(&config) == EBB_OK);
    char *layers = strndup((const char *)data, size), *rest = layers, *json;
    for (int i = 0; i < MAX_LAYERS && rest; i++) add_layer(config, strsep(&rest, "\f"));
    if (ebb_config_describe(config, &json) == EBB_OK) check_reads_back(json);
    free(json);
    free(layers);
    ebb_config_destroy(config);
    return 0;
}
