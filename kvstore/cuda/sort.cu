#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>

#include "kvstore/cuda/profile.cuh"
#include "kvstore/cuda/sort.cuh"

#include <iterator>

template <typename Call>
static status call_cub(work_queue *queue, device_block *scratch, const char *name, Call call)
{
    size_t bytes = 0;
    TRY(cuda_status(call(nullptr, bytes), name));
    TRY(scratch->reserve_bytes(queue->stream, bytes));
    return profiled(name, queue->stream,
                    [&] { return cuda_status(call(scratch->start, bytes), name); });
}

status sort_pairs(work_queue *queue, device_block *scratch, const uint64_t *keys,
                  const uint32_t *values, uint32_t count, int bits, uint64_t *sorted_keys,
                  uint32_t *sorted_values)
{
    if (count == 0) return STATUS_OK;
    return call_cub(queue, scratch, "cub::SortPairs", [&](void *memory, size_t &bytes) {
        return cub::DeviceRadixSort::SortPairs(memory, bytes, keys, sorted_keys, values,
                                               sorted_values, (int)count, 0, bits, queue->stream);
    });
}

/* With CUB's own sum, or a 32-bit count, CUB's scan spills registers on sm_90. */
struct add {
    __device__ uint32_t operator()(uint32_t a, uint32_t b) const
    {
        return a + b;
    }
};

/* Reads as 1 where a key differs from the one before it, and else as 0. */
struct key_changes {
    using value_type = uint32_t;
    using reference = uint32_t;
    using pointer = void;
    using difference_type = ptrdiff_t;
    using iterator_category = std::random_access_iterator_tag;

    const uint64_t *keys;
    ptrdiff_t at;

    __host__ __device__ key_changes operator+(ptrdiff_t distance) const
    {
        return {keys, at + distance};
    }
    __device__ uint32_t operator[](ptrdiff_t distance) const
    {
        return at + distance == 0 || keys[at + distance] != keys[at + distance - 1];
    }
    __device__ uint32_t operator*() const
    {
        return (*this)[0];
    }
};

status count_distinct_so_far(work_queue *queue, device_block *scratch, const uint64_t *sorted_keys,
                             uint32_t count, uint32_t *numbers)
{
    if (count == 0) return STATUS_OK;
    return call_cub(queue, scratch, "cub::InclusiveScan", [&](void *memory, size_t &bytes) {
        return cub::DeviceScan::InclusiveScan(memory, bytes, key_changes{sorted_keys, 0}, numbers,
                                              add(), (size_t)count, queue->stream);
    });
}

/* CUB's kernels have no public names, so sort_load loads them by running them. CUB uses different
 * kernels for few keys and for many. */
status sort_load(work_queue *queue)
{
    constexpr uint32_t MANY = 1 << 14;
    device_array<uint64_t> keys;
    device_array<uint32_t> values;
    device_block scratch;
    TRY(keys.reserve(queue, 2 * MANY));
    TRY(values.reserve(queue, 2 * MANY));
    TRY(queue_fill(queue, keys.data(), 0, keys.capacity));
    TRY(queue_fill(queue, values.data(), 0, values.capacity));
    for (uint32_t count : {MANY, 1U})
        TRY(sort_pairs(queue, &scratch, keys.data(), values.data(), count, 16, keys.data() + MANY,
                       values.data() + MANY));
    TRY(count_distinct_so_far(queue, &scratch, keys.data(), 1, values.data()));
    return queue_wait(queue);
}
