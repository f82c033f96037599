/* The replaceable log callback. Only a thread that is inside an API call may log. */
#pragma once

#include "kvstore/base/status.h"

#include <stdbool.h>
#include <stdint.h>

enum { LOG_INFO, LOG_WARNING };

typedef void (*log_sink)(void *context, int level, const char *message);

void log_set_sink(log_sink sink, void *context);
void log_line(int level, const char *format, ...) PRINTF_LIKE(2);

/* Counts an event. True for the 1st, 2nd, 4th, ... so that a lasting problem does not flood. */
static inline bool log_is_due(uint64_t *events)
{
    ++*events;
    return (*events & (*events - 1)) == 0;
}
