/* Streams and events. Work is put off for as long as the rules allow. Every stream is treated as
 * non-blocking, the default one too. */
#include "device.h"

#include <deque>
#include <list>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>

emulation_counters emulation_seen;
emulation_faults emulation_planted;

struct CUstream_st {
    std::deque<std::function<bool()>> waiting;
    uint64_t done = 0;
};

/* A point in a stream: reached once `position` pieces of its work are done. */
struct CUevent_st {
    CUstream_st *stream;
    uint64_t position;
    bool queried;
};

namespace
{
constexpr int DEVICES = 4; /* they share one memory */
thread_local int current_device;

/* The first is the default stream. None is removed, since events outlive their streams. */
std::list<CUstream_st> streams(1);

CUevent_st end_of(cudaStream_t handle)
{
    CUstream_st *stream = handle ? handle : &streams.front();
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

std::unique_lock<std::recursive_mutex> emulation::hold_device()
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
    auto held = hold_device();
    end_of(stream).stream->waiting.push_back(std::move(work));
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
    auto held = emulation::hold_device();
    *stream = &streams.emplace_back();
    return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream)
{
    return stream ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream)
{
    auto held = emulation::hold_device();
    emulation_seen.host_syncs++;
    reach(end_of(stream));
    return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize()
{
    auto held = emulation::hold_device();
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

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned)
{
    *event = new CUevent_st{&streams.front(), 0, true};
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event)
{
    delete event;
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream)
{
    auto held = emulation::hold_device();
    *event = end_of(stream);
    return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event)
{
    auto held = emulation::hold_device();
    if (event->queried) return try_to_reach(*event) ? cudaSuccess : cudaErrorNotReady;
    event->queried = true;
    emulation_seen.host_syncs++;
    return cudaErrorNotReady;
}
