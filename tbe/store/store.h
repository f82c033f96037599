/* An open store: everything that the calls of ebbkv.h work on. */
#ifndef TBE_STORE_STORE_H
#define TBE_STORE_STORE_H

#include "eviction/evictor.h"
#include "eviction/headroom.h"
#include "kvstore/base/threads.h"
#include "kvstore/row/hash.h"
#include "tbe/checkpoint/choose.h"
#include "tbe/checkpoint/serving.h"
#include "tbe/comm/collective.h"
#include "tbe/config/settings.h"
#include "tbe/kernels/kernels.h"
#include "tbe/store/engine.h"

#include <sys/types.h>

typedef struct name_entry {
    const char *name;
    uint32_t index;
} name_entry;

struct ebb_store {
    /* Fixed at open. */
    settings config;
    bool readonly;
    bool routed; /* ids travel between ranks */
    pid_t process;
    const cpu_kernels *kernels;
    thread_pool *pool;
    meminfo *memory;
    name_entry *tables_by_name, *features_by_name; /* sorted */
    const char **table_names;
    table_policy *policies;
    uint64_t *table_keys; /* from the seed and the name; they seed new rows and rounding */
    engine *bags;

    /* Guards all that follows. Lookups that are not routed share it. */
    pthread_rwlock_t lock;
    row_shard shard;
    double *learning_rates;
    uint64_t updates; /* backward calls so far */
    ebb_batch last_batch;
    bool clock_started;
    double clock_origin;
    bool changed; /* since the last checkpoint */

    communicator comm;
    collective group;
    memory_monitor monitor;
    evictor eviction;
    headroom room;
    store_files files;
    serving_cache serving;

    /* Where the last look at the share of time spent on disk reads left off. */
    double disk_watch_time, disk_watch_waited;
    uint64_t disk_bound_spells;
};

/* STATUS_INVALID_ARGUMENT if there is none of that name. */
status store_find_table(const ebb_store *store, const char *name, uint32_t *index);
status store_find_feature(const ebb_store *store, const char *name, uint32_t *index);
status store_index_names(ebb_store *store);

static inline bool store_owns(const ebb_store *store, uint64_t hash)
{
    return !store->routed || hash_owner(hash, store->comm.ranks) == store->comm.rank;
}

/* The constants of the update that is about to be applied to a table. */
update_rule store_update_rule(const ebb_store *store, uint32_t table);

/* What gradients are multiplied by, for `gradient_reduce`. */
float store_gradient_share(const ebb_store *store);

/* Frees a store, however far it got in opening. */
void store_destroy(ebb_store *store);

#endif
