#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>

#include "kvstore/cuda/sort.cuh"

template <typename Call>
static status call_cub(work_queue *queue, device_block *scratch, const char *name, Call call)
{
    size_t bytes = 0;
    TRY(cuda_status(call(nullptr, bytes), name));
    TRY(scratch->reserve_bytes(queue->stream, bytes));
    return cuda_status(call(scratch->start, bytes), name);
}

status sort_pairs(work_queue *queue, device_block *scratch, const uint64_t *keys,
                  const uint32_t *values, uint32_t count, int bits, uint64_t *sorted_keys,
                  uint32_t *sorted_values)
{
    if (count == 0) return STATUS_OK;
    return call_cub(queue, scratch, "a sort", [&](void *memory, size_t &bytes) {
        return cub::DeviceRadixSort::SortPairs(memory, bytes, keys, sorted_keys, values,
                                               sorted_values, (int)count, 0, bits, queue->stream);
    });
}

/* With its own sum, or a 32-bit count, CUB's scan spills registers on sm_90. */
struct add {
    __device__ uint32_t operator()(uint32_t a, uint32_t b) const
    {
        return a + b;
    }
};

status running_sums(work_queue *queue, device_block *scratch, uint32_t *values, uint32_t count)
{
    if (count == 0) return STATUS_OK;
    return call_cub(queue, scratch, "a scan", [&](void *memory, size_t &bytes) {
        return cub::DeviceScan::InclusiveScan(memory, bytes, values, values, add(), (size_t)count,
                                              queue->stream);
    });
}
