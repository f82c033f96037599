#include "bench/base/layer.h"

#include <stdio.h>

json_writer layer_begin(void)
{
    json_writer layer = {0};
    json_open(&layer, NULL, JSON_OBJECT);
    return layer;
}

text layer_end(json_writer *layer)
{
    while (layer->depth) json_close(layer);
    return layer->out;
}

void layer_amount(json_writer *layer, const char *key, double amount, const char *unit)
{
    char value[64];
    (void)snprintf(value, sizeof value, "%.0f%s", amount, unit);
    json_string(layer, key, value);
}

void layer_section(json_writer *layer, const char *section, const char *key, const char *value)
{
    json_open(layer, section, JSON_OBJECT);
    json_string(layer, key, value);
    json_close(layer);
}
