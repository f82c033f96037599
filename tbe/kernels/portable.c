/* The kernels for any CPU, on whatever vectors the compiler may assume. */
#include "kvstore/row/half.h"

#define LANES 4
#define FUSING_IS_SLOW
#include "tbe/kernels/vector.h"

INLINE floats floats_fused(floats a, floats b, floats c)
{
    for (int i = 0; i < LANES; i++) c[i] = fmaf(a[i], b[i], c[i]);
    return c;
}

INLINE floats floats_sqrt(floats values)
{
    for (int i = 0; i < LANES; i++) values[i] = sqrtf(values[i]);
    return values;
}

INLINE float floats_sum(floats values)
{
    return (values[0] + values[2]) + (values[1] + values[3]);
}

/* Out of line, because it is long and the kernels use it in many places. */
static __attribute__((noinline, const)) floats convert_fp16(halves values)
{
    floats wide = {0};
    for (int i = 0; i < LANES; i++) wide[i] = float_of_fp16(values[i]);
    return wide;
}

INLINE floats floats_of_fp16(halves values)
{
    return convert_fp16(values);
}

INLINE words words_min(words a, words b)
{
    words below = (words)(a < b);
    return (a & below) | (b & ~below);
}

INLINE words words_of_halves(halves values)
{
    return __builtin_convertvector(values, words);
}

INLINE words words_of_bytes(quad bytes)
{
    return words_all(bytes[0]) >> words_from(0) * 8 & 255;
}

INLINE halves halves_of_words(words values)
{
    return __builtin_convertvector(values, halves);
}

#include "tbe/kernels/variant.h"

const cpu_kernels portable_kernels = KERNELS_NAMED("portable");
