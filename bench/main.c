#include "bench/base/ranks.h"
#include "bench/modes.h"
#include "kvstore/base/arith.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { EXIT_USAGE = 2 };

static const struct {
    const char *name;
    status (*run)(invocation *call);
    const char *help;
} modes[] = {
    {"qps", qps_mode, "throughput and step times on a workload, beside a peer"},
    {"sweep", sweep_mode, "QPS, hit rate and disk traffic against the memory limit, or any key"},
    {"evict", evict_mode, "step times through eviction rounds: all_reduce against local"},
    {"train", train_mode, "a click or retrieval model on a log, or on a generated stream"},
    {"grow", grow_mode, "step times and bytes per row while a table grows from empty"},
    {"cache", cache_mode, "a GPU's step times with all rows cached, and with fewer"},
    {"checkpoint", checkpoint_mode, "time and bytes of a full checkpoint, and of the next ones"},
    {"serve", serve_mode, "a reader's open and refreshes, and its lookups beside them"},
    {"overfill", overfill_mode, "inserts and memory while a hundred times the limit goes to disk"},
};

status invocation_parse(invocation *call, const command *line)
{
    if (call->wants_help) {
        if (ranks_self() == 0) flags_print_help(line);
        return STATUS_OK;
    }
    TRY(flags_parse(line, call->word_count, call->words));
    call->results.json = call->options.json;
    return STATUS_OK;
}

static void print_modes(FILE *to)
{
    if (ranks_self() != 0) return;
    (void)fputs("Usage: [mpirun -n RANKS] ebbkv-bench MODE [FLAG...]\n\n", to);
    for (size_t i = 0; i < COUNT_OF(modes); i++)
        (void)fprintf(to, "  %-12s%s\n", modes[i].name, modes[i].help);
    (void)fputs("\nebbkv-bench MODE --help lists a mode's flags.\n", to);
}

static status dispatch(invocation *call, const char *name)
{
    for (size_t i = 0; name && i < COUNT_OF(modes); i++)
        if (strcmp(name, modes[i].name) == 0) return modes[i].run(call);
    if (name && strcmp(name, "--version") == 0) {
        if (ranks_self() == 0) printf("ebbkv-bench %s\n", ebb_version());
        return STATUS_OK;
    }
    print_modes(call->wants_help ? stdout : stderr);
    if (call->wants_help) return STATUS_OK;
    return name ? FAIL(STATUS_INVALID_ARGUMENT, "unknown mode '%s'", name)
                : FAIL(STATUS_INVALID_ARGUMENT, "no mode was given");
}

int main(int argc, char **argv)
{
    ranks_start();
    invocation call = {.words = argv + 1,
                       .word_count = argc - 1,
                       .options.threads = 1,
                       .wants_help = flags_ask_for_help(argv)};
    status result = dispatch(&call, argc > 1 ? argv[1] : NULL);
    bool print = result == STATUS_OK && call.running && ranks_self() == 0;
    status printed = report_finish(&call.results, print);
    if (result == STATUS_OK) result = printed;

    /* All ranks refuse the same arguments. Any later failure may be this rank's alone. */
    bool alone = result != STATUS_OK && call.running && !call.failed_together && ranks_count() > 1;
    if (alone)
        (void)fprintf(stderr, "ebbkv-bench: rank %u: %s\n", ranks_self(), status_message());
    else if (result != STATUS_OK && ranks_self() == 0)
        (void)fprintf(stderr, "ebbkv-bench: %s\n", status_message());
    ranks_stop(alone);
    if (result == STATUS_OK) return EXIT_SUCCESS;
    return call.running ? EXIT_FAILURE : EXIT_USAGE;
}
