/* Loads libebbkv_cuda, and passes the public NCCL calls on to it. */
#include "tbe/cuda/host/library.h"

#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

#define LIBRARY_NAME "libebbkv_cuda.so"

static const double DEFAULT_NCCL_TIMEOUT = 600;

static pthread_mutex_t load_lock = PTHREAD_MUTEX_INITIALIZER;
static const device_library *loaded;

/* The library beside the file that holds this code, if there is one. */
static bool find_neighbour(char path[PATH_MAX])
{
    Dl_info self;
    if (!dladdr(&load_lock, &self) || !self.dli_fname) return false;
    const char *slash = strrchr(self.dli_fname, '/');
    if (!slash) return false;
    int length = snprintf(path, PATH_MAX, "%.*s/" LIBRARY_NAME, (int)(slash - self.dli_fname),
                          self.dli_fname);
    return length < PATH_MAX && access(path, F_OK) == 0;
}

static status load(void)
{
    char neighbour[PATH_MAX];
    void *handle = dlopen(LIBRARY_NAME, RTLD_NOW | RTLD_NOLOAD);
    if (!handle) handle = dlopen(find_neighbour(neighbour) ? neighbour : LIBRARY_NAME, RTLD_NOW);
    void *symbol = handle ? dlsym(handle, "ebb_cuda_library") : NULL;
    if (!symbol)
        return FAIL(STATUS_DEVICE_ERROR,
                    "a GPU needs " LIBRARY_NAME ", which is built where the CUDA Toolkit and NCCL "
                    "are installed, and it could not be loaded: %s",
                    dlerror());

    static const base_services services = {status_set_message, status_message, alloc_zeroed,
                                           buffer_reserve, buffer_free};
    device_entry *entry;
    memcpy(&entry, &symbol, sizeof symbol);
    const device_library *library = entry(&services);
    if (strcmp(library->version, EBB_VERSION) != 0)
        return FAIL(STATUS_DEVICE_ERROR,
                    LIBRARY_NAME " is version %s, but libebbkv is " EBB_VERSION, library->version);
    loaded = library;
    return STATUS_OK;
}

status device_library_load(const device_library **library)
{
    pthread_mutex_lock(&load_lock);
    status result = loaded ? STATUS_OK : load();
    *library = loaded;
    pthread_mutex_unlock(&load_lock);
    return result;
}

static status make_id(void *id)
{
    if (!id) return FAIL(STATUS_INVALID_ARGUMENT, "ebb_nccl_id: `id` is NULL");
    const device_library *library;
    TRY(device_library_load(&library));
    return library->nccl_id(id);
}

ebb_status ebb_nccl_id(void *id)
{
    return (ebb_status)make_id(id);
}

static status create_comm(const ebb_nccl_options *given, ebb_comm **comm)
{
    if (!given || !comm || given->size < sizeof *given)
        return FAIL(STATUS_INVALID_ARGUMENT,
                    "ebb_nccl_comm_create needs `comm`, and `options` with their size set");
    ebb_nccl_options options = *given;
    ebb_comm host = {0};
    if (options.host) {
        memcpy(&host, options.host, MIN(options.host->size, sizeof host));
        if (!host.all_reduce || !host.all_to_all || !host.poll)
            return FAIL(STATUS_INVALID_ARGUMENT,
                        "the host communicator needs its size, all_reduce, all_to_all and poll");
        options.host = &host;
        options.rank = host.rank;
        options.world_size = host.world_size;
    } else if (!options.id) {
        return FAIL(
            STATUS_INVALID_ARGUMENT,
            "an NCCL communicator needs a `host` communicator, or an `id` from ebb_nccl_id");
    }
    if (options.rank < 0 || options.rank >= options.world_size)
        return FAIL(STATUS_INVALID_ARGUMENT, "there is no rank %d in a world of %d", options.rank,
                    options.world_size);
    if (!(options.timeout_seconds >= 0))
        return FAIL(STATUS_INVALID_ARGUMENT, "timeout_seconds is %g", options.timeout_seconds);
    if (options.timeout_seconds == 0) options.timeout_seconds = DEFAULT_NCCL_TIMEOUT;

    const device_library *library;
    TRY(device_library_load(&library));
    return library->nccl_create(&options, comm);
}

ebb_status ebb_nccl_comm_create(const ebb_nccl_options *options, ebb_comm **comm)
{
    return (ebb_status)create_comm(options, comm);
}

void ebb_nccl_comm_destroy(ebb_comm *comm)
{
    const device_library *library;
    if (comm && device_library_load(&library) == STATUS_OK) library->nccl_destroy(comm);
}
