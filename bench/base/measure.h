/* The resident set, and order statistics. */
#pragma once

#include <stddef.h>
#include <stdint.h>

uint64_t resident_bytes(void);
uint64_t peak_resident_bytes(void);

/* All NaN for no values. */
typedef struct summary {
    double least, median, p90, p99, most, mean;
} summary;

/* Sorts `values`. */
summary summarize(double *values, size_t count);
