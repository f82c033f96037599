/* New rows, and the three poolings. */
#include "tbe/cuda/jobs.cuh"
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

struct bag_job {
    float *out;
    uint32_t first, end, dim;
    dtype type;
    float share;
};

struct weighted_row {
    const char *row;
    float weight;
};

template <dtype type>
static __device__ quad sum_bag(const bag_job &bag, id_rows rows, const float *weights,
                               uint32_t column)
{
    quad sum = {};
    load_in_batches<4>(
        bag.first, bag.end,
        [&](uint32_t i) {
            return weighted_row{rows.at(i), weights ? weights[i] : 1};
        },
        [&](weighted_row id) { return load_packed(id.row, type, column); },
        [&](weighted_row id, packed_quad packed) {
            add_scaled(&sum, widen(packed, type), id.weight);
        });
    return sum;
}

static __device__ quad sum_any_bag(const bag_job &bag, id_rows rows, const float *weights,
                                   uint32_t column)
{
    if (bag.type == DTYPE_FP32) return sum_bag<DTYPE_FP32>(bag, rows, weights, column);
    if (bag.type == DTYPE_FP16) return sum_bag<DTYPE_FP16>(bag, rows, weights, column);
    if (bag.type == DTYPE_BF16) return sum_bag<DTYPE_BF16>(bag, rows, weights, column);
    if (bag.type == DTYPE_INT8) return sum_bag<DTYPE_INT8>(bag, rows, weights, column);
    return sum_bag<DTYPE_INT4>(bag, rows, weights, column);
}

static __device__ void pool(const bag_view &bags, id_rows rows, tiling tiles)
{
    auto plan = [&](uint32_t bag, bag_job *job) {
        feature_view feature = bags.features[bag / bags.samples];
        uint32_t first = (uint32_t)bags.offsets[bag], end = (uint32_t)bags.offsets[bag + 1];
        *job = {feature.values + (uint64_t)(bag % bags.samples) * feature.stride,
                first,
                end,
                feature.dim,
                feature.type,
                feature.pool == POOLING_MEAN && end > first ? 1 / (float)(end - first) : 1};
        return feature.pool != POOLING_NONE;
    };
    run_jobs<bag_job>(tiles, blockIdx.x, plan, [&](const team &us, const bag_job &bag) {
        FOR_COLUMNS(column, us, bag.dim)
        {
            store_floats(bag.out, column, bag.dim,
                         scaled(sum_any_bag(bag, rows, bags.weights, column), bag.share));
        }
    });
}

struct id_job {
    float *out;
    const char *row;
    uint32_t dim;
    dtype type;
    float weight;
};

static __device__ void gather(const bag_view &bags, const placement *places, id_rows rows,
                              tiling tiles, uint32_t block)
{
    auto plan = [&](uint32_t position, id_job *job) {
        placement place = places[position];
        feature_view feature = bags.features[place.feature];
        *job = {feature.values + (uint64_t)place.line * feature.stride, rows.at(position),
                feature.dim, feature.type, place.weight};
        return feature.pool == POOLING_NONE;
    };
    run_jobs<id_job>(tiles, block, plan, [&](const team &us, id_job id) {
        FOR_COLUMNS(column, us, id.dim)
        {
            quad values = widen(load_packed(id.row, id.type, column), id.type);
            store_floats(id.out, column, id.dim, scaled(values, id.weight));
        }
    });
}

/* The first blocks take bags, and the rest ids. A call without pooled features has a kernel of its
 * own, which needs fewer registers. */
template <bool pools>
KERNEL write_output(bag_view bags, const placement *places, id_rows rows, tiling bag_tiles,
                    tiling id_tiles)
{
    if (pools && blockIdx.x < bag_tiles.blocks) return pool(bags, rows, bag_tiles);
    gather(bags, places, rows, id_tiles, blockIdx.x - bag_tiles.blocks);
}

status write_features(const kernel_context *context, bag_view bags, uint32_t unpooled,
                      const placement *places, id_rows rows)
{
    cudaStream_t stream = context->queue->stream;
    bool pools = unpooled < bags.feature_count;
    tiling bag_tiles =
        tiling_for(pools ? bags.feature_count * bags.samples : 0, context->team_size);
    tiling id_tiles = tiling_for(unpooled > 0 ? bags.id_count : 0, context->team_size);
    uint64_t threads = bag_tiles.threads() + id_tiles.threads();
    return pools ? launch<write_output<true>>("pool", stream, threads, bags, places, rows,
                                              bag_tiles, id_tiles)
                 : launch<write_output<false>>("gather", stream, threads, bags, places, rows,
                                               bag_tiles, id_tiles);
}
