/* A thread that works while the trainer is busy with its dense part, between a forward pass and the
 * next call that changes the store. It sweeps the slice of a round that the next step would, and
 * then moves prefetched rows into memory.
 *
 * No call depends on it: what it has not done, or has failed to do, they do themselves. It only
 * moves rows between tiers, and only where that changes no result. */
#pragma once

#include "eviction/evictor.h"
#include "kvstore/base/threads.h"

#include <stdatomic.h>

typedef struct housekeeper {
    evictor *eviction;
    pthread_rwlock_t *store_lock; /* guards the evictor, with its shard */
    atomic_bool may_work;

    /* Guarded by the store's lock. Waking the thread for nothing would slow short steps. */
    double called_at; /* 0 once the trainer is back */
    unsigned short_absences;

    background thread; /* its lock guards `calls` */
    uint64_t calls;
} housekeeper;

void housekeeper_init(housekeeper *self, evictor *eviction, pthread_rwlock_t *store_lock);

/* Call this without the store's lock, and before the evictor or the shard goes. */
void housekeeper_destroy(housekeeper *self);

/* Call this with the store's lock, at the end of a call that leaves a batch open. */
void housekeeper_call(housekeeper *self);

/* Call this once a call has the store's lock alone. */
void housekeeper_note_return(housekeeper *self);

/* Call this before taking the store's lock alone. The thread stops after one table's work. */
static inline void housekeeper_interrupt(housekeeper *self)
{
    self->may_work = false;
}
