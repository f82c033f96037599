#include "kvstore/base/log.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

static pthread_mutex_t sink_lock = PTHREAD_MUTEX_INITIALIZER;
static log_sink current_sink;
static void *current_context;

void log_set_sink(log_sink sink, void *context)
{
    pthread_mutex_lock(&sink_lock);
    current_sink = sink;
    current_context = context;
    pthread_mutex_unlock(&sink_lock);
}

void log_line(int level, const char *format, ...)
{
    char message[STATUS_MESSAGE_SIZE];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);

    pthread_mutex_lock(&sink_lock);
    log_sink sink = current_sink;
    void *context = current_context;
    pthread_mutex_unlock(&sink_lock);
    const char *wanted = getenv("EBBKV_LOG");
    if (sink)
        sink(context, level, message);
    else if (level != LOG_INFO || (wanted && strcasecmp(wanted, "info") == 0))
        (void)fprintf(stderr, "ebbkv: %s%s\n", level == LOG_WARNING ? "warning: " : "", message);
}
