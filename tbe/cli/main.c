/* The `ebbkv` command: reads the arguments, runs a subcommand, and prints its report. */
#include "kvstore/checkpoint/checkpoint.h"
#include "tbe/cli/commands.h"
#include "tbe/config/units.h"
#include "tbe/config/words.h"

#include <ebbkv.h>
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>

enum { EXIT_USAGE = 2 };

typedef struct command {
    const char *name, *subject, *summary;
    const char *options; /* the getopt codes of its options, beside --json and --help */
    const char *options_help;
    status (*run)(const request *asked, report *out);
} command;

static const command commands[] = {
    {"check", "CONFIG",
     "Validate a config of one file or several layers, and show what it comes to", "r",
     "  --ranks N     ranks that share this machine (default: 1)\n", run_check},
    {"info", "PATH", "Show a store's checkpoints and tables", "s",
     "  --step STEP   only this checkpoint (default: all, and the newest's tables)\n", run_info},
    {"verify", "PATH", "Check every checksum of a store's checkpoints", "s",
     "  --step STEP   only this checkpoint (default: all)\n", run_verify},
    {"export", "PATH", "Write each table's ids and rows as TABLE.ids.npy and TABLE.rows.npy",
     "otsdSp",
     "  --out DIR     where to write (default: export)\n"
     "  --table NAME  only this table; may be repeated (default: all)\n"
     "  --step STEP   the checkpoint to export (default: the newest)\n"
     "  --since STEP  only the rows that have changed since, and TABLE.removed.npy\n"
     "  --packed      rows as bytes, for FBGEMM's inference operator\n"
     "  --skip-damaged  leave out damaged rows, and export all the others\n",
     run_export},
    {"import", "PATH", "Write a table's ids and rows from .npy files, and take a checkpoint",
     "tiwc",
     "  --table NAME  the table, which a new store gets with the rows' dim\n"
     "  --ids FILE    the ids, as integers (default: the rows' numbers)\n"
     "  --rows FILE   a row of floats for each id\n"
     "  --config FILE settings, such as a new table's optimizer, or a memory limit\n",
     run_import},
    {"convert", "SOURCE DEST", "Copy a checkpoint, with other tables, dtypes or optimizers",
     "stnyzd",
     "  --step STEP   the checkpoint to convert (default: the newest)\n"
     "  --table NAME  keep only this table; may be repeated, as may the next three\n"
     "  --rename OLD=NEW  give a table another name\n"
     "  --dtype [NAME=]TYPE  of one table, or of all\n"
     "  --optimizer [NAME=]TYPE  likewise. Another optimizer's state starts anew\n"
     "  --skip-damaged  leave out damaged rows, and convert all the others\n",
     run_convert}};

static void print_overview(FILE *to)
{
    (void)fprintf(to, "Usage: ebbkv COMMAND ARGUMENT [OPTION...]\n\n");
    for (const command *each = commands; each < commands + COUNT_OF(commands); each++)
        (void)fprintf(to, "  %-7s %-11s  %s\n", each->name, each->subject, each->summary);
    (void)fprintf(to, "\n`ebbkv COMMAND --help` lists its options, and `ebbkv --version` gives the "
                      "version.\nThe exit status is 0 on success, 1 on failure, and 2 for bad "
                      "arguments.\n");
}

static void print_help(const command *chosen)
{
    printf("Usage: ebbkv %s %s [OPTION...]\n%s.\n\n%s"
           "  --json        print one JSON object\n"
           "  --help        show this help\n",
           chosen->name, chosen->subject, chosen->summary, chosen->options_help);
}

static const command *find_command(const char *name)
{
    nearest_name nearest = {.typed = name};
    for (const command *each = commands; each < commands + COUNT_OF(commands); each++) {
        if (strcmp(name, each->name) == 0) return each;
        nearest_name_offer(&nearest, each->name);
    }
    (void)fprintf(stderr, "ebbkv: unknown command \"%s\"\n", name);
    if (nearest.name)
        (void)fprintf(stderr, "Did you mean %s?\n", nearest.name);
    else
        print_overview(stderr);
    return NULL;
}

/* Splits NAME=VALUE in place. A table's name may have "=" in it, but a type has none. */
static bool take_pair(ebb_pair *pairs, size_t *count)
{
    char *sign = strrchr(optarg, '=');
    if (sign) *sign = '\0';
    if (sign) pairs[(*count)++] = (ebb_pair){optarg, sign + 1};
    return sign;
}

static status take_option(int code, request *asked)
{
    if (code == 'h') asked->help = true;
    if (code == 'j') asked->json = true;
    if (code == 'd') asked->skip_damaged = true;
    if (code == 'o') asked->out = optarg;
    if (code == 'i') asked->ids = optarg;
    if (code == 'w') asked->rows = optarg;
    if (code == 'c') asked->config = optarg;
    if (code == 'p') asked->packed = true;
    if (code == 't') asked->tables[asked->table_count++] = optarg;
    if (code == 'y' && !take_pair(asked->dtypes, &asked->dtype_count)) asked->dtype = optarg;
    if (code == 'z' && !take_pair(asked->optimizers, &asked->optimizer_count))
        asked->optimizer = optarg;
    if (code == 'n' && !take_pair(asked->renames, &asked->rename_count))
        return FAIL(STATUS_INVALID_ARGUMENT, "--rename takes OLD=NEW, not \"%s\"", optarg);
    if (code == 'S') asked->since = &asked->since_given;
    if (code == 'S' && !parse_count(optarg, &asked->since_given))
        return FAIL(STATUS_INVALID_ARGUMENT, "--since takes a whole number, not \"%s\"", optarg);
    if (code == 's') asked->step = &asked->step_given;
    if (code == 's' && !parse_count(optarg, &asked->step_given))
        return FAIL(STATUS_INVALID_ARGUMENT, "--step takes a whole number, not \"%s\"", optarg);
    if (code == 'r' && !(parse_count(optarg, &asked->ranks) && asked->ranks - 1 < INT32_MAX))
        return FAIL(STATUS_INVALID_ARGUMENT, "--ranks takes a number above 0, not \"%s\"", optarg);
    return STATUS_OK;
}

/* words[0] is the command's name. */
static status read_arguments(const command *chosen, int count, char **words, request *asked)
{
    static const struct option options[] = {
        {"config", required_argument, NULL, 'c'}, {"dtype", required_argument, NULL, 'y'},
        {"help", no_argument, NULL, 'h'},         {"ids", required_argument, NULL, 'i'},
        {"json", no_argument, NULL, 'j'},         {"optimizer", required_argument, NULL, 'z'},
        {"out", required_argument, NULL, 'o'},    {"packed", no_argument, NULL, 'p'},
        {"ranks", required_argument, NULL, 'r'},  {"rename", required_argument, NULL, 'n'},
        {"rows", required_argument, NULL, 'w'},   {"since", required_argument, NULL, 'S'},
        {"step", required_argument, NULL, 's'},   {"table", required_argument, NULL, 't'},
        {"skip-damaged", no_argument, NULL, 'd'}, {0}};
    TRY(ALLOC(asked->tables, (size_t)count));
    TRY(ALLOC(asked->renames, (size_t)count));
    TRY(ALLOC(asked->dtypes, (size_t)count));
    TRY(ALLOC(asked->optimizers, (size_t)count));
    for (int code, index = 0; (code = getopt_long(count, words, ":h", options, &index)) != -1;) {
        if (code == ':')
            return FAIL(STATUS_INVALID_ARGUMENT, "%s needs a value", words[optind - 1]);
        if (code == '?' && optopt && strncmp(words[optind - 1], "--", 2) != 0)
            return FAIL(STATUS_INVALID_ARGUMENT, "unknown option -%c", optopt);
        if (code == '?')
            return FAIL(STATUS_INVALID_ARGUMENT, "unknown option %s", words[optind - 1]);
        if (!strchr("hj", code) && !strchr(chosen->options, code))
            return FAIL(STATUS_INVALID_ARGUMENT, "unknown option --%s", options[index].name);
        TRY(take_option(code, asked));
    }
    asked->subject = words[optind];
    asked->subjects = words + optind;
    bool layers = chosen->run == run_check && count > optind;
    if (asked->help || layers) return STATUS_OK;
    if (chosen->run == run_convert && count - optind != 2)
        return FAIL(STATUS_INVALID_ARGUMENT, "expected a SOURCE and a DEST");
    if (chosen->run != run_convert && count - optind != 1)
        return FAIL(STATUS_INVALID_ARGUMENT, "expected one %s", chosen->subject);
    if (chosen->run == run_import && !(asked->table_count == 1 && asked->rows))
        return FAIL(STATUS_INVALID_ARGUMENT, "one --table and --rows are needed");
    if (asked->since && asked->skip_damaged)
        return FAIL(STATUS_INVALID_ARGUMENT,
                    "--since omits no change, so it cannot go with --skip-damaged");
    file_path folder;
    TRY(path_absolute(&folder, asked->subject));
    return path_absolute(&folder, asked->out);
}

static status run(const command *chosen, request asked, report *out)
{
    file_path given, path;
    if (chosen->run == run_check) return run_check(&asked, out);
    TRY(path_absolute(&given, asked.subject));
    TRY(checkpoint_resolve_path(asked.subject, &path));
    /* Reports spell the path as it was given, unless that is a save's folder. */
    if (strcmp(given.chars, path.chars) != 0) asked.subject = path.chars;
    return chosen->run(&asked, out);
}

static status run_and_print(const command *chosen, const request *asked)
{
    report out = {0};
    json_open(&out.json, NULL, JSON_OBJECT);
    failure outcome;
    failure_capture(&outcome, run(chosen, *asked, &out));
    if (outcome.code != STATUS_OK) json_string(&out.json, "error", outcome.message);
    json_literal(&out.json, "ok", outcome.code == STATUS_OK ? "true" : "false");
    json_close(&out.json);
    text_append(&out.json.out, "\n");
    buffer_free(asked->json ? &out.plain.bytes : &out.json.out.bytes);
    char *printed_report;
    TRY(text_finish(asked->json ? &out.json.out : &out.plain, &printed_report));
    bool written = fputs(printed_report, stdout) >= 0 && fflush(stdout) == 0;
    status result = written ? failure_raise(&outcome)
                            : FAIL(STATUS_IO_ERROR, "cannot write to standard output: %m");
    free(printed_report);
    return result;
}

static int run_command(const command *chosen, int count, char **words, request *asked)
{
    if (read_arguments(chosen, count, words, asked) != STATUS_OK) {
        (void)fprintf(stderr, "ebbkv %s: %s. See ebbkv %s --help\n", chosen->name, status_message(),
                      chosen->name);
        return EXIT_USAGE;
    }
    if (asked->help) {
        print_help(chosen);
        return EXIT_SUCCESS;
    }
    if (run_and_print(chosen, asked) == STATUS_OK) return EXIT_SUCCESS;
    (void)fprintf(stderr, "ebbkv %s: %s\n", chosen->name, status_message());
    return EXIT_FAILURE;
}

int main(int argc, char **argv)
{
    static const char *const help_words[] = {"--help", "-h", "help", NULL};
    if (argc < 2 || word_index(argv[1], help_words) >= 0) {
        print_overview(argc < 2 ? stderr : stdout);
        return argc < 2 ? EXIT_USAGE : EXIT_SUCCESS;
    }
    if (strcmp(argv[1], "--version") == 0) {
        printf("ebbkv %s\n", EBB_VERSION);
        return EXIT_SUCCESS;
    }
    const command *chosen = find_command(argv[1]);
    if (!chosen) return EXIT_USAGE;
    request asked = {.ranks = 1, .out = "export"};
    int exit_status = run_command(chosen, argc - 1, argv + 1, &asked);
    free((void *)asked.tables);
    free(asked.renames);
    free(asked.dtypes);
    free(asked.optimizers);
    return exit_status;
}
