/* Shadows the CUDA runtime's C interface, so that the device code and its tests run without a GPU.
 * Only what ebbkv uses is here. It is as unhelpful as the documentation allows:
 *
 *  - work on a stream runs only when the host waits for something that depends on it;
 *  - the host faults if it touches device memory, which starts out as garbage;
 *  - asynchronous copies must use pinned memory;
 *  - cudaStreamPerThread is another stream on each thread;
 *  - a kernel loads at its first launch, which is fatal while NCCL has work on any stream.
 *
 * With EBBKV_EMULATION_EAGER=1, the GPU instead reaches all host memory and works at once. That
 * lets PyTorch's CPU tensors stand in for CUDA ones. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define CUDA_EMULATION 1

#ifdef __cplusplus
extern "C" {
#endif

typedef enum cudaError {
    cudaSuccess = 0,
    cudaErrorInvalidValue = 1,
    cudaErrorMemoryAllocation = 2,
    cudaErrorInvalidConfiguration = 9,
    cudaErrorInvalidDevice = 101,
    cudaErrorNotReady = 600
} cudaError_t;

enum cudaMemcpyKind {
    cudaMemcpyHostToDevice = 1,
    cudaMemcpyDeviceToHost = 2,
    cudaMemcpyDeviceToDevice = 3
};

enum cudaMemoryType {
    cudaMemoryTypeUnregistered,
    cudaMemoryTypeHost,
    cudaMemoryTypeDevice,
    cudaMemoryTypeManaged
};

struct cudaPointerAttributes {
    enum cudaMemoryType type;
    int device;
};

struct cudaFuncAttributes {
    int numRegs;
};

enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone, cudaStreamCaptureStatusActive };

enum { cudaStreamNonBlocking = 1, cudaEventDefault = 0, cudaEventDisableTiming = 2 };

typedef struct CUstream_st *cudaStream_t;
typedef struct CUevent_st *cudaEvent_t;

// NOLINTBEGIN(performance-no-int-to-ptr)
#define cudaStreamLegacy ((cudaStream_t)1)
#define cudaStreamPerThread ((cudaStream_t)2)
// NOLINTEND(performance-no-int-to-ptr)

const char *cudaGetErrorString(cudaError_t error);
cudaError_t cudaGetLastError(void);
cudaError_t cudaGetDeviceCount(int *count);
cudaError_t cudaGetDevice(int *device);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *kernel);

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes);
cudaError_t cudaMalloc(void **pointer, size_t bytes);
cudaError_t cudaFree(void *pointer);
cudaError_t cudaMallocAsync(void **pointer, size_t bytes, cudaStream_t stream);
cudaError_t cudaFreeAsync(void *pointer, cudaStream_t stream);
cudaError_t cudaMallocHost(void **pointer, size_t bytes);
cudaError_t cudaFreeHost(void *pointer);
cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *pointer);
cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind);
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind,
                            cudaStream_t stream);
cudaError_t cudaMemsetAsync(void *pointer, int byte, size_t bytes, cudaStream_t stream);

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags);
cudaError_t cudaStreamDestroy(cudaStream_t stream);
cudaError_t cudaStreamSynchronize(cudaStream_t stream);
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *capture);
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags);
cudaError_t cudaDeviceSynchronize(void);

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags);
cudaError_t cudaEventDestroy(cudaEvent_t event);
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream);
cudaError_t cudaEventQuery(cudaEvent_t event);
cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end);

/* ---- What tests can see and set ---- */

typedef struct emulation_counters {
    uint64_t bytes_to_device, bytes_to_host;
    uint64_t host_syncs;  /* waits by the host, whether blocking or polled */
    uint64_t launches;    /* of kernels, with as many for a call of CUB as it makes at most */
    uint64_t copies;      /* and memsets, other than CUB's own */
    uint64_t lazy_loads;  /* launches of kernels that were not loaded */
    uint64_t allocations; /* device and pinned blocks that are live */
} emulation_counters;

typedef struct emulation_faults {
    int no_barriers;        /* __syncthreads does nothing */
    int no_stream_waits;    /* cudaStreamWaitEvent does nothing */
    int fail_allocation;    /* the Nth device or pinned allocation from now fails. Counts down */
    cudaStream_t capturing; /* this stream is being captured into a graph */
} emulation_faults;

extern emulation_counters emulation_seen;
extern emulation_faults emulation_planted;

#ifdef __cplusplus
}
#endif
