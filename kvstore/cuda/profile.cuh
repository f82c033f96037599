/* With EBBKV_CUDA_PROFILE=1, each kernel, large copy and piece of host work runs alone and is
 * timed. It needs none of NVIDIA's profilers, which many hosts refuse. */
#pragma once

#include "kvstore/cuda/queue.cuh"

struct profile_timer {
    const char *name; /* a literal */
    cudaStream_t stream;
    cudaEvent_t start = nullptr;

    profile_timer(const char *what, cudaStream_t on);
    ~profile_timer();
};

template <typename Work>
auto profiled(const char *name, cudaStream_t stream, Work work)
{
    profile_timer timer(name, stream);
    return work();
}

/* Prints the times so far to stderr, and forgets them. */
void profile_report();
