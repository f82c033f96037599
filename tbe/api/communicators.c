/* The NCCL communicator's calls, which libebbkv_cuda carries out. MPI's are in libebbkv_mpi. */
#include "tbe/api/call.h"
#include "tbe/cuda/host/library.h"

static const double DEFAULT_NCCL_TIMEOUT = 600;

ebb_status ebb_nccl_id(void *id)
{
    const device_library *library;
    API_TRY(require(id, "ebb_nccl_id: `id`"));
    API_TRY(device_library_load(&library));
    return (ebb_status)library->nccl_id(id);
}

static status complete_options(ebb_nccl_options *options, ebb_comm *host)
{
    if (options->host) {
        TRY(IMPORT(host, options->host, "host"));
        if (!host->all_reduce || !host->all_to_all || !host->poll)
            return FAIL(STATUS_INVALID_ARGUMENT,
                        "the host communicator needs all_reduce, all_to_all and poll");
        options->host = host;
        options->rank = host->rank;
        options->world_size = host->world_size;
    } else if (!options->id) {
        return FAIL(
            STATUS_INVALID_ARGUMENT,
            "an NCCL communicator needs a `host` communicator, or an `id` from ebb_nccl_id");
    }
    if (options->rank < 0 || options->rank >= options->world_size)
        return FAIL(STATUS_INVALID_ARGUMENT, "there is no rank %d in a world of %d", options->rank,
                    options->world_size);
    if (!(options->timeout_seconds >= 0))
        return FAIL(STATUS_INVALID_ARGUMENT, "timeout_seconds is %g", options->timeout_seconds);
    if (options->timeout_seconds == 0) options->timeout_seconds = DEFAULT_NCCL_TIMEOUT;
    return STATUS_OK;
}

ebb_status ebb_nccl_comm_create(const ebb_nccl_options *options, ebb_comm **comm)
{
    ebb_nccl_options copy;
    ebb_comm host;
    const device_library *library;
    API_TRY(require(comm, "comm"));
    API_TRY(IMPORT(&copy, options, "options"));
    API_TRY(complete_options(&copy, &host));
    API_TRY(device_library_load(&library));
    return (ebb_status)library->nccl_create(&copy, comm);
}

void ebb_nccl_comm_destroy(ebb_comm *comm)
{
    const device_library *library;
    if (comm && device_library_load(&library) == STATUS_OK) library->nccl_destroy(comm);
}
