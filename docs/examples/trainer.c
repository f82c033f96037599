/* Matrix factorization on a generated stream of ratings, with more items than fit in memory.
 * Build: cc trainer.c $(pkg-config --cflags --libs ebbkv) -o trainer */
#include <ebbkv.h>
#include <stdio.h>
#include <stdlib.h>

enum { DIM = 8, BATCH = 256, STEPS = 2000, USERS = 1000, ITEMS = 10000 };

static const char settings[] = "optimizer: {type: rowwise_adagrad, lr: 0.2}\n"
                               "eviction: {triggers: {ID_COUNT: {above: 5k}}}\n"
                               "tables: [{name: user, dim: 8}, {name: item, dim: 8}]\n";

static void check(ebb_status status)
{
    if (status == EBB_OK) return;
    (void)fprintf(stderr, "trainer: %s\n", ebb_last_error());
    exit(1);
}

static uint64_t random_below(uint64_t bound)
{
    static uint64_t state = 1;
    state = state * 6364136223846793005U + 1442695040888963407U;
    return (state >> 33) % bound;
}

/* Trains on one batch, and returns its mean squared error from before the update. */
static float train_step(ebb_store *store)
{
    /* Feature-major: all the user bags, then all the item bags. Here a bag holds one id. */
    uint64_t ids[2 * BATCH];
    int64_t offsets[2 * BATCH + 1];
    for (int i = 0; i < 2 * BATCH; i++) ids[i] = random_below(i < BATCH ? USERS : ITEMS);
    for (int i = 0; i <= 2 * BATCH; i++) offsets[i] = i;

    float pooled[BATCH][2 * DIM], grad[BATCH][2 * DIM], loss = 0;
    ebb_input input = {.size = sizeof input, .ids = ids, .offsets = offsets};
    input.num_ids = 2 * BATCH;
    input.num_offsets = 2 * BATCH + 1;
    ebb_output output = {.size = sizeof output, .pooled = *pooled, .pooled_len = BATCH * 2 * DIM};
    ebb_gradient gradient = {.size = sizeof gradient, .pooled = *grad};
    gradient.pooled_len = output.pooled_len;
    check(ebb_forward(store, &input, &output, &gradient.batch));

    for (int b = 0; b < BATCH; b++) {
        const float *user = pooled[b], *item = pooled[b] + DIM;
        float error = ids[b] % 2 == ids[BATCH + b] % 2 ? -1 : 1; /* minus the true rating */
        for (int d = 0; d < DIM; d++) error += user[d] * item[d];
        for (int d = 0; d < DIM; d++) {
            grad[b][d] = error * item[d];
            grad[b][DIM + d] = error * user[d];
        }
        loss += error * error / BATCH;
    }
    check(ebb_backward(store, &gradient, 1, 1.0F / BATCH));
    check(ebb_step(store, NULL, NULL));
    return loss;
}

int main(void)
{
    ebb_config *config;
    ebb_store *store;
    check(ebb_config_create(&config));
    check(ebb_config_parse(config, settings));
    check(ebb_open(config, NULL, &store));
    ebb_config_destroy(config);

    for (int step = 0; step <= STEPS; step++) {
        float loss = train_step(store);
        if (step % 500 == 0) printf("step %d: loss %.3f\n", step, loss);
    }

    ebb_table_stats items = {.size = sizeof items};
    check(ebb_stats_table(store, "item", &items));
    printf("items spilled to disk: %llu, read back: %llu\n", (unsigned long long)items.spilled,
           (unsigned long long)items.disk_reads);
    check(ebb_close(store, false));
    return 0;
}
