/* Stands in for this folder in a build without CUDA. */
#include "bench/speed/engine.h"

status cuda_device_open(int ordinal, const bench_device **found)
{
    (void)found;
    return FAIL(STATUS_DEVICE_ERROR, "--device cuda:%d: this program was built without CUDA",
                ordinal);
}
