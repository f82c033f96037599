/* Launching kernels, and what their threads share. */
#pragma once

#include "kvstore/cuda/profile.cuh"

enum { BLOCK_THREADS = 256, WARP_THREADS = 32 };

#define KERNEL static __global__ __launch_bounds__(BLOCK_THREADS) void

/* Every kernel that some LAUNCH names joins a list when the library loads. */
struct listed_kernel {
    const void *kernel;
    const listed_kernel *next;
    explicit listed_kernel(const void *function);
};

template <auto kernel>
inline const listed_kernel kernel_listing{reinterpret_cast<const void *>(kernel)};

/* Loads every listed kernel onto the current device. CUDA would load each at its first launch, and
 * might then wait for an NCCL kernel that is itself waiting for another rank. */
status kernels_load();

template <auto kernel, typename... Args>
status launch(const char *name, cudaStream_t stream, uint64_t threads, Args... args)
{
    (void)&kernel_listing<kernel>;
    if (threads == 0) return STATUS_OK;
    cudaLaunchConfig_t config = {};
    config.gridDim = dim3((unsigned)divide_up(threads, BLOCK_THREADS));
    config.blockDim = dim3(BLOCK_THREADS);
    config.stream = stream;
    return profiled(name, stream, [&] {
        return cuda_status(cudaLaunchKernelEx(&config, kernel, args...), name);
    });
}

/* LAUNCH(kernel, stream, threads, arguments...) runs at least that many threads. */
#define LAUNCH(kernel, ...) launch<kernel>(#kernel, __VA_ARGS__)

static inline __device__ uint64_t thread_index()
{
    return (uint64_t)blockIdx.x * BLOCK_THREADS + threadIdx.x;
}

/* Neighbouring threads of a warp that share one row, 16 bytes each. Its size is a power of two. */
struct team {
    uint32_t size, lane;
    uint64_t index;

    __device__ explicit team(uint32_t team_size)
    {
        size = team_size;
        lane = threadIdx.x & (size - 1);
        index = thread_index() >> (__ffs((int)size) - 1);
    }

    /* Writes zeros if `from` is null. */
    __device__ void copy(void *to, const void *from, uint32_t bytes) const
    {
        for (uint32_t i = lane; i < bytes / sizeof(uint4); i += size)
            static_cast<uint4 *>(to)[i] = from ? static_cast<const uint4 *>(from)[i] : uint4{};
    }

    __device__ unsigned members() const
    {
        return UINT32_MAX >> (WARP_THREADS - size) << (threadIdx.x % WARP_THREADS - lane);
    }

    /* Every member of the team makes the calls below, and gets the same bits. */
    __device__ float sum(float value) const
    {
        for (int distance = (int)size / 2; distance > 0; distance /= 2)
            value += __shfl_xor_sync(members(), value, distance);
        return value;
    }

    __device__ float from_leader(float value) const
    {
        return __shfl_xor_sync(members(), value, (int)lane);
    }
};

SHARED_INLINE uint32_t team_size_for(uint32_t dim)
{
    uint32_t size = 1;
    while (size < WARP_THREADS && size * sizeof(uint4) < dim * sizeof(float)) size *= 2;
    return size;
}

/* Binary search: how many of the first `count` indices satisfy `holds`, which must be true for a
 * prefix of them. */
template <typename Predicate>
__device__ uint32_t count_while(uint32_t count, Predicate holds)
{
    uint32_t low = 0;
    while (low < count) {
        uint32_t middle = low + (count - low) / 2;
        if (holds(middle))
            low = middle + 1;
        else
            count = middle;
    }
    return low;
}
