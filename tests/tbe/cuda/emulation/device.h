/* What the emulation's own files share. */
#pragma once

#include "cuda_runtime.h"

#include <mutex>

namespace emulation
{
/* One lock guards the whole device. */
std::unique_lock<std::recursive_mutex> lock_device();

/* Device memory is accessible only while enqueued work runs. */
void expose_memory(bool exposed);

/* See EBBKV_EMULATION_EAGER. */
bool is_eager();

/* NCCL's operations that are on a stream and have not ended. */
extern int nccl_kernels;

/* From NCCL's call until its launch, nothing else may join the stream or be recorded on it. */
void reserve_stream(cudaStream_t stream, bool reserved);
} // namespace emulation
