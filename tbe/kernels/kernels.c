/* Chooses among the kernels' variants at run time, and stores single rows. */
#include "tbe/kernels/kernels.h"

#include "tbe/kernels/rounding.h"

#include <stdlib.h>
#include <strings.h>

extern const cpu_kernels avx512_kernels, avx2_kernels, neon_kernels, portable_kernels;

const cpu_kernels *cpu_kernels_at(size_t index)
{
    const cpu_kernels *variants[3];
    size_t count = 0;
#if defined(__x86_64__)
    /* The builtins also check that the OS saves the registers. AVX2 with FMA implies F16C. */
    bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
        variants[count++] = &avx512_kernels;
    if (has_avx2) variants[count++] = &avx2_kernels;
#elif defined(__aarch64__)
    variants[count++] = &neon_kernels;
#endif
    variants[count++] = &portable_kernels;
    return index < count ? variants[index] : NULL;
}

const cpu_kernels *cpu_kernels_choose(void)
{
    const char *name = getenv("EBBKV_KERNELS");
    for (size_t index = 0;; index++) {
        const cpu_kernels *variant = cpu_kernels_at(index);
        if (!variant || !name || !*name || strcasecmp(variant->name, name) == 0) return variant;
    }
}

/* FBGEMM's arithmetic, so that its quantizer gives the same bytes. */
static void quantize(void *weights, const row_shape *shape, const float *values)
{
    float low = values[0], high = values[0];
    for (uint32_t i = 1; i < shape->dim; i++) {
        low = MIN(low, values[i]);
        high = MAX(high, values[i]);
    }
    uint16_t *header = weights;
    uint32_t bits = dtype_bits(shape->type);
    float top = (float)((1U << bits) - 1);
    header[1] = (uint16_t)round_to_nearest(DTYPE_FP16, low);
    float bias = float_of_fp16(header[1]);
    header[0] = (uint16_t)round_to_nearest(DTYPE_FP16, (high - bias) / top);
    if (float_of_fp16(header[0]) == 0) header[0] = (uint16_t)round_to_nearest(DTYPE_FP16, 1);

    float inverse = 1 / float_of_fp16(header[0]);
    uint8_t *codes = (uint8_t *)weights + QUANTIZED_HEADER_BYTES;
    for (uint32_t i = 0; i < shape->dim; i++) {
        float place = (values[i] - bias) * inverse;
        long code = lrintf(CLAMP(place, 0, top));
        codes[i * bits / 8] |= (uint8_t)(code << i * bits % 8);
    }
}

void store_weights(void *weights, const row_shape *shape, const float *values)
{
    if (shape->type == DTYPE_FP32) {
        memcpy(weights, values, shape->dim * sizeof *values);
        return;
    }
    memset(weights, 0, shape_weight_bytes(shape));
    if (dtype_is_quantized(shape->type)) {
        quantize(weights, shape, values);
        return;
    }
    for (uint32_t i = 0; i < shape->dim; i++)
        ((uint16_t *)weights)[i] = (uint16_t)round_to_nearest(shape->type, values[i]);
}
