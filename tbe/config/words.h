/* Matching the words that people type. Nothing here depends on the locale. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* In any letter case. */
bool word_equals(const char *a, const char *b);
bool word_starts_with(const char *word, const char *prefix);

/* The place of `word` in a list that ends with NULL, in any letter case, or -1. */
int word_index(const char *word, const char *const *list);

/* After nearest_name_offer of each known name, `name` is what `typed` may be a typo of, or NULL. */
typedef struct nearest_name {
    const char *typed;
    const char *name;
    size_t distance;
} nearest_name;

void nearest_name_offer(nearest_name *nearest, const char *name);

/* Valid UTF-8 with no control character or line break, so that it survives JSON and YAML. */
bool is_printable_text(const char *string);
