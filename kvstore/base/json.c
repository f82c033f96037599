#include "kvstore/base/json.h"

#include <inttypes.h>

void json_literal(json_writer *json, const char *key, const char *literal)
{
    if (json->shapes[json->depth] & JSON_LINES)
        text_append(&json->out, "%s\n%*s", json->needs_comma ? "," : "", 2 * json->depth, "");
    else if (json->needs_comma)
        text_append(&json->out, ", ");
    if (key) text_append_json(&json->out, key);
    text_append(&json->out, "%s%s", key ? ": " : "", literal);
    json->needs_comma = true;
}

void json_open(json_writer *json, const char *key, unsigned shape)
{
    json_literal(json, key, shape & JSON_ARRAY ? "[" : "{");
    json->shapes[++json->depth] = shape;
    json->needs_comma = false;
}

void json_close(json_writer *json)
{
    unsigned shape = json->shapes[json->depth--];
    if (shape & JSON_LINES) text_append(&json->out, "\n%*s", 2 * json->depth, "");
    text_append(&json->out, shape & JSON_ARRAY ? "]" : "}");
    json->needs_comma = true;
}

void json_string(json_writer *json, const char *key, const char *string)
{
    json_literal(json, key, string ? "" : "null");
    if (string) text_append_json(&json->out, string);
}

void json_count(json_writer *json, const char *key, uint64_t count)
{
    json_literal(json, key, "");
    text_append(&json->out, "%" PRIu64, count);
}

void json_integer(json_writer *json, const char *key, int64_t integer)
{
    json_literal(json, key, "");
    text_append(&json->out, "%" PRId64, integer);
}
