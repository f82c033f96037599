#include "tbe/config/words.h"

#include "kvstore/base/arith.h"

#include <string.h>

enum { MAX_COMPARED_BYTES = 64 };

static int lower(char letter)
{
    return letter >= 'A' && letter <= 'Z' ? letter - 'A' + 'a' : letter;
}

bool word_starts_with(const char *word, const char *prefix)
{
    while (*prefix && lower(*word) == lower(*prefix)) word++, prefix++;
    return !*prefix;
}

bool word_equals(const char *a, const char *b)
{
    return word_starts_with(a, b) && !a[strlen(b)];
}

int word_index(const char *word, const char *const *list)
{
    for (int i = 0; list[i]; i++)
        if (word_equals(word, list[i])) return i;
    return -1;
}

/* Letters added, removed, changed, or swapped with their neighbour. */
static size_t edit_distance(const char *a, size_t a_length, const char *b, size_t b_length)
{
    uint8_t cost[MAX_COMPARED_BYTES + 1][MAX_COMPARED_BYTES + 1];
    for (size_t i = 0; i <= a_length; i++) {
        for (size_t j = 0; j <= b_length; j++) {
            size_t least = MAX(i, j);
            if (i && j) {
                least = cost[i - 1][j - 1] + (lower(a[i - 1]) != lower(b[j - 1]));
                least = MIN(least, MIN(cost[i - 1][j], cost[i][j - 1]) + 1U);
            }
            if (i > 1 && j > 1 && lower(a[i - 1]) == lower(b[j - 2]) &&
                lower(a[i - 2]) == lower(b[j - 1]))
                least = MIN(least, cost[i - 2][j - 2] + 1U);
            cost[i][j] = (uint8_t)least;
        }
    }
    return cost[a_length][b_length];
}

void nearest_name_offer(nearest_name *nearest, const char *name)
{
    size_t typed_length = strlen(nearest->typed), length = strlen(name);
    if (typed_length > MAX_COMPARED_BYTES || length > MAX_COMPARED_BYTES) return;
    size_t distance = edit_distance(nearest->typed, typed_length, name, length);
    bool is_part = MIN(typed_length, length) >= 3 &&
                   (strstr(name, nearest->typed) || strstr(nearest->typed, name));
    if (distance > MAX(MAX(typed_length, length) / 3, 1) && !is_part) return;
    if (nearest->name && distance >= nearest->distance) return;
    nearest->name = name;
    nearest->distance = distance;
}

static bool is_printable(uint32_t code)
{
    return (code >= 0x20 && code < 0x7f) || (code >= 0xa0 && code < 0x2028) ||
           (code > 0x2029 && code < 0xd800) || (code >= 0xe000 && code < 0xfffe) ||
           (code >= 0x10000 && code < 0x110000);
}

bool is_printable_text(const char *string)
{
    static const uint32_t least_code[] = {0, 0x80, 0x800, 0x10000};
    for (const unsigned char *at = (const unsigned char *)string; *at;) {
        uint32_t code = *at++;
        if ((code >= 0x80 && code < 0xc0) || code >= 0xf8) return false;
        int followers = (code >= 0xc0) + (code >= 0xe0) + (code >= 0xf0);
        if (followers) code &= 0x3fU >> followers;
        for (int i = 0; i < followers; i++) {
            if ((*at & 0xc0) != 0x80) return false;
            code = code << 6 | (*at++ & 0x3f);
        }
        if (code < least_code[followers] || !is_printable(code)) return false;
    }
    return true;
}
