/* CUB's convention: a call without scratch memory only says how much it needs. */
#pragma once

#include <cuda_runtime.h>

#include <string.h>

template <typename Work>
cudaError_t with_scratch(void *scratch, size_t &bytes, size_t count, cudaStream_t stream,
                         const void *kernel, int launches, Work work)
{
    size_t needed = 256 + count;
    if (!scratch) {
        bytes = needed;
        return cudaSuccess;
    }
    if (bytes < needed || !emulation::is_device_memory(scratch, bytes))
        return cudaErrorInvalidValue;
    emulation::launch(stream, kernel, launches, [=] {
        memset(scratch, 0xff, needed);
        work();
    });
    return cudaSuccess;
}
