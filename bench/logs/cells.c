#include "bench/logs/cells.h"

#include "kvstore/row/hash.h"

#include <errno.h>
#include <math.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <time.h>

#define DIGITS "0123456789"

/* The length in bytes of the blank at `at`, or 0. A blank is a no-break space, or a space or tab
 * that is not the separator. */
static size_t blank_at(const char *at, const char *separator)
{
    if (*at == ' ' || *at == '\t') return *at != *separator;
    return at[0] == '\xc2' && at[1] == '\xa0' ? 2 : 0;
}

static char *skip_blanks(char *at, const char *separator)
{
    for (size_t width; (width = blank_at(at, separator));) at += width;
    return at;
}

/* Ends the text [start, end) after its last character that is not blank. */
static void trim_end(char *start, const char *end, const char *separator)
{
    char *kept = start;
    for (char *at = start; at < end;) {
        size_t width = blank_at(at, separator);
        at += width ? width : 1;
        if (!width) kept = at;
    }
    *kept = '\0';
}

/* Unquotes the cell at *cursor in place. Sets *end to the end of the cell's text, and moves *cursor
 * to the next separator or the end of the line. */
static status unquote(char **cursor, char **end, const char *separator)
{
    char *from = *cursor + 1, *to = *cursor;
    for (; from[0] != '"' || from[1] == '"'; from += *from == '"' ? 2 : 1) {
        if (!*from) return FAIL(STATUS_INVALID_ARGUMENT, "a quote is not closed on its line");
        *to++ = *from;
    }
    *end = to;
    *to = '\0';
    *cursor = skip_blanks(from + 1, separator);
    if (**cursor && strncmp(*cursor, separator, strlen(separator)) != 0)
        return FAIL(STATUS_INVALID_ARGUMENT, "text follows a closing quote");
    return STATUS_OK;
}

status cells_split(char *line, const char *separator, cells *row)
{
    row->count = row->filled = 0;
    for (bool more = true; more;) {
        if (row->count == MAX_CELLS)
            return FAIL(STATUS_INVALID_ARGUMENT, "more columns than the limit of %d", MAX_CELLS);
        if (*separator == ' ') line += strspn(line, " "); /* columns may be aligned */
        char *cell = line = skip_blanks(line, separator), *end;
        if (*cell == '"') {
            TRY(unquote(&line, &end, separator));
            cell = skip_blanks(cell, separator);
        } else {
            end = strstr(cell, separator);
            line = end = end ? end : cell + strlen(cell);
        }
        more = *line != '\0';
        if (more) line += strlen(separator);
        trim_end(cell, end, separator);
        row->at[row->count++] = cell;
        if (*cell) row->filled = row->count;
    }
    return STATUS_OK;
}

static status expected(const char *what, const char *cell)
{
    if (!*cell) return FAIL(STATUS_INVALID_ARGUMENT, "expected %s, but the cell is empty", what);
    return FAIL(STATUS_INVALID_ARGUMENT, "expected %s, not '%.60s'", what, cell);
}

status cell_number(const char *cell, double *value)
{
    char copy[40], *end;
    size_t length = strlen(cell);
    if (!length || length >= sizeof copy || strspn(cell, DIGITS "+-.,eE") != length)
        return expected("a number", cell);
    memcpy(copy, cell, length + 1);
    char *comma = strchr(copy, ',');
    if (comma) *comma = '.';
    *value = strtod(copy, &end);
    return *end || !isfinite(*value) ? expected("a number", cell) : STATUS_OK;
}

status cell_click(const char *cell, double *value)
{
    *value = strcasecmp(cell, "true") == 0;
    if (*value == 1 || strcasecmp(cell, "false") == 0) return STATUS_OK;
    bool is_click = cell_number(cell, value) == STATUS_OK && (*value == 0 || *value == 1);
    return is_click ? STATUS_OK : expected("0 or 1", cell);
}

/* 1,234 and 1.234 are each a thousand times more in some countries than in others. */
static bool may_group_thousands(const char *cell)
{
    cell += *cell == '-';
    size_t whole = strspn(cell, DIGITS);
    if (whole < 1 || whole > 3 || (cell[whole] != '.' && cell[whole] != ',')) return false;
    return strspn(cell + whole + 1, DIGITS) == 3 && !strpbrk(cell, "eE");
}

/* 1.36E+09 has lost its last digits, and 2.600E+02 has not. */
static bool is_rounded(const char *cell)
{
    const char *exponent = strpbrk(cell, "eE"), *point = strpbrk(cell, ".,");
    long decimals = point ? (long)strspn(point + 1, DIGITS) : 0;
    return exponent && strtol(exponent + 1, NULL, 10) > decimals;
}

static status plain_number(const char *cell, double *value)
{
    if (may_group_thousands(cell))
        return expected("a number that cannot be read as having a thousands separator", cell);
    return cell_number(cell, value);
}

/* False for a day such as February 30. */
static bool seconds_of_date(struct tm date, double *seconds)
{
    int day = date.tm_mday;
    long offset = date.tm_gmtoff;
    *seconds = (double)(timegm(&date) - offset);
    return date.tm_mday == day;
}

static bool parse_iso_date(const char *cell, double *seconds)
{
    struct tm date = {0};
    const char *rest = strspn(cell, DIGITS) == 4 ? strptime(cell, "%Y-%m-%d", &date) : NULL;
    if (rest && (*rest == 'T' || *rest == ' ')) rest = strptime(rest + 1, "%H:%M", &date);
    if (rest && *rest == ':') rest = strptime(rest, ":%S", &date);
    if (rest && *rest == '.') rest += 1 + strspn(rest + 1, DIGITS);
    if (rest && *rest) rest = strptime(rest, "%z", &date);
    return rest && !*rest && seconds_of_date(date, seconds);
}

/* A time this large is in milliseconds: as seconds, it would be past the year 5000. */
static const double FIRST_MILLISECONDS = 1e11;

bool cell_is_milliseconds(const char *cell)
{
    return strtod(cell, NULL) >= FIRST_MILLISECONDS;
}

status cell_time(const char *cell, double *seconds)
{
    if (parse_iso_date(cell, seconds)) return STATUS_OK;
    /* A spreadsheet that shows 1.36E+09 has lost the order of the rows. */
    if (is_rounded(cell) || plain_number(cell, seconds) != STATUS_OK || *seconds < 0 ||
        *seconds >= 1e13)
        return expected("seconds since 1970 or a date as YYYY-MM-DD HH:MM:SS", cell);
    if (*seconds >= FIRST_MILLISECONDS) *seconds /= 1000;
    return STATUS_OK;
}

/* Whole numbers often come back from a data frame as 12.0. */
static bool ends_a_whole_number(const char *rest)
{
    return !*rest || strcmp(rest, ".0") == 0 || strcmp(rest, ",0") == 0;
}

status cell_hour(const char *cell, double *seconds)
{
    struct tm date = {0};
    const char *rest = strspn(cell, DIGITS) == 8 ? strptime(cell, "%y%m%d%H", &date) : NULL;
    bool valid = rest && ends_a_whole_number(rest) ? seconds_of_date(date, seconds)
                                                   : parse_iso_date(cell, seconds);
    return valid ? STATUS_OK : expected("an hour as YYMMDDHH", cell);
}

static status id_with_exponent(const char *cell, uint64_t *id)
{
    double value;
    if (is_rounded(cell) || cell_number(cell, &value) != STATUS_OK || value != floor(value) ||
        fabs(value) >= 0x1p53)
        return expected("an id that a spreadsheet has not rounded", cell);
    *id = (uint64_t)(int64_t)value;
    return STATUS_OK;
}

/* An id is no fraction, so 1,234 and 1.234 and 1 234 can only be 1234. */
static bool parse_grouped_id(const char *cell, uint64_t *id)
{
    size_t first = strspn(cell, DIGITS);
    if (first < 1 || first > 3 || *cell == '0' || !cell[first]) return false;
    const char *mark = cell + first;
    size_t width = strchr(",.", *mark) ? 1 : blank_at(mark, ",");
    *id = strtoull(cell, NULL, 10);
    for (const char *at = mark; *at; at += width + 3) {
        if (!width || strncmp(at, mark, width) != 0 || strspn(at + width, DIGITS) != 3)
            return false;
        if (*id >= UINT64_MAX / 1000) return false;
        *id = *id * 1000 + strtoull(at + width, NULL, 10);
    }
    return true;
}

status cell_id(const char *cell, uint64_t *id)
{
    const char *digits = cell + (*cell == '-');
    size_t whole = strspn(digits, DIGITS);
    const char *rest = digits + whole;
    if (whole && (strstr(rest, "E+") || strstr(rest, "e+")) &&
        strspn(rest, DIGITS ".,eE+") == strlen(rest))
        return id_with_exponent(cell, id);
    if (parse_grouped_id(cell, id)) return STATUS_OK;
    bool is_whole = whole && ends_a_whole_number(rest);
    errno = 0;
    if (is_whole) *id = *cell == '-' ? (uint64_t)strtoll(cell, NULL, 10) : strtoull(cell, NULL, 10);
    if (!is_whole || errno) *id = hash_of_string(0, cell);
    return STATUS_OK;
}

status cell_count_id(const char *cell, uint64_t *id)
{
    if (!*cell) return cell_id(cell, id);
    double count;
    TRY(plain_number(cell, &count));
    if (count != floor(count) || fabs(count) > 1e18) return expected("a whole number", cell);
    *id = (uint64_t)(int64_t)(count > 2 ? 2 + log(count) * log(count) : count);
    return STATUS_OK;
}
