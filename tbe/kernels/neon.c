/* The kernels for NEON, which every AArch64 CPU has. */
#ifdef __aarch64__

#include <arm_neon.h>

#define LANES 4
#include "tbe/kernels/vector.h"

INLINE floats floats_fused(floats a, floats b, floats c)
{
    return vfmaq_f32(c, a, b);
}

INLINE floats floats_sqrt(floats values)
{
    return vsqrtq_f32(values);
}

INLINE float floats_sum(floats values)
{
    return vaddvq_f32(values);
}

INLINE floats floats_of_fp16(halves values)
{
    return vcvt_f32_f16(vreinterpret_f16_u16(values));
}

INLINE words words_min(words a, words b)
{
    return vminq_u32(a, b);
}

INLINE words words_of_halves(halves values)
{
    return vmovl_u16(values);
}

INLINE words words_of_bytes(quad bytes)
{
    return vmovl_u16(vget_low_u16(vmovl_u8(vget_low_u8(vreinterpretq_u8_u32(bytes)))));
}

INLINE halves halves_of_words(words values)
{
    return vmovn_u32(values);
}

#include "tbe/kernels/variant.h"

const cpu_kernels neon_kernels = KERNELS_NAMED("neon");

#endif
