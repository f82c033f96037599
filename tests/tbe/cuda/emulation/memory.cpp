/* Device memory, pinned memory and copies. Device memory is one mapping, in which each block lies
 * between two guards that are checked when it is freed. */
#include "device.h"

#include <algorithm>
#include <map>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

namespace
{
constexpr size_t TOTAL = size_t(12) << 30; /* address space only, until it is written */
constexpr size_t GUARD = 256, HUGE_PAGE = 2 << 20, MOST_GARBAGE = 1 << 20;
constexpr char GUARD_BYTE = 0x5a;

struct block {
    size_t bytes;
    int device;
};

using block_map = std::map<char *, block, std::less<const void *>>;
block_map device_blocks, pinned_blocks;
size_t exposed_bytes;
int exposures;

/* Huge pages make it cheap to change the protection, which happens at every wait. */
char *map_arena()
{
    void *mapped = mmap(nullptr, TOTAL + HUGE_PAGE, PROT_NONE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapped == MAP_FAILED) emulation::die("no address space for device memory");
    char *start = static_cast<char *>(mapped) + -reinterpret_cast<uintptr_t>(mapped) % HUGE_PAGE;
    madvise(start, TOTAL, MADV_HUGEPAGE);
    return start;
}

char *arena()
{
    static char *start = map_arena();
    return start;
}

const block *block_holding(const block_map &blocks, const void *pointer, size_t bytes)
{
    auto after = blocks.upper_bound(const_cast<char *>(static_cast<const char *>(pointer)));
    if (after == blocks.begin()) return nullptr;
    auto &[start, found] = *--after;
    return static_cast<const char *>(pointer) + bytes <= start + found.bytes ? &found : nullptr;
}

size_t footprint(size_t bytes)
{
    return (bytes + GUARD - 1) / GUARD * GUARD + 2 * GUARD;
}

bool allocation_fails()
{
    return emulation_planted.fail_allocation > 0 && --emulation_planted.fail_allocation == 0;
}

void release(void *pointer)
{
    auto found = device_blocks.find(static_cast<char *>(pointer));
    if (found == device_blocks.end()) emulation::die("freeing what is not a device block");
    char *start = found->first;
    size_t bytes = found->second.bytes;
    emulation::expose_memory(true);
    for (char *guard : {start - GUARD, start + bytes})
        if (std::count(guard, guard + GUARD, GUARD_BYTE) != GUARD)
            emulation::die("something wrote outside a device block");
    memset(start, 0xff, std::min(bytes, MOST_GARBAGE));
    emulation::expose_memory(false);
    device_blocks.erase(found);
    emulation_seen.allocations--;
}

cudaError_t copy(void *to, const void *from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream)
{
    bool mistaken = emulation::is_device_memory(to, bytes) == (kind == cudaMemcpyDeviceToHost) ||
                    emulation::is_device_memory(from, bytes) == (kind == cudaMemcpyHostToDevice);
    if (mistaken && !emulation::is_eager()) return cudaErrorInvalidValue;
    emulation_seen.copies++;
    if (kind == cudaMemcpyHostToDevice) emulation_seen.bytes_to_device += bytes;
    if (kind == cudaMemcpyDeviceToHost) emulation_seen.bytes_to_host += bytes;
    emulation::enqueue(stream, [=] {
        memcpy(to, from, bytes);
        return true;
    });
    return cudaSuccess;
}
} // namespace

void emulation::expose_memory(bool exposed)
{
    exposures += exposed ? 1 : -1;
    if (exposures != int(exposed)) return;
    if (exposed && !device_blocks.empty()) {
        auto &[start, last] = *device_blocks.rbegin();
        exposed_bytes = (start + last.bytes + GUARD - arena()) / HUGE_PAGE * HUGE_PAGE + HUGE_PAGE;
    }
    if (exposed || !is_eager())
        mprotect(arena(), exposed_bytes, exposed ? PROT_READ | PROT_WRITE : PROT_NONE);
}

bool emulation::is_device_memory(const void *pointer, size_t bytes)
{
    auto locked = lock_device();
    return block_holding(device_blocks, pointer, bytes);
}

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes)
{
    auto locked = emulation::lock_device();
    *free_bytes = *total_bytes = TOTAL;
    for (auto &[start, used] : device_blocks) *free_bytes -= footprint(used.bytes);
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **pointer, size_t bytes)
{
    auto locked = emulation::lock_device();
    char *gap = arena();
    for (auto &[start, used] : device_blocks) {
        if (size_t(start - GUARD - gap) >= footprint(bytes)) break;
        gap = start - GUARD + footprint(used.bytes);
    }
    size_t end = gap - arena() + footprint(bytes);
    if (bytes > TOTAL || end > TOTAL || allocation_fails()) return cudaErrorMemoryAllocation;

    char *start = gap + GUARD;
    device_blocks[start].bytes = bytes;
    emulation::expose_memory(true);
    memset(start, 0xff, std::min(bytes, MOST_GARBAGE));
    for (char *guard : {gap, start + bytes}) memset(guard, GUARD_BYTE, GUARD);
    emulation::expose_memory(false);
    emulation_seen.allocations++;
    *pointer = start;
    return cudaGetDevice(&device_blocks[start].device);
}

cudaError_t cudaMallocAsync(void **pointer, size_t bytes, cudaStream_t)
{
    return cudaMalloc(pointer, bytes);
}

cudaError_t cudaFree(void *pointer)
{
    auto locked = emulation::lock_device();
    cudaDeviceSynchronize();
    if (pointer) release(pointer);
    return cudaSuccess;
}

cudaError_t cudaFreeAsync(void *pointer, cudaStream_t stream)
{
    emulation::enqueue(stream, [=] {
        release(pointer);
        return true;
    });
    return cudaSuccess;
}

cudaError_t cudaMallocHost(void **pointer, size_t bytes)
{
    auto locked = emulation::lock_device();
    if (allocation_fails() || posix_memalign(pointer, GUARD, bytes) != 0)
        return cudaErrorMemoryAllocation;
    memset(*pointer, 0xff, bytes);
    pinned_blocks[static_cast<char *>(*pointer)].bytes = bytes;
    emulation_seen.allocations++;
    return cudaSuccess;
}

cudaError_t cudaFreeHost(void *pointer)
{
    auto locked = emulation::lock_device();
    cudaDeviceSynchronize();
    if (!pinned_blocks.erase(static_cast<char *>(pointer))) return cudaErrorInvalidValue;
    free(pointer);
    emulation_seen.allocations--;
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *attributes, const void *pointer)
{
    auto locked = emulation::lock_device();
    if (const block *found = block_holding(device_blocks, pointer, 1))
        *attributes = {cudaMemoryTypeDevice, found->device};
    else if (block_holding(pinned_blocks, pointer, 1))
        *attributes = {cudaMemoryTypeHost, 0};
    else
        *attributes = {emulation::is_eager() ? cudaMemoryTypeManaged : cudaMemoryTypeUnregistered,
                       -2};
    return cudaSuccess;
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, cudaMemcpyKind kind)
{
    auto locked = emulation::lock_device();
    cudaError_t result = copy(to, from, bytes, kind, nullptr);
    return result == cudaSuccess ? cudaStreamSynchronize(nullptr) : result;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream)
{
    auto locked = emulation::lock_device();
    if (kind != cudaMemcpyDeviceToDevice &&
        !block_holding(pinned_blocks, kind == cudaMemcpyDeviceToHost ? to : from, bytes))
        return cudaErrorInvalidValue;
    return copy(to, from, bytes, kind, stream);
}

cudaError_t cudaMemsetAsync(void *pointer, int byte, size_t bytes, cudaStream_t stream)
{
    if (!emulation::is_device_memory(pointer, bytes)) return cudaErrorInvalidValue;
    emulation_seen.copies++;
    emulation::enqueue(stream, [=] {
        memset(pointer, byte, bytes);
        return true;
    });
    return cudaSuccess;
}
