/* The kernels for AVX-512 (F, BW, DQ and VL). */
#ifdef __x86_64__

#include <immintrin.h>

#define LANES 16
#include "tbe/kernels/vector.h"

INLINE floats floats_fused(floats a, floats b, floats c)
{
    return _mm512_fmadd_ps(a, b, c);
}

INLINE floats floats_sqrt(floats values)
{
    return _mm512_sqrt_ps(values);
}

INLINE float floats_sum(floats values)
{
    return _mm512_reduce_add_ps(values);
}

INLINE floats floats_of_fp16(halves values)
{
    return _mm512_cvtph_ps((__m256i)values);
}

INLINE words words_min(words a, words b)
{
    return (words)_mm512_min_epu32((__m512i)a, (__m512i)b);
}

INLINE words words_of_halves(halves values)
{
    return (words)_mm512_cvtepu16_epi32((__m256i)values);
}

INLINE words words_of_bytes(quad bytes)
{
    return (words)_mm512_cvtepu8_epi32((__m128i)bytes);
}

INLINE halves halves_of_words(words values)
{
    return (halves)_mm512_cvtepi32_epi16((__m512i)values);
}

INLINE quad quad_at(words values, size_t index)
{
    return (quad)_mm512_castsi512_si128(
        _mm512_permutexvar_epi32((__m512i)words_from(4 * index), (__m512i)values));
}

INLINE words with_quad(words values, size_t index, quad part)
{
    return (words)_mm512_mask_broadcast_i32x4((__m512i)values, 0xfU << 4 * index, (__m128i)part);
}

#include "tbe/kernels/variant.h"

const cpu_kernels avx512_kernels = KERNELS_NAMED("avx512");

#endif
