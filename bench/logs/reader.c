#include "bench/logs/reader.h"

#include "kvstore/base/alloc.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_TITLE_LINES = 20 };

static const char *file_name(const log_reader *reader)
{
    const char *path = reader->paths[reader->opened - 1];
    return strcmp(path, "-") == 0 ? "standard input" : path;
}

status log_locate(const log_reader *reader, status result)
{
    if (result == STATUS_OK) return STATUS_OK;
    if (!reader->lines.number) return FAIL(result, "%s: %s", file_name(reader), status_message());
    return FAIL(result, "%s, line %" PRIu64 ": %s", file_name(reader), reader->lines.number,
                status_message());
}

static void note_skipped(const log_reader *reader, uint64_t line, const char *what)
{
    if (reader->notes)
        (void)fprintf(reader->notes, "ebbkv-bench: %s, line %" PRIu64 ": skipped %s\n",
                      file_name(reader), line, what);
}

/* Reads `line` from a copy. *is_blank is set instead if no cell has anything in it. */
static status read_line(log_reader *reader, const char *line, example *read, bool *is_blank)
{
    cells row;
    memcpy(reader->spare, line, strlen(line) + 1);
    TRY(cells_split(reader->spare, reader->layout.separator, &row));
    *is_blank = row.filled == 0;
    return *is_blank ? STATUS_OK : layout_read_row(&reader->layout, &row, read);
}

static status unknown_line(line_kind kind)
{
    if (kind == LINE_ROW) return STATUS_INVALID_ARGUMENT; /* with the row's own message */
    return FAIL(STATUS_INVALID_ARGUMENT,
                "expected the header or a row of a MovieLens (4 columns), Avazu (24) or Criteo "
                "(40) log, separated by commas, tabs, semicolons or ::");
}

/* Reads up to the header, or the first row. Other lines are a title only if a header follows: above
 * a row, one may be a bad row or a header that is not understood. */
static status find_layout(log_reader *reader)
{
    uint64_t titles[MAX_TITLE_LINES];
    size_t title_count = 0;
    failure first = {0};
    for (;;) {
        char *line;
        line_kind kind;
        TRY(lines_next(&reader->lines, &line));
        if (!line) break;
        TRY(layout_guess(line, &reader->layout, &kind));
        if (kind == LINE_BLANK) continue;
        if (kind == LINE_HEADER) {
            for (size_t i = 0; i < title_count; i++) note_skipped(reader, titles[i], "a title");
            return STATUS_OK;
        }
        example unused;
        bool is_blank;
        bool is_row = kind == LINE_ROW && read_line(reader, line, &unused, &is_blank) == STATUS_OK;
        if (is_row && !title_count) reader->first_row = line;
        if (is_row || title_count == MAX_TITLE_LINES) break;
        if (!title_count) failure_capture(&first, unknown_line(kind));
        titles[title_count++] = reader->lines.number;
    }
    if (reader->first_row) return STATUS_OK;
    reader->lines.number = title_count ? titles[0] : 0;
    return title_count ? failure_raise(&first) : FAIL(STATUS_INVALID_ARGUMENT, "the log is empty");
}

static status open_next_file(log_reader *reader)
{
    log_schema before = reader->layout.schema;
    lines_close(&reader->lines);
    TRY(lines_open(&reader->lines, reader->paths[reader->opened++]));
    TRY(find_layout(reader));
    if (reader->opened > 1 && !schemas_match(&before, &reader->layout.schema))
        return FAIL(STATUS_INVALID_ARGUMENT, "its columns are not those of the %s log before it",
                    before.format_name);
    return STATUS_OK;
}

status log_open(log_reader *reader, const char *const *paths, size_t count, FILE *notes)
{
    *reader = (log_reader){.paths = paths, .path_count = count, .notes = notes};
    TRY(ALLOC(reader->spare, MAX_LINE_BYTES + 1));
    return log_locate(reader, open_next_file(reader));
}

void log_close(log_reader *reader)
{
    lines_close(&reader->lines);
    free(reader->spare);
    reader->spare = NULL;
}

/* Files that were joined have a header each. If `line` is a header, adopts its layout. */
static bool take_repeated_header(log_reader *reader, const char *line)
{
    log_layout layout;
    line_kind kind;
    if (layout_guess(line, &layout, &kind) != STATUS_OK || kind != LINE_HEADER) return false;
    if (!schemas_match(&layout.schema, &reader->layout.schema)) return false;
    reader->layout = layout;
    note_skipped(reader, reader->lines.number, "a second header");
    return true;
}

static status next_example(log_reader *reader, example *read, bool *found)
{
    for (*found = false; !*found;) {
        char *line = reader->first_row;
        reader->first_row = NULL;
        if (!line) TRY(lines_next(&reader->lines, &line));
        if (!line && reader->opened == reader->path_count) break;
        if (!line) {
            TRY(open_next_file(reader));
            continue;
        }
        bool is_blank = false;
        status result = read_line(reader, line, read, &is_blank);
        *found = result == STATUS_OK && !is_blank;
        if (result == STATUS_OK) continue;
        failure refusal;
        failure_capture(&refusal, result);
        if (!take_repeated_header(reader, line)) return failure_raise(&refusal);
    }
    return STATUS_OK;
}

status log_next(log_reader *reader, example *read, bool *found)
{
    return log_locate(reader, next_example(reader, read, found));
}
