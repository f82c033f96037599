/* Rounding fp32 to fp16 and bf16, on host and device. Each result is in the low half of its word.
 * A finite value that is too large becomes the largest finite one; infinity and NaN stay. */
#pragma once

#include "tbe/kernels/lanes.h"

/* The bits of fp32 values. */
#define BITS_MAGNITUDE 0x7fffffffU
#define BITS_INFINITY 0x7f800000U
#define BITS_FP16_MAX 0x477fe000U
#define BITS_FP16_MIN_NORMAL 0x38800000U
#define BITS_BF16_MAX 0x7f7f0000U

SHARED_INLINE words saturated_magnitude(floats values, uint32_t largest)
{
    return words_min(bits_of_floats(values) & BITS_MAGNITUDE, words_all(largest));
}

/* Gives a saturated magnitude its sign back, and its infinity or NaN. */
SHARED_INLINE words half_finish(words half, floats values)
{
    words bits = bits_of_floats(values);
    words magnitude = bits & BITS_MAGNITUDE;
    half -= words_below(words_all(BITS_INFINITY - 1), magnitude); /* infinity follows the largest */
    half |= words_below(words_all(BITS_INFINITY), magnitude) >> 17;
    return half | (bits >> 31 << 15);
}

/* Adds `carry` to the 13 bits that fp16 lacks, and drops them. A subnormal is lifted into the
 * lowest normal binade for this, where fp16's spacing is the same. */
SHARED_INLINE words fp16_truncate(words magnitude, words carry)
{
    words subnormal = words_below(magnitude, words_all(BITS_FP16_MIN_NORMAL));
    floats lifted = floats_of_bits(magnitude) + floats_of_bits(subnormal & BITS_FP16_MIN_NORMAL);
    return ((bits_of_floats(lifted) + carry) >> 13) - (112U << 10) - (subnormal & (1U << 10));
}

/* Ties go to even. `type` is DTYPE_FP16 or DTYPE_BF16. */
SHARED_INLINE words round_to_nearest(dtype type, floats values)
{
    if (type == DTYPE_BF16) {
        words magnitude = saturated_magnitude(values, BITS_BF16_MAX);
        return half_finish((magnitude + 0x7fffU + (magnitude >> 16 & 1U)) >> 16, values);
    }
    /* The adder does the rounding, when the sum's last bit is worth fp16's spacing. */
    words magnitude = saturated_magnitude(values, BITS_FP16_MAX);
    words subnormal = words_below(magnitude, words_all(BITS_FP16_MIN_NORMAL));
    words binade = (magnitude & BITS_INFINITY & ~subnormal) | (subnormal & BITS_FP16_MIN_NORMAL);
    floats shifter = floats_of_bits(binade + (13U << 23));
    floats rounded = (floats_of_bits(magnitude) + shifter) - shifter;
    return half_finish(fp16_truncate(bits_of_floats(rounded), words_all(0)), values);
}

/* Picks each neighbour with a chance in proportion to its closeness, given 32 random bits. */
SHARED_INLINE words round_stochastically(dtype type, floats values, words noise)
{
    words half = type == DTYPE_BF16
                     ? (saturated_magnitude(values, BITS_BF16_MAX) + (noise >> 16)) >> 16
                     : fp16_truncate(saturated_magnitude(values, BITS_FP16_MAX), noise >> 19);
    return half_finish(half, values);
}
