#include "bench/base/flags.h"

#include "kvstore/base/arith.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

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

/* NaN if `word` is not a number. */
static double number_of(const char *word)
{
    char digits[64];
    size_t length = 0;
    for (; *word && length + 1 < sizeof digits; word++)
        if (*word != '_') digits[length++] = *word;
    digits[length] = '\0';
    char *end;
    double number = strtod(digits, &end);
    if (*word || end == digits) return NAN;
    if (!*end) return number;
    if (strcmp(end, "%") == 0) return number / 100;
    if (strcasecmp(end, "k") == 0) return number * 1e3;
    if (strcasecmp(end, "M") == 0) return number * 1e6;
    return strcasecmp(end, "G") == 0 ? number * 1e9 : NAN;
}

static status parse_number(const flag *spec, const char *word, void *value)
{
    double number = number_of(word);
    bool whole = spec->kind == FLAG_COUNT;
    /* 1.1k is not exactly 1100 in binary. */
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
    if (spec->kind != FLAG_STRING) return parse_number(spec, word, value);
    *(const char **)value = word;
    return STATUS_OK;
}

/* Takes the flag at **cursor, and the word after it if that is its value. */
static status take_flag(const command *line, char ***cursor)
{
    const char *word = **cursor;
    int length = (int)strcspn(word, "=");
    for (size_t group = 0; word[1] == '-' && group < line->group_count; group++) {
        for (const flag *spec = line->groups[group].flags; spec->name; spec++) {
            size_t name_length = strlen(spec->name);
            if (name_length + 2 != (size_t)length) continue;
            if (strncmp(word + 2, spec->name, name_length) != 0) continue;
            const char *value = word[length] ? word + length + 1 : NULL;
            const char *next = (*cursor)[1];
            if (!value && spec->kind != FLAG_SWITCH && next && strncmp(next, "--", 2) != 0)
                value = *++*cursor;
            return set_value(spec, value, (char *)line->groups[group].values + spec->offset);
        }
    }
    return FAIL(STATUS_INVALID_ARGUMENT, "unknown flag %.*s; --help lists this mode's flags",
                length, word);
}

static void empty_lists(const command *line)
{
    if (line->operands) line->operands->count = 0;
    for (size_t group = 0; group < line->group_count; group++)
        for (const flag *spec = line->groups[group].flags; spec->name; spec++)
            if (spec->kind == FLAG_LIST)
                ((word_list *)((char *)line->groups[group].values + spec->offset))->count = 0;
}

status flags_parse(const command *line, char **arguments)
{
    empty_lists(line);
    bool flags_ended = false;
    for (; *arguments; arguments++) {
        const char *word = *arguments;
        if (!flags_ended && strcmp(word, "--") == 0)
            flags_ended = true;
        else if (!flags_ended && word[0] == '-' && word[1])
            TRY(take_flag(line, &arguments));
        else if (line->operands)
            TRY(add_word(line->operands, word));
        else
            return FAIL(STATUS_INVALID_ARGUMENT, "unexpected argument '%s'; see --help", word);
    }
    return STATUS_OK;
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
