/* Shadows the part of NCCL that ebbkv uses. Ranks are processes of one host. */
#pragma once

#include "cuda_runtime_api.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct ncclComm *ncclComm_t;

typedef struct ncclUniqueId {
    char internal[128];
} ncclUniqueId;

typedef enum ncclResult_t {
    ncclSuccess = 0,
    ncclSystemError = 2,
    ncclInvalidArgument = 4,
    ncclInvalidUsage = 5,
    ncclInProgress = 7
} ncclResult_t;

typedef enum ncclDataType_t { ncclUint8 = 1, ncclInt64 = 4 } ncclDataType_t;
typedef enum ncclRedOp_t { ncclSum = 0 } ncclRedOp_t;

typedef struct ncclConfig_t {
    int blocking, minCTAs, maxCTAs;
} ncclConfig_t;

#define NCCL_CONFIG_INITIALIZER                                                                    \
    {                                                                                              \
        1, 1, 32                                                                                   \
    }

#define NCCL_VERSION(major, minor, patch) ((major)*10000 + (minor)*100 + (patch))

ncclResult_t ncclGetVersion(int *version);
const char *ncclGetErrorString(ncclResult_t result);
ncclResult_t ncclGetUniqueId(ncclUniqueId *id);
ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t *config);
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state);
ncclResult_t ncclCommFinalize(ncclComm_t comm);
ncclResult_t ncclCommDestroy(ncclComm_t comm);
ncclResult_t ncclCommAbort(ncclComm_t comm);

ncclResult_t ncclGroupStart(void);
ncclResult_t ncclGroupEnd(void);
ncclResult_t ncclSend(const void *data, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclRecv(void *data, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream);
ncclResult_t ncclAllReduce(const void *in, void *out, size_t count, ncclDataType_t type,
                           ncclRedOp_t operation, ncclComm_t comm, cudaStream_t stream);

/* ---- What tests can see and set ---- */

typedef struct nccl_counters {
    uint64_t all_reduces, one_cta_all_reduces, bytes_sent, aborts;
    uint64_t unlaunched; /* operations that NCCL has accepted, and not yet put on their streams */
} nccl_counters;

extern nccl_counters nccl_seen;

/* If set, every communicator reports it as its asynchronous error. */
extern ncclResult_t nccl_planted_error;

extern int nccl_planted_version;

/* How long an operation takes to reach its stream, as when NCCL first has to connect. */
extern double nccl_planted_launch_seconds;

#ifdef __cplusplus
}
#endif
