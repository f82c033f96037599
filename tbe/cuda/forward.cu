/* New rows, and the three poolings. */
#include "tbe/cuda/kernels.cuh"
#include "tbe/cuda/quad.cuh"

KERNEL initialize(const cached_table *tables, const row_recipe *recipes, uint32_t team_size,
                  char *const *rows, uint32_t count)
{
    team us(team_size);
    if (us.index >= count || !rows[us.index]) return;
    char *row = rows[us.index];
    const record_header *header = header_of(row);
    row_shape shape = tables[header->table].shape;
    row_recipe recipe = recipes[header->table];
    uint64_t key = row_key(recipe.key, header->hash);
    FOR_COLUMNS(column, us, shape.dim)
    {
        quad values;
        FOR_QUAD(i) values.at[i] = initial_weights(&recipe.init, key, column + i);
        store_weights(row, shape.type, column, values,
                      [&](float value, uint32_t) { return round_to_nearest(shape.type, value); });
    }
    us.copy(row + record_state_offset(&shape, 0), nullptr,
            record_state_parts(&shape) * padded_float_bytes(&shape));
}

status initialize_rows(const kernel_context *context, const row_recipe *recipes, char *const *rows,
                       uint32_t count)
{
    return launch(context->queue->stream, (uint64_t)count * context->team_size, initialize,
                  context->tables, recipes, context->team_size, rows, count);
}

KERNEL pool(bag_view bags, id_rows rows, uint32_t team_size)
{
    team us(team_size);
    if (us.index >= (uint64_t)bags.feature_count * bags.samples) return;
    uint32_t bag = (uint32_t)us.index;
    feature_view feature = bags.features[bag / bags.samples];
    if (feature.pool == POOLING_NONE) return;
    int64_t first = bags.offsets[bag], end = bags.offsets[bag + 1];
    float share = feature.pool == POOLING_MEAN && end > first ? 1 / (float)(end - first) : 1;
    float *out = feature.values + (uint64_t)(bag % bags.samples) * feature.stride;
    FOR_COLUMNS(column, us, feature.dim)
    {
        quad sum = {};
#pragma unroll 4
        for (int64_t i = first; i < end; i++)
            add_scaled(&sum, load_weights(rows.at(i), feature.type, column),
                       bags.weights ? bags.weights[i] : 1);
        store_floats(out, column, feature.dim, scaled(sum, share));
    }
}

status pool_bags(const kernel_context *context, bag_view bags, id_rows rows)
{
    return launch(context->queue->stream,
                  (uint64_t)bags.feature_count * bags.samples * context->team_size, pool, bags,
                  rows, context->team_size);
}

KERNEL gather(bag_view bags, const placement *places, id_rows rows, uint32_t team_size)
{
    team us(team_size);
    if (us.index >= bags.id_count) return;
    placement place = places[us.index];
    feature_view feature = bags.features[place.feature];
    if (feature.pool != POOLING_NONE) return;
    const char *row = rows.at(us.index);
    float *out = feature.values + (uint64_t)place.line * feature.stride;
    FOR_COLUMNS(column, us, feature.dim)
    {
        store_floats(out, column, feature.dim,
                     scaled(load_weights(row, feature.type, column), place.weight));
    }
}

status gather_rows(const kernel_context *context, bag_view bags, const placement *places,
                   id_rows rows)
{
    return launch(context->queue->stream, (uint64_t)bags.id_count * context->team_size, gather,
                  bags, places, rows, context->team_size);
}
