/* One description of a stored structure serves both ways: a codec either appends or consumes. After
 * a failure it does nothing more. Numbers are stored as they lie in memory. */
#pragma once

#include "kvstore/base/text.h"

typedef struct codec {
    text *out; /* or NULL, to decode */
    const char *in;
    size_t left;
    status result; /* STATUS_CORRUPT, with no message, if the input is malformed */
} codec;

/* Decoding fails unless it holds. */
void code_expect(codec *io, bool holds);

void code_bytes(codec *io, void *value, size_t size);
#define CODE(io, field) code_bytes(io, &(field), sizeof(field))

/* Allocates an array when decoding, and returns whether it can be filled. Every item must take at
 * least four bytes, which bounds the count. */
bool code_array(codec *io, void *pointer_address, size_t count, size_t item_size);
#define CODE_ARRAY(io, pointer, count) code_array(io, &(pointer), count, sizeof *(pointer))

void code_string(codec *io, char **string);

/* A u32 that is at most `highest`. */
uint32_t code_choice(codec *io, uint32_t value, uint32_t highest);

/* A finite f64 that is not negative. */
void code_amount(codec *io, double *value);
