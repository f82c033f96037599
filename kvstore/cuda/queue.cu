#include "kvstore/cuda/queue.cuh"

#include <atomic>
#include <mutex>
#include <sched.h>

/* Enough for a step on thousands of features. */
enum { WRITE_ROOM = 400 << 10 };

status cuda_status(cudaError_t result, const char *call)
{
    if (result == cudaSuccess) return STATUS_OK;
    (void)cudaGetLastError(); /* clears the error, which CUB would report as its own */
    return FAIL(STATUS_DEVICE_ERROR, "CUDA error in %s: %s", call, cudaGetErrorString(result));
}

static status allocation_status(cudaError_t result, const char *memory, size_t bytes)
{
    status code = cuda_status(result, "an allocation");
    if (result != cudaErrorMemoryAllocation) return code;
    return FAIL(STATUS_NO_MEMORY, "out of %s memory: could not allocate %zu bytes", memory, bytes);
}

status device_exists(int device)
{
    int count = 0;
    cudaError_t result = cudaGetDeviceCount(&count);
    if (cuda_status(result, "cudaGetDeviceCount") != STATUS_OK)
        return FAIL(STATUS_DEVICE_ERROR,
                    "cuda:%d needs an NVIDIA GPU and its driver; CUDA says: %s", device,
                    cudaGetErrorString(result));
    if (device < 0 || device >= count)
        return FAIL(STATUS_DEVICE_ERROR, "cuda:%d does not exist; CUDA sees %d GPU%s", device,
                    count, count == 1 ? "" : "s");
    return STATUS_OK;
}

status check_not_capturing(cudaStream_t stream)
{
    cudaStreamCaptureStatus capture;
    CUDA_TRY(cudaStreamIsCapturing(stream, &capture));
    if (capture == cudaStreamCaptureStatusNone) return STATUS_OK;
    return FAIL(STATUS_INVALID_ARGUMENT,
                "the stream is being captured into a CUDA graph, which could not replay the "
                "store's work on the host. Make this call outside the graph");
}

status device_scope::enter(int device)
{
    int current;
    CUDA_TRY(cudaGetDevice(&current));
    CUDA_TRY(cudaSetDevice(device));
    if (current != device) previous = current;
    return STATUS_OK;
}

void device_scope::leave()
{
    if (previous >= 0) (void)cudaSetDevice(previous);
    previous = -1;
}

device_scope::~device_scope()
{
    leave();
}

status queue_open(work_queue *queue)
{
    CUDA_TRY(cudaStreamCreateWithFlags(&queue->side, cudaStreamNonBlocking));
    CUDA_TRY(cudaEventCreateWithFlags(&queue->marker, cudaEventDisableTiming));
    queue->stream = queue->side;
    return queue->written.reserve_bytes(WRITE_ROOM);
}

void queue_close(work_queue *queue)
{
    if (queue->marker) (void)cudaEventDestroy(queue->marker);
    if (queue->side) (void)cudaStreamDestroy(queue->side);
}

status stream_follow(cudaStream_t later, cudaStream_t earlier, cudaEvent_t marker)
{
    if (later == earlier) return STATUS_OK;
    CUDA_TRY(cudaEventRecord(marker, earlier));
    CUDA_TRY(cudaStreamWaitEvent(later, marker, 0));
    return STATUS_OK;
}

status queue_wait_for(work_queue *queue, cudaEvent_t event)
{
    double start = monotonic_seconds();
    cudaError_t result;
    while ((result = cudaEventQuery(event)) == cudaErrorNotReady) {
        (void)cudaGetLastError();
        if (queue->keep_waiting)
            TRY(queue->keep_waiting(queue->context, monotonic_seconds() - start));
        sched_yield();
    }
    return cuda_status(result, "work on the stream");
}

status queue_wait(work_queue *queue)
{
    CUDA_TRY(cudaEventRecord(queue->marker, queue->stream));
    TRY(queue_wait_for(queue, queue->marker));
    queue->waits++;
    queue->written_done = queue->written_end;
    return STATUS_OK;
}

status queue_write(work_queue *queue, void *to, const void *from, size_t bytes)
{
    if (bytes == 0) return STATUS_OK;
    pinned_block *ring = &queue->written;
    size_t size = round_up(bytes, 16);
    if (size > ring->capacity) {
        TRY(queue_wait(queue));
        TRY(ring->reserve_bytes(MAX(size, (size_t)WRITE_ROOM)));
    }
    uint64_t start = queue->written_end;
    if (start % ring->capacity + size > ring->capacity) start = round_up(start, ring->capacity);
    bool is_busy = queue->written_done < queue->written_end;
    if (is_busy && start + size - queue->written_done > ring->capacity) TRY(queue_wait(queue));
    queue->written_end = start + size;
    char *staged = static_cast<char *>(ring->start) + start % ring->capacity;
    return queue_send(queue, to, memcpy(staged, from, bytes), bytes);
}

status queue_send(work_queue *queue, void *to, const void *from, size_t bytes)
{
    if (bytes > 0)
        CUDA_TRY(cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, queue->stream));
    return STATUS_OK;
}

status queue_read(work_queue *queue, void *to, const void *from, size_t bytes)
{
    if (bytes > 0)
        CUDA_TRY(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, queue->stream));
    return STATUS_OK;
}

status queue_fill(work_queue *queue, void *to, int byte, size_t bytes)
{
    if (bytes > 0) CUDA_TRY(cudaMemsetAsync(to, byte, bytes, queue->stream));
    return STATUS_OK;
}

/* Batches vary in size, and should not each cost an allocation. */
static size_t with_room_to_grow(size_t bytes)
{
    return round_up(bytes + bytes / 4 + 1, 256);
}

/* Allocates and frees in stream order, because cudaFree would wait for the whole device. */
status device_block::reserve_bytes(cudaStream_t stream, size_t bytes)
{
    if (start && bytes <= capacity) return STATUS_OK;
    if (start) CUDA_TRY(cudaFreeAsync(start, stream));
    start = nullptr;
    capacity = with_room_to_grow(bytes);
    void *memory;
    TRY(allocation_status(cudaMallocAsync(&memory, capacity, stream), "GPU", capacity));
    start = memory;
    return STATUS_OK;
}

status host_block::reserve_bytes(size_t bytes)
{
    if (start && bytes <= capacity) return STATUS_OK;
    free(start);
    capacity = with_room_to_grow(bytes);
    return alloc_zeroed(&start, capacity, 1);
}

host_block::~host_block()
{
    free(start);
}

static std::atomic<bool> frees_may_wait{true};

void never_wait_to_free()
{
    frees_may_wait = false;
}

device_block::~device_block()
{
    if (start) (void)(frees_may_wait ? cudaFree(start) : cudaFreeAsync(start, cudaStreamPerThread));
}

struct pinned_allocation {
    void *start;
    size_t bytes;
    pinned_allocation *next;
};

static std::mutex spares_lock;
static pinned_allocation *spares; /* in order of size */

static pinned_allocation *take_first(pinned_allocation **list)
{
    pinned_allocation *first = *list;
    if (first) *list = first->next;
    return first;
}

static pinned_allocation **first_spare_to_hold(size_t bytes)
{
    pinned_allocation **link = &spares;
    while (*link && (*link)->bytes < bytes) link = &(*link)->next;
    return link;
}

static void free_all(pinned_allocation **list)
{
    while (pinned_allocation *allocation = take_first(list)) {
        (void)cudaFreeHost(allocation->start);
        free(allocation);
    }
}

void free_spare_pinned_memory()
{
    std::unique_lock<std::mutex> locked(spares_lock);
    pinned_allocation *taken = spares;
    spares = nullptr;
    locked.unlock();
    free_all(&taken);
}

static status allocate_pinned(size_t bytes, pinned_allocation **allocation)
{
    {
        std::lock_guard<std::mutex> locked(spares_lock);
        if ((*allocation = take_first(first_spare_to_hold(bytes)))) return STATUS_OK;
    }
    TRY(ALLOC(*allocation, 1));
    (*allocation)->bytes = bytes;
    cudaError_t result = cudaMallocHost(&(*allocation)->start, bytes);
    if (result != cudaSuccess) free(*allocation);
    return allocation_status(result, "pinned", bytes);
}

status pinned_block::reserve_bytes(size_t bytes)
{
    if (start && bytes <= capacity) return STATUS_OK;
    release();
    /* Doubling keeps the outgrown allocations, together, smaller than the one in use. */
    pinned_allocation *larger;
    TRY(allocate_pinned(MAX(with_room_to_grow(bytes), 2 * capacity), &larger));
    larger->next = allocations;
    allocations = larger;
    start = larger->start;
    capacity = larger->bytes;
    return STATUS_OK;
}

void pinned_block::release()
{
    if (!frees_may_wait) return;
    free_all(&allocations);
    start = nullptr;
    capacity = 0;
}

size_t pinned_block::held_bytes() const
{
    size_t bytes = 0;
    for (const pinned_allocation *each = allocations; each; each = each->next) bytes += each->bytes;
    return bytes;
}

pinned_block::~pinned_block()
{
    release();
    std::lock_guard<std::mutex> locked(spares_lock);
    while (pinned_allocation *allocation = take_first(&allocations)) {
        pinned_allocation **link = first_spare_to_hold(allocation->bytes);
        allocation->next = *link;
        *link = allocation;
    }
}
