/* Shadows CUDA C++, so that a host compiler builds the .cu files as they are. Blocks, and the
 * threads of a block, run in shuffled order, and threads give way to each other at atomics. */
#pragma once

#include "cuda_runtime_api.h"

#include <functional>

#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static /* blocks take turns, and see what the last one left */

struct dim3 {
    unsigned x;
    dim3(unsigned length = 1) : x(length)
    {
    }
};

struct alignas(16) float4 {
    float x, y, z, w;
};

struct alignas(16) uint4 {
    unsigned x, y, z, w;
};

struct alignas(8) uint2 {
    unsigned x, y;
};

struct alignas(8) ushort4 {
    unsigned short x, y, z, w;
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

struct cudaLaunchConfig_t {
    dim3 gridDim, blockDim;
    cudaStream_t stream;
};

namespace emulation
{
/* `work` returns false if it is waiting for another process, and is then tried again. */
void enqueue(cudaStream_t stream, std::function<bool()> work);
/* `kernel` names what has to be loaded, and `count` is the launches that the work stands for. */
void launch(cudaStream_t stream, const void *kernel, int count, std::function<void()> work);
void run_grid(unsigned blocks, unsigned threads, const std::function<void()> &kernel);
void maybe_give_way();
bool is_device_memory(const void *pointer, size_t bytes);
[[noreturn]] void die(const char *why);
} // namespace emulation

template <typename... Params, typename... Args>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t *config, void (*kernel)(Params...),
                               Args &&...args)
{
    unsigned blocks = config->gridDim.x, threads = config->blockDim.x;
    if (blocks == 0 || threads == 0 || threads > 1024) return cudaErrorInvalidConfiguration;
    emulation::launch(config->stream, reinterpret_cast<const void *>(kernel), 1,
                      [=] { emulation::run_grid(blocks, threads, [&] { kernel(args...); }); });
    return cudaSuccess;
}

inline int __ffs(int bits)
{
    return __builtin_ffs(bits);
}

void __syncthreads();
float __shfl_xor_sync(unsigned mask, float value, int lane_bits);

template <typename T>
T atomicCAS(T *address, T expected, T value)
{
    emulation::maybe_give_way();
    T old = *address;
    if (old == expected) *address = value;
    return old;
}

template <typename T, typename Combine>
T emulated_atomic(T *address, Combine combine)
{
    emulation::maybe_give_way();
    T old = *address;
    *address = combine(old);
    return old;
}

template <typename T>
T atomicAdd(T *address, T value)
{
    static_assert(T(0.5) == 0, "floating-point atomics make results depend on timing");
    return emulated_atomic(address, [=](T old) { return old + value; });
}

template <typename T>
T atomicAnd(T *address, T value)
{
    return emulated_atomic(address, [=](T old) { return old & value; });
}

template <typename T>
T atomicMin(T *address, T value)
{
    return emulated_atomic(address, [=](T old) { return value < old ? value : old; });
}

template <typename T>
T atomicMax(T *address, T value)
{
    return emulated_atomic(address, [=](T old) { return value > old ? value : old; });
}
