#include "bench/base/report.h"

#include "kvstore/base/arith.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { INDENT = 2, VALUE_COLUMN = 32, MAX_COLUMNS = 24 };

/* Opens the outermost object on first use. */
static json_writer *writer_of(report *results)
{
    if (!results->writer.depth) json_open(&results->writer, NULL, JSON_OBJECT | JSON_LINES);
    return &results->writer;
}

static void open_scope(report *results, report_scope scope, const char *key)
{
    if (results->json) {
        unsigned shape = scope == SCOPE_TABLE ? JSON_ARRAY : JSON_OBJECT;
        json_open(writer_of(results), key, shape | JSON_LINES);
    } else if (key) {
        text_append(&results->out, "%*s%s\n", (int)results->depth * INDENT, "", key);
    }
    results->scopes[++results->depth] = scope;
}

void report_section(report *results, const char *key)
{
    open_scope(results, SCOPE_SECTION, key);
}

void report_table(report *results, const char *key)
{
    open_scope(results, SCOPE_TABLE, key);
    results->columns = results->rows = results->cells.length = results->first_row.length = 0;
}

void report_row(report *results)
{
    open_scope(results, SCOPE_ROW, NULL);
}

static void print_table(report *results)
{
    if (results->cells.result != STATUS_OK) results->out.result = results->cells.result;
    if (results->out.result != STATUS_OK || !results->columns) return;
    int widths[MAX_COLUMNS] = {0};
    const char *first = results->cells.bytes.data, *end = first + results->cells.length;
    size_t index = 0;
    for (const char *cell = first; cell < end; cell += strlen(cell) + 1, index++)
        widths[index % results->columns] = MAX(widths[index % results->columns], (int)strlen(cell));
    index = 0;
    for (const char *cell = first; cell < end; cell += strlen(cell) + 1, index++) {
        size_t column = index % results->columns;
        int margin = column ? INDENT : (int)(results->depth + 1) * INDENT;
        text_append(&results->out, "%*s%s", margin + widths[column], cell,
                    column + 1 == results->columns ? "\n" : "");
    }
}

void report_end(report *results)
{
    report_scope scope = results->scopes[results->depth--];
    if (results->json) {
        json_close(&results->writer);
    } else if (scope == SCOPE_TABLE) {
        print_table(results);
    } else if (scope == SCOPE_ROW && results->rows++ == 0) {
        text_append_bytes(&results->cells, results->first_row.bytes.data,
                          results->first_row.length);
    }
}

static void add_value(report *results, const char *key, const char *json, const char *plain)
{
    if (results->json) {
        json_literal(writer_of(results), key, json);
    } else if (results->scopes[results->depth] != SCOPE_ROW) {
        int margin = (int)results->depth * INDENT;
        text_append(&results->out, "%*s%-*s %s\n", margin, "", VALUE_COLUMN - margin, key, plain);
    } else if (results->rows > 0) {
        text_append_bytes(&results->cells, plain, strlen(plain) + 1);
    } else {
        text_append_bytes(&results->cells, key, strlen(key) + 1);
        text_append_bytes(&results->first_row, plain, strlen(plain) + 1);
        results->columns++;
    }
}

void report_string(report *results, const char *key, const char *value)
{
    if (results->json)
        json_string(writer_of(results), key, value);
    else
        add_value(results, key, NULL, value);
}

void report_json(report *results, const char *key, const char *value)
{
    add_value(results, key, value, value);
}

void report_flag(report *results, const char *key, bool value)
{
    add_value(results, key, value ? "true" : "false", value ? "yes" : "no");
}

void report_count(report *results, const char *key, uint64_t value)
{
    label digits;
    (void)snprintf(digits.chars, sizeof digits.chars, "%" PRIu64, value);
    add_value(results, key, digits.chars, digits.chars);
}

void report_bytes(report *results, const char *key, uint64_t value)
{
    if (results->json)
        report_count(results, key, value);
    else
        report_string(results, key, size_label((int64_t)value).chars);
}

void report_real(report *results, const char *key, double value)
{
    label json, plain;
    (void)snprintf(json.chars, sizeof json.chars, "%.9g", value);
    (void)snprintf(plain.chars, sizeof plain.chars, fabs(value) >= 1000 ? "%.0f" : "%.4g", value);
    bool known = isfinite(value);
    add_value(results, key, known ? json.chars : "null", known ? plain.chars : "-");
}

status report_finish(report *results, bool wanted)
{
    buffer_free(&results->cells.bytes);
    buffer_free(&results->first_row.bytes);
    if (results->json) json_close(writer_of(results));
    char *all;
    TRY(text_finish(results->json ? &results->writer.out : &results->out, &all));
    bool printed =
        !wanted || (printf("%s%s", all, results->json ? "\n" : "") >= 0 && fflush(stdout) == 0);
    free(all);
    return printed ? STATUS_OK : FAIL(STATUS_IO_ERROR, "cannot print: %s", strerror(errno));
}
