/* Numbers and their units, to and from text. Nothing here depends on the locale, and each parser
 * gets back exactly what the matching printer was given. */
#pragma once

#include "eviction/policy.h"

typedef struct duration {
    double length;
    time_unit unit;
} duration;

bool parse_number(const char *string, double *number);   /* 0.01, 1e-8, 2k */
bool parse_count(const char *string, uint64_t *count);   /* 10M, 1e7, 10_000_000, 0x10 */
bool parse_size(const char *string, amount *size);       /* 512MiB, 1.5 GB, 10% */
bool parse_duration(const char *string, duration *span); /* 90s, 7d, 5000 steps */

/* Use it in place: print_number(x).chars. Numbers must be finite, and come out as valid JSON. */
typedef struct printed {
    char chars[48];
} printed;

printed print_number(double number);
printed print_float(float number);
printed print_size(amount size);
printed print_duration(duration span);
