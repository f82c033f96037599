#include "tbe/store/store.h"

#include <stdlib.h>
#include <unistd.h>

/* Past this, `threads: auto` gains little: the work is bound by memory. */
enum { MAX_AUTO_THREADS = 16 };

status store_create(bool readonly, ebb_store **created)
{
    TRY(ALLOC(*created, 1));
    ebb_store *store = *created;
    store->process = getpid();
    store->parts = (row_parts){.catalog = &store->catalog,
                               .progress = &store->progress,
                               .room = &store->room,
                               .group = &store->group};
    shared_lock_init(&store->lock);
    if (!readonly) TRY(ALLOC(store->trainer, 1));
    housekeeper_init(&store->keeper, readonly ? NULL : &store->trainer->eviction, &store->lock);
    if (!readonly) return STATUS_OK;
    TRY(ALLOC(store->reader, 1));
    pthread_mutex_init(&store->reader->refreshing, NULL);
    return STATUS_OK;
}

status store_create_tables(ebb_store *store)
{
    const settings *config = &store->catalog.config;
    const communicator *comm = &store->comm;
    row_parts *parts = &store->parts;
    TRY(catalog_index(&store->catalog, store->reader != NULL));
    TRY(ALLOC(store->progress.learning_rates, config->table_count));
    TRY(ALLOC(store->progress.step_offsets, config->table_count));
    store->progress.now.step = 1;
    hash_range owned = store->group.routed ? owner_range(comm->rank, comm->ranks) : ALL_HASHES;
    TRY(shard_create(config->table_count, comm->ranks, owned, &parts->shard));
    for (uint32_t t = 0; t < config->table_count; t++) {
        const table_settings *table = &config->tables[t];
        store->progress.learning_rates[t] = table->optimizer.lr;
        TRY(shard_define_table(parts->shard, t, &table->shape, table->policy.decay,
                               table->policy.admit_after));
        if (store->reader) TRY(shard_drop_state(parts->shard, t));
    }
    return pool_create(config->threads ? config->threads
                                       : MIN(meminfo_cpus(store->memory), MAX_AUTO_THREADS),
                       &parts->pool);
}

void store_destroy(ebb_store *store)
{
    headroom_free(&store->room);
    monitor_free(&store->monitor);
    shard_destroy(store->parts.shard);
    trainer_destroy(store->trainer);
    if (store->reader) {
        checkpoint_reader_close(&store->reader->served);
        pthread_mutex_destroy(&store->reader->refreshing);
        config_free(store->reader->own_config);
        free(store->reader);
    }
    collective_free(&store->group);
    pool_destroy(store->parts.pool);
    if (store->memory) meminfo_close(store->memory);
    free(store->progress.learning_rates);
    free(store->progress.step_offsets);
    free(store->attached);
    catalog_free(&store->catalog);
    pthread_rwlock_destroy(&store->lock);
    free(store);
}
