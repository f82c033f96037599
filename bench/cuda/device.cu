/* A GPU as the benchmark's device. All work is on the default stream. */
#include "bench/cuda/device.cuh"

static status allocate(size_t bytes, void **memory)
{
    *memory = nullptr;
    CUDA_TRY(cudaMalloc(memory, MAX(bytes, 1)));
    CUDA_TRY(cudaMemsetAsync(*memory, 0, bytes, nullptr));
    return STATUS_OK;
}

static void release(void *memory, size_t)
{
    (void)cudaFree(memory);
}

static status finish()
{
    return cuda_status(cudaDeviceSynchronize(), "cudaDeviceSynchronize");
}

static status copy(void *to, const void *from, size_t bytes)
{
    cudaPointerAttributes target;
    CUDA_TRY(cudaPointerGetAttributes(&target, to));
    CUDA_TRY(cudaMemcpy(to, from, bytes,
                        target.type == cudaMemoryTypeDevice ? cudaMemcpyHostToDevice
                                                            : cudaMemcpyDeviceToHost));
    return finish();
}

status cuda_device_open(int ordinal, const bench_device **found)
{
    static const bench_device gpu = {allocate, release, copy, finish, dense_gpu_open};
    TRY(device_exists(ordinal));
    CUDA_TRY(cudaSetDevice(ordinal));
    *found = &gpu;
    return STATUS_OK;
}
