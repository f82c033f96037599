/* The subcommands of `ebbkv`. */
#ifndef TBE_CLI_COMMANDS_H
#define TBE_CLI_COMMANDS_H

#include "kvstore/base/text.h"

#include <stdbool.h>

typedef struct request {
    const char *subject; /* the config or the path */
    bool json;
    uint64_t ranks;
    const uint64_t *step; /* or NULL */
    const char *table;    /* or NULL */
    const char *out;
} request;

/* Each appends its report, which is printed even if it fails. With --json the report is members of
 * an object, each followed by a comma; main adds the braces, "ok" and any "error". */
status run_check(const request *asked, text *report);
status run_info(const request *asked, text *report);
status run_verify(const request *asked, text *report);
status run_export(const request *asked, text *report);

#endif
