#include "bench/logs/reader.h"

#include "kvstore/base/alloc.h"
#include "kvstore/row/hash.h"

#include <inttypes.h>
#include <stdarg.h>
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

void log_note(const log_reader *reader, const char *format, ...)
{
    if (!reader->notes) return;
    va_list arguments;
    va_start(arguments, format);
    (void)fprintf(reader->notes, "ebbkv-bench: %s: ", file_name(reader));
    (void)vfprintf(reader->notes, format, arguments);
    (void)fputc('\n', reader->notes);
    va_end(arguments);
}

static void note_skipped(const log_reader *reader, uint64_t line, const char *what)
{
    log_note(reader, "line %" PRIu64 ": skipped %s", line, what);
}

static void note_layout(const log_reader *reader)
{
    const log_layout *layout = &reader->layout;
    if (layout->format == LOG_COLUMNS) {
        if (!reader->first_row) note_skipped(reader, reader->lines.number, "a header");
    } else if (layout->format == LOG_CATEGORIES) {
        char names[MAX_FIELDS * (MAX_FIELD_NAME + 2)];
        schema_list(&layout->schema, names, sizeof names);
        if (layout->label_column == NO_COLUMN)
            log_note(reader, "took the header's %s as ids; --columns names others", names);
        else
            log_note(reader, "took column %zu as the label, and %s as ids; --columns names others",
                     layout->label_column + 1, names);
    } else if (reader->first_row) {
        log_note(reader, "there is no header, so took the columns as %s%s; --columns names others",
                 layout->format == LOG_MOVIELENS ? "user,item,rating"
                 : layout->format == LOG_CRITEO  ? "Criteo's"
                                                 : "Avazu's",
                 layout->format == LOG_MOVIELENS && layout->schema.has_times ? ",time" : "");
    }
}

static const log_layout *named_layout(const log_reader *reader)
{
    return reader->named.columns ? &reader->named : NULL;
}

/* Reads `line` from a copy. *is_blank is set instead if no cell has anything in it. */
static status read_line(log_reader *reader, const char *line, example *read, bool *is_blank)
{
    cells row;
    memcpy(reader->spare, line, strlen(line) + 1);
    TRY(cells_split(reader->spare, reader->layout.separator, &row));
    *is_blank = row.filled == 0;
    if (*is_blank) return STATUS_OK;
    TRY(layout_read_row(&reader->layout, &row, reader->graded, read));
    size_t time = reader->layout.time_column;
    if (time != NO_COLUMN && !reader->noted_milliseconds && cell_is_milliseconds(row.at[time])) {
        log_note(reader, "took times such as %s as milliseconds since 1970", row.at[time]);
        reader->noted_milliseconds = true;
    }
    return STATUS_OK;
}

/* The error for a line that gives no layout. For a LINE_ROW, call it right after read_line has
 * failed, since it extends read_line's message. */
static status unknown_line(const log_reader *reader, line_kind kind)
{
    if (kind == LINE_ROW)
        return FAIL(STATUS_INVALID_ARGUMENT, "%s%s", status_message(),
                    named_layout(reader) ? "" : "; --columns names the columns of any other log");
    if (named_layout(reader))
        return FAIL(STATUS_INVALID_ARGUMENT,
                    "expected the %zu columns that --columns names, where - is one to ignore",
                    reader->named.columns);
    return FAIL(STATUS_INVALID_ARGUMENT,
                "expected the header or a row of a MovieLens (4 columns), Avazu (24) or Criteo "
                "(40) log, or a header of names; --columns names the columns of any other log");
}

/* Whether the next line has as many columns as `words`, and no known header comes soon. */
static bool heads_rows(const log_layout *words, line_reader *ahead)
{
    char *line;
    for (int left = MAX_TITLE_LINES; left && lines_next(ahead, &line) == STATUS_OK && line;) {
        log_layout layout;
        line_kind kind;
        if (layout_guess(line, NULL, &layout, &kind) != STATUS_OK) return false;
        if (kind == LINE_HEADER) return false;
        if (kind == LINE_BLANK) continue;
        if (left-- == MAX_TITLE_LINES && !layout_has_width(words, line)) return false;
    }
    return true;
}

/* A line of unknown words is a header or a title. The lines after it tell which. */
static status take_unknown_header(log_reader *reader, const char *line, line_kind *kind)
{
    log_layout words;
    if (named_layout(reader) || !layout_of_words(line, reader->spare, &words)) return STATUS_OK;
    line_reader ahead;
    status result = lines_preview(&reader->lines, &ahead);
    if (result == STATUS_OK && heads_rows(&words, &ahead)) {
        reader->layout = words;
        *kind = LINE_HEADER;
    }
    lines_close(&ahead);
    return result;
}

/* Reads up to the header, or the first row. An unknown line is skipped as a title only if a header
 * follows. If a row follows, the line is refused, since it may be a bad row. */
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
        TRY(layout_guess(line, named_layout(reader), &reader->layout, &kind));
        if (kind == LINE_BLANK) continue;
        if (kind != LINE_HEADER) TRY(take_unknown_header(reader, line, &kind));
        if (kind == LINE_HEADER) {
            for (size_t i = 0; i < title_count; i++) note_skipped(reader, titles[i], "a title");
            return STATUS_OK;
        }
        example unused;
        bool is_blank;
        bool is_row = kind == LINE_ROW && read_line(reader, line, &unused, &is_blank) == STATUS_OK;
        if (is_row && !title_count) reader->first_row = line;
        if (is_row || title_count == MAX_TITLE_LINES) break;
        if (!title_count) failure_capture(&first, unknown_line(reader, kind));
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
    note_layout(reader);
    return STATUS_OK;
}

status log_open(log_reader *reader, const char *const *paths, size_t count, const char *columns,
                bool graded, FILE *notes)
{
    *reader = (log_reader){.paths = paths, .path_count = count, .graded = graded, .notes = notes};
    if (columns) TRY(layout_of_names(columns, &reader->named));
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
    const log_layout *named = named_layout(reader);
    if (layout_guess(line, named, &layout, &kind) != STATUS_OK || kind != LINE_HEADER) return false;
    /* With --columns, a row with a word for its label looks like a header. */
    if (named && layout.header_hash != reader->layout.header_hash) return false;
    if (!schemas_match(&layout.schema, &reader->layout.schema)) return false;
    reader->layout = layout;
    note_skipped(reader, reader->lines.number, "a second header");
    return true;
}

/* Any word is an id, so a header with no label would pass for a row. */
static bool repeats_header_of_ids(const log_reader *reader, const char *line)
{
    const log_layout *layout = &reader->layout;
    return layout->label_column == NO_COLUMN && layout->header_hash &&
           hash_of_string(0, line) == layout->header_hash;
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
        if (repeats_header_of_ids(reader, line)) {
            note_skipped(reader, reader->lines.number, "a second header");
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
