/* The NCCL communicator: ebb_nccl_id, ebb_nccl_comm_create and ebb_nccl_comm_destroy. */
#pragma once

#include "kvstore/cuda/queue.cuh"

#include <ebbkv.h>

status nccl_make_id(void *id);

/* The options have been checked, and their defaults filled in. */
status nccl_create(const ebb_nccl_options *options, ebb_comm **comm);
void nccl_destroy(ebb_comm *comm);
