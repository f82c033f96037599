/* Command-line flags, described by tables that also give the --help text. */
#pragma once

#include "kvstore/base/status.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef enum flag_kind {
    FLAG_SWITCH, /* bool */
    FLAG_COUNT,  /* uint64_t; takes 10M, 1e7 and 10_000_000 */
    FLAG_REAL,   /* double; takes 0.25 and 25% */
    FLAG_STRING, /* const char * */
    FLAG_CHOICE, /* unsigned: the place in `shown`, which is "first|second|..." */
    FLAG_LIST    /* word_list; may be repeated */
} flag_kind;

enum { MAX_LISTED_WORDS = 1024 };

typedef struct word_list {
    const char *words[MAX_LISTED_WORDS];
    size_t count;
} word_list;

/* A table of flags ends with an entry that has no name. */
typedef struct flag {
    const char *name; /* without its dashes */
    flag_kind kind;
    size_t offset;     /* of the value, in the group's struct */
    const char *shown; /* what stands for the value in --help */
    const char *help;
    double least, most; /* of a number */
} flag;

typedef struct flag_group {
    const flag *flags;
    void *values;
} flag_group;

typedef struct command {
    const char *usage;
    const flag_group *groups;
    size_t group_count;
    word_list *operands; /* NULL: there may be none */
} command;

/* words[0] is the mode's name. Parsing again sets the same values, and starts the lists anew. */
status flags_parse(const command *line, int count, char **words);

/* Whether --NAME is among `words`. Call it only after flags_parse has accepted them. */
bool flags_have(int count, char **words, const char *name);

/* Reads the value of a FLAG_COUNT or FLAG_REAL, as flags_parse does. */
status flags_read_number(const flag *spec, const char *word, void *value);

/* `arguments` ends with NULL. */
bool flags_ask_for_help(char **arguments);
void flags_print_help(const command *line);

/* The word at `index` in "first|second|...". Use it in place: choice_at(words, 1).chars */
typedef struct choice {
    char chars[32];
} choice;

choice choice_at(const char *words, unsigned index);
