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
    device_array<uint32_t> not_finite; /* never set */
    grouper keys;
    grouping groups;
};

/* Also prepares the sort of the backward pass. `positions`, being 0, 1, 2 and so on, serves the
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

static status view_features(dense_gpu *baseline, const float *values,
                            device_array<feature_view> *views)
{
    const workload *load = baseline->load;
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
    return views->assign(&baseline->queue, features.data(), load->tables);
}

static bag_view bags_of(const dense_gpu *baseline, const step_data *data)
{
    return {baseline->outputs.data(),
            (uint32_t)baseline->load->tables,
            (uint32_t)baseline->load->batch,
            baseline->id_count,
            data->ids,
            data->offsets,
            nullptr};
}

/* Only the ids change from step to step. */
static status learn_layout(dense_gpu *baseline, const step_data *data)
{
    TRY(view_features(baseline, data->output, &baseline->outputs));
    TRY(view_features(baseline, data->gradient, &baseline->gradients));
    return place_ids(&baseline->kernels, bags_of(baseline, data), {}, 1, &baseline->keys,
                     baseline->places.data());
}

static status lookup(engine *self, const step_data *data)
{
    dense_gpu *baseline = reinterpret_cast<dense_gpu *>(self);
    if (!baseline->outputs.data()) TRY(learn_layout(baseline, data));
    TRY(LAUNCH(address_ids, nullptr, baseline->id_count, baseline->rows, data->rows,
               baseline->id_count, baseline->addresses.data(), baseline->keys.sort_keys.data(),
               baseline->keys.hashes.data(), baseline->keys.numbers.data()));
    id_rows rows = {baseline->addresses.data(), baseline->keys.numbers.data()};
    bag_view bags = bags_of(baseline, data);
    uint32_t unpooled = baseline->load->pooling == POOLING_NONE ? bags.feature_count : 0;
    return write_features(&baseline->kernels, bags, unpooled, baseline->places.data(), rows);
}

static status train(engine *self, const step_data *data)
{
    dense_gpu *baseline = reinterpret_cast<dense_gpu *>(self);
    const workload *load = baseline->load;
    work_queue *queue = &baseline->queue;
    TRY(lookup(self, data));
    optimizer_settings optimizer = workload_optimizer(load);
    baseline->step++;
    for (size_t table = 0; table < load->tables; table++)
        baseline->host_rules.data()[table] =
            update_rule_at(&optimizer, baseline->step, baseline->step);
    TRY(baseline->rules.assign(queue, baseline->host_rules.data(), load->tables));
    TRY(group_by_sort_keys(&baseline->keys, queue, baseline->id_count, load->tables * load->rows,
                           (uint32_t)load->tables, &baseline->groups));
    TRY(LAUNCH(address_groups, nullptr, baseline->id_count, baseline->rows, baseline->groups.view(),
               baseline->addresses.data()));
    TRY(make_terms(&baseline->kernels, baseline->gradients.data(), baseline->places.data(),
                   baseline->id_count, 1, {}, baseline->terms.data()));
    return update_rows(&baseline->kernels, &baseline->groups, baseline->terms.data(),
                       baseline->chunks.data(), baseline->addresses.data(), baseline->rules.data(),
                       baseline->not_finite.data(), nullptr);
}

static void close_baseline(engine *self)
{
    (void)cudaDeviceSynchronize();
    queue_close(&reinterpret_cast<dense_gpu *>(self)->queue);
    destroy(reinterpret_cast<dense_gpu *>(self));
}

static status write_first_rows(dense_gpu *baseline, const row_shape *shape)
{
    const workload *load = baseline->load;
    size_t size = baseline->rows.record_size, total = load->tables * load->rows;
    size_t most = 16 * MIB / size;
    CUDA_TRY(cudaMalloc(&baseline->memory.start, total * size));
    baseline->rows.records = static_cast<char *>(baseline->memory.start);
    host_array<char> part;
    TRY(part.reserve(most * size));
    memset(part.data(), 0, most * size);
    for (size_t first = 0; first < total; first += most) {
        size_t count = MIN(most, total - first);
        for (size_t i = 0, row = first; i < count; i++, row++)
            store_weights(part.data() + i * size + sizeof(record_header), shape,
                          workload_first_row(workload_id(row / load->rows, row % load->rows)));
        CUDA_TRY(cudaMemcpy(baseline->rows.records + first * size, part.data(), count * size,
                            cudaMemcpyHostToDevice));
    }
    return STATUS_OK;
}

static status reserve_arrays(dense_gpu *baseline, const row_shape *shape)
{
    work_queue *queue = &baseline->queue;
    uint32_t table_count = (uint32_t)baseline->load->tables;
    host_array<cached_table> tables;
    TRY(tables.reserve(table_count));
    for (uint32_t i = 0; i < table_count; i++)
        tables.data()[i] = {*shape, {}, 0, 0, 0, 0, 0, nullptr};
    TRY(baseline->tables.assign(queue, tables.data(), table_count));
    baseline->kernels.queue = queue;
    baseline->kernels.tables = baseline->tables.data();
    for (uint32_t i = 0; i < table_count; i++)
        baseline->kernels.add_table(*shape, (optimizer_type)baseline->load->optimizer);
    uint32_t none = 0;
    TRY(baseline->not_finite.assign(queue, &none, 1));
    TRY(baseline->host_rules.reserve(table_count));
    TRY(grouper_reserve(&baseline->keys, queue, baseline->id_count));
    TRY(baseline->places.reserve(queue, baseline->id_count));
    TRY(baseline->addresses.reserve(queue, baseline->id_count));
    TRY(baseline->terms.reserve(queue, baseline->id_count));
    return reserve_chunks(&baseline->kernels, baseline->id_count, &baseline->chunks);
}

status dense_gpu_open(const workload *load, unsigned, engine **opened)
{
    dense_gpu *baseline;
    TRY(create(&baseline));
    *opened = &baseline->base;
    baseline->base = {train, lookup, close_baseline, nullptr};
    baseline->load = load;
    baseline->id_count = (uint32_t)workload_batch_ids(load);
    uint32_t dim = (uint32_t)load->dim;
    row_shape shape = {dim, (dtype)load->dtype,
                       optimizer_state_floats((optimizer_type)load->optimizer, dim)};
    baseline->rows = {nullptr, load->rows, device_record_bytes(&shape),
                      (uint32_t)workload_table_ids(load)};
    TRY(queue_open(&baseline->queue));
    baseline->queue.stream = nullptr;
    TRY(reserve_arrays(baseline, &shape));
    return write_first_rows(baseline, &shape);
}
