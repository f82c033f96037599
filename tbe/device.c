#include "tbe/store.h"

status device_engine_open(ebb_store *store, engine **opened)
{
    (void)opened;
    return FAIL(STATUS_DEVICE_ERROR, "device: cuda:%d needs libebbkv_cuda, which is not built",
                store->config.cuda_device);
}
