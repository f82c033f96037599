#ifndef BENCH_CUDA_DEVICE_CUH
#define BENCH_CUDA_DEVICE_CUH

#include "kvstore/cuda/queue.cuh"

extern "C" {
#include "bench/speed/engine.h"
}

baseline_open_fn dense_gpu_open;

#endif
