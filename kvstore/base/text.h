/* A growing string. An append that cannot allocate is reported once, by text_finish. */
#pragma once

#include "kvstore/base/alloc.h"

#include <stdint.h>

/* Zero it to start. */
typedef struct text {
    buffer bytes;
    size_t length;
    status result;
} text;

void text_append(text *out, const char *format, ...) PRINTF_LIKE(2);
void text_append_bytes(text *out, const void *bytes, size_t count);

/* Appends `string` in double quotes, with JSON's escapes. */
void text_append_json(text *out, const char *string);

/* Hands over the string, for the caller to free. On failure frees it. */
status text_finish(text *out, char **string);

/* A size for people, such as "1.5 GiB". Use it in place: size_label(bytes).chars */
typedef struct label {
    char chars[24];
} label;

label size_label(int64_t bytes);
