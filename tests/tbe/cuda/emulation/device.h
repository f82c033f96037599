/* What the emulation's own files share. */
#pragma once

#include "cuda_runtime.h"

#include <mutex>

namespace emulation
{
/* One lock guards the whole device. */
std::unique_lock<std::recursive_mutex> hold_device();

/* Device memory is accessible only while enqueued work runs. */
void expose_memory(bool exposed);
} // namespace emulation
