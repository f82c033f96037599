/* The standard library stands in for CUB's device-wide scan. */
#pragma once

#include "cub/scratch.cuh"

#include <numeric>

namespace cub
{
struct DeviceScan {
    template <typename T, typename Add>
    static cudaError_t InclusiveScan(void *scratch, size_t &scratch_bytes, T *values, T *sums,
                                     Add add, size_t count, cudaStream_t stream)
    {
        return with_scratch(scratch, scratch_bytes, count, stream,
                            [=] { std::partial_sum(values, values + count, sums, add); });
    }
};
} // namespace cub
