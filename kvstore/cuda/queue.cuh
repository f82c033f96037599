/* Work on the GPU: streams, copies, waits and the arrays that they use. */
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
#include "kvstore/cuda/device_record.h"
}

/* What CUDA's 64-bit atomics take. */
typedef unsigned long long counter;

status cuda_status(cudaError_t result, const char *call);
#define CUDA_TRY(call) TRY(cuda_status((call), #call))

status device_exists(int device);

/* Refuses a stream that is being captured into a CUDA graph. */
status check_not_capturing(cudaStream_t stream);

/* Makes a device current until the end of the scope. */
struct device_scope {
    int previous = -1;
    status enter(int device);
    void leave();
    ~device_scope();
};

/* cudaFree and cudaFreeHost wait for the whole device, and so for ever if an NCCL kernel is waiting
 * for a dead rank. After this call, the process's blocks use neither: GPU memory is freed in stream
 * order, and pinned memory is kept for later blocks. So destroy a block only once no work on any
 * stream uses it. */
void never_wait_to_free();

/* Frees the pinned memory that no block has. Waits for the whole device. */
void free_spare_pinned_memory();

struct pinned_allocation;

struct pinned_block {
    void *start = nullptr;
    size_t capacity = 0;
    pinned_allocation *allocations = nullptr; /* that of `start`, and then outgrown ones */
    status reserve_bytes(size_t bytes);
    void release(); /* does nothing after never_wait_to_free */
    size_t held_bytes() const;
    pinned_block() = default;
    pinned_block(const pinned_block &) = delete;
    ~pinned_block();
};

struct work_queue {
    cudaStream_t stream; /* of the call under way */
    cudaStream_t side;   /* its own, for calls that come with no stream */
    cudaEvent_t marker;

    counter waits; /* by queue_wait, so far */

    /* A ring for queue_write. Of all the bytes so far, the GPU is known to have read the first
     * `written_done`. */
    pinned_block written;
    uint64_t written_end, written_done;

    /* A stream can be stuck behind a rank that has died, so every wait calls this, and ends if it
     * fails. */
    status (*keep_waiting)(void *context, double seconds);
    void *context;
};

status queue_open(work_queue *queue);
void queue_close(work_queue *queue);

/* Makes future work on `later` wait for all work that is on `earlier` now. */
status stream_follow(cudaStream_t later, cudaStream_t earlier, cudaEvent_t marker);

/* The host sync: waits for all work so far. */
status queue_wait(work_queue *queue);

/* Waits for an event that has been recorded. */
status queue_wait_for(work_queue *queue, cudaEvent_t event);

/* Copies a small array from any host memory, which is free again on return. */
status queue_write(work_queue *queue, void *to, const void *from, size_t bytes);

/* Copies from pinned memory, which is free again after the next queue_wait. */
status queue_send(work_queue *queue, void *to, const void *from, size_t bytes);

/* Copies into pinned memory. The bytes are there after the next queue_wait. */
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

struct host_block {
    void *start = nullptr;
    size_t capacity = 0;
    status reserve_bytes(size_t bytes);
    host_block() = default;
    host_block(const host_block &) = delete;
    ~host_block();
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
struct host_array : host_block {
    T *data() const
    {
        return static_cast<T *>(start);
    }
    status reserve(size_t count)
    {
        return reserve_bytes(count * sizeof(T));
    }
};

/* Allocates a zeroed struct that has the array types above as members. */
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
