/* The dense limit on a GPU: the store's own pooling and update kernels, over one plain array of
 * rows found by their index. It has no hashing, no cache, no checks and no host sync. */
#include "bench/cuda/device.cuh"
#include "tbe/cuda/kernels.cuh"

extern "C" {
#include "tbe/kernels/kernels.h"
}

struct dense_rows {
    char *records;
    uint64_t rows_per_table;
    uint32_t record_size, ids_per_table;

    __device__ uint64_t index(const uint32_t *slots, uint64_t position) const
    {
        return position / ids_per_table * rows_per_table + slots[position] - 1;
    }

    __device__ char *at(uint64_t index) const
    {
        return records + index * record_size + sizeof(record_header);
    }
};

struct dense_gpu {
    engine base;
    const workload *load;
    uint32_t id_count;
    uint64_t step;
    work_queue queue;
    kernel_context kernels;
    dense_rows rows;
    device_block memory;
    device_array<cached_table> tables;
    device_array<feature_view> outputs, gradients;
    device_array<placement> places;
    device_array<char *> addresses;
    device_array<gradient_term> terms;
    device_array<float> chunks;
    host_array<update_rule> host_rules;
    device_array<update_rule> rules;
    device_array<device_faults> faults;
    grouper keys;
    grouping groups;
};

/* Also prepares the sort of the backward pass. Its values, being 0, 1, 2 and so on, serve the
 * forward pass as groups of one id each. */
KERNEL address_ids(dense_rows rows, const uint32_t *slots, uint32_t count, char **addresses,
                   uint64_t *sort_keys, uint64_t *hashes, uint32_t *positions)
{
    uint64_t position = thread_index();
    if (position >= count) return;
    uint64_t index = sort_keys[position] = hashes[position] = rows.index(slots, position);
    addresses[position] = rows.at(index);
    positions[position] = (uint32_t)position;
}

KERNEL address_groups(dense_rows rows, group_view groups, char **addresses)
{
    uint64_t group = thread_index();
    if (group < groups.count()) addresses[group] = rows.at(groups.hashes[group]);
}

static status view_features(dense_gpu *peer, const float *values, device_array<feature_view> *views)
{
    const workload *load = peer->load;
    host_array<feature_view> features;
    TRY(features.reserve(load->tables));
    bool pooled = load->pooling != POOLING_NONE;
    uint32_t dim = (uint32_t)load->dim;
    for (uint32_t table = 0; table < load->tables; table++) {
        size_t start = (size_t)table * dim * (pooled ? 1 : workload_table_ids(load));
        features.data()[table] = {const_cast<float *>(values) + start,
                                  pooled ? dim * (uint32_t)load->tables : dim,
                                  table,
                                  dim,
                                  (dtype)load->dtype,
                                  (pooling)load->pooling};
    }
    return views->assign(&peer->queue, features.data(), load->tables);
}

static bag_view bags_of(const dense_gpu *peer, const step_data *data)
{
    return {peer->outputs.data(),
            (uint32_t)peer->load->tables,
            (uint32_t)peer->load->batch,
            peer->id_count,
            data->ids,
            data->offsets,
            nullptr};
}

/* Only the ids change from step to step. */
static status learn_layout(dense_gpu *peer, const step_data *data)
{
    TRY(view_features(peer, data->output, &peer->outputs));
    TRY(view_features(peer, data->gradient, &peer->gradients));
    return place_ids(&peer->kernels, bags_of(peer, data), 1, &peer->keys, peer->places.data());
}

static status lookup(engine *self, const step_data *data)
{
    dense_gpu *peer = reinterpret_cast<dense_gpu *>(self);
    if (!peer->outputs.data()) TRY(learn_layout(peer, data));
    TRY(launch(nullptr, peer->id_count, address_ids, peer->rows, data->rows, peer->id_count,
               peer->addresses.data(), peer->keys.sort_keys.data(), peer->keys.hashes.data(),
               peer->keys.numbers.data()));
    id_rows rows = {peer->addresses.data(), peer->keys.numbers.data()};
    if (peer->load->pooling != POOLING_NONE)
        return pool_bags(&peer->kernels, bags_of(peer, data), rows);
    return gather_rows(&peer->kernels, bags_of(peer, data), peer->places.data(), rows);
}

static status train(engine *self, const step_data *data)
{
    dense_gpu *peer = reinterpret_cast<dense_gpu *>(self);
    const workload *load = peer->load;
    work_queue *queue = &peer->queue;
    TRY(lookup(self, data));
    optimizer_settings optimizer = workload_optimizer(load);
    peer->step++;
    for (size_t table = 0; table < load->tables; table++)
        peer->host_rules.data()[table] = update_rule_at(&optimizer, peer->step, peer->step);
    TRY(peer->rules.assign(queue, peer->host_rules.data(), load->tables));
    TRY(group_by_sort_keys(&peer->keys, queue, peer->id_count, load->tables * load->rows,
                           (uint32_t)load->tables, &peer->groups));
    TRY(launch(nullptr, peer->id_count, address_groups, peer->rows, peer->groups.view(),
               peer->addresses.data()));
    TRY(make_terms(queue, peer->gradients.data(), peer->places.data(), peer->id_count, 1,
                   peer->terms.data()));
    return update_rows(&peer->kernels, &peer->groups, peer->terms.data(), peer->chunks.data(),
                       peer->addresses.data(), peer->rules.data(), peer->faults.data());
}

static void close_peer(engine *self)
{
    (void)cudaDeviceSynchronize();
    destroy(reinterpret_cast<dense_gpu *>(self));
}

static status write_first_rows(dense_gpu *peer, const row_shape *shape)
{
    const workload *load = peer->load;
    size_t size = peer->rows.record_size, total = load->tables * load->rows;
    size_t most = 16 * MIB / size;
    CUDA_TRY(cudaMalloc(&peer->memory.start, total * size));
    peer->rows.records = static_cast<char *>(peer->memory.start);
    host_array<char> part;
    TRY(part.reserve(most * size));
    memset(part.data(), 0, most * size);
    for (size_t first = 0; first < total; first += most) {
        size_t count = MIN(most, total - first);
        for (size_t i = 0, row = first; i < count; i++, row++)
            store_weights(part.data() + i * size + sizeof(record_header), shape,
                          workload_first_row(workload_id(row / load->rows, row % load->rows)));
        CUDA_TRY(cudaMemcpy(peer->rows.records + first * size, part.data(), count * size,
                            cudaMemcpyHostToDevice));
    }
    return STATUS_OK;
}

static status reserve_arrays(dense_gpu *peer, const row_shape *shape)
{
    work_queue *queue = &peer->queue;
    uint32_t table_count = (uint32_t)peer->load->tables;
    host_array<cached_table> tables;
    TRY(tables.reserve(table_count));
    for (uint32_t i = 0; i < table_count; i++) tables.data()[i] = {*shape, {}, 0, 0, 0, nullptr};
    TRY(peer->tables.assign(queue, tables.data(), table_count));
    peer->kernels = {queue, peer->tables.data(), table_count, team_size_for(shape->dim),
                     shape->dim};
    device_faults none = {};
    TRY(peer->faults.assign(queue, &none, 1));
    TRY(peer->host_rules.reserve(table_count));
    TRY(grouper_reserve(&peer->keys, queue, peer->id_count));
    TRY(peer->places.reserve(queue, peer->id_count));
    TRY(peer->addresses.reserve(queue, peer->id_count));
    TRY(peer->terms.reserve(queue, peer->id_count));
    return reserve_chunks(&peer->kernels, peer->id_count, &peer->chunks);
}

status dense_gpu_open(const workload *load, unsigned, engine **opened)
{
    dense_gpu *peer;
    TRY(create(&peer));
    *opened = &peer->base;
    peer->base = {train, lookup, close_peer};
    peer->load = load;
    peer->id_count = (uint32_t)workload_batch_ids(load);
    uint32_t dim = (uint32_t)load->dim;
    row_shape shape = {dim, (dtype)load->dtype,
                       optimizer_state_floats((optimizer_type)load->optimizer, dim)};
    peer->rows = {nullptr, load->rows, device_record_bytes(&shape),
                  (uint32_t)workload_table_ids(load)};
    TRY(reserve_arrays(peer, &shape));
    return write_first_rows(peer, &shape);
}
