/* Chooses among the kernels' variants at run time. */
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

void store_weights(void *weights, const row_shape *shape, const float *values)
{
    if (shape->type == DTYPE_FP32) {
        memcpy(weights, values, shape->dim * sizeof *values);
        return;
    }
    for (uint32_t i = 0; i < shape->dim; i++)
        ((uint16_t *)weights)[i] = (uint16_t)round_to_nearest(shape->type, values[i]);
}
