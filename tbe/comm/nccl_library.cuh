/* NCCL is loaded when it is first used, so that nothing else needs it. */
#pragma once

#include "kvstore/cuda/queue.cuh"

#include <nccl.h>

// clang-format off
#define FOR_NCCL_CALLS(EACH)                                                                       \
    EACH(GetErrorString) EACH(GetUniqueId) EACH(CommInitRankConfig) EACH(CommGetAsyncError)        \
    EACH(CommFinalize) EACH(CommDestroy) EACH(CommAbort) EACH(GroupStart) EACH(GroupEnd)           \
    EACH(Send) EACH(Recv) EACH(AllReduce) EACH(GetVersion)
// clang-format on

struct nccl_library {
#define DECLARE_CALL(name) decltype(&nccl##name) name;
    FOR_NCCL_CALLS(DECLARE_CALL)
#undef DECLARE_CALL
};

/* Valid once nccl_load has succeeded. */
extern nccl_library nccl;

status nccl_load();
