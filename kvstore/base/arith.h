/* Small arithmetic that host and device code share. */
#pragma once

#include <stdint.h>

#ifdef __CUDACC__
#define SHARED_INLINE static inline __host__ __device__
#else
#define SHARED_INLINE static inline
#endif

/* These evaluate an argument twice. */
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CLAMP(value, low, high) MIN(MAX(value, low), high)

#define COUNT_OF(array) (sizeof(array) / sizeof *(array))

#define KIB (UINT64_C(1) << 10)
#define MIB (UINT64_C(1) << 20)
#define GIB (UINT64_C(1) << 30)
#define HUGE_PAGE (2 * MIB)

SHARED_INLINE uint64_t divide_up(uint64_t value, uint64_t divisor)
{
    return (value + divisor - 1) / divisor;
}

SHARED_INLINE uint64_t round_up(uint64_t value, uint64_t multiple)
{
    return divide_up(value, multiple) * multiple;
}

/* The upper 64 bits of a * b: b scaled by the fraction a / 2^64. */
SHARED_INLINE uint64_t multiply_high(uint64_t a, uint64_t b)
{
    return (uint64_t)(((__uint128_t)a * b) >> 64);
}
