#include "bench/speed/feeder.h"

#include "bench/speed/replay.h"
#include "kvstore/base/clock.h"

#include <stdlib.h>

static status add_array(feeder *feed, size_t bytes, void *pointer_address)
{
    void **memory = &feed->arrays[feed->array_count].memory;
    TRY(feed->device->allocate(bytes, memory));
    feed->arrays[feed->array_count++].bytes = bytes;
    memcpy(pointer_address, memory, sizeof *memory);
    return STATUS_OK;
}

status feeder_add_constant(feeder *feed, void *values, size_t bytes, void *pointer_address)
{
    status result = add_array(feed, bytes, pointer_address);
    if (result == STATUS_OK)
        result = feed->device->copy(feed->arrays[feed->array_count - 1].memory, values, bytes);
    free(values);
    return result;
}

static status add_constants(feeder *feed, const workload *load)
{
    size_t bags = workload_feature_count(load) * load->batch, floats = workload_output_floats(load);
    int64_t *offsets;
    TRY(ALLOC(offsets, bags + 1));
    for (size_t bag = 0; bag < bags; bag++)
        offsets[bag + 1] = offsets[bag] + (int64_t)workload_feature_at(load, bag / load->batch).bag;
    TRY(feeder_add_constant(feed, offsets, (bags + 1) * sizeof *offsets, &feed->data.offsets));
    float *gradient;
    TRY(ALLOC(gradient, floats));
    for (size_t i = 0; i < floats; i++) gradient[i] = *workload_first_row(hash_of_id(i));
    return feeder_add_constant(feed, gradient, floats * sizeof *gradient, &feed->data.gradient);
}

status feeder_init(feeder *feed, const workload *load, const bench_device *device, bool with_rows)
{
    size_t count = workload_batch_ids(load);
    feed->device = device;
    feed->load = load;
    if (!load->log) TRY(stream_init(&feed->stream, load));
    TRY(ALLOC(feed->host_ids, count));
    if (with_rows) TRY(ALLOC(feed->host_rows, count));
    for (unsigned i = 0; i < 2; i++) {
        TRY(add_array(feed, count * sizeof(uint64_t), &feed->ids[i]));
        if (with_rows) TRY(add_array(feed, count * sizeof(uint32_t), &feed->rows[i]));
    }
    TRY(add_array(feed, workload_output_floats(load) * sizeof(float), &feed->data.output));
    return add_constants(feed, load);
}

void feeder_free(feeder *feed)
{
    for (size_t i = 0; i < feed->array_count; i++)
        feed->device->release(feed->arrays[i].memory, feed->arrays[i].bytes);
    stream_free(&feed->stream);
    free(feed->host_ids);
    free(feed->host_rows);
    *feed = (feeder){0};
}

static status replay_batch(feeder *feed, double *time)
{
    const workload *load = feed->load;
    uint64_t index = feed->replayed++ % load->log->batches;
    for (size_t i = 0; i < load->feature_count; i++)
        TRY(replay_ids(load->log, index, load->features[i].field,
                       feed->host_ids + i * load->batch));
    if (load->log->schema.has_times) feed->data.now = &feed->times[feed->current];
    return replay_time(load->log, index, time);
}

/* Makes the next batch current, and draws a new next batch into the arrays of the finished batch.
 */
status feeder_advance(feeder *feed)
{
    size_t count = workload_batch_ids(feed->load);
    unsigned next = feed->current;
    feed->current = !next;
    if (feed->load->log)
        TRY(replay_batch(feed, &feed->times[next]));
    else
        stream_draw(&feed->stream, feed->host_ids, feed->host_rows);
    TRY(feed->device->copy(feed->ids[next], feed->host_ids, count * sizeof(uint64_t)));
    if (feed->host_rows)
        TRY(feed->device->copy(feed->rows[next], feed->host_rows, count * sizeof(uint32_t)));
    feed->data.number++;
    feed->data.ids = feed->ids[feed->current];
    feed->data.rows = feed->rows[feed->current];
    feed->data.next_ids = feed->ids[next];
    return STATUS_OK;
}

status feeder_start(feeder *feed, uint64_t seed)
{
    stream_seed(&feed->stream, seed);
    feed->replayed = 0;
    return feeder_advance(feed);
}

status feeder_time(feeder *feed, engine *timed, status (*work)(engine *, const step_data *),
                   double *seconds)
{
    TRY(feeder_advance(feed));
    if (timed->prepare) TRY(timed->prepare(timed, &feed->data));
    double start = monotonic_seconds();
    TRY(work(timed, &feed->data));
    TRY(feed->device->finish());
    *seconds = monotonic_seconds() - start;
    return STATUS_OK;
}
