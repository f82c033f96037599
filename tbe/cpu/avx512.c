/* The kernels for AVX-512 (F, BW, DQ and VL). */
#ifdef __x86_64__

#include <immintrin.h>

#define LANES 16
#include "tbe/cpu/vector.h"

INLINE floats floats_fused(floats a, floats b, floats c)
{
    return _mm512_fmadd_ps(a, b, c);
}

INLINE floats floats_multiply_add(floats a, floats b, floats c)
{
    return floats_fused(a, b, c);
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

INLINE halves halves_of_words(words values)
{
    return (halves)_mm512_cvtepi32_epi16((__m512i)values);
}

INLINE __mmask32 mask_of_bytes(size_t bytes)
{
    return (1U << bytes / 2) - 1;
}

INLINE words load_part(const void *from, size_t bytes)
{
    return (words)_mm512_maskz_loadu_epi16(mask_of_bytes(bytes), from);
}

INLINE void store_part(void *to, words values, size_t bytes)
{
    _mm512_mask_storeu_epi16(to, mask_of_bytes(bytes), (__m512i)values);
}

#include "tbe/cpu/variant.h"

const cpu_kernels avx512_kernels = KERNELS_NAMED("avx512");

#endif
