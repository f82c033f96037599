/* A readonly store: a view of one checkpoint, with the tables in memory as a cache over it.
 *
 * Lookups share the store's lock, so they cannot insert. They queue the rows that they fetch, and
 * one of them then takes the lock alone and moves the queue into the cache. A cached row's last
 * step is the number of that move, so the oldest leave first. */
#ifndef TBE_CHECKPOINT_SERVING_H
#define TBE_CHECKPOINT_SERVING_H

#include "kvstore/memory/row_batch.h"
#include "tbe/checkpoint/choose.h"

#include <pthread.h>

/* Some consecutive shards of a checkpoint, verified and open. */
typedef struct checkpoint_view {
    uint64_t identity; /* of the checkpoint */
    cold_tier *cold;
    uint32_t first_rank, shard_count;
    shard_manifest *shards;
} checkpoint_view;

/* Files that `known`, which may be NULL, has verified are not read again. Close the view, which
 * starts as zeros, even after a failure. */
status view_open(const ebb_store *store, const chosen_checkpoint *chosen, uint32_t first_rank,
                 uint32_t last_rank, const checkpoint_view *known, checkpoint_view *view);
void view_close(checkpoint_view *view);

typedef struct serving_cache {
    /* Changes only under both the store's lock and `refreshing`. Its tier is the shard's. */
    checkpoint_view view;
    pthread_mutex_t refreshing;
    size_t budget;

    pthread_mutex_t queue_lock;
    record_map queue; /* by config index */
    uint32_t moves;
} serving_cache;

void serving_init(serving_cache *cache);
void serving_free(serving_cache *cache);

/* Local. Opens the checkpoint that a readonly store starts at. */
status serving_open(ebb_store *store, const chosen_checkpoint *chosen);

/* Thread-safe. Queues a claim's fetched rows, if the store is readonly and the queue has room. */
void serving_offer(ebb_store *store, const row_claim *claim);

/* Call it outside the store's lock. */
void serving_absorb(ebb_store *store);

#endif
