#include "bench/speed/store_engine.h"

#include "bench/base/measure.h"
#include "bench/base/ranks.h"
#include "kvstore/base/clock.h"

#include <stdlib.h>

static ebb_input input_of(const store_engine *store, const step_data *data, const uint64_t *ids)
{
    return (ebb_input){.size = sizeof(ebb_input),
                       .ids = ids,
                       .num_ids = store->batch_ids,
                       .offsets = data->offsets,
                       .num_offsets = workload_feature_count(store->load) * store->load->batch + 1,
                       .scores = store->scores};
}

static ebb_output output_of(const store_engine *store, const step_data *data)
{
    ebb_output output = {.size = sizeof output, .rows = store->output_rows};
    if (store->pooled_floats) {
        output.pooled = data->output;
        output.pooled_len = store->pooled_floats;
    }
    return output;
}

/* Gives the step's input. As in TorchRec's pipeline, the next batch's prefetch comes first. */
static status begin_step(store_engine *store, const step_data *data, ebb_input *input)
{
    *input = input_of(store, data, data->ids);
    input->prefetched = store->prefetched == data->number;
    if (!store->prefetch) return STATUS_OK;
    ebb_input next = input_of(store, data, data->next_ids);
    store->prefetched = data->number + 1;
    return from_library(ebb_prefetch(store->opened.store, &next));
}

static status train(engine *self, const step_data *data)
{
    store_engine *store = (store_engine *)self;
    ebb_store *handle = store->opened.store;
    ebb_input input;
    ebb_output output = output_of(store, data);
    ebb_gradient gradient = {.size = sizeof gradient,
                             .pooled = output.pooled ? data->gradient : NULL,
                             .pooled_len = output.pooled_len,
                             .rows = store->gradient_rows};
    TRY(begin_step(store, data, &input));
    TRY_EBB(ebb_forward(handle, &input, &output, &gradient.batch));
    if (store->dense_seconds > 0) sleep_seconds(store->dense_seconds);
    TRY_EBB(ebb_backward(handle, &gradient, 1, 1));
    double start = monotonic_seconds();
    TRY_EBB(ebb_step(handle, data->now, &store->round_started));
    store->step_call_seconds = monotonic_seconds() - start;
    if (store->lockstep) (void)ranks_max(0);
    return STATUS_OK;
}

static status lookup(engine *self, const step_data *data)
{
    store_engine *store = (store_engine *)self;
    ebb_input input;
    ebb_output output = output_of(store, data);
    TRY(begin_step(store, data, &input));
    return from_library(ebb_lookup(store->opened.store, &input, &output));
}

static status read_round_state(store_engine *store)
{
    ebb_store_stats stats = {.size = sizeof stats};
    TRY_EBB(ebb_stats(store->opened.store, &stats));
    store->round_active = stats.round_active;
    return STATUS_OK;
}

status store_engine_time_step(store_engine *store, step_sample *sample)
{
    TRY(feeder_time(&store->feed, &store->base, train, &sample->seconds));
    sample->step_call_seconds = store->step_call_seconds;
    sample->round_started = store->round_started;
    sample->in_round = store->round_started || store->round_active;
    return sample->in_round ? read_round_state(store) : STATUS_OK;
}

status store_engine_run_untimed(store_engine *store, size_t steps)
{
    step_sample unused;
    for (size_t step = 0; step < steps; step++) TRY(store_engine_time_step(store, &unused));
    return STATUS_OK;
}

/* Writes the rows of `count` serials from `first_serial` on, but skips ids that another rank owns.
 */
static status write_rows(store_engine *store, uint64_t table, uint64_t first_serial, size_t count)
{
    uint64_t ids[FILL_ROWS];
    int32_t owners[FILL_ROWS];
    size_t dim = workload_part(store->load, table)->dim, kept = 0;
    for (size_t i = 0; i < count; i++) ids[i] = workload_id(table, first_serial + i);
    TRY_EBB(ebb_owner(store->opened.store, ids, count, owners));
    ebb_table_info info = {.size = sizeof info};
    TRY_EBB(ebb_table_at(store->opened.store, table, &info));
    ebb_rows rows = {.size = sizeof rows};
    TRY(ALLOC(rows.values, count * dim));
    for (size_t i = 0; i < count; i++) {
        if (store->routed && owners[i] != (int32_t)ranks_self()) continue;
        memcpy(rows.values + kept * dim, workload_first_row(ids[i]), dim * sizeof(float));
        ids[kept++] = ids[i];
    }
    status result = from_library(ebb_write(store->opened.store, info.name, ids, kept, &rows));
    free(rows.values);
    return result;
}

status store_engine_fill(store_engine *store)
{
    const workload *load = store->load;
    uint64_t most = 0;
    for (size_t table = 0; !load->grows && table < load->tables; table++)
        most = MAX(most, workload_part(load, table)->rows);
    for (uint64_t done = 0; done < most; done += FILL_ROWS) {
        for (size_t table = 0; table < load->tables; table++) {
            uint64_t rows = workload_part(load, table)->rows;
            if (done < rows) TRY(write_rows(store, table, done, MIN(FILL_ROWS, rows - done)));
        }
        /* A step lets rounds run, which keep the store within its memory while it fills. */
        TRY_EBB(ebb_step(store->opened.store, NULL, NULL));
    }
    return read_round_state(store);
}

status store_engine_add_unused_rows(store_engine *store, size_t table, uint64_t count)
{
    if (store->routed) count *= ranks_count();
    for (uint64_t done = 0; done < count; done += FILL_ROWS)
        TRY(write_rows(store, table, UNUSED_SERIALS + done, MIN(FILL_ROWS, count - done)));
    return STATUS_OK;
}

static status open_store(store_engine *store, const common_options *options,
                         const char *device_name, const char *policy)
{
    text defaults, fixed, mode = {0};
    workload_config(store->load, device_name, &defaults, &fixed);
    if (policy) text_append(&mode, "%s", policy);
    status result = bench_store_open(
        &store->opened, options, (mode_layers){&defaults, {&fixed, &mode}},
        workload_feature_count(store->load), store->load->parts ? 0 : (uint32_t)store->load->dim);
    buffer_free(&defaults.bytes);
    buffer_free(&fixed.bytes);
    buffer_free(&mode.bytes);
    return result;
}

/* `order: score` needs scores. Every occurrence scores 1. */
static status add_scores(store_engine *store)
{
    size_t count = workload_batch_ids(store->load);
    float *ones;
    TRY(ALLOC(ones, count));
    for (size_t i = 0; i < count; i++) ones[i] = 1;
    return feeder_add_constant(&store->feed, ones, count * sizeof *ones, &store->scores);
}

static status lay_out_output(store_engine *store)
{
    const workload *load = store->load;
    size_t features = workload_feature_count(load);
    for (size_t i = 0; i < features; i++) {
        workload_feature feature = workload_feature_at(load, i);
        if (feature.pooling != POOLING_NONE) store->pooled_floats += load->batch * feature.dim;
    }
    if (store->pooled_floats == workload_output_floats(load)) return STATUS_OK;
    TRY(ALLOC(store->output_rows, features));
    TRY(ALLOC(store->gradient_rows, features));
    for (size_t i = 0, start = store->pooled_floats; i < features; i++) {
        workload_feature feature = workload_feature_at(load, i);
        if (feature.pooling != POOLING_NONE) continue;
        store->output_rows[i] = store->feed.data.output + start;
        store->gradient_rows[i] = store->feed.data.gradient + start;
        start += load->batch * feature.bag * feature.dim;
    }
    return STATUS_OK;
}

status store_engine_open_empty(store_engine *store, const workload *load,
                               const common_options *options, const char *device_name,
                               const char *policy)
{
    store->base = (engine){.train = train, .lookup = lookup};
    store->load = load;
    store->batch_ids = workload_batch_ids(load);
    const bench_device *device;
    TRY(bench_device_find(device_name, &device));
    TRY(open_store(store, options, device_name, policy));
    store->routed = !bench_store_has(&store->opened, "routing", "caller");
    TRY(feeder_init(&store->feed, load, device, false));
    TRY(feeder_start(&store->feed, options->seed));
    if (bench_store_has(&store->opened, "order", "score")) TRY(add_scores(store));
    TRY(lay_out_output(store));
    alloc_purge();
    store->empty_resident = resident_bytes();
    return STATUS_OK;
}

status store_engine_open(store_engine *store, const workload *load, const common_options *options,
                         const char *device_name, const char *policy)
{
    TRY(store_engine_open_empty(store, load, options, device_name, policy));
    return store_engine_fill(store);
}

status store_engine_close(store_engine *store, status result)
{
    result = bench_store_close(&store->opened, result);
    feeder_free(&store->feed);
    free(store->output_rows);
    free(store->gradient_rows);
    *store = (store_engine){0};
    return result;
}

status store_engine_row_bytes(store_engine *store, double *counted, double *resident)
{
    ebb_table_stats totals;
    TRY(bench_store_totals(&store->opened, &totals));
    double rows = ranks_sum((double)totals.rows_in_memory);
    *counted = ranks_sum((double)totals.row_bytes) / rows;
    *resident = ranks_sum((double)resident_bytes() - (double)store->empty_resident) / rows;
    return STATUS_OK;
}
