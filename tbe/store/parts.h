/* The parts of a store that work on rows needs. */
#pragma once

#include "eviction/headroom.h"
#include "kvstore/base/threads.h"
#include "tbe/comm/collective.h"
#include "tbe/kernels/kernels.h"
#include "tbe/store/progress.h"

typedef struct row_parts {
    const table_catalog *catalog;
    const training_progress *progress;
    const cpu_kernels *kernels;
    thread_pool *pool;
    row_shard *shard;
    headroom *room;
    collective *group;
} row_parts;
