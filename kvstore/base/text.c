#include "kvstore/base/text.h"

#include "kvstore/base/arith.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* Lengthens the text by `count` bytes and returns them, or NULL. */
static char *lengthen(text *out, size_t count)
{
    if (out->result == STATUS_OK) out->result = buffer_extend(&out->bytes, out->length + count + 1);
    if (out->result != STATUS_OK) return NULL;
    char *added = (char *)out->bytes.data + out->length;
    out->length += count;
    added[count] = '\0';
    return added;
}

void text_append(text *out, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    int count = vsnprintf(NULL, 0, format, arguments);
    va_end(arguments);
    char *added = count < 0 ? NULL : lengthen(out, (size_t)count);
    if (!added) return;
    va_start(arguments, format);
    (void)vsnprintf(added, (size_t)count + 1, format, arguments);
    va_end(arguments);
}

void text_append_bytes(text *out, const void *bytes, size_t count)
{
    char *added = lengthen(out, count);
    if (added && count) memcpy(added, bytes, count);
}

void text_append_json(text *out, const char *string)
{
    text_append_bytes(out, "\"", 1);
    for (const unsigned char *at = (const unsigned char *)string; *at; at++) {
        if (*at == '"' || *at == '\\')
            text_append(out, "\\%c", *at);
        else if (*at < 0x20 || *at == 0x7f)
            text_append(out, "\\u%04x", *at);
        else
            text_append_bytes(out, at, 1);
    }
    text_append_bytes(out, "\"", 1);
}

status text_finish(text *out, char **string)
{
    if (!lengthen(out, 0)) buffer_free(&out->bytes);
    *string = out->bytes.data;
    out->bytes = (buffer){0};
    return out->result;
}

label size_label(int64_t bytes)
{
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    double value = (double)bytes;
    size_t unit = 0;
    for (; fabs(value) >= 1024 && unit + 1 < COUNT_OF(units); unit++) value /= 1024;
    label result;
    (void)snprintf(result.chars, sizeof result.chars, "%.*f %s", unit > 0, value, units[unit]);
    return result;
}
