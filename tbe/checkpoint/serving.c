#include "tbe/checkpoint/serving.h"

#include "tbe/api/call.h"

#include <stdlib.h>

/* ---- Views ---- */

static status open_view_shard(const ebb_store *store, const chosen_checkpoint *chosen,
                              uint32_t rank, const checkpoint_view *known, checkpoint_view *view)
{
    const char *path = store->files.path.chars;
    shard_manifest *shard = &view->shards[rank - view->first_rank];
    bool was_open = known && rank - known->first_rank < known->shard_count;
    TRY(checkpoint_read_shard(path, chosen->id, &chosen->stored, rank, shard));
    TRY(checkpoint_verify_shard(path, chosen->id, rank, shard,
                                was_open ? &known->shards[rank - known->first_rank] : NULL));
    file_path folder;
    TRY(checkpoint_shard_folder(path, chosen->id, rank, &folder));
    hash_range held = manifest_range(&chosen->stored, rank);
    return tier_attach(view->cold, folder.chars, held.first, held.last, shard->rules);
}

/* A run that starts over on the same path repeats serials and steps, but not its files. */
static uint64_t identity_of(const chosen_checkpoint *chosen)
{
    uint64_t identity = hash_combine(chosen->id.serial, chosen->id.step);
    for (uint32_t rank = 0; rank < chosen->stored.ranks; rank++)
        identity = hash_combine(identity, chosen->stored.shards[rank].crc);
    return identity;
}

status view_open(const ebb_store *store, const chosen_checkpoint *chosen, uint32_t first_rank,
                 uint32_t last_rank, const checkpoint_view *known, checkpoint_view *view)
{
    const manifest *stored = &chosen->stored;
    TRY(ALLOC(view->shards, last_rank - first_rank + 1));
    view->identity = identity_of(chosen);
    view->first_rank = first_rank;
    view->shard_count = last_rank - first_rank + 1;

    row_shape *shapes;
    TRY(ALLOC(shapes, stored->table_count));
    for (uint32_t number = 0; number < stored->table_count; number++)
        shapes[number] = stored->tables[number].shape;
    tier_options options = {shapes, stored->table_count, store->serving.budget};
    status result = tier_create_readonly(&options, view->shard_count, &view->cold);
    free(shapes);
    for (uint32_t rank = first_rank; rank <= last_rank && result == STATUS_OK; rank++)
        result = open_view_shard(store, chosen, rank, known, view);
    return result;
}

void view_close(checkpoint_view *view)
{
    tier_destroy(view->cold);
    for (uint32_t i = 0; i < view->shard_count; i++) shard_manifest_free(&view->shards[i]);
    free(view->shards);
    *view = (checkpoint_view){0};
}

/* ---- Opening and refreshing ---- */

void serving_init(serving_cache *cache)
{
    pthread_mutex_init(&cache->refreshing, NULL);
    pthread_mutex_init(&cache->queue_lock, NULL);
}

void serving_free(serving_cache *cache)
{
    view_close(&cache->view);
    record_map_free(&cache->queue);
    pthread_mutex_destroy(&cache->refreshing);
    pthread_mutex_destroy(&cache->queue_lock);
}

/* A checkpoint that is ready to be served. */
typedef struct successor {
    checkpoint_view view;
    uint32_t *numbers;
} successor;

/* Needs no lock on the store. */
static status prepare(const ebb_store *store, const chosen_checkpoint *chosen, successor *next)
{
    const manifest *stored = &chosen->stored;
    const communicator *comm = &store->comm;
    TRY(ALLOC(next->numbers, store->config.table_count));
    TRY(checkpoint_match_tables(store, chosen, next->numbers));
    uint32_t first = 0;
    uint32_t last = stored->ranks - 1;
    if (stored->by_owner && store->routed) {
        hash_range own = owner_range(comm->rank, comm->ranks);
        first = hash_owner(own.first, stored->ranks);
        last = hash_owner(own.last, stored->ranks);
    } else if (!stored->by_owner && !store->routed && stored->ranks == comm->ranks) {
        first = last = comm->rank;
    }
    status result = view_open(store, chosen, first, last, &store->serving.view, &next->view);
    return checkpoint_advise(store->files.path.chars, chosen->id, result);
}

/* Leaves the old view in `next`, to be closed outside the lock. */
static void switch_to(ebb_store *store, const chosen_checkpoint *chosen, successor *next)
{
    serving_cache *cache = &store->serving;
    checkpoint_view old = cache->view;
    cache->view = next->view;
    next->view = old;
    store->shard.cold = cache->view.cold;
    for (uint32_t t = 0; t < store->shard.table_count; t++) {
        row_table *table = &store->shard.tables[t];
        table->number = next->numbers[t];
        for (int set = 0; set < SETS; set++) row_set_clear(&table->sets[set]);
    }
    pthread_mutex_lock(&cache->queue_lock);
    record_map_clear(&cache->queue);
    pthread_mutex_unlock(&cache->queue_lock);
    if (store->bags->emptied) store->bags->emptied(store->bags);
    checkpoint_restore_state(store, &chosen->stored, &cache->view.shards[0]);
    store->shard.now.step = (uint32_t)chosen->stored.step + 1;
}

static void discard(successor *next)
{
    view_close(&next->view);
    free(next->numbers);
}

status serving_open(ebb_store *store, const chosen_checkpoint *chosen)
{
    successor next = {0};
    status result = prepare(store, chosen, &next);
    if (result == STATUS_OK) switch_to(store, chosen, &next);
    discard(&next);
    return result == STATUS_OK ? restore_reader_cache(store, chosen) : result;
}

/* Routed lookups take turns with every call anyway. Others go on while the files are verified. */
static status refresh(ebb_store *store, chosen_checkpoint *chosen, successor *next, uint64_t *step)
{
    if (store->routed) {
        TRY(api_enter(store, "refresh", ACCESS_EXCLUSIVE));
        collective_enter(&store->group, CALL_REFRESH);
    }
    status result = checkpoint_choose(store, STATUS_OK, NULL, store->routed, chosen);
    bool moving = result == STATUS_OK && identity_of(chosen) != store->serving.view.identity;
    if (moving) result = prepare(store, chosen, next);
    if (moving && store->routed) result = collective_agree(&store->group, result, 0, 0);
    if (!store->routed) TRY(api_enter(store, "refresh", ACCESS_EXCLUSIVE));
    if (moving && result == STATUS_OK) switch_to(store, chosen, next);
    if (step) *step = store->shard.now.step - 1;
    return (status)api_leave(store, result);
}

ebb_status ebb_refresh(ebb_store *store, uint64_t *step)
{
    API_TRY(api_check(store, "refresh"));
    if (!store->readonly)
        return (ebb_status)FAIL(STATUS_BAD_STATE, "refresh is only for a readonly store");
    chosen_checkpoint chosen = NO_CHECKPOINT;
    successor next = {0};
    pthread_mutex_lock(&store->serving.refreshing);
    status result = refresh(store, &chosen, &next, step);
    pthread_mutex_unlock(&store->serving.refreshing);
    discard(&next);
    checkpoint_release(&chosen);
    return (ebb_status)result;
}

/* ---- The cache ---- */

static size_t queue_limit(const serving_cache *cache)
{
    return CLAMP(cache->budget / 64, 64 * KIB, 16 * MIB);
}

void serving_offer(ebb_store *store, const row_claim *claim)
{
    if (!store->readonly || !claim->record_count) return;
    serving_cache *cache = &store->serving;
    const row_shape *shape = table_shape(claim->table);
    const claim_miss *misses = claim->misses.data;
    pthread_mutex_lock(&cache->queue_lock);
    for (size_t i = 0; i < claim->miss_count; i++) {
        const row_record *record = claim_record(claim, &misses[i]);
        if (!record) continue;
        size_t size = record_size(shape, record_weights(record));
        if (record_map_size_with(&cache->queue, 1, size) > queue_limit(cache) ||
            record_map_reserve(&cache->queue, 1, size) != STATUS_OK)
            break;
        memcpy(record_map_put(&cache->queue, (uint32_t)(claim->table - store->shard.tables),
                              claim->hashes[misses[i].place], size),
               record, size);
    }
    pthread_mutex_unlock(&cache->queue_lock);
}

static status absorb(ebb_store *store)
{
    serving_cache *cache = &store->serving;
    cache->moves++;
    for (size_t i = 0; i < cache->queue.count; i++) {
        const map_entry *entry = record_map_entry(&cache->queue, i);
        const row_record *record = record_map_record(&cache->queue, entry);
        row_table *table = &store->shard.tables[entry->table];
        row_set *set = &table->sets[record_weights(record) ? SET_ADMITTED : SET_UNADMITTED];
        uint32_t slot;
        if (!row_set_find(set, &entry->hash, 1, &slot)) continue;
        TRY(row_set_reserve(set, 1));
        table_add_record(table, entry->hash, record)->usage.last.step = cache->moves;
    }
    return STATUS_OK;
}

void serving_absorb(ebb_store *store)
{
    serving_cache *cache = &store->serving;
    pthread_mutex_lock(&cache->queue_lock);
    size_t queued = record_map_size_with(&cache->queue, 0, 0);
    pthread_mutex_unlock(&cache->queue_lock);
    if (!queued) return;
    /* Other lookups are only made to wait for a queue that is filling up. */
    if (queued < queue_limit(cache) / 4) {
        if (pthread_rwlock_trywrlock(&store->lock) != 0) return;
        pthread_rwlock_unlock(&store->lock);
    }
    if (api_enter(store, "lookup", ACCESS_EXCLUSIVE) != STATUS_OK) return;
    pthread_mutex_lock(&cache->queue_lock);
    /* A failure only leaves rows out of the cache, or in it for a little longer. */
    (void)absorb(store);
    record_map_clear(&cache->queue);
    pthread_mutex_unlock(&cache->queue_lock);
    api_leave(store, headroom_fit_cache(&store->room));
}
