#include "bench/baselines/table_ops.h"

status row_groups_init(row_groups *groups, const workload *load)
{
    size_t count = workload_table_ids(load);
    TRY(ALLOC(groups->rows, count + 1));
    TRY(ALLOC(groups->starts, count + 1));
    return ALLOC(groups->terms, count);
}

void row_groups_free(row_groups *groups)
{
    free(groups->rows);
    free(groups->starts);
    free(groups->terms);
}

status table_work_init(table_work *work, const workload *load)
{
    size_t count = workload_table_ids(load);
    work->load = load;
    work->kernels = cpu_kernels_choose();
    if (!work->kernels)
        return FAIL(STATUS_INVALID_ARGUMENT, "this CPU cannot run what EBBKV_KERNELS names");
    TRY(ALLOC(work->keys[0], count));
    TRY(ALLOC(work->keys[1], count));
    TRY(ALLOC(work->gradient_rows, count));
    TRY(ALLOC(work->hashes, count));
    for (size_t i = 0; i < count; i++) {
        work->gradient_rows[i] = (uint32_t)(load->pooling == POOLING_NONE ? i : i / load->bag);
        work->hashes[i] = hash_of_id(i);
    }
    TRY(row_groups_init(&work->groups, load));
    return buffer_reserve(&work->packed, load->batch * load->dim * sizeof(float));
}

void table_work_free(table_work *work)
{
    free(work->keys[0]);
    free(work->keys[1]);
    free(work->gradient_rows);
    free(work->hashes);
    row_groups_free(&work->groups);
    buffer_free(&work->packed);
}

static row_shape shape_of(const workload *load)
{
    uint32_t dim = (uint32_t)load->dim;
    return (row_shape){dim, load->dtype, optimizer_state_floats(load->optimizer, dim)};
}

size_t table_ops_rows_bytes(const workload *load, size_t rows)
{
    row_shape shape = shape_of(load);
    return (rows + 1) * (shape_weight_bytes(&shape) + shape_state_bytes(&shape) + sizeof(float));
}

row_view table_ops_rows_at(const workload *load, size_t rows, void *memory)
{
    row_view view = {.shape = shape_of(load), .weights = memory, .rowwise_stride = 1};
    view.state = (float *)(view.weights + (rows + 1) * shape_weight_bytes(&view.shape));
    view.rowwise = view.state + (rows + 1) * view.shape.state_floats;
    return view;
}

void table_ops_pool(const table_work *work, const row_view *rows, const uint32_t *slots,
                    size_t table, const step_data *data)
{
    const workload *load = work->load;
    size_t count = workload_table_ids(load);
    /* All tables have bags of the same lengths, so every table uses the offsets of table 0. */
    bag_list list = {slots, NULL, data->offsets, load->batch, load->pooling == POOLING_MEAN, false};
    if (load->pooling == POOLING_NONE)
        work->kernels->gather(rows, slots, NULL, count, data->output + table * count * load->dim);
    else
        work->kernels->pool(rows, &list, data->output + table * load->dim,
                            load->tables * load->dim);
}

enum { MAX_DIGIT_BITS = 11, MAX_DIGITS = 3 };

/* A radix sort by row, with all digits counted in one pass. Each key that it returns has a row in
 * the high 32 bits, and a term in the low 32. */
static const uint64_t *sort_by_row(table_work *work, const uint32_t *rows, const uint32_t *terms)
{
    size_t count = workload_table_ids(work->load);
    unsigned bits = 64 - (unsigned)__builtin_clzll(work->load->rows);
    unsigned digits = bits > 2 * MAX_DIGIT_BITS ? 3 : 2, width = divide_up(bits, digits);
    uint32_t mask = (1U << width) - 1, places[MAX_DIGITS][1 << MAX_DIGIT_BITS] = {{0}};
    for (size_t i = 0; i < count; i++) {
        places[0][rows[i] & mask]++;
        places[1][rows[i] >> width & mask]++;
        if (digits == 3) places[2][rows[i] >> 2 * width]++;
    }
    for (unsigned digit = 0; digit < digits; digit++) {
        for (uint32_t value = 0, total = 0; value <= mask; value++) {
            total += places[digit][value];
            places[digit][value] = total - places[digit][value];
        }
    }
    uint64_t *to = work->keys[0];
    for (size_t i = 0; i < count; i++)
        to[places[0][rows[i] & mask]++] = (uint64_t)rows[i] << 32 | terms[i];
    for (unsigned digit = 1, shift = 32 + width; digit < digits; digit++, shift += width) {
        const uint64_t *from = to;
        to = work->keys[digit % 2];
        for (size_t i = 0; i < count; i++) to[places[digit][from[i] >> shift & mask]++] = from[i];
    }
    return to;
}

void table_ops_group(table_work *work, const uint32_t *rows, const uint32_t *terms,
                     row_groups *groups)
{
    size_t count = workload_table_ids(work->load), distinct = 0;
    const uint64_t *keys = sort_by_row(work, rows, terms);
    /* The loop has no branch, since Zipf ids would make one unpredictable. */
    uint32_t previous = NO_SLOT;
    for (size_t i = 0; i < count; i++) {
        uint32_t row = (uint32_t)(keys[i] >> 32);
        groups->terms[i] = (uint32_t)keys[i];
        groups->rows[distinct] = row;
        groups->starts[distinct] = (uint32_t)i;
        distinct += row != previous;
        previous = row;
    }
    groups->starts[distinct] = (uint32_t)count;
    groups->count = distinct;
}

void table_ops_update(table_work *work, const row_view *rows, const uint32_t *slots,
                      const row_groups *groups, size_t table, const step_data *data, uint64_t step)
{
    const workload *load = work->load;
    gradient_groups gradients = {work->packed.data, groups->terms, NULL,
                                 groups->starts,    groups->count, 0};
    /* Packing keeps a table's gradients in the CPU's cache. At the output's stride they would
     * compete for a few cache sets. */
    if (load->pooling == POOLING_NONE)
        gradients.gradients = data->gradient + table * workload_table_ids(load) * load->dim;
    else
        work->kernels->pack(data->gradient + table * load->dim, load->tables * load->dim,
                            load->batch, (uint32_t)load->dim,
                            load->pooling == POOLING_MEAN ? 1 / (float)load->bag : 1,
                            work->packed.data);
    optimizer_settings optimizer = workload_optimizer(load);
    update_rule rule = update_rule_at(&optimizer, step, hash_combine(step, table));
    work->kernels->update(rows, slots, work->hashes, &gradients, &rule);
}
