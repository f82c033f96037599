/* A loop stands in for CUB's device-wide scan. */
#pragma once

#include "cub/scratch.cuh"

namespace cub
{
struct DeviceScan {
    template <typename Input, typename T, typename Add>
    static cudaError_t InclusiveScan(void *scratch, size_t &scratch_bytes, Input values, T *sums,
                                     Add add, size_t count, cudaStream_t stream)
    {
        static const char kernel = 0;
        return with_scratch(scratch, scratch_bytes, count, stream, &kernel, 2, [=] {
            for (size_t i = 0; i < count; i++) sums[i] = i ? add(sums[i - 1], values[i]) : *values;
        });
    }
};
} // namespace cub
