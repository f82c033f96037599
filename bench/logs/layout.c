#include "bench/logs/layout.h"

#include "kvstore/base/alloc.h"
#include "kvstore/base/arith.h"
#include "kvstore/row/hash.h"

#include <ctype.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { CRITEO_COUNTS = 13, CRITEO_FIELDS = 39, AVAZU_FIELDS = 22 };

/* A header's names, as plain_name gives them. */
typedef struct header {
    char names[MAX_CELLS][MAX_FIELD_NAME];
    bool is_measure[MAX_CELLS]; /* its type says that it holds no single id */
    size_t count;
} header;

/* In lower case, with letters and digits only, and without a type such as RecBole's `:token`. */
static void plain_name(const char *cell, char name[MAX_FIELD_NAME])
{
    size_t length = 0;
    for (const unsigned char *at = (const unsigned char *)cell; *at; at++) {
        if (strncasecmp((const char *)at, ":token", 6) == 0) break;
        if (strncasecmp((const char *)at, ":float", 6) == 0) break;
        if ((isalnum(*at) || *at > 127) && length + 1 < MAX_FIELD_NAME)
            name[length++] = (char)tolower(*at);
    }
    name[length] = '\0';
}

static void header_of(const cells *row, header *columns)
{
    columns->count = row->filled;
    for (size_t column = 0; column < row->filled; column++) {
        const char *cell = row->at[column];
        plain_name(cell, columns->names[column]);
        columns->is_measure[column] = strcasestr(cell, ":float") || strcasestr(cell, ":token_seq");
    }
}

static bool is_same_name(const char *one, const char *other)
{
    char names[2][MAX_FIELD_NAME];
    plain_name(one, names[0]);
    plain_name(other, names[1]);
    return strcmp(names[0], names[1]) == 0;
}

size_t schema_find(const log_schema *schema, const char *name)
{
    for (size_t field = 0; field < schema->field_count; field++)
        if (is_same_name(schema->names[field], name)) return field;
    return MAX_FIELDS;
}

/* `spellings` is "|first|second|". */
static bool is_one_of(const char *spellings, const char *name)
{
    if (!*name) return false;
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
#define CLICKS "|label|click|clicked|clk|isclick|isclicked|target|"

size_t schema_find_role(const log_schema *schema, field_role role)
{
    for (size_t field = 0; field < schema->field_count; field++) {
        char name[MAX_FIELD_NAME];
        plain_name(schema->names[field], name);
        if (is_one_of(role == ROLE_USER ? USERS : ITEMS, name)) return field;
    }
    return MAX_FIELDS;
}

static bool has_column(const header *columns, const char *spellings)
{
    return find_column(columns, spellings, 0) != NO_COLUMN;
}

static status map_movielens(const header *columns, log_layout *layout)
{
    size_t user, item;
    TRY(find_only_column(columns, USERS, &user));
    TRY(find_only_column(columns, ITEMS, &item));
    TRY(find_only_column(columns, RATINGS, &layout->label_column));
    TRY(find_only_column(columns, TIMES, &layout->time_column));
    layout->has_ratings = true;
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

/* If `names` has all of Avazu's published columns, removes the other names. */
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

static status check_field_count(size_t count)
{
    if (!count) return FAIL(STATUS_INVALID_ARGUMENT, "no column holds ids");
    if (count <= MAX_FIELDS) return STATUS_OK;
    return FAIL(STATUS_INVALID_ARGUMENT, "more fields than the limit of %d", MAX_FIELDS);
}

/* The fields are the named columns, but for the label, the time and the impression's own id.
 * Avazu's hour is both the time and a field. */
static status map_categories(const header *columns, log_layout *layout)
{
    bool is_avazu = layout->format == LOG_AVAZU;
    layout->has_ratings = !has_column(columns, CLICKS) && has_column(columns, RATINGS);
    TRY(find_only_column(columns, layout->has_ratings ? RATINGS : CLICKS, &layout->label_column));
    TRY(find_only_column(columns, is_avazu ? "|hour|" : TIMES, &layout->time_column));
    const char *names[MAX_CELLS];
    size_t count = 0;
    for (size_t column = 0; column < columns->count; column++) {
        const char *name = columns->names[column];
        bool is_field = column == layout->time_column
                            ? is_avazu
                            : column != layout->label_column && !columns->is_measure[column];
        if (is_field && *name && strcmp(name, "id") != 0) names[count++] = name;
    }
    ignore_added_columns(names, &count);
    TRY(check_field_count(count));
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

static status map_header(const cells *row, log_format format, log_layout *layout)
{
    static const struct {
        const char *name;
        status (*map)(const header *columns, log_layout *layout);
    } formats[] = {[LOG_MOVIELENS] = {"movielens", map_movielens},
                   [LOG_CRITEO] = {"criteo", map_criteo},
                   [LOG_AVAZU] = {"avazu", map_categories},
                   [LOG_CATEGORIES] = {"categories", map_categories}};
    header columns;
    header_of(row, &columns);
    *layout = (log_layout){.format = format, .columns = row->filled, .time_column = NO_COLUMN};
    TRY(formats[format].map(&columns, layout));
    layout->schema.format_name = formats[format].name;
    layout->schema.has_times = layout->time_column != NO_COLUMN;
    return STATUS_OK;
}

/* A header is known by some of its names. Spaces also separate the words of a title. */
static status map_known_header(const cells *row, const char *separator, log_layout *layout,
                               bool *is_header)
{
    header columns;
    header_of(row, &columns);
    bool has_clicks = has_column(&columns, CLICKS), has_rating = has_column(&columns, RATINGS);
    bool has_pairs = has_column(&columns, USERS) && has_column(&columns, ITEMS);
    *is_header = true;
    if (has_clicks && has_column(&columns, "|hour|")) return map_header(row, LOG_AVAZU, layout);
    if (has_clicks && has_column(&columns, "|i1|int1|integerfeature1|"))
        return map_header(row, LOG_CRITEO, layout);
    if (has_pairs && has_rating) return map_header(row, LOG_MOVIELENS, layout);
    *is_header = (has_clicks || has_rating || has_pairs) && row->filled > 1 && *separator != ' ';
    return *is_header ? map_header(row, LOG_CATEGORIES, layout) : STATUS_OK;
}

/* A spreadsheet may add an empty column, and a row's last ones may be empty anyway. */
static bool has_width(const cells *row, size_t columns)
{
    return row->count == columns || row->filled == columns ||
           (row->count == columns + 1 && row->filled < columns);
}

/* A file without a header gets the published header that has the same number of columns. */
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
        if (has_width(row, names.count)) TRY(map_known_header(&names, ",", layout, is_row));
    }
    return STATUS_OK;
}

static status map_names(const cells *row, log_layout *layout)
{
    header columns;
    header_of(row, &columns);
    *layout = (log_layout){
        .format = LOG_COLUMNS, .schema.format_name = "columns", .columns = row->filled};
    TRY(find_only_column(&columns, CLICKS RATINGS, &layout->label_column));
    TRY(find_only_column(&columns, TIMES, &layout->time_column));
    layout->has_ratings = has_column(&columns, RATINGS);
    layout->schema.has_times = layout->time_column != NO_COLUMN;
    for (size_t column = 0; column < row->filled; column++) {
        const char *name = row->at[column];
        if (column == layout->label_column || column == layout->time_column) continue;
        if (!*columns.names[column]) continue;
        if (schema_find(&layout->schema, name) != MAX_FIELDS)
            return FAIL(STATUS_INVALID_ARGUMENT, "%s is named twice", name);
        TRY(check_field_count(layout->schema.field_count + 1));
        add_field(layout, name, column, FIELD_ID);
    }
    return check_field_count(layout->schema.field_count);
}

status layout_of_names(const char *names, log_layout *layout)
{
    char *copy;
    cells row;
    TRY(alloc_string(&copy, names));
    status result = cells_split(copy, ",", &row);
    if (result == STATUS_OK) result = map_names(&row, layout);
    free(copy);
    return result == STATUS_OK ? result : FAIL(result, "--columns: %s", status_message());
}

static bool is_word(const cells *row, size_t column)
{
    double unused;
    const char *cell = column < row->filled ? row->at[column] : "";
    bool has_letter = isalpha((unsigned char)*cell) || (unsigned char)*cell > 127;
    return has_letter && cell_click(cell, &unused) != STATUS_OK;
}

/* A header has words where a row has its label and its time. In a log with neither, it has one of
 * the names that were given. */
static bool is_header_of(const log_layout *named, const cells *row)
{
    size_t label = named->label_column, time = named->time_column;
    if (label != NO_COLUMN || time != NO_COLUMN)
        return (label == NO_COLUMN || is_word(row, label)) &&
               (time == NO_COLUMN || is_word(row, time));
    for (size_t column = 0; column < row->filled; column++)
        if (schema_find(&named->schema, row->at[column]) != MAX_FIELDS) return true;
    return false;
}

static status guess_with(char *line, const char *separator, const log_layout *named,
                         log_layout *layout, line_kind *kind)
{
    cells row;
    *kind = LINE_UNKNOWN;
    if (cells_split(line, separator, &row) != STATUS_OK) return STATUS_OK;
    bool is_header = false, is_row = false;
    if (!row.filled) {
        *kind = LINE_BLANK;
    } else if (named) {
        *layout = *named;
        is_row = has_width(&row, named->columns);
        is_header = row.filled == named->columns && is_header_of(named, &row);
    } else {
        TRY(map_known_header(&row, separator, layout, &is_header));
        if (!is_header) TRY(map_row(&row, layout, &is_row));
    }
    if (is_header || is_row) *kind = is_header ? LINE_HEADER : LINE_ROW;
    layout->separator = separator;
    return STATUS_OK;
}

/* A line with other separators may have decimal commas, and any line may have spaces. */
static const char *const separators[] = {"\t", "::", ";", "|", ",", " "};

status layout_guess(const char *line, const log_layout *named, log_layout *layout, line_kind *kind)
{
    *kind = LINE_UNKNOWN;
    for (size_t i = 0; i < COUNT_OF(separators) && *kind == LINE_UNKNOWN; i++) {
        char *copy;
        TRY(alloc_string(&copy, line));
        status result = guess_with(copy, separators[i], named, layout, kind);
        free(copy);
        TRY(result);
    }
    layout->header_hash = *kind == LINE_HEADER ? hash_of_string(0, line) : 0;
    return STATUS_OK;
}

static bool has_number(const cells *row)
{
    double unused;
    for (size_t column = 0; column < row->filled; column++)
        if (cell_number(row->at[column], &unused) == STATUS_OK) return true;
    return false;
}

bool layout_of_words(const char *line, char *spare, log_layout *layout)
{
    for (const char *const *separator = separators; **separator != ' '; separator++) {
        cells row;
        memcpy(spare, line, strlen(line) + 1);
        if (cells_split(spare, *separator, &row) != STATUS_OK || row.filled < 2) continue;
        if (has_number(&row) || map_header(&row, LOG_CATEGORIES, layout) != STATUS_OK) break;
        layout->separator = *separator;
        layout->header_hash = hash_of_string(0, line);
        return true;
    }
    return false;
}

bool layout_has_width(const log_layout *layout, char *line)
{
    cells row;
    return cells_split(line, layout->separator, &row) == STATUS_OK &&
           has_width(&row, layout->columns);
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

static status read_label(const log_layout *layout, const char *cell, bool graded, double *value)
{
    if (layout->has_ratings) return cell_number(cell, value);
    status result = cell_click(cell, value);
    if (result == STATUS_OK || !layout_may_be_graded(layout)) return result;
    if (graded) return cell_number(cell, value);
    return FAIL(result, "%s; for ratings, say with --liked which count as a click",
                status_message());
}

status layout_read_row(const log_layout *layout, const cells *row, bool graded, example *read)
{
    if (row->count < layout->columns || row->filled > layout->columns) {
        bool commas = row->filled > layout->columns && strcmp(layout->separator, ",") == 0;
        return FAIL(STATUS_INVALID_ARGUMENT, "expected %zu columns, not %zu%s", layout->columns,
                    row->count, commas ? "; a value with a comma in it needs quotes" : "");
    }
    bool is_hour = layout->format == LOG_AVAZU;
    size_t column = layout->label_column;
    read->label = 1, read->time = 0;
    if (column != NO_COLUMN)
        TRY(in_column(read_label(layout, row->at[column], graded, &read->label), column,
                      layout->has_ratings ? "rating" : "click"));
    column = layout->time_column;
    if (column != NO_COLUMN)
        TRY(in_column((is_hour ? cell_hour : cell_time)(row->at[column], &read->time), column,
                      is_hour ? "hour" : "timestamp"));
    for (size_t field = 0; field < layout->schema.field_count; field++) {
        column = layout->field_columns[field];
        TRY(in_column(
            read_field(layout->field_kinds[field], row->at[column], read->time, &read->ids[field]),
            column, layout->schema.names[field]));
    }
    return STATUS_OK;
}

void schema_list(const log_schema *schema, char *names, size_t size)
{
    for (size_t field = 0, used = 0; field < schema->field_count && used < size; field++)
        used +=
            snprintf(names + used, size - used, "%s%s", field ? ", " : "", schema->names[field]);
}

bool schemas_match(const log_schema *a, const log_schema *b)
{
    return a->has_times == b->has_times && memcmp(a->names, b->names, sizeof a->names) == 0;
}
