#pragma once

#include "kvstore/cuda/queue.cuh"

extern "C" {
#include "bench/speed/engine.h"
}

baseline_open_fn dense_gpu_open;
