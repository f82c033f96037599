/* A program of release 0.1.0. With test_released_mpi.c, it makes every call of that release. */
#include "tests/compat/0.1.0/ebbkv.h"
#include "tests/compat/program.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define COUNT_OF(array) (sizeof(array) / sizeof *(array))

static const char TABLES[] =
    "{threads: 1, optimizer: {type: sgd, lr: 0.5}, tables: ["
    "{name: user, dim: 2, init: zeros, eviction: {triggers: {ID_COUNT: {above: 2, target: 0}}}}, "
    "{name: item, dim: 1, dtype: fp16, features: [{name: seen, pooling: none}]}, "
    "{name: ad, dim: 2, optimizer: adagrad}]}";

static ebb_store *open_store(const ebb_open_options *options)
{
    ebb_config *config;
    ebb_store *store;
    assert_ok(ebb_config_create(&config));
    assert_ok(ebb_config_parse(config, TABLES));
    assert_ok(ebb_open(config, options, &store));
    ebb_config_destroy(config);
    return store;
}

static void write_row(ebb_store *store, const char *table, uint64_t id, float first, float second)
{
    assert_ok(
        ebb_write(store, table, &id, 1, GUARDED(ebb_rows, .values = (float[]){first, second})));
}

/* One sample, whose bag of `user` holds one id. */
static ebb_input *input_of(const uint64_t *id)
{
    static const int64_t offsets[] = {0, 1};
    static const char *const features[] = {"user"};
    return GUARDED(ebb_input, .ids = id, .num_ids = 1, .offsets = offsets, .num_offsets = 2,
                   .features = features, .num_features = 1);
}

static void assert_user(ebb_store *store, uint64_t id, float first, float second)
{
    float pooled[2] = {-1, -1};
    assert_ok(
        ebb_lookup(store, input_of(&id), GUARDED(ebb_output, .pooled = pooled, .pooled_len = 2)));
    assert_floats(pooled, first, second);
}

/* ---- Config ---- */

/* Every key, with a value that is not its default, spelled as ebb_config_describe spells it. */
static const char *const KEYS[][2] = {{"path", "./store"},
                                      {"scratch", "./scratch"},
                                      {"keep_checkpoints", "3"},
                                      {"seed", "7"},
                                      {"threads", "4"},
                                      {"device", "cuda:1"},
                                      {"routing", "caller"},
                                      {"gradient_reduce", "sum"},
                                      {"timeout", "90s"},
                                      {"memory.limit", "8GiB"},
                                      {"memory.device", "12.5%"},
                                      {"optimizer.type", "adam"},
                                      {"optimizer.lr", "0.25"},
                                      {"optimizer.eps", "0.001"},
                                      {"optimizer.beta1", "0.8"},
                                      {"optimizer.beta2", "0.99"},
                                      {"optimizer.weight_decay", "0.1"},
                                      {"eviction.check_interval", "50"},
                                      {"eviction.check_lag", "2"},
                                      {"eviction.spread", "10"},
                                      {"eviction.sync", "local"},
                                      {"eviction.triggers.FREE_MEM.below", "5%"},
                                      {"eviction.triggers.FREE_MEM.target", "20%"},
                                      {"eviction.triggers.MEM_UTIL.above", "6GiB"},
                                      {"eviction.triggers.MEM_UTIL.target", "5GiB"},
                                      {"eviction.triggers.ID_COUNT.above", "900"},
                                      {"eviction.triggers.ID_COUNT.target", "100"},
                                      {"eviction.triggers.ITERATION.every", "200"},
                                      {"eviction.order", "lfu"},
                                      {"eviction.action", "drop"},
                                      {"eviction.half_life", "1d"},
                                      {"eviction.expire.ttl", "7d"},
                                      {"eviction.expire.min_count", "2"},
                                      {"eviction.expire.min_l2", "0.5"},
                                      {"eviction.admit_after", "3"},
                                      {"tables.a.dim", "8"},
                                      {"tables.a.dtype", "bf16"},
                                      {"tables.a.init.low", "-1"},
                                      {"tables.a.init.high", "2"},
                                      {"tables.b.init.type", "normal"},
                                      {"tables.b.init.mean", "1"},
                                      {"tables.b.init.std", "3"},
                                      {"tables.b.optimizer.type", "partial_rowwise_adam"},
                                      {"tables.b.optimizer.lr", "0.5"},
                                      {"tables.b.optimizer.eps", "0.01"},
                                      {"tables.b.optimizer.beta1", "0.7"},
                                      {"tables.b.optimizer.beta2", "0.9"},
                                      {"tables.b.optimizer.weight_decay", "0.2"},
                                      {"tables.b.eviction.triggers.ID_COUNT.above", "90"},
                                      {"tables.b.eviction.triggers.ID_COUNT.target", "10"},
                                      {"tables.b.eviction.order", "score"},
                                      {"tables.b.eviction.action", "spill"},
                                      {"tables.b.eviction.half_life", "500 steps"},
                                      {"tables.b.eviction.expire.ttl", "900 steps"},
                                      {"tables.b.eviction.expire.min_count", "4"},
                                      {"tables.b.eviction.expire.min_l2", "0.25"},
                                      {"tables.b.eviction.admit_after", "5"}};

static void every_config_key_takes_effect(void **state)
{
    char file[4096], *json;
    snprintf(file, sizeof file, "%s/config.yaml", (char *)*state);
    FILE *out = fopen(file, "w");
    assert_non_null(out);
    fputs("tables: [{name: a, dim: 4, pooling: mean, features: [f, {name: g, pooling: none}]}]",
          out);
    assert_int_equal(fclose(out), 0);

    ebb_config *config;
    assert_ok(ebb_config_create(&config));
    assert_ok(ebb_config_load(config, file));
    assert_ok(ebb_config_add_table(config, "b", 16));
    for (size_t i = 0; i < COUNT_OF(KEYS); i++)
        assert_ok(ebb_config_set(config, KEYS[i][0], KEYS[i][1]));
    assert_ok(ebb_config_describe(config, &json));
    for (size_t i = 0; i < COUNT_OF(KEYS); i++) assert_json(json, KEYS[i][0], KEYS[i][1]);
    assert_json(json, "tables.a.features.f.pooling", "mean");
    assert_json(json, "tables.a.features.g.pooling", "none");
    assert_json(json, "tables.b.dim", "16");
    ebb_free(json);

    assert_int_equal(ebb_config_set(config, "no_such_key", "1"), EBB_BAD_CONFIG);
    assert_non_null(strstr(ebb_last_error(), "no_such_key"));
    ebb_config_destroy(config);
}

static void a_store_describes_itself(void **state)
{
    (void)state;
    ebb_store *store = open_store(NULL);
    assert_int_equal(ebb_table_count(store), 3);
    ebb_table_info *table = GUARDED(ebb_table_info);
    assert_ok(ebb_table_at(store, 2, table));
    assert_int_equal(table->size, sizeof *table);
    assert_string_equal(table->name, "ad");
    assert_true(table->dim == 2 && table->state_dim == 2 && table->lr == 0.5);
    assert_ok(ebb_table_at(store, 1, table));
    assert_int_equal(table->dtype, EBB_FP16);

    assert_int_equal(ebb_feature_count(store), 3);
    ebb_feature_info *feature = GUARDED(ebb_feature_info);
    assert_ok(ebb_feature_at(store, 1, feature));
    assert_string_equal(feature->name, "seen");
    assert_string_equal(feature->table, "item");
    assert_true(feature->dim == 1 && feature->pooling == EBB_POOL_NONE);

    char *json;
    assert_ok(ebb_describe(store, &json));
    assert_json(json, "tables.item.dtype", "fp16");
    ebb_free(json);
    assert_ok(ebb_close(store, false));
}

/* ---- Training and rows ---- */

static void three_batches_make_one_update(void **state)
{
    (void)state;
    enum { BATCHES = 3 };
    ebb_store *store = open_store(NULL);
    write_row(store, "user", 1, 1, 2);
    write_row(store, "user", 2, 10, 20);
    write_row(store, "item", 7, 4, 0);

    const uint64_t ids[] = {1, 2, 7};
    const ebb_input *input =
        GUARDED(ebb_input, .ids = ids, .num_ids = 3, .offsets = (int64_t[]){0, 2, 3},
                .num_offsets = 3, .weights = (float[]){1, 0.5F, 1}, .scores = (float[]){1, 2, 3},
                .features = (const char *[]){"user", "seen"}, .num_features = 2);
    float pooled[2], seen[1];
    const ebb_output *output =
        GUARDED(ebb_output, .pooled = pooled, .pooled_len = 2, .rows = (float *[]){NULL, seen});
    assert_ok(ebb_prefetch(store, input));

    const float pooled_grads[BATCHES][2] = {{1, 1}, {2, 0}, {0, 4}}, seen_grads[] = {2, 4, 1};
    const float *row_grads[BATCHES][2] = {{0}};
    float weight_grads[BATCHES][3];
    ebb_gradient array[BATCHES];
    for (int i = 0; i < BATCHES; i++) {
        row_grads[i][1] = &seen_grads[i];
        array[i] = (ebb_gradient){.size = sizeof *array,
                                  .pooled = pooled_grads[i],
                                  .pooled_len = 2,
                                  .rows = row_grads[i],
                                  .weight_grads = weight_grads[i]};
        assert_ok(ebb_forward(store, input, output, &array[i].batch));
        assert_floats(pooled, 6, 12);
        assert_floats(seen, 4);
    }
    const ebb_gradient *gradients = guarded_copy(array, sizeof array);
    assert_ok(ebb_weight_grads(store, &gradients[2]));
    assert_floats(weight_grads[2], 8, 80, 4);

    /* The gradients sum to (3, 5) for a user of weight 1, and to 7 for the item. */
    assert_ok(ebb_set_lr(store, 0.25, "user"));
    assert_ok(ebb_backward(store, gradients, BATCHES, 2));
    assert_user(store, 1, 1 - 1.5F, 2 - 2.5F);
    assert_user(store, 2, 10 - 0.75F, 20 - 1.25F);
    float score;
    assert_ok(
        ebb_read(store, "item", &ids[2], 1, GUARDED(ebb_rows, .values = seen, .scores = &score)));
    assert_floats(seen, 4 - 7);
    assert_floats(&score, 3 * BATCHES);

    ebb_batch batch;
    assert_ok(ebb_forward(store, input, output, &batch));
    assert_ok(ebb_release(store, batch));
    assert_int_equal(ebb_release(store, batch), EBB_INVALID_ARGUMENT);
    assert_ok(ebb_close(store, false));
}

static void rows_are_written_read_listed_and_erased(void **state)
{
    (void)state;
    ebb_store *store = open_store(NULL);
    assert_ok(ebb_step(store, &(double){1000}, NULL));
    assert_ok(ebb_step(store, &(double){1060}, NULL));
    const uint64_t ids[] = {5, 6};
    assert_ok(
        ebb_write(store, "ad", ids, 2,
                  GUARDED(ebb_rows, .values = (float[]){1, 2, 3, 4}, .state = (float[]){5, 6, 7, 8},
                          .counts = (float[]){9, 10}, .scores = (float[]){11, 12})));
    assert_ok(ebb_erase(store, "ad", &ids[0], 1));

    float values[4], sums[4], counts[2], scores[2];
    uint64_t steps[2];
    double times[2];
    uint8_t admitted[2], found[2];
    const ebb_rows *rows =
        GUARDED(ebb_rows, .values = values, .state = sums, .counts = counts, .scores = scores,
                .last_steps = steps, .last_times = times, .admitted = admitted, .found = found);
    assert_ok(ebb_read(store, "ad", ids, 2, rows));
    assert_floats(values, 0, 0, 3, 4);
    assert_floats(sums, 0, 0, 7, 8);
    assert_floats(counts, 0, 10);
    assert_floats(scores, 0, 12);
    assert_true(steps[1] == 3 && times[1] == 1060);
    assert_true(!admitted[0] && admitted[1] && !found[0] && found[1]);

    ebb_cursor *cursor = guarded_copy(&(ebb_cursor){0}, sizeof *cursor);
    size_t total = 0;
    for (size_t count; !cursor->done; total += count) {
        uint64_t listed[2];
        assert_ok(ebb_items(store, "ad", cursor, 2, listed, rows, &count));
        if (count) assert_true(listed[0] == 6 && values[0] == 3);
    }
    assert_int_equal(total, 1);
    assert_ok(ebb_close(store, false));
}

static void a_reader_follows_the_checkpoints(void **state)
{
    ebb_store *trainer = open_store(GUARDED(ebb_open_options, .path = *state));
    uint64_t step, steps[2];
    write_row(trainer, "user", 1, 1, 2);
    assert_ok(ebb_step(trainer, NULL, NULL));
    assert_ok(ebb_checkpoint(trainer, NULL, &step));
    assert_int_equal(step, 1);
    write_row(trainer, "user", 1, 3, 4);
    assert_ok(ebb_step(trainer, NULL, NULL));
    assert_ok(ebb_close(trainer, true));

    ebb_store *reader =
        open_store(GUARDED(ebb_open_options, .path = *state, .step = &step, .readonly = true));
    assert_user(reader, 1, 1, 2);
    size_t count;
    assert_ok(ebb_checkpoints(reader, steps, 2, &count));
    assert_true(count == 2 && steps[0] == 1 && steps[1] == 2);
    assert_ok(ebb_refresh(reader, &step));
    assert_int_equal(step, 2);
    assert_user(reader, 1, 3, 4);
    assert_int_equal(ebb_step(reader, NULL, NULL), EBB_BAD_STATE);
    assert_ok(ebb_close(reader, false));
}

/* ---- Statistics ---- */

/* After 2 steps a round spills 3 users. Then 1 is read back, and 1 unknown id is looked up. */
static ebb_store *store_after_a_round(void)
{
    ebb_store *store = open_store(NULL);
    for (uint64_t id = 1; id <= 3; id++) write_row(store, "user", id, (float)id, 0);
    for (int step = 0; step < 2; step++) assert_ok(ebb_step(store, NULL, NULL));
    assert_ok(ebb_evict(store));
    assert_user(store, 3, 3, 0);
    assert_user(store, 4, 0, 0);
    return store;
}

static void count_line(void *context, int level, const char *message)
{
    *(int *)context += level == EBB_LOG_INFO && *message;
}

static void a_round_is_logged_and_counted(void **state)
{
    (void)state;
    static int lines;
    ebb_set_log(count_line, &lines);
    ebb_store *store = store_after_a_round();
    ebb_set_log(NULL, NULL);
    assert_true(lines > 0);

    ebb_store_stats *stats = GUARDED(ebb_store_stats, .eviction_seconds = -1);
    assert_ok(ebb_stats(store, stats));
    assert_true(stats->step == 2 && stats->rank == 0 && stats->world_size == 1);
    assert_true(stats->rounds == 1 && stats->history_len == 1 && stats->eviction_seconds >= 0);

    ebb_table_stats *table = GUARDED(ebb_table_stats, .dropped = 9);
    assert_ok(ebb_stats_table(store, "user", table));
    assert_true(table->spilled == 3 && table->disk_reads == 1 && table->unknown == 1);
    assert_int_equal(table->dropped, 0);

    ebb_round_stats *round = GUARDED(ebb_round_stats);
    assert_ok(ebb_stats_round(store, 0, round));
    assert_true(round->triggers & EBB_TRIGGER_MANUAL);
    assert_true(round->cause_rank == -1 && round->rows == 3 && round->bytes_freed > 0);
    assert_ok(ebb_close(store, false));
}

/* For a statistic that depends on the machine or on how rows are stored. */
enum { NOT_NEGATIVE = -1 };

static void assert_statistic(const char *name, double value, double expected)
{
    if (expected == NOT_NEGATIVE ? !(value >= 0) : value != expected)
        fail_msg("%s is %g", name, value);
}

typedef struct statistic {
    const char *name;
    double expected;
} statistic;

static void the_json_has_every_key(void **state)
{
    (void)state;
    static const statistic keys[] = {{"step", 2},
                                     {"rank", 0},
                                     {"world_size", 1},
                                     {"open_batches", 0},
                                     {"disk_bytes", NOT_NEGATIVE},
                                     {"disk_wait_seconds", NOT_NEGATIVE},
                                     {"rank_wait_seconds", NOT_NEGATIVE},
                                     {"memory.store_bytes", NOT_NEGATIVE},
                                     {"memory.free_bytes", NOT_NEGATIVE},
                                     {"memory.total_bytes", NOT_NEGATIVE},
                                     {"tables.user.rows_in_memory", 0},
                                     {"tables.user.row_bytes", NOT_NEGATIVE},
                                     {"tables.user.inserts", 3},
                                     {"tables.user.device_hits", 0},
                                     {"tables.user.memory_hits", 0},
                                     {"tables.user.disk_reads", 1},
                                     {"tables.user.unknown", 1},
                                     {"tables.user.spilled", 3},
                                     {"tables.user.dropped", 0},
                                     {"eviction.checks", NOT_NEGATIVE},
                                     {"eviction.rounds", 1},
                                     {"eviction.emergencies", 0},
                                     {"eviction.seconds", NOT_NEGATIVE},
                                     {"eviction.history.0.start_step", 2},
                                     {"eviction.history.0.end_step", 2},
                                     {"eviction.history.0.rows", 3},
                                     {"eviction.history.0.bytes_freed", NOT_NEGATIVE}};
    ebb_store *store = store_after_a_round();
    char *json;
    assert_ok(ebb_stats_text(store, EBB_STATS_JSON, &json));
    for (size_t i = 0; i < COUNT_OF(keys); i++)
        assert_statistic(keys[i].name, json_number(json, keys[i].name), keys[i].expected);
    assert_json(json, "eviction.active", "false");
    assert_json(json, "eviction.history.0.triggers.0", "MANUAL");
    assert_json(json, "eviction.history.0.cause_rank", "-1");
    ebb_free(json);
    assert_ok(ebb_close(store, false));
}

#define OF_RANK "{rank=\"0\"}"
#define OF_TABLE "{rank=\"0\",table=\"user\"}"
#define OF_TIER(tier) "{rank=\"0\",table=\"user\",tier=\"" tier "\"}"

static void the_prometheus_text_has_every_series(void **state)
{
    (void)state;
    static const statistic series[] = {{"step" OF_RANK, 2},
                                       {"world_size" OF_RANK, 1},
                                       {"open_batches" OF_RANK, 0},
                                       {"store_bytes" OF_RANK, NOT_NEGATIVE},
                                       {"memory_free_bytes" OF_RANK, NOT_NEGATIVE},
                                       {"memory_total_bytes" OF_RANK, NOT_NEGATIVE},
                                       {"disk_bytes" OF_RANK, NOT_NEGATIVE},
                                       {"checks_total" OF_RANK, NOT_NEGATIVE},
                                       {"rounds_total" OF_RANK, 1},
                                       {"emergencies_total" OF_RANK, 0},
                                       {"round_active" OF_RANK, 0},
                                       {"disk_wait_seconds_total" OF_RANK, NOT_NEGATIVE},
                                       {"rank_wait_seconds_total" OF_RANK, NOT_NEGATIVE},
                                       {"eviction_seconds_total" OF_RANK, NOT_NEGATIVE},
                                       {"rows_in_memory" OF_TABLE, 0},
                                       {"row_bytes" OF_TABLE, NOT_NEGATIVE},
                                       {"inserts_total" OF_TABLE, 3},
                                       {"unknown_total" OF_TABLE, 1},
                                       {"spilled_total" OF_TABLE, 3},
                                       {"dropped_total" OF_TABLE, 0},
                                       {"hits_total" OF_TIER("device"), 0},
                                       {"hits_total" OF_TIER("memory"), 0},
                                       {"hits_total" OF_TIER("disk"), 1},
                                       {"hit_rate" OF_TIER("device"), 0},
                                       {"hit_rate" OF_TIER("memory"), 0},
                                       {"hit_rate" OF_TIER("disk"), 0.2}};
    ebb_store *store = store_after_a_round();
    char *text, start[128];
    assert_ok(ebb_stats_text(store, EBB_STATS_PROMETHEUS, &text));
    for (size_t i = 0; i < COUNT_OF(series); i++) {
        int length = snprintf(start, sizeof start, "\nebbkv_%s ", series[i].name);
        const char *line = strstr(text, start);
        if (line)
            assert_statistic(series[i].name, strtod(line + length, NULL), series[i].expected);
        else
            fail_msg("there is no %s in %s", series[i].name, text);
    }
    ebb_free(text);
    assert_ok(ebb_close(store, false));
}

/* ---- NCCL, on an emulated GPU ---- */

/* The callbacks of a world of one rank. The context counts the sums. */
static int sum_alone(void *context, int channel, int64_t *values, size_t count)
{
    (void)channel, (void)values, (void)count;
    ++*(int *)context;
    return EBB_COMM_DONE;
}

static int exchange_alone(void *context, int channel, const void *send, const uint64_t *send_bytes,
                          void *receive, const uint64_t *receive_bytes)
{
    (void)context, (void)channel, (void)receive_bytes;
    if (*send_bytes) memcpy(receive, send, *send_bytes);
    return EBB_COMM_DONE;
}

static int poll_alone(void *context, int channel)
{
    (void)context, (void)channel;
    return EBB_COMM_DONE;
}

static void use_nccl(const ebb_nccl_options *options)
{
    ebb_comm *made;
    assert_ok(ebb_nccl_comm_create(options, &made));
    const ebb_comm *comm = guarded_copy(made, sizeof *made);
    assert_true(comm->rank == 0 && comm->world_size == 1 && comm->all_to_all_device);

    int64_t sent = 42, received = 0;
    const uint64_t bytes = sizeof sent;
    int progress =
        comm->all_to_all(comm->context, EBB_CHANNEL_CALLS, &sent, &bytes, &received, &bytes);
    while (progress == EBB_COMM_PENDING) progress = comm->poll(comm->context, EBB_CHANNEL_CALLS);
    assert_int_equal(progress, EBB_COMM_DONE);
    assert_int_equal(received, sent);

    assert_ok(ebb_close(open_store(GUARDED(ebb_open_options, .comm = comm)), true));
    ebb_nccl_comm_destroy(made);
}

static void nccl_starts_from_an_id_or_from_a_host_communicator(void **state)
{
    (void)state;
    char *id = guarded_copy((char[EBB_NCCL_ID_BYTES]){0}, EBB_NCCL_ID_BYTES);
    assert_ok(ebb_nccl_id(id));
    use_nccl(GUARDED(ebb_nccl_options, .world_size = 1, .id = id, .timeout_seconds = 60));

    int sums = 0;
    const ebb_comm *host =
        GUARDED(ebb_comm, .context = &sums, .world_size = 1, .all_reduce = sum_alone,
                .all_to_all = exchange_alone, .poll = poll_alone);
    use_nccl(GUARDED(ebb_nccl_options, .host = host));
    assert_true(sums > 0);
}

int main(int argc, char **argv)
{
    require_library(ebb_version(), argc, argv);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(every_config_key_takes_effect, create_folder,
                                        remove_folder),
        cmocka_unit_test(a_store_describes_itself),
        cmocka_unit_test(three_batches_make_one_update),
        cmocka_unit_test(rows_are_written_read_listed_and_erased),
        cmocka_unit_test_setup_teardown(a_reader_follows_the_checkpoints, create_folder,
                                        remove_folder),
        cmocka_unit_test(a_round_is_logged_and_counted),
        cmocka_unit_test(the_json_has_every_key),
        cmocka_unit_test(the_prometheus_text_has_every_series),
        cmocka_unit_test(nccl_starts_from_an_id_or_from_a_host_communicator),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
