/* Loads libebbkv_cuda. */
#include "tbe/cuda/host/library.h"

#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

#define LIBRARY_NAME "libebbkv_cuda.so"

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
                    "a GPU needs " LIBRARY_NAME
                    ", which is built where the CUDA Toolkit and nccl.h "
                    "are installed, and it could not be loaded: %s",
                    dlerror());

    device_entry *entry;
    memcpy(&entry, &symbol, sizeof symbol);
    const device_library *library = entry(status_message_buffer);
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
