/* Vectors of LANES floats: the vector form of tbe/kernels/lanes.h, and loads and stores. Each
 * instruction set's file defines LANES, includes this, and defines the functions that are only
 * declared here. */
#pragma once

#include "kvstore/row/row.h"

#define LANES_ARE_VECTORS

/* Kernels are specialised by inlining them into callers that pass constants. With a sanitizer's
 * checks in every copy, that takes minutes to compile. */
#if defined(__OPTIMIZE__) && !defined(SANITIZED_BUILD)
#define INLINE static inline __attribute__((always_inline))
#else
#define INLINE static inline
#endif

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef int32_t signed_words __attribute__((vector_size(4 * LANES)));
typedef uint32_t quad __attribute__((vector_size(16)));
typedef uint64_t long_pair __attribute__((vector_size(16)));
typedef uint16_t halves __attribute__((vector_size(2 * LANES)));

/* ---- What an instruction set provides ---- */

INLINE floats floats_fused(floats a, floats b, floats c);
INLINE floats floats_sqrt(floats values);
INLINE float floats_sum(floats values);
INLINE floats floats_of_fp16(halves values);
INLINE words words_min(words a, words b);
INLINE words words_of_halves(halves values);
INLINE words words_of_bytes(quad bytes); /* the first LANES of them */
INLINE halves halves_of_words(words values);

/* Quad `index` of a vector, as the 16 bytes at that place in memory would be. */
#if LANES > 4
INLINE quad quad_at(words values, size_t index);
INLINE words with_quad(words values, size_t index, quad part);
#else
#define quad_at(values, index) (values)
#define with_quad(values, index, part) (part)
#endif

/* ---- The rest of tbe/kernels/lanes.h ---- */

INLINE floats floats_all(float value)
{
    return value - (floats){0}; /* adding would turn -0 into +0, and so would not compile away */
}

INLINE words words_all(uint32_t value)
{
    return value + (words){0};
}

INLINE floats floats_of_bits(words bits)
{
    return (floats)bits;
}

INLINE words bits_of_floats(floats values)
{
    return (words)values;
}

INLINE floats floats_of_integers(words integers)
{
    return __builtin_convertvector((signed_words)integers, floats);
}

INLINE floats floats_multiply_add(floats a, floats b, floats c)
{
#ifdef FUSING_IS_SLOW
    return a * b + c;
#else
    return floats_fused(a, b, c);
#endif
}

INLINE words words_below(words a, words b)
{
    return (words)((signed_words)a < (signed_words)b);
}

/* first, first + 1, ... */
INLINE words words_from(uint32_t first)
{
    static const uint32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    words lanes;
    memcpy(&lanes, numbers, sizeof lanes);
    return lanes + first;
}

/* ---- Memory. `lanes` is 1 to LANES, and only that many elements are touched ---- */

/* A row's last, partial vector moves in pieces of exact sizes. A masked load would also wait for
 * the cache line that it masks, which made dim 8 four times slower. `bytes` is even. */
INLINE quad load_short_quad(const char *from, size_t bytes)
{
    quad part = {0};
    for (size_t i = 0; i < 3; i++) {
        uint32_t word;
        if (bytes < 4 * i + 4) break;
        memcpy(&word, from + 4 * i, sizeof word);
        part[i] = word;
    }
    if (bytes % 4) {
        uint16_t last;
        memcpy(&last, from + bytes - sizeof last, sizeof last);
        part |= (quad)((quad){0, 1, 2, 3} == (uint32_t)(bytes / 4)) & last;
    }
    return part;
}

INLINE void store_short_quad(char *to, quad part, size_t bytes)
{
    for (size_t i = 0; i < 3; i++) {
        uint32_t word = part[i];
        if (bytes < 4 * i + 4) break;
        memcpy(to + 4 * i, &word, sizeof word);
    }
    if (bytes % 4) {
        uint16_t last = (uint16_t)part[bytes / 4];
        memcpy(to + bytes - sizeof last, &last, sizeof last);
    }
}

/* The lanes past `bytes` are zeros. */
INLINE words load_part(const void *from, size_t bytes)
{
    words values = {0};
    size_t whole = bytes / sizeof(quad);
    for (size_t i = 0; i + 1 < LANES / 4; i++) {
        quad part;
        if (i >= whole) break;
        memcpy(&part, (const char *)from + i * sizeof part, sizeof part);
        values = with_quad(values, i, part);
    }
    if (bytes % sizeof(quad))
        values = with_quad(
            values, whole,
            load_short_quad((const char *)from + whole * sizeof(quad), bytes % sizeof(quad)));
    return values;
}

INLINE void store_part(void *to, words values, size_t bytes)
{
    size_t whole = bytes / sizeof(quad);
    for (size_t i = 0; i + 1 < LANES / 4; i++) {
        quad part = quad_at(values, i);
        if (i >= whole) break;
        memcpy((char *)to + i * sizeof part, &part, sizeof part);
    }
    if (bytes % sizeof(quad))
        store_short_quad((char *)to + whole * sizeof(quad), quad_at(values, whole),
                         bytes % sizeof(quad));
}

typedef floats unaligned_floats __attribute__((aligned(4)));
typedef halves unaligned_halves __attribute__((aligned(2)));

typedef union low_halves {
    words whole;
    halves low;
} low_halves;

INLINE floats load_floats(const float *from, uint32_t lanes)
{
    if (lanes == LANES) return *(const unaligned_floats *)from;
    return floats_of_bits(load_part(from, lanes * sizeof *from));
}

INLINE void store_floats(float *to, floats values, uint32_t lanes)
{
    if (lanes == LANES)
        *(unaligned_floats *)to = values;
    else
        store_part(to, bits_of_floats(values), lanes * sizeof *to);
}

INLINE halves load_halves(const uint16_t *from, uint32_t lanes)
{
    if (lanes == LANES) return *(const unaligned_halves *)from;
    return (low_halves){.whole = load_part(from, lanes * sizeof *from)}.low;
}

INLINE void store_halves(uint16_t *to, words values, uint32_t lanes)
{
    halves narrow = halves_of_words(values);
    if (lanes == LANES) {
        *(unaligned_halves *)to = narrow;
        return;
    }
    low_halves part = {.whole = {0}};
    part.low = narrow;
    store_part(to, part.whole, lanes * sizeof *to);
}

/* A row's padding makes its codes a whole number of pairs of bytes. */
INLINE words load_codes(const char *codes, dtype type, size_t column, uint32_t lanes)
{
    const char *from = codes + column * dtype_bits(type) / 8;
    size_t bytes = 2 * divide_up((size_t)lanes * dtype_bits(type), 16);
    quad part;
    if (bytes == sizeof part) {
        memcpy(&part, from, sizeof part);
    } else if (bytes == sizeof(uint64_t)) {
        uint64_t low;
        memcpy(&low, from, sizeof low);
        part = (quad)(long_pair){low, 0};
    } else {
        part = load_short_quad(from, bytes);
    }
    if (type == DTYPE_INT8) return words_of_bytes(part);
    words in_first = words_below(words_from(0), words_all(8));
    return ((in_first & part[0]) | (~in_first & part[1])) >> (words_from(0) % 8 * 4) & 15;
}

/* `type` is not a quantized one. */
INLINE floats load_weights(const char *row, dtype type, size_t column, uint32_t lanes)
{
    if (type == DTYPE_FP32) return load_floats((const float *)row + column, lanes);
    halves values = load_halves((const uint16_t *)row + column, lanes);
    if (type == DTYPE_FP16) return floats_of_fp16(values);
    return floats_of_bits(words_of_halves(values) << 16);
}

/* Of any dtype. In a quantized row, the lanes past `lanes` are not zeros. */
INLINE floats load_any_weights(const char *row, dtype type, size_t column, uint32_t lanes)
{
    if (!dtype_is_quantized(type)) return load_weights(row, type, column, lanes);
    const uint16_t *header = (const uint16_t *)row;
    words codes = load_codes(row + QUANTIZED_HEADER_BYTES, type, column, lanes);
    return floats_multiply_add(floats_of_integers(codes), floats_of_fp16(header[0] + (halves){0}),
                               floats_of_fp16(header[1] + (halves){0}));
}

/* Calls function(..., column, lanes) across `dim` columns: whole vectors, and then the rest. */
#define FOR_EACH_VECTOR(dim, function, ...)                                                        \
    do {                                                                                           \
        size_t whole_columns = (dim) - (dim) % LANES;                                              \
        for (size_t at_column = 0; at_column < whole_columns; at_column += LANES)                  \
            function(__VA_ARGS__, at_column, LANES);                                               \
        if ((dim) % LANES) function(__VA_ARGS__, whole_columns, (dim) % LANES);                    \
    } while (0)
