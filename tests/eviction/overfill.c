#include "tests/eviction/overfill.h"

#include "tests/support/process.h"

enum { DIM = 128, BATCH = 1024 };

static float value_of(uint64_t id, size_t element)
{
    return (float)(hash_of_id(id) >> 44) + (float)element;
}

/* From zeros, one step of SGD at rate 1 leaves the gradient's negative. */
static void train_to_values(ebb_store *store, uint64_t first)
{
    simple_call call = call_of_range(store, "t", first, BATCH);
    assert_ok(ebb_forward(store, &call.input, &call.output, &call.gradient.batch));
    for (size_t i = 0; i < call.gradient.pooled_len; i++)
        ((float *)call.gradient.pooled)[i] = -value_of(first + i / DIM, i % DIM);
    assert_ok(ebb_backward(store, &call.gradient, 1, 1));
    call_free(&call);
}

static int64_t count_right_rows(ebb_store *store, uint64_t id_limit)
{
    uint64_t ids[BATCH];
    ebb_rows rows = {.size = sizeof rows, .values = zeroed(BATCH, DIM * sizeof(float))};
    int64_t right = 0;
    for (ebb_cursor cursor = {0}; !cursor.done;) {
        size_t count = 0;
        assert_ok(ebb_items(store, "t", &cursor, BATCH, ids, &rows, &count));
        for (size_t i = 0; i < count; i++) {
            bool same = ids[i] < id_limit;
            for (size_t d = 0; d < DIM; d++)
                same &= rows.values[i * DIM + d] == value_of(ids[i], d);
            assert_true(same);
        }
        right += (int64_t)count;
    }
    free(rows.values);
    return right;
}

void overfill(const ebb_comm *comm, int64_t limit, int times)
{
    uint64_t rank = comm ? (uint64_t)comm->rank : 0, ranks = comm ? (uint64_t)comm->world_size : 1;
    uint64_t steps = divide_up((uint64_t)limit * (uint64_t)times, sizeof(float) * BATCH * DIM);
    take_peak_resident_bytes();
    int64_t before = resident_bytes();
    ebb_store *store =
        open_store_with(&(ebb_open_options){.comm = comm},
                        "{memory: {limit: %ld B}, gradient_reduce: sum, optimizer: {type: sgd, lr: "
                        "1}, tables: [{name: t, dim: %d, init: zeros}]}",
                        (long)limit, DIM);
    for (uint64_t step = 0; step < steps; step++) {
        train_to_values(store, (step * ranks + rank) * BATCH);
        assert_ok(ebb_step(store, NULL, NULL));
    }
    ebb_store_stats stats = stats_of(store);
    int64_t uncounted = resident_bytes() - before - (int64_t)stats.store_bytes;
    int64_t rows = count_right_rows(store, steps * ranks * BATCH);
    assert_ok(ebb_all_reduce(store, &rows, 1));
    int64_t peak = take_peak_resident_bytes();
    print_message(
        "limit %ld MiB, peak %.1f MiB, not counted %.1f MiB, %lu rounds, %lu emergencies\n",
        (long)(limit >> 20), (double)peak / MIB, (double)uncounted / MIB,
        (unsigned long)stats.rounds, (unsigned long)stats.emergencies);
    assert_ok(ebb_close(store, true));

    assert_int_equal(rows, steps * ranks * BATCH);
    assert_in_range(peak, limit / 2, limit);
    assert_in_range(stats.disk_bytes, limit * (times - 1), INT64_MAX);
    /* Mostly the code of RocksDB, and its threads' stacks. */
    assert_true(uncounted < (int64_t)(16 * MIB) + limit / 16);
}

ebb_store *open_with_room(int64_t room, const char *eviction)
{
    return open_store("{memory: {limit: %ld B}, eviction: %s, tables: [{name: t, dim: 64}]}",
                      (long)(resident_bytes() + room), eviction);
}
