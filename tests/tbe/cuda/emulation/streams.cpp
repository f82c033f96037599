/* Streams and events. Work is put off for as long as the rules allow. Every stream is treated as
 * non-blocking, except that the legacy stream and the threads' own streams wait for each other. */
#include "device.h"

#include <chrono>
#include <deque>
#include <list>
#include <sched.h>
#include <set>
#include <stdio.h>
#include <stdlib.h>

emulation_counters emulation_seen;
emulation_faults emulation_planted;
int emulation::nccl_kernels;

struct CUstream_st {
    std::deque<std::function<bool()>> waiting;
    uint64_t done = 0;
    bool reserved = false;
};

/* A point in a stream: reached once `position` pieces of its work are done. */
struct CUevent_st {
    CUstream_st *stream;
    uint64_t position;
    bool queried;
    std::chrono::steady_clock::time_point *time = nullptr; /* if it is for timing */
};

namespace
{
constexpr int DEVICES = 4; /* they share one memory */
thread_local int current_device;

/* The first is the default stream. None is removed, since events outlive their streams. */
std::list<CUstream_st> streams(1);

std::list<CUstream_st *> thread_streams;
std::set<std::pair<int, const void *>> loaded_kernels; /* by device */

CUstream_st *stream_of(cudaStream_t handle)
{
    thread_local CUstream_st *own;
    if (!handle || handle == cudaStreamLegacy) return &streams.front();
    if (handle != cudaStreamPerThread) return handle;
    if (!own) own = thread_streams.emplace_back(&streams.emplace_back());
    return own;
}

CUevent_st end_of(CUstream_st *stream)
{
    return {stream, stream->done + stream->waiting.size(), false};
}

bool advance(CUevent_st point)
{
    for (CUstream_st *stream = point.stream; stream->done < point.position; stream->done++) {
        if (!stream->waiting.front()()) return false;
        stream->waiting.pop_front();
    }
    return true;
}

/* The stream, ready for something to be added. */
CUstream_st *join(cudaStream_t handle)
{
    CUstream_st *stream = stream_of(handle), *legacy = &streams.front();
    if (stream->reserved) emulation::die("a stream was used before NCCL had launched on it");
    auto follow = [&](CUstream_st *other) {
        stream->waiting.push_back([point = end_of(other)] { return advance(point); });
    };
    if (handle == cudaStreamPerThread) follow(legacy);
    if (stream == legacy)
        for (CUstream_st *other : thread_streams) follow(other);
    return stream;
}

bool try_to_reach(CUevent_st point)
{
    if (point.stream->done >= point.position) return true;
    emulation::expose_memory(true);
    bool reached = advance(point);
    /* The process that holds us up may itself be waiting for another of our streams. */
    if (!reached)
        for (CUstream_st &stream : streams) advance(end_of(&stream));
    emulation::expose_memory(false);
    return reached;
}

void reach(CUevent_st point)
{
    while (!try_to_reach(point)) sched_yield();
}
} // namespace

std::unique_lock<std::recursive_mutex> emulation::lock_device()
{
    static std::recursive_mutex lock;
    return std::unique_lock<std::recursive_mutex>(lock);
}

void emulation::die(const char *why)
{
    fprintf(stderr, "CUDA emulation: %s\n", why);
    abort();
}

void emulation::enqueue(cudaStream_t stream, std::function<bool()> work)
{
    auto locked = lock_device();
    join(stream)->waiting.push_back(std::move(work));
    if (is_eager()) try_to_reach(end_of(stream_of(stream)));
}

bool emulation::is_eager()
{
    static const char *const setting = getenv("EBBKV_EMULATION_EAGER");
    return setting && *setting == '1';
}

void emulation::reserve_stream(cudaStream_t stream, bool reserved)
{
    auto locked = lock_device();
    stream_of(stream)->reserved = reserved;
}

void emulation::launch(cudaStream_t stream, const void *kernel, int count,
                       std::function<void()> work)
{
    auto locked = lock_device();
    emulation_seen.launches += count;
    if (loaded_kernels.emplace(current_device, kernel).second) {
        if (nccl_kernels > 0) die("loading a kernel would wait for NCCL, and so for other ranks");
        emulation_seen.lazy_loads++;
    }
    enqueue(stream, [work = std::move(work)] {
        work();
        return true;
    });
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *attributes, const void *kernel)
{
    auto locked = emulation::lock_device();
    loaded_kernels.emplace(current_device, kernel);
    *attributes = {};
    return cudaSuccess;
}

const char *cudaGetErrorString(cudaError_t error)
{
    return error == cudaErrorMemoryAllocation ? "out of memory" : "invalid use of the runtime";
}

cudaError_t cudaGetLastError()
{
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count)
{
    *count = DEVICES;
    return cudaSuccess;
}

cudaError_t cudaGetDevice(int *device)
{
    *device = current_device;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device)
{
    if (device < 0 || device >= DEVICES) return cudaErrorInvalidDevice;
    current_device = device;
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned)
{
    auto locked = emulation::lock_device();
    *stream = &streams.emplace_back();
    return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream)
{
    return stream ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream)
{
    auto locked = emulation::lock_device();
    emulation_seen.host_syncs++;
    reach(end_of(join(stream)));
    return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus *capture)
{
    bool is_active = stream && stream == emulation_planted.capturing;
    *capture = is_active ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
    return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize()
{
    auto locked = emulation::lock_device();
    emulation_seen.host_syncs++;
    for (CUstream_st &stream : streams) reach(end_of(&stream));
    return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned)
{
    if (!emulation_planted.no_stream_waits)
        emulation::enqueue(stream, [point = *event] { return advance(point); });
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags)
{
    *event = new CUevent_st{&streams.front(), 0, true};
    if (!(flags & cudaEventDisableTiming))
        (*event)->time = new std::chrono::steady_clock::time_point;
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event)
{
    auto locked = emulation::lock_device();
    if (event->time) reach(*event);
    delete event->time;
    delete event;
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream)
{
    auto locked = emulation::lock_device();
    auto *time = event->time;
    if (time)
        emulation::enqueue(stream, [=] {
            *time = std::chrono::steady_clock::now();
            return true;
        });
    *event = end_of(join(stream));
    event->time = time;
    return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end)
{
    auto locked = emulation::lock_device();
    if (!start->time || !end->time) return cudaErrorInvalidValue;
    if (end->stream->done < end->position) return cudaErrorNotReady;
    *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
    return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event)
{
    auto locked = emulation::lock_device();
    if (event->queried) return try_to_reach(*event) ? cudaSuccess : cudaErrorNotReady;
    event->queried = true;
    emulation_seen.host_syncs++;
    return cudaErrorNotReady;
}
