#include "bench/base/measure.h"

#include "kvstore/base/arith.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Reads /proc, since getrusage's peak includes the memory of the process that started this one. */
static uint64_t process_bytes(const char *field)
{
    FILE *file = fopen("/proc/self/status", "re");
    if (!file) return 0;
    uint64_t kibibytes = 0;
    for (char line[256]; !kibibytes && fgets(line, sizeof line, file);)
        if (strncmp(line, field, strlen(field)) == 0)
            kibibytes = strtoull(line + strlen(field), NULL, 10);
    (void)fclose(file);
    return kibibytes * KIB;
}

uint64_t resident_bytes(void)
{
    return process_bytes("VmRSS:");
}

uint64_t peak_resident_bytes(void)
{
    return process_bytes("VmHWM:");
}

static int compare_doubles(const void *left, const void *right)
{
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

/* The least value that `percent` of the values do not exceed. */
static double percentile(const double *sorted, size_t count, size_t percent)
{
    return sorted[divide_up(count * percent, 100) - 1];
}

summary summarize(double *values, size_t count)
{
    if (!count) return (summary){NAN, NAN, NAN, NAN, NAN, NAN};
    qsort(values, count, sizeof *values, compare_doubles);
    double total = 0;
    for (size_t i = 0; i < count; i++) total += values[i];
    return (summary){.least = values[0],
                     .median = (values[(count - 1) / 2] + values[count / 2]) / 2,
                     .p90 = percentile(values, count, 90),
                     .p99 = percentile(values, count, 99),
                     .most = values[count - 1],
                     .mean = total / (double)count};
}
