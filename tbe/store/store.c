#include "tbe/store/store.h"

#include <stdlib.h>

static int compare_names(const void *a, const void *b)
{
    return strcmp(((const name_entry *)a)->name, ((const name_entry *)b)->name);
}

status store_index_names(ebb_store *store)
{
    const settings *config = &store->config;
    TRY(ALLOC(store->tables_by_name, config->table_count));
    TRY(ALLOC(store->features_by_name, config->feature_count));
    for (uint32_t t = 0; t < config->table_count; t++)
        store->tables_by_name[t] = (name_entry){config->tables[t].name, t};
    for (uint32_t f = 0; f < config->feature_count; f++)
        store->features_by_name[f] = (name_entry){config->features[f].name, f};
    qsort(store->tables_by_name, config->table_count, sizeof(name_entry), compare_names);
    qsort(store->features_by_name, config->feature_count, sizeof(name_entry), compare_names);
    return STATUS_OK;
}

static status find_name(const name_entry *sorted, uint32_t count, const char *kind,
                        const char *name, uint32_t *index)
{
    if (!name) return FAIL(STATUS_INVALID_ARGUMENT, "a %s's name is NULL", kind);
    const name_entry *found =
        bsearch(&(name_entry){name, 0}, sorted, count, sizeof *sorted, compare_names);
    if (!found)
        return FAIL(STATUS_INVALID_ARGUMENT, "there is no %s named \"%.255s\"; there %s \"%s\"%s",
                    kind, name, count > 1 ? "are" : "is only", sorted[0].name,
                    count > 1 ? " and others" : "");
    *index = found->index;
    return STATUS_OK;
}

status store_find_table(const ebb_store *store, const char *name, uint32_t *index)
{
    return find_name(store->tables_by_name, store->config.table_count, "table", name, index);
}

status store_find_feature(const ebb_store *store, const char *name, uint32_t *index)
{
    return find_name(store->features_by_name, store->config.feature_count, "feature", name, index);
}

update_rule store_update_rule(const ebb_store *store, uint32_t table)
{
    optimizer_settings optimizer = store->config.tables[table].optimizer;
    optimizer.lr = store->learning_rates[table];
    return update_rule_at(&optimizer, store->shard.now.step,
                          hash_combine(store->table_keys[table], store->updates));
}

float store_gradient_share(const ebb_store *store)
{
    return store->routed && store->config.mean_gradients ? 1.0F / (float)store->comm.ranks : 1;
}

void store_destroy(ebb_store *store)
{
    comm_abandon(&store->comm);
    if (store->bags) store->bags->destroy(store->bags);
    evictor_free(&store->eviction);
    headroom_free(&store->room);
    monitor_free(&store->monitor);
    if (!store->readonly) tier_destroy(store->shard.cold);
    serving_free(&store->serving);
    storage_close(&store->files);
    for (uint32_t t = 0; t < store->shard.table_count; t++) table_free(&store->shard.tables[t]);
    free(store->shard.tables);
    collective_free(&store->group);
    pool_destroy(store->pool);
    if (store->memory) meminfo_close(store->memory);
    free(store->tables_by_name);
    free(store->features_by_name);
    free(store->table_names);
    free(store->policies);
    free(store->table_keys);
    free(store->learning_rates);
    settings_free(&store->config);
    pthread_rwlock_destroy(&store->lock);
    free(store);
}
