#include "kvstore/cuda/launch.cuh"

static const listed_kernel *all_kernels;

listed_kernel::listed_kernel(const void *function) : kernel(function), next(all_kernels)
{
    all_kernels = this;
}

status kernels_load()
{
    cudaFuncAttributes unused;
    for (const listed_kernel *entry = all_kernels; entry; entry = entry->next)
        CUDA_TRY(cudaFuncGetAttributes(&unused, entry->kernel));
    return STATUS_OK;
}
