/* The lanes that tbe/kernels/optim.h and tbe/kernels/rounding.h compute on. Here there is one lane:
 * a CUDA thread's, or plain host code's. A CPU kernel includes tbe/kernels/vector.h first, and so
 * gets a register's worth under the same names. C's operators work on scalars and vectors alike. */
#pragma once

#include "kvstore/row/half.h"

#ifndef LANES_ARE_VECTORS

typedef float floats;
typedef uint32_t words;

SHARED_INLINE floats floats_all(float value)
{
    return value;
}

SHARED_INLINE words words_all(uint32_t value)
{
    return value;
}

SHARED_INLINE floats floats_of_bits(words bits)
{
    return float_of_bits(bits);
}

SHARED_INLINE words bits_of_floats(floats values)
{
    return bits_of_float(values);
}

/* The value of each word, read as signed. */
SHARED_INLINE floats floats_of_integers(words integers)
{
    return (float)(int32_t)integers;
}

/* a * b + c with one rounding, whatever that costs. */
SHARED_INLINE floats floats_fused(floats a, floats b, floats c)
{
    return fmaf(a, b, c);
}

/* a * b + c, fused where that is the faster way. */
SHARED_INLINE floats floats_multiply_add(floats a, floats b, floats c)
{
    return fmaf(a, b, c);
}

SHARED_INLINE floats floats_sqrt(floats values)
{
    return sqrtf(values);
}

/* All ones where a < b, else zero. Both are below 2^31. */
SHARED_INLINE words words_below(words a, words b)
{
    return a < b ? UINT32_MAX : 0;
}

SHARED_INLINE words words_min(words a, words b)
{
    return MIN(a, b);
}

#endif
