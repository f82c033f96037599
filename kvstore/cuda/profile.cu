#include "kvstore/cuda/profile.cuh"

#include <mutex>
#include <stdio.h>

static struct {
    const char *name;
    counter calls;
    double total_ms, last_ms;
} entries[128];

static std::mutex entries_lock;

static bool is_wanted()
{
    static const char *const setting = getenv("EBBKV_CUDA_PROFILE");
    return setting && strcmp(setting, "1") == 0;
}

static cudaEvent_t reach_event(cudaStream_t stream)
{
    cudaEvent_t event = nullptr;
    (void)cudaEventCreateWithFlags(&event, cudaEventDefault);
    (void)cudaEventRecord(event, stream);
    (void)cudaStreamSynchronize(stream);
    return event;
}

profile_timer::profile_timer(const char *what, cudaStream_t on) : name(what), stream(on)
{
    if (is_wanted()) start = reach_event(stream);
}

profile_timer::~profile_timer()
{
    if (!start) return;
    cudaEvent_t end = reach_event(stream);
    float ms = 0;
    (void)cudaEventElapsedTime(&ms, start, end);
    (void)cudaEventDestroy(start);
    (void)cudaEventDestroy(end);
    std::lock_guard<std::mutex> held(entries_lock);
    for (auto &entry : entries) {
        if (entry.name && strcmp(entry.name, name) != 0) continue;
        entry = {name, entry.calls + 1, entry.total_ms + ms, ms};
        break;
    }
}

void profile_report()
{
    std::lock_guard<std::mutex> held(entries_lock);
    if (entries[0].name)
        fprintf(stderr, "%-32s %8s %12s %12s\n", "GPU profile", "calls", "mean us", "last us");
    for (auto &entry : entries) {
        if (!entry.name) break;
        fprintf(stderr, "%-32s %8llu %12.1f %12.1f\n", entry.name, entry.calls,
                1000 * entry.total_ms / (double)entry.calls, 1000 * entry.last_ms);
        entry = {};
    }
}
