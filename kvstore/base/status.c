#include "kvstore/base/status.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local char message[STATUS_MESSAGE_SIZE];

void status_set_message(const char *format, ...)
{
    char formatted[STATUS_MESSAGE_SIZE];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(formatted, sizeof formatted, format, arguments);
    va_end(arguments);
    memcpy(message, formatted, strlen(formatted) + 1);
}

const char *status_message(void)
{
    return message;
}

char *status_message_buffer(void)
{
    return message;
}

void failure_capture(failure *saved, status code)
{
    saved->code = code;
    (void)snprintf(saved->message, sizeof saved->message, "%s", code == STATUS_OK ? "" : message);
}

status failure_raise(const failure *saved)
{
    return saved->code == STATUS_OK ? STATUS_OK : FAIL(saved->code, "%s", saved->message);
}
