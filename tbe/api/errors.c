/* Errors and logs. */
#include "kvstore/base/log.h"

#include <ebbkv.h>
#include <stdlib.h>

const char *ebb_version(void)
{
    return EBB_VERSION;
}

const char *ebb_last_error(void)
{
    return status_message();
}

void ebb_set_log(ebb_log_fn log, void *context)
{
    log_set_sink(log, context);
}

void ebb_free(void *text)
{
    free(text);
}
