/* Writes JSON, and places its commas, line breaks and closing brackets. */
#pragma once

#include "kvstore/base/text.h"

#include <stdbool.h>

/* A container's shape. With JSON_LINES added, each member has an indented line of its own. */
enum { JSON_OBJECT = 0, JSON_ARRAY = 1, JSON_LINES = 2 };
enum { JSON_MAX_DEPTH = 16 };

/* Zero it to start, and take the result with text_finish(&json.out, ...). */
typedef struct json_writer {
    text out;
    int depth;
    unsigned shapes[JSON_MAX_DEPTH + 1]; /* of the open containers, by depth from 1 */
    bool needs_comma;
} json_writer;

/* In every call, `key` is NULL for an array's item and for the outermost value. */
void json_open(json_writer *json, const char *key, unsigned shape);
void json_close(json_writer *json);
void json_string(json_writer *json, const char *key, const char *string); /* NULL gives null */
void json_count(json_writer *json, const char *key, uint64_t count);
void json_integer(json_writer *json, const char *key, int64_t integer);

/* Adds a value that is JSON already, such as a printed number or `true`. */
void json_literal(json_writer *json, const char *key, const char *literal);
