/* What only a readonly store has: the checkpoint that it serves. Its shard is a cache over that. */
#pragma once

#include "kvstore/checkpoint/reader.h"

#include <ebbkv.h>
#include <pthread.h>

typedef struct store_reader {
    /* Taken before the store's lock, to change the checkpoint or which rows are cached. Its holder
     * can read the cache with no other lock. */
    pthread_mutex_t refreshing;
    checkpoint_reader served; /* changes only under both locks */
    size_t budget;            /* the store's memory, as of open */
    ebb_config *own_config;   /* as given to open, with nothing from a checkpoint */
} store_reader;
