/* The kernels for AVX2, with FMA and F16C. */
#ifdef __x86_64__

#include <immintrin.h>

#define LANES 8
#include "tbe/kernels/vector.h"

INLINE floats floats_fused(floats a, floats b, floats c)
{
    return _mm256_fmadd_ps(a, b, c);
}

INLINE floats floats_sqrt(floats values)
{
    return _mm256_sqrt_ps(values);
}

INLINE float floats_sum(floats values)
{
    __m128 four = _mm256_castps256_ps128(values) + _mm256_extractf128_ps(values, 1);
    __m128 two = four + _mm_movehl_ps(four, four);
    return two[0] + two[1];
}

INLINE floats floats_of_fp16(halves values)
{
    return _mm256_cvtph_ps((__m128i)values);
}

INLINE words words_min(words a, words b)
{
    return (words)_mm256_min_epu32((__m256i)a, (__m256i)b);
}

INLINE words words_of_halves(halves values)
{
    return (words)_mm256_cvtepu16_epi32((__m128i)values);
}

INLINE words words_of_bytes(quad bytes)
{
    return (words)_mm256_cvtepu8_epi32((__m128i)bytes);
}

INLINE halves halves_of_words(words values)
{
    __m256i wide = (__m256i)values;
    return (halves)_mm_packus_epi32(_mm256_castsi256_si128(wide),
                                    _mm256_extracti128_si256(wide, 1));
}

INLINE quad quad_at(words values, size_t index)
{
    __m256i wide = (__m256i)values;
    return (quad)(index ? _mm256_extracti128_si256(wide, 1) : _mm256_castsi256_si128(wide));
}

INLINE words with_quad(words values, size_t index, quad part)
{
    __m256i wide = (__m256i)values;
    return (words)(index ? _mm256_inserti128_si256(wide, (__m128i)part, 1)
                         : _mm256_inserti128_si256(wide, (__m128i)part, 0));
}

#include "tbe/kernels/variant.h"

const cpu_kernels avx2_kernels = KERNELS_NAMED("avx2");

#endif
