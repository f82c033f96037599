#include "tbe/config/units.h"

#include "tbe/config/words.h"

#include <stdio.h>
#include <stdlib.h>

enum { MAX_DIGITS = 40, MAX_EXPONENT = 9999, DOUBLE_DIGITS = 17 };

/* digits * 10^exponent. The C library only ever sees it without a decimal point, which is the one
 * thing that the locale changes. */
typedef struct decimal {
    bool negative;
    char digits[MAX_DIGITS + 1]; /* no leading or trailing zeros, so empty for 0 */
    int count;
    int exponent;
} decimal;

typedef struct unit {
    double factor;
    const char *names[6]; /* the first is printed */
} unit;

/* Largest first. "G" and "m" are left out, since either could mean two things. */
static const unit size_units[] = {
    {0x1p40, {"TiB", "Ti"}}, {1e12, {"TB"}}, {0x1p30, {"GiB", "Gi"}}, {1e9, {"GB"}},
    {0x1p20, {"MiB", "Mi"}}, {1e6, {"MB"}},  {0x1p10, {"KiB", "Ki"}}, {1e3, {"kB"}},
    {1, {"B", "bytes"}},     {0, {NULL}}};
static const unit time_units[] = {{86400, {"d", "day", "days"}},
                                  {3600, {"h", "hr", "hour", "hours"}},
                                  {60, {"min", "mins", "minute", "minutes"}},
                                  {1, {"s", "sec", "secs", "second", "seconds"}},
                                  {0, {NULL}}};

static bool is_digit(char letter)
{
    return letter >= '0' && letter <= '9';
}

static const char *skip_spaces(const char *at)
{
    while (*at == ' ') at++;
    return at;
}

static const char *scan_exponent(const char *at, decimal *number)
{
    if (*at != 'e' && *at != 'E') return at;
    const char *digit = at + 1 + (at[1] == '-' || at[1] == '+');
    if (!is_digit(*digit)) return at;
    int exponent = 0;
    for (; is_digit(*digit); digit++) exponent = MIN(exponent * 10 + (*digit - '0'), MAX_EXPONENT);
    number->exponent += at[1] == '-' ? -exponent : exponent;
    return digit;
}

/* Returns what follows the number and any spaces, or NULL. */
static const char *scan_decimal(const char *at, decimal *number)
{
    at = skip_spaces(at);
    *number = (decimal){.negative = *at == '-'};
    at += *at == '-' || *at == '+';
    bool any_digit = false, past_point = false;
    for (;; at++) {
        if (*at == '.' && !past_point) {
            past_point = true;
        } else if (is_digit(*at)) {
            if (number->count == MAX_DIGITS) return NULL;
            if (number->count || *at != '0') number->digits[number->count++] = *at;
            number->exponent -= past_point;
            any_digit = true;
        } else if (*at != '_' || !any_digit || !is_digit(at[1])) {
            break;
        }
    }
    for (; number->count && number->digits[number->count - 1] == '0'; number->exponent++)
        number->digits[--number->count] = '\0';
    return any_digit ? skip_spaces(scan_exponent(at, number)) : NULL;
}

/* Applies a suffix of k, M, G or B to `number`, unless that letter starts a word. */
static const char *scan_multiplier(const char *at, decimal *number)
{
    static const char letters[] = "kKmMgGbB";
    static const int exponents[] = {3, 6, 9, 9};
    const char *letter = *at ? strchr(letters, *at) : NULL;
    if (!letter || (at[1] && at[1] != ' ')) return at;
    number->exponent += exponents[(letter - letters) / 2];
    return skip_spaces(at + 1);
}

/* The nearest double to number * 10^shift. */
static double decimal_value(const decimal *number, int shift)
{
    if (!number->count) return 0;
    char plain[MAX_DIGITS + 16];
    (void)snprintf(plain, sizeof plain, "%s%se%d", number->negative ? "-" : "", number->digits,
                   number->exponent + shift);
    return strtod(plain, NULL);
}

static bool scan_whole_string(const char *string, decimal *number)
{
    const char *rest = scan_decimal(string, number);
    return rest && !*scan_multiplier(rest, number);
}

bool parse_number(const char *string, double *number)
{
    decimal scanned;
    if (!scan_whole_string(string, &scanned)) return false;
    *number = decimal_value(&scanned, 0);
    return isfinite(*number);
}

/* YAML's 0x10, 0o17 and 0b101. */
static bool parse_in_other_base(const char *string, uint64_t *count)
{
    static const char digits[] = "0123456789abcdef";
    if (string[0] != '0' || !string[1] || !strchr("xob", string[1]) || !string[2]) return false;
    size_t base = string[1] == 'x' ? 16 : string[1] == 'o' ? 8 : 2;
    *count = 0;
    for (const char *at = string + 2; *at; at++) {
        if (*at == '_' && at > string + 2 && at[1]) continue;
        const char *digit = memchr(digits, *at >= 'A' ? *at | ('a' - 'A') : *at, base);
        if (!digit || __builtin_mul_overflow(*count, base, count) ||
            __builtin_add_overflow(*count, digit - digits, count))
            return false;
    }
    return true;
}

bool parse_count(const char *string, uint64_t *count)
{
    decimal scanned;
    if (parse_in_other_base(string, count)) return true;
    if (!scan_whole_string(string, &scanned)) return false;
    *count = 0;
    if (!scanned.count) return true;
    if (scanned.negative || scanned.exponent < 0) return false;
    for (int i = 0; i < scanned.count + scanned.exponent; i++) {
        int digit = i < scanned.count ? scanned.digits[i] - '0' : 0;
        if (__builtin_mul_overflow(*count, 10, count) ||
            __builtin_add_overflow(*count, digit, count))
            return false;
    }
    return true;
}

/* 0 if there is no such unit. */
static double unit_factor(const unit *units, const char *name)
{
    while (units->factor && word_index(name, units->names) < 0) units++;
    return units->factor;
}

bool parse_size(const char *string, amount *size)
{
    decimal scanned;
    const char *name = scan_decimal(string, &scanned);
    if (!name || scanned.negative) return false;
    if (strcmp(name, "%") == 0) {
        *size = (amount){decimal_value(&scanned, -2), true};
        return true;
    }
    double factor = unit_factor(size_units, name);
    *size = (amount){round(decimal_value(&scanned, 0) * factor), false};
    return factor && isfinite(size->value);
}

bool parse_duration(const char *string, duration *span)
{
    decimal scanned;
    const char *name = scan_decimal(string, &scanned);
    if (!name) return false;
    double factor = unit_factor(time_units, name);
    if (factor) {
        *span = (duration){decimal_value(&scanned, 0) * factor, UNIT_SECONDS};
    } else if (word_equals(name, "ms")) {
        *span = (duration){decimal_value(&scanned, -3), UNIT_SECONDS};
    } else {
        name = scan_multiplier(name, &scanned);
        if (!word_equals(name, "steps") && !word_equals(name, "step")) return false;
        *span = (duration){decimal_value(&scanned, 0), UNIT_STEPS};
    }
    return isfinite(span->length);
}

/* The fewest digits that read back as `value`. */
static decimal shortest_decimal(double value, bool as_float)
{
    decimal number = {0};
    for (int digits = 1; digits <= DOUBLE_DIGITS; digits++) {
        char local[64], plain[64], *end = plain;
        (void)snprintf(local, sizeof local, "%.*e", digits - 1, value);
        for (const char *at = local; *at; at++)
            if (is_digit(*at) || strchr("e+-", *at)) *end++ = *at;
        *end = '\0';
        scan_decimal(plain, &number);
        number.exponent -= digits - 1;
        double read_back = decimal_value(&number, 0);
        if (as_float ? (float)read_back == (float)value : read_back == value) break;
    }
    return number;
}

static printed print_decimal(decimal number, int shift, const char *suffix)
{
    static const char zeros[] = "00000000000000000000";
    printed result;
    char *out = result.chars;
    size_t room = sizeof result.chars;
    const char *sign = number.negative ? "-" : "", *digits = number.digits;
    int exponent = number.exponent + shift, whole = number.count + exponent;
    if (!number.count)
        (void)snprintf(out, room, "0%s", suffix);
    else if (whole < -4 || whole > 20) /* with a point, which YAML 1.1 readers need */
        (void)snprintf(out, room, "%s%c.%.16se%+d%s", sign, digits[0], digits[1] ? digits + 1 : "0",
                       whole - 1, suffix);
    else if (exponent >= 0)
        (void)snprintf(out, room, "%s%.17s%.*s%s", sign, digits, exponent, zeros, suffix);
    else if (whole > 0)
        (void)snprintf(out, room, "%s%.*s.%.17s%s", sign, whole, digits, digits + whole, suffix);
    else
        (void)snprintf(out, room, "%s0.%.*s%.17s%s", sign, -whole, zeros, digits, suffix);
    return result;
}

printed print_number(double number)
{
    return print_decimal(shortest_decimal(number, false), 0, "");
}

printed print_float(float number)
{
    return print_decimal(shortest_decimal(number, true), 0, "");
}

/* Prints `value` in the largest unit that divides it. */
static printed print_in_units(double value, const unit *units)
{
    while (units->factor > 1 && (value == 0 || fmod(value, units->factor) != 0)) units++;
    return print_decimal(shortest_decimal(value / units->factor, false), 0, units->names[0]);
}

printed print_size(amount size)
{
    if (size.is_fraction) return print_decimal(shortest_decimal(size.value, false), 2, "%");
    return print_in_units(size.value, size_units);
}

printed print_duration(duration span)
{
    if (span.unit == UNIT_SECONDS) return print_in_units(span.length, time_units);
    return print_decimal(shortest_decimal(span.length, false), 0, " steps");
}
