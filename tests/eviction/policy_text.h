#pragma once

#include <ebbkv.h>
#include <stdarg.h>
#include <stdio.h>

/* ebb_set_policy with YAML, formatted as by printf. Text that is no config still makes the call, as
 * the other ranks wait in it. */
__attribute__((format(printf, 2, 3))) static inline ebb_status set_policy(ebb_store *store,
                                                                          const char *format, ...)
{
    char yaml[1024];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(yaml, sizeof yaml, format, arguments);
    va_end(arguments);
    ebb_config *config = NULL;
    bool is_read = ebb_config_create(&config) == EBB_OK && ebb_config_parse(config, yaml) == EBB_OK;
    ebb_status result = ebb_set_policy(store, is_read ? config : NULL);
    ebb_config_destroy(config);
    return result;
}
