/* The standard library stands in for CUB's device-wide sort. */
#pragma once

#include "cub/scratch.cuh"

#include <algorithm>
#include <numeric>
#include <vector>

namespace cub
{
struct DeviceRadixSort {
    template <typename Key, typename Value>
    static cudaError_t SortPairs(void *scratch, size_t &scratch_bytes, const Key *keys,
                                 Key *sorted_keys, const Value *values, Value *sorted_values,
                                 int count, int first_bit, int end_bit, cudaStream_t stream)
    {
        /* CUB has one kernel for a block's worth of keys. For more, it has two that count the
         * digits, and one for each byte. The larger count is taken for any size. */
        static const char kernels[2] = {};
        int launches = 2 + (end_bit - first_bit + 7) / 8;
        return with_scratch(
            scratch, scratch_bytes, count, stream, &kernels[count > 2048], launches, [=] {
                auto digits = [=](int i) {
                    return keys[i] << (64 - end_bit) >> (64 - end_bit + first_bit);
                };
                std::vector<int> order(count);
                std::iota(order.begin(), order.end(), 0);
                std::stable_sort(order.begin(), order.end(),
                                 [&](int a, int b) { return digits(a) < digits(b); });
                for (int i = 0; i < count; i++) {
                    sorted_keys[i] = keys[order[i]];
                    sorted_values[i] = values[order[i]];
                }
            });
    }
};
} // namespace cub
