/* What only a readonly store has: the checkpoint that it serves. Its shard is a cache over that. */
#pragma once

#include "kvstore/checkpoint/view.h"

#include <pthread.h>

typedef struct store_reader {
    pthread_mutex_t refreshing; /* taken before the store's lock */
    checkpoint_view view;       /* changes only under both locks */
    size_t budget;              /* the store's memory, as of open */
} store_reader;
