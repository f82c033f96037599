#include "bench/logs/layout.h"

#include "kvstore/base/alloc.h"
#include "kvstore/base/arith.h"

#include <ctype.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { CRITEO_COUNTS = 13, CRITEO_FIELDS = 39, AVAZU_FIELDS = 22 };

/* A header's names, in lower case and with letters and digits only. */
typedef struct header {
    char names[MAX_CELLS][MAX_FIELD_NAME];
    size_t count;
} header;

static void header_of(const cells *row, header *columns)
{
    columns->count = row->filled;
    for (size_t column = 0; column < row->filled; column++) {
        size_t length = 0;
        for (const unsigned char *at = (unsigned char *)row->at[column]; *at; at++)
            if (isalnum(*at) && length + 1 < MAX_FIELD_NAME)
                columns->names[column][length++] = (char)tolower(*at);
        columns->names[column][length] = '\0';
    }
}

/* `spellings` is "|first|second|". */
static bool is_one_of(const char *spellings, const char *name)
{
    char between_bars[MAX_FIELD_NAME + 2];
    (void)snprintf(between_bars, sizeof between_bars, "|%s|", name);
    return strstr(spellings, between_bars) != NULL;
}

static size_t find_column(const header *columns, const char *spellings, size_t from)
{
    for (size_t column = from; column < columns->count; column++)
        if (is_one_of(spellings, columns->names[column])) return column;
    return NO_COLUMN;
}

static status find_only_column(const header *columns, const char *spellings, size_t *column)
{
    *column = find_column(columns, spellings, 0);
    size_t other = find_column(columns, spellings, *column + 1);
    if (other == NO_COLUMN) return STATUS_OK;
    return FAIL(STATUS_INVALID_ARGUMENT, "columns %zu (%s) and %zu (%s) mean the same; rename one",
                *column + 1, columns->names[*column], other + 1, columns->names[other]);
}

static void add_field(log_layout *layout, const char *name, size_t column, field_kind kind)
{
    size_t field = layout->schema.field_count++;
    (void)snprintf(layout->schema.names[field], MAX_FIELD_NAME, "%s", name);
    layout->field_columns[field] = column;
    layout->field_kinds[field] = kind;
}

#define USERS "|userid|user|uid|"
#define ITEMS "|movieid|movie|itemid|item|iid|"
#define RATINGS "|rating|"
#define TIMES "|timestamp|time|ts|date|datetime|ratingtimestamp|"
#define CLICKS "|label|click|clicked|target|"

static status map_movielens(const header *columns, log_layout *layout)
{
    size_t user, item;
    TRY(find_only_column(columns, USERS, &user));
    TRY(find_only_column(columns, ITEMS, &item));
    TRY(find_only_column(columns, RATINGS, &layout->label_column));
    TRY(find_only_column(columns, TIMES, &layout->time_column));
    if (item == NO_COLUMN || layout->label_column == NO_COLUMN)
        return FAIL(STATUS_INVALID_ARGUMENT, "the header has no %s column",
                    item == NO_COLUMN ? "movieId" : "rating");
    add_field(layout, "user", user, FIELD_REQUIRED_ID);
    add_field(layout, "item", item, FIELD_REQUIRED_ID);
    return STATUS_OK;
}

/* Takes I1 and C1, and the names from 0 that TorchRec gives: int_0 and cat_0. */
static status map_criteo(const header *columns, log_layout *layout)
{
    TRY(find_only_column(columns, CLICKS, &layout->label_column));
    size_t first = find_column(columns, "|i0|int0|", 0) == NO_COLUMN;
    for (size_t field = 0; field < CRITEO_FIELDS; field++) {
        bool is_count = field < CRITEO_COUNTS;
        size_t index = is_count ? field : field - CRITEO_COUNTS, number = index + first, column;
        char name[24], spellings[128];
        (void)snprintf(name, sizeof name, "%c%zu", is_count ? 'i' : 'c', index + 1);
        (void)snprintf(spellings, sizeof spellings, "|%c%zu|%s%zu|%sfeature%zu|", name[0], number,
                       is_count ? "int" : "cat", number, is_count ? "integer" : "categorical",
                       number);
        TRY(find_only_column(columns, spellings, &column));
        if (column == NO_COLUMN)
            return FAIL(STATUS_INVALID_ARGUMENT, "the header has no %c%zu column", toupper(name[0]),
                        number);
        add_field(layout, name, column, is_count ? FIELD_COUNT : FIELD_ID);
    }
    return STATUS_OK;
}

static int compare_names(const void *left, const void *right)
{
    return strcmp(*(const char *const *)left, *(const char *const *)right);
}

/* Leaves only the published columns, if they are all there. */
static void ignore_added_columns(const char **names, size_t *count)
{
    static const char published[] =
        "|hour|c1|bannerpos|siteid|sitedomain|sitecategory|appid|appdomain|appcategory|deviceid|"
        "deviceip|devicemodel|devicetype|deviceconntype|c14|c15|c16|c17|c18|c19|c20|c21|";
    size_t kept = 0;
    for (size_t i = 0; i < *count; i++) kept += is_one_of(published, names[i]);
    if (kept < AVAZU_FIELDS) return;
    kept = 0;
    for (size_t i = 0; i < *count; i++)
        if (is_one_of(published, names[i])) names[kept++] = names[i];
    *count = kept;
}

/* The fields are the named columns, but for the click and the impression's own id. */
static status map_avazu(const header *columns, log_layout *layout)
{
    TRY(find_only_column(columns, CLICKS, &layout->label_column));
    TRY(find_only_column(columns, "|hour|", &layout->time_column));
    const char *names[MAX_CELLS];
    size_t count = 0;
    for (size_t column = 0; column < columns->count; column++) {
        const char *name = columns->names[column];
        if (column != layout->label_column && *name && strcmp(name, "id") != 0)
            names[count++] = name;
    }
    ignore_added_columns(names, &count);
    if (count > MAX_FIELDS)
        return FAIL(STATUS_INVALID_ARGUMENT, "more fields than the limit of %d", MAX_FIELDS);
    qsort(names, count, sizeof *names, compare_names);
    for (size_t field = 0; field < count; field++) {
        char spelling[MAX_FIELD_NAME + 2];
        (void)snprintf(spelling, sizeof spelling, "|%s|", names[field]);
        size_t column;
        TRY(find_only_column(columns, spelling, &column));
        add_field(layout, names[field], column,
                  column == layout->time_column ? FIELD_HOUR : FIELD_ID);
    }
    return STATUS_OK;
}

static bool has_column(const header *columns, const char *spellings)
{
    return find_column(columns, spellings, 0) != NO_COLUMN;
}

static status map_header(const cells *row, log_layout *layout, bool *is_header)
{
    static const struct {
        const char *name;
        status (*map)(const header *columns, log_layout *layout);
    } formats[] = {[LOG_MOVIELENS] = {"movielens", map_movielens},
                   [LOG_CRITEO] = {"criteo", map_criteo},
                   [LOG_AVAZU] = {"avazu", map_avazu}};
    header columns;
    header_of(row, &columns);
    bool has_clicks = has_column(&columns, CLICKS);
    *layout = (log_layout){.columns = row->filled, .time_column = NO_COLUMN};
    *is_header = true;
    if (has_clicks && has_column(&columns, "|hour|"))
        layout->format = LOG_AVAZU;
    else if (has_clicks && has_column(&columns, "|i1|int1|integerfeature1|"))
        layout->format = LOG_CRITEO;
    else if (has_column(&columns, USERS) &&
             (has_column(&columns, ITEMS) || has_column(&columns, RATINGS)))
        layout->format = LOG_MOVIELENS;
    else
        *is_header = false;
    if (*is_header) TRY(formats[layout->format].map(&columns, layout));
    layout->schema.format_name = formats[layout->format].name;
    layout->schema.has_times = layout->time_column != NO_COLUMN;
    return STATUS_OK;
}

/* A file without a header is read as if it had the published one with as many columns. */
static status map_row(const cells *row, log_layout *layout, bool *is_row)
{
    static const char *const published[] = {
        "label,I1,I2,I3,I4,I5,I6,I7,I8,I9,I10,I11,I12,I13,C1,C2,C3,C4,C5,C6,C7,C8,C9,C10,C11,C12,"
        "C13,C14,C15,C16,C17,C18,C19,C20,C21,C22,C23,C24,C25,C26",
        "id,click,hour,C1,banner_pos,site_id,site_domain,site_category,app_id,app_domain,"
        "app_category,device_id,device_ip,device_model,device_type,device_conn_type,C14,C15,C16,"
        "C17,C18,C19,C20,C21",
        "userId,movieId,rating,timestamp", "userId,movieId,rating"};
    *is_row = false;
    for (size_t i = 0; i < COUNT_OF(published) && !*is_row; i++) {
        char line[256];
        (void)snprintf(line, sizeof line, "%s", published[i]);
        cells names;
        TRY(cells_split(line, ",", &names));
        /* A spreadsheet may add an empty column, and Criteo's last ones may be empty anyway. */
        bool fits = row->count == names.count || row->filled == names.count ||
                    (row->count == names.count + 1 && row->filled < names.count);
        if (fits) TRY(map_header(&names, layout, is_row));
    }
    return STATUS_OK;
}

static status guess_with(char *line, const char *separator, log_layout *layout, line_kind *kind)
{
    cells row;
    *kind = LINE_UNKNOWN;
    if (cells_split(line, separator, &row) != STATUS_OK) return STATUS_OK;
    bool is_header = false, is_row = false;
    if (row.filled) TRY(map_header(&row, layout, &is_header));
    if (row.filled && !is_header) TRY(map_row(&row, layout, &is_row));
    if (!row.filled) *kind = LINE_BLANK;
    if (is_header || is_row) *kind = is_header ? LINE_HEADER : LINE_ROW;
    layout->separator = separator;
    return STATUS_OK;
}

status layout_guess(const char *line, log_layout *layout, line_kind *kind)
{
    /* The comma is last, since a line with other separators may have decimal commas. */
    static const char *const separators[] = {"\t", "::", ";", "|", ","};
    *kind = LINE_UNKNOWN;
    for (size_t i = 0; i < COUNT_OF(separators) && *kind == LINE_UNKNOWN; i++) {
        char *copy;
        TRY(alloc_string(&copy, line));
        status result = guess_with(copy, separators[i], layout, kind);
        free(copy);
        TRY(result);
    }
    return STATUS_OK;
}

static status in_column(status result, size_t column, const char *name)
{
    if (result == STATUS_OK) return STATUS_OK;
    return FAIL(result, "column %zu (%s): %s", column + 1, name, status_message());
}

static status read_field(field_kind kind, const char *cell, double time, uint64_t *id)
{
    if (kind == FIELD_COUNT) return cell_count_id(cell, id);
    if (kind == FIELD_REQUIRED_ID && !*cell)
        return FAIL(STATUS_INVALID_ARGUMENT, "expected an id, but the cell is empty");
    if (kind != FIELD_HOUR) return cell_id(cell, id);
    *id = (uint64_t)(int64_t)floor(time / 3600) % 24;
    return STATUS_OK;
}

status layout_read_row(const log_layout *layout, const cells *row, example *read)
{
    if (row->count < layout->columns || row->filled > layout->columns) {
        bool commas = row->filled > layout->columns && strcmp(layout->separator, ",") == 0;
        return FAIL(STATUS_INVALID_ARGUMENT, "expected %zu columns, not %zu%s", layout->columns,
                    row->count, commas ? "; a value with a comma in it needs quotes" : "");
    }
    bool is_rating = layout->format == LOG_MOVIELENS;
    size_t column = layout->label_column;
    TRY(in_column((is_rating ? cell_number : cell_click)(row->at[column], &read->label), column,
                  is_rating ? "rating" : "click"));
    column = layout->time_column;
    read->time = 0;
    if (column != NO_COLUMN)
        TRY(in_column((is_rating ? cell_time : cell_hour)(row->at[column], &read->time), column,
                      is_rating ? "timestamp" : "hour"));
    for (size_t field = 0; field < layout->schema.field_count; field++) {
        column = layout->field_columns[field];
        TRY(in_column(
            read_field(layout->field_kinds[field], row->at[column], read->time, &read->ids[field]),
            column, layout->schema.names[field]));
    }
    return STATUS_OK;
}

bool schemas_match(const log_schema *a, const log_schema *b)
{
    return a->has_times == b->has_times && memcmp(a->names, b->names, sizeof a->names) == 0;
}
