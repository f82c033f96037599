/* What the emulation's own files share. */
#ifndef TESTS_TBE_CUDA_EMULATION_DEVICE_H
#define TESTS_TBE_CUDA_EMULATION_DEVICE_H

#include "cuda_runtime.h"

#include <mutex>

namespace emulation
{
/* One lock guards the whole device. */
std::unique_lock<std::recursive_mutex> hold_device();

/* Device memory is accessible only while enqueued work runs. */
void expose_memory(bool exposed);
} // namespace emulation

#endif
