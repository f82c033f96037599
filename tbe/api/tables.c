/* Tables and features. */
#include "tbe/api/call.h"

size_t ebb_table_count(const ebb_store *store)
{
    return store ? store->catalog.config.table_count : 0;
}

size_t ebb_feature_count(const ebb_store *store)
{
    return store ? store->catalog.config.feature_count : 0;
}

ebb_status ebb_table_at(ebb_store *store, size_t index, ebb_table_info *info)
{
    API_TRY(check_index(index, ebb_table_count(store), "tables"));
    API_TRY(api_enter(store, "table_at", ACCESS_SHARED));
    const table_settings *table = &store->catalog.config.tables[index];
    ebb_table_info filled = {.name = table->name,
                             .dim = table->shape.dim,
                             .state_dim = table->shape.state_floats +
                                          optimizer_is_rowwise(table->optimizer.type),
                             .dtype = (ebb_dtype)table->shape.type,
                             .lr = store->progress.learning_rates[index],
                             .steps = progress_table_steps(&store->progress, (uint32_t)index)};
    return api_leave(store, EXPORT(info, &filled, "info"));
}

ebb_status ebb_feature_at(ebb_store *store, size_t index, ebb_feature_info *info)
{
    API_TRY(check_index(index, ebb_feature_count(store), "features"));
    const feature_settings *feature = &store->catalog.config.features[index];
    const table_settings *table = &store->catalog.config.tables[feature->table];
    ebb_feature_info filled = {.name = feature->name,
                               .table = table->name,
                               .dim = table->shape.dim,
                               .pooling = (ebb_pooling)feature->pool,
                               .names_pooling = feature->names_pooling};
    return (ebb_status)EXPORT(info, &filled, "info");
}

ebb_status ebb_describe(ebb_store *store, char **json)
{
    API_TRY(require(store, "the store"));
    API_TRY(require(json, "json"));
    API_TRY(api_enter(store, "describe", ACCESS_SHARED));
    return api_leave(store, settings_describe(&store->catalog.config, DESCRIBE_ALL, json));
}
