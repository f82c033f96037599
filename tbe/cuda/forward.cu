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
    return LAUNCH(initialize, context->queue->stream, (uint64_t)count * context->team_size,
                  context->tables, recipes, context->team_size, rows, count);
}

static __device__ void pool(const team &us, const bag_view &bags, id_rows rows)
{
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

static __device__ void gather(const team &us, const bag_view &bags, const placement *places,
                              id_rows rows)
{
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

enum { POOLS = 1, GATHERS = 2 };

/* The first teams take a bag each, and the rest an id each. `work` is a template parameter, so that
 * a call with only pooled or only unpooled features uses fewer registers. */
template <int work>
KERNEL write_output(bag_view bags, const placement *places, id_rows rows, uint32_t team_size)
{
    team us(team_size);
    uint64_t bag_count = work & POOLS ? (uint64_t)bags.feature_count * bags.samples : 0;
    if (work == POOLS || us.index < bag_count) return pool(us, bags, rows);
    us.index -= bag_count;
    gather(us, bags, places, rows);
}

status write_features(const kernel_context *context, bag_view bags, uint32_t unpooled,
                      const placement *places, id_rows rows)
{
    cudaStream_t stream = context->queue->stream;
    uint32_t size = context->team_size;
    uint64_t for_bags = (uint64_t)bags.feature_count * bags.samples * size;
    uint64_t for_ids = (uint64_t)bags.id_count * size;
    if (unpooled == 0)
        return LAUNCH(write_output<POOLS>, stream, for_bags, bags, places, rows, size);
    if (unpooled == bags.feature_count)
        return LAUNCH(write_output<GATHERS>, stream, for_ids, bags, places, rows, size);
    return LAUNCH(write_output<POOLS | GATHERS>, stream, for_bags + for_ids, bags, places, rows,
                  size);
}
