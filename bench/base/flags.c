#include "bench/base/flags.h"

#include "kvstore/base/arith.h"
#include "tbe/config/units.h"

#include <getopt.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

/* getopt_long answers OPERAND_CODE for a word that is no flag, and FIRST_CODE + i for flag i. */
enum { MAX_FLAGS = 64, OPERAND_CODE = 1, FIRST_CODE = 256 };

choice choice_at(const char *words, unsigned index)
{
    choice word = {{0}};
    for (; index > 0 && *words; index--) {
        words += strcspn(words, "|");
        words += *words == '|';
    }
    (void)snprintf(word.chars, sizeof word.chars, "%.*s", (int)strcspn(words, "|"), words);
    return word;
}

static status parse_choice(const flag *spec, const char *word, unsigned *value)
{
    for (unsigned index = 0; choice_at(spec->shown, index).chars[0]; index++) {
        if (strcasecmp(choice_at(spec->shown, index).chars, word) != 0) continue;
        *value = index;
        return STATUS_OK;
    }
    return FAIL(STATUS_INVALID_ARGUMENT, "--%s: expected %s, not '%s'", spec->name, spec->shown,
                word);
}

/* A number as a config takes it, a percentage, or a hexadecimal integer. NaN for any other word. */
static double number_of(const char *word)
{
    double number;
    amount share;
    if (parse_number(word, &number)) return number;
    if (parse_size(word, &share) && share.is_fraction) return share.value;
    char *end;
    number = (double)strtoull(word, &end, 16);
    return strncasecmp(word, "0x", 2) == 0 && !*end ? number : NAN;
}

status flags_read_number(const flag *spec, const char *word, void *value)
{
    double number = number_of(word);
    bool whole = spec->kind == FLAG_COUNT;
    bool has_fraction = fabs(number - round(number)) > 1e-6;
    if (!(number >= spec->least && number <= spec->most) || (whole && has_fraction))
        return FAIL(STATUS_INVALID_ARGUMENT, "--%s: expected a %s from %.12g to %.12g, not '%s'",
                    spec->name, whole ? "whole number" : "number", spec->least, spec->most, word);
    if (whole)
        *(uint64_t *)value = (uint64_t)round(number);
    else
        *(double *)value = number;
    return STATUS_OK;
}

static status add_word(word_list *list, const char *word)
{
    if (list->count == MAX_LISTED_WORDS)
        return FAIL(STATUS_INVALID_ARGUMENT, "'%s' is one too many: the limit is %d", word,
                    MAX_LISTED_WORDS);
    list->words[list->count++] = word;
    return STATUS_OK;
}

static status set_value(const flag *spec, const char *word, void *value)
{
    if (spec->kind == FLAG_SWITCH) {
        if (word) return FAIL(STATUS_INVALID_ARGUMENT, "--%s takes no value", spec->name);
        *(bool *)value = true;
        return STATUS_OK;
    }
    if (!word) return FAIL(STATUS_INVALID_ARGUMENT, "--%s needs %s", spec->name, spec->shown);
    if (spec->kind == FLAG_CHOICE) return parse_choice(spec, word, value);
    if (spec->kind == FLAG_LIST) return add_word(value, word);
    if (spec->kind != FLAG_STRING) return flags_read_number(spec, word, value);
    *(const char **)value = word;
    return STATUS_OK;
}

/* The flags of all groups. options[i] is what getopt_long knows of specs[i]. */
typedef struct flag_index {
    struct option options[MAX_FLAGS + 1];
    const flag *specs[MAX_FLAGS];
    void *values[MAX_FLAGS];
} flag_index;

/* Fills `known` from the groups of `line`, and empties the lists of an earlier parse. */
static status index_flags(const command *line, flag_index *known)
{
    int count = 0;
    for (const flag_group *group = line->groups; group < line->groups + line->group_count;
         group++) {
        for (const flag *spec = group->flags; spec->name; spec++, count++) {
            if (count == MAX_FLAGS) return FAIL(STATUS_BAD_STATE, "this mode has too many flags");
            /* A switch is given its value, if any, so that set_value can refuse it by name. */
            int takes = spec->kind == FLAG_SWITCH ? optional_argument : required_argument;
            known->options[count] = (struct option){spec->name, takes, NULL, FIRST_CODE + count};
            known->specs[count] = spec;
            known->values[count] = (char *)group->values + spec->offset;
            if (spec->kind == FLAG_LIST) ((word_list *)known->values[count])->count = 0;
        }
    }
    if (line->operands) line->operands->count = 0;
    return STATUS_OK;
}

/* `code` is getopt_long's answer for `word`. */
static status take_flag(const flag_index *known, int code, const char *word)
{
    int index = (code == ':' ? optopt : code) - FIRST_CODE, length = (int)strcspn(word, "=");
    /* An abbreviation is refused, since a new flag could change its meaning. */
    if (index < 0 || strlen(known->specs[index]->name) + 2 != (size_t)length)
        return FAIL(STATUS_INVALID_ARGUMENT, "unknown flag %.*s; --help lists this mode's flags",
                    length, word);
    const char *value = code == ':' ? NULL : optarg;
    if (value && !word[length] && strncmp(value, "--", 2) == 0) value = NULL; /* the next flag */
    return set_value(known->specs[index], value, known->values[index]);
}

static status take_operand(const command *line, const char *word)
{
    if (line->operands) return add_word(line->operands, word);
    return FAIL(STATUS_INVALID_ARGUMENT, "unexpected argument '%s'; see --help", word);
}

status flags_parse(const command *line, int count, char **words)
{
    flag_index known = {0};
    TRY(index_flags(line, &known));
    optind = 0; /* restarts getopt_long */
    /* "-" keeps the words in order, and ":" reports a missing value instead of printing. */
    for (int at = 1, code; (code = getopt_long(count, words, "-:", known.options, NULL)) != -1;
         at = optind)
        TRY(code == OPERAND_CODE ? take_operand(line, words[at])
                                 : take_flag(&known, code, words[at]));
    for (int at = optind; at < count; at++) TRY(take_operand(line, words[at])); /* after -- */
    return STATUS_OK;
}

bool flags_have(int count, char **words, const char *name)
{
    size_t length = strlen(name);
    for (int at = 1; at < count; at++)
        if (strncmp(words[at], "--", 2) == 0 && strcspn(words[at], "=") == length + 2 &&
            strncmp(words[at] + 2, name, length) == 0)
            return true;
    return false;
}

bool flags_ask_for_help(char **arguments)
{
    for (; *arguments && strcmp(*arguments, "--") != 0; arguments++)
        if (strcmp(*arguments, "--help") == 0 || strcmp(*arguments, "-h") == 0) return true;
    return false;
}

void flags_print_help(const command *line)
{
    enum { HELP_COLUMN = 28 };
    printf("%s\n", line->usage);
    for (size_t group = 0; group < line->group_count; group++) {
        putchar('\n');
        for (const flag *spec = line->groups[group].flags; spec->name; spec++) {
            int column = printf("  --%s %s", spec->name, spec->shown);
            if (column >= HELP_COLUMN) {
                putchar('\n');
                column = 0;
            }
            printf("%*s%s\n", HELP_COLUMN - column, "", spec->help);
        }
    }
}
