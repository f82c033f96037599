/* The modes of ebbkv-bench. Each parses its own arguments and fills a report. */
#pragma once

#include "bench/base/setup.h"

typedef struct invocation {
    char **words; /* the command line, from the mode's name on */
    int word_count;
    common_options options;
    report results;
    bool wants_help;      /* the mode prints its help, and does not run */
    bool running;         /* the mode has accepted its arguments */
    bool failed_together; /* every rank has the failure that rank 0 has */
} invocation;

/* Prints the help if that is wanted, and otherwise parses the arguments. */
status invocation_parse(invocation *call, const command *line);

/* Passes on a result that every rank has, so that a failure needs no MPI_Abort. */
static inline status invocation_fail_together(invocation *call, status result)
{
    call->failed_together = result != STATUS_OK;
    return result;
}

status qps_mode(invocation *call);
status sweep_mode(invocation *call);
status cache_mode(invocation *call);
status grow_mode(invocation *call);
status evict_mode(invocation *call);
status train_mode(invocation *call);
status checkpoint_mode(invocation *call);
status serve_mode(invocation *call);
status overfill_mode(invocation *call);
