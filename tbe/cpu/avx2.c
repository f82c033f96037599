/* The kernels for AVX2, with FMA and F16C. */
#ifdef __x86_64__

#include <immintrin.h>

#define LANES 8
#include "tbe/cpu/vector.h"

INLINE floats floats_fused(floats a, floats b, floats c)
{
    return _mm256_fmadd_ps(a, b, c);
}

INLINE floats floats_multiply_add(floats a, floats b, floats c)
{
    return floats_fused(a, b, c);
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

INLINE halves halves_of_words(words values)
{
    __m256i wide = (__m256i)values;
    return (halves)_mm_packus_epi32(_mm256_castsi256_si128(wide),
                                    _mm256_extracti128_si256(wide, 1));
}

INLINE __m256i mask_of_bytes(size_t bytes)
{
    return (__m256i)words_below(words_from(0), words_all((uint32_t)bytes / 4));
}

INLINE words load_part(const void *from, size_t bytes)
{
    if (bytes % 4) return load_part_by_copy(from, bytes);
    return (words)_mm256_maskload_epi32(from, mask_of_bytes(bytes));
}

INLINE void store_part(void *to, words values, size_t bytes)
{
    if (bytes % 4)
        store_part_by_copy(to, values, bytes);
    else
        _mm256_maskstore_epi32(to, mask_of_bytes(bytes), (__m256i)values);
}

#include "tbe/cpu/variant.h"

const cpu_kernels avx2_kernels = KERNELS_NAMED("avx2");

#endif
