/* Work on the GPU: launches, copies, waits and the arrays that they use. */
#pragma once

#include <cuda_runtime.h>

#include <math.h>
#include <new>
#include <stdlib.h>
#include <string.h>

extern "C" {
#include "kvstore/base/alloc.h"
#include "kvstore/base/arith.h"
#include "kvstore/base/clock.h"
#include "kvstore/cuda/host_calls.h"
}

/* What CUDA's 64-bit atomics take. */
typedef unsigned long long counter;

status cuda_status(cudaError_t result, const char *call);
#define CUDA_TRY(call) TRY(cuda_status((call), #call))

status device_exists(int device);

/* Makes a device current until the end of the scope. */
struct device_scope {
    int previous = -1;
    status enter(int device);
    ~device_scope();
};

struct work_queue {
    cudaStream_t stream; /* of the call under way */
    cudaStream_t side;   /* for rows that cross the bus */
    cudaEvent_t marker;

    /* A stream can be stuck behind a rank that has died, so the host has a say in every wait. */
    status (*keep_waiting)(void *context, double seconds);
    void *context;
};

status queue_open(work_queue *queue);
void queue_close(work_queue *queue);

/* What `later` is given from now on runs after all that `earlier` has been given so far. */
status stream_follow(cudaStream_t later, cudaStream_t earlier, cudaEvent_t marker);

/* The host sync: waits for all work so far. */
status queue_wait(work_queue *queue);

/* Copies a small array from any host memory, which is free again on return. It writes whole
 * 4-byte words, for which a device_array always has room. */
status queue_write(work_queue *queue, void *to, const void *from, size_t bytes);

/* Copies between pinned and device memory on the side stream, in order with the queue. */
status queue_transfer(work_queue *queue, void *to, const void *from, size_t bytes,
                      cudaMemcpyKind kind);

/* Copies a small result into pinned memory. It is there after the next queue_wait. */
status queue_read(work_queue *queue, void *to, const void *from, size_t bytes);

status queue_fill(work_queue *queue, void *to, int byte, size_t bytes);

/* ---- Arrays that are reused from call to call. Growing one loses its contents ---- */

struct device_block {
    void *start = nullptr;
    size_t capacity = 0;
    status reserve_bytes(cudaStream_t stream, size_t bytes);
    device_block() = default;
    device_block(const device_block &) = delete;
    ~device_block();
};

struct pinned_block {
    void *start = nullptr;
    size_t capacity = 0;
    status reserve_bytes(size_t bytes);
    void release(); /* waits for the whole device */
    pinned_block() = default;
    pinned_block(const pinned_block &) = delete;
    ~pinned_block();
};

struct host_block : buffer {
    host_block() : buffer()
    {
    }
    host_block(const host_block &) = delete;
    ~host_block()
    {
        buffer_free(this);
    }
};

template <typename T>
struct device_array : device_block {
    T *data() const
    {
        return static_cast<T *>(start);
    }
    status reserve(work_queue *queue, size_t count)
    {
        return reserve_bytes(queue->stream, count * sizeof(T));
    }
    status assign(work_queue *queue, const T *values, size_t count)
    {
        TRY(reserve(queue, count));
        return queue_write(queue, start, values, count * sizeof(T));
    }
};

template <typename T>
struct pinned_array : pinned_block {
    T *data() const
    {
        return static_cast<T *>(start);
    }
    status reserve(size_t count)
    {
        return reserve_bytes(count * sizeof(T));
    }
    status read(work_queue *queue, const T *values, size_t count)
    {
        TRY(reserve(count));
        return queue_read(queue, start, values, count * sizeof(T));
    }
};

template <typename T>
struct host_array : private host_block {
    T *data() const
    {
        return static_cast<T *>(buffer::data);
    }
    status reserve(size_t count)
    {
        return buffer_reserve(this, count * sizeof(T));
    }
};

/* For structs that hold such arrays. They start zeroed. */
template <typename T>
status create(T **object)
{
    TRY(ALLOC(*object, 1));
    new (*object) T();
    return STATUS_OK;
}

template <typename T>
void destroy(T *object)
{
    object->~T();
    free(object);
}

/* ---- Kernels ---- */

enum { BLOCK_THREADS = 256, WARP_THREADS = 32 };

#define KERNEL static __global__ __launch_bounds__(BLOCK_THREADS) void

/* Runs at least `threads` threads. */
template <typename... Params, typename... Args>
status launch(cudaStream_t stream, uint64_t threads, void (*kernel)(Params...), Args... args)
{
    if (threads == 0) return STATUS_OK;
    cudaLaunchConfig_t config = {};
    config.gridDim = dim3((unsigned)divide_up(threads, BLOCK_THREADS));
    config.blockDim = dim3(BLOCK_THREADS);
    config.stream = stream;
    return cuda_status(cudaLaunchKernelEx(&config, kernel, args...), "a kernel launch");
}

static inline __device__ uint64_t thread_index()
{
    return (uint64_t)blockIdx.x * BLOCK_THREADS + threadIdx.x;
}

/* Neighbouring threads of a warp that share one row, 16 bytes each. Its size is a power of two. */
struct team {
    uint32_t size, lane;
    uint64_t index;

    __device__ explicit team(uint32_t team_size)
    {
        size = team_size;
        lane = threadIdx.x & (size - 1);
        index = thread_index() >> (__ffs((int)size) - 1);
    }

    /* Writes zeros if `from` is null. */
    __device__ void copy(void *to, const void *from, uint32_t bytes) const
    {
        for (uint32_t i = lane; i < bytes / sizeof(uint4); i += size)
            static_cast<uint4 *>(to)[i] = from ? static_cast<const uint4 *>(from)[i] : uint4{};
    }

    __device__ unsigned members() const
    {
        return UINT32_MAX >> (WARP_THREADS - size) << (threadIdx.x % WARP_THREADS - lane);
    }

    /* Every member of the team makes the calls below, and gets the same bits. */
    __device__ float sum(float value) const
    {
        for (int distance = (int)size / 2; distance > 0; distance /= 2)
            value += __shfl_xor_sync(members(), value, distance);
        return value;
    }

    __device__ float from_leader(float value) const
    {
        return __shfl_xor_sync(members(), value, (int)lane);
    }
};

static inline uint32_t team_size_for(uint32_t dim)
{
    uint32_t size = 1;
    while (size < WARP_THREADS && size * sizeof(uint4) < dim * sizeof(float)) size *= 2;
    return size;
}

/* How many of the first `count` indices satisfy `holds`, which is true and then false. */
template <typename Predicate>
__device__ uint32_t count_while(uint32_t count, Predicate holds)
{
    uint32_t low = 0;
    while (low < count) {
        uint32_t middle = low + (count - low) / 2;
        if (holds(middle))
            low = middle + 1;
        else
            count = middle;
    }
    return low;
}
