/* Reading weights of any dtype, on host and device. */
#pragma once

#include "kvstore/row/row.h"

SHARED_INLINE float float_of_bits(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

SHARED_INLINE uint32_t bits_of_float(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

SHARED_INLINE float float_of_bf16(uint16_t half)
{
    return float_of_bits((uint32_t)half << 16);
}

SHARED_INLINE float float_of_fp16(uint16_t half)
{
#ifdef __CUDA_ARCH__
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
    return value;
#else
    uint32_t sign = (uint32_t)(half & 0x8000) << 16;
    uint32_t rest = half & 0x7fff;
    if (rest >= 0x7c00) return float_of_bits(sign | 0x7f800000 | rest << 13);
    if (rest >= 0x0400) return float_of_bits(sign | ((rest << 13) + (112U << 23)));
    return float_of_bits(sign | bits_of_float((float)rest * 0x1p-24F));
#endif
}

SHARED_INLINE float quantized_weight_at(const void *weights, dtype type, size_t index)
{
    const uint16_t *header = (const uint16_t *)weights;
    const uint8_t *codes = (const uint8_t *)weights + QUANTIZED_HEADER_BYTES;
    int code = type == DTYPE_INT8 ? codes[index] : codes[index / 2] >> index % 2 * 4 & 15;
    return (float)code * float_of_fp16(header[0]) + float_of_fp16(header[1]);
}

SHARED_INLINE float weight_at(const void *weights, dtype type, size_t index)
{
    if (type == DTYPE_FP32) return ((const float *)weights)[index];
    if (dtype_is_quantized(type)) return quantized_weight_at(weights, type, index);
    uint16_t half = ((const uint16_t *)weights)[index];
    return type == DTYPE_FP16 ? float_of_fp16(half) : float_of_bf16(half);
}

SHARED_INLINE void widen_weights(const void *weights, const row_shape *shape, float *values)
{
    if (shape->type == DTYPE_FP32)
        memcpy(values, weights, shape->dim * sizeof(float));
    else
        for (size_t i = 0; i < shape->dim; i++) values[i] = weight_at(weights, shape->type, i);
}
