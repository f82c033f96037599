/* A log as clicks: ratings become liked or not, and rows may be put in order of time. */
#pragma once

#include "bench/logs/reader.h"
#include "kvstore/base/alloc.h"

typedef struct click_options {
    double liked; /* the least rating that counts as a click. NaN: 1 of 1, 4 of 5, or 8 of 10 */
    bool sort;
    FILE *notes;         /* may be NULL */
    const char *columns; /* or NULL */
    bool ids_only;       /* labels are not needed, and stay as they are unless `liked` is given */
} click_options;

typedef struct click_log {
    log_reader reader;
    click_options options;
    double scale; /* the top of the rating scale, if `liked` was guessed from it; else 0 */
    buffer held;  /* examples that were read ahead */
    size_t held_count, held_given;
    double latest;
    bool noted_disorder;
} click_log;

/* Zero `clicks` first, and close it even if this fails. */
status clicks_open(click_log *clicks, const char *const *paths, size_t count,
                   const click_options *options);
void clicks_close(click_log *clicks);

status clicks_next(click_log *clicks, example *read, bool *found);
