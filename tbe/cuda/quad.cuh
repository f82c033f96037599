/* Four neighbouring elements of a row: what one thread loads, works on and stores. */
#pragma once

#include "kvstore/cuda/launch.cuh"
#include "tbe/kernels/optim.h"

enum { QUAD = 4 };

struct alignas(16) quad {
    float at[QUAD];
};

#define FOR_QUAD(i) _Pragma("unroll") for (uint32_t i = 0; i < QUAD; i++)

/* The columns at which a team's member has quads. */
#define FOR_COLUMNS(column, us, dim)                                                               \
    _Pragma("unroll 1") for (uint32_t column = QUAD * (us).lane; column < (dim);                   \
                             column += QUAD * (us).size)

static inline __device__ quad load_aligned(const void *address)
{
    float4 values = *static_cast<const float4 *>(address);
    return {{values.x, values.y, values.z, values.w}};
}

static inline __device__ void store_aligned(void *address, quad values)
{
    *static_cast<float4 *>(address) = {values.at[0], values.at[1], values.at[2], values.at[3]};
}

/* The caller's arrays have no padding, and need only a float's alignment. */
static inline __device__ bool is_whole_quad(const float *row, uint32_t column, uint32_t dim)
{
    return column + QUAD <= dim && (uintptr_t)row % sizeof(quad) == 0;
}

/* Zeros past the row's end. */
static inline __device__ quad load_floats(const float *row, uint32_t column, uint32_t dim)
{
    if (is_whole_quad(row, column, dim)) return load_aligned(row + column);
    quad values;
    FOR_QUAD(i) values.at[i] = column + i < dim ? row[column + i] : 0;
    return values;
}

static inline __device__ void store_floats(float *row, uint32_t column, uint32_t dim, quad values)
{
    if (is_whole_quad(row, column, dim)) return store_aligned(row + column, values);
    FOR_QUAD(i) if (column + i < dim) row[column + i] = values.at[i];
}

/* Four weights as their row has them. If it is quantized: its scale and bias, and then the codes.
 */
typedef uint4 packed_quad;

/* Rows are aligned and padded. What lies in the padding means nothing. A null row is zeros. */
static inline __device__ packed_quad load_packed(const char *row, dtype type, uint32_t column)
{
    if (!row) return {};
    if (type == DTYPE_FP32) return *reinterpret_cast<const uint4 *>(row + column * sizeof(float));
    if (!dtype_is_quantized(type)) {
        uint2 halves = *reinterpret_cast<const uint2 *>(row + column * sizeof(uint16_t));
        return {halves.x, halves.y, 0, 0};
    }
    const char *codes = row + QUANTIZED_HEADER_BYTES;
    return {*reinterpret_cast<const uint32_t *>(row),
            type == DTYPE_INT8 ? *reinterpret_cast<const uint32_t *>(codes + column)
                               : *reinterpret_cast<const uint16_t *>(codes + column / 2),
            0, 0};
}

static inline __device__ quad widen(packed_quad packed, dtype type)
{
    if (type == DTYPE_FP32)
        return {{float_of_bits(packed.x), float_of_bits(packed.y), float_of_bits(packed.z),
                 float_of_bits(packed.w)}};
    uint16_t halves[QUAD] = {(uint16_t)packed.x, (uint16_t)(packed.x >> 16), (uint16_t)packed.y,
                             (uint16_t)(packed.y >> 16)};
    quad values;
    if (dtype_is_quantized(type)) {
        uint32_t bits = dtype_bits(type);
        FOR_QUAD(i)
        {
            float code = (float)(packed.y >> i * bits & ((1U << bits) - 1));
            values.at[i] = fmaf(code, float_of_fp16(halves[0]), float_of_fp16(halves[1]));
        }
    } else {
        FOR_QUAD(i)
        values.at[i] = type == DTYPE_FP16 ? float_of_fp16(halves[i]) : float_of_bf16(halves[i]);
    }
    return values;
}

/* `round` gives the 16 bits of a value, given its column. Only the host writes quantized rows. */
template <typename Round>
__device__ void store_weights(char *row, dtype type, uint32_t column, quad values, Round round)
{
    if (type == DTYPE_FP32) return store_aligned(row + column * sizeof(float), values);
    uint16_t halves[QUAD];
    FOR_QUAD(i) halves[i] = (uint16_t)round(values.at[i], column + i);
    *reinterpret_cast<ushort4 *>(row + column * sizeof(uint16_t)) = {halves[0], halves[1],
                                                                     halves[2], halves[3]};
}

static inline __device__ void add_scaled(quad *sum, quad values, float scale)
{
    FOR_QUAD(i) sum->at[i] = fmaf(values.at[i], scale, sum->at[i]);
}

static inline __device__ void add_squares(float *sum, quad values)
{
    FOR_QUAD(i) *sum = fmaf(values.at[i], values.at[i], *sum);
}

static inline __device__ bool is_finite(float value)
{
    return (bits_of_float(value) & BITS_INFINITY) != BITS_INFINITY;
}

static inline __device__ bool is_finite(quad values)
{
    bool finite = true;
    FOR_QUAD(i) finite &= is_finite(values.at[i]);
    return finite;
}

static inline __device__ quad scaled(quad values, float scale)
{
    FOR_QUAD(i) values.at[i] *= scale;
    return values;
}
