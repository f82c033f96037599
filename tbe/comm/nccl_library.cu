#include "tbe/comm/nccl_library.cuh"

#include <dlfcn.h>
#include <mutex>

nccl_library nccl;

static status cannot_load()
{
    return FAIL(STATUS_DEVICE_ERROR,
                "an NCCL communicator needs libnccl.so.2, of NCCL 2.17 or newer. Load it first, as "
                "importing PyTorch does, or put its folder in LD_LIBRARY_PATH: %s",
                dlerror());
}

status nccl_load()
{
    static std::mutex lock;
    static bool loaded;
    std::lock_guard<std::mutex> locked(lock);
    if (loaded) return STATUS_OK;
    /* Given a bare name, the loader first takes a copy that the process has, from any folder. */
    void *handle = dlopen("libnccl.so.2", RTLD_NOW);
    if (!handle) return cannot_load();
#define FIND_CALL(name)                                                                            \
    nccl.name = reinterpret_cast<decltype(nccl.name)>(dlsym(handle, "nccl" #name));                \
    if (!nccl.name) return cannot_load();
    FOR_NCCL_CALLS(FIND_CALL)
    loaded = true;
    return STATUS_OK;
}
