/* A change of policy in a running store. */
#include "tests/eviction/overfill.h"
#include "tests/eviction/policy_text.h"
#include "tests/support/process.h"

#include <limits.h>
#include <pthread.h>
#include <string.h>

#define TABLES "tables: [{name: t, dim: 4}, {name: u, dim: 4, eviction: {order: lfu}}]\n"
#define SPILL_ALL "triggers: {ID_COUNT: {above: 1M, target: 0}}"

static char *described(ebb_store *store)
{
    char *json;
    assert_ok(ebb_describe(store, &json));
    return json;
}

static void assert_same_settings(ebb_store *store, ebb_store *other)
{
    char *texts[] = {described(store), described(other)};
    assert_string_equal(texts[0], texts[1]);
    ebb_free(texts[0]);
    ebb_free(texts[1]);
}

static void a_policy_is_one_more_layer(void **state)
{
    (void)state;
    ebb_store *store = open_store(TABLES "eviction: {expire: {ttl: 1h, min_count: 2}}");
    assert_ok(set_policy(store, "{eviction: {order: score, action: drop}, memory: {limit: 1TiB}}"));
    assert_ok(set_policy(store, "{disk: {limit: 1GiB}, tables: [{name: u, eviction: {min_rows: "
                                "7, action: keep}}]}"));
    /* A policy's own layers act in turn. */
    ebb_config *policy;
    assert_ok(ebb_config_create(&policy));
    assert_ok(ebb_config_set(policy, "eviction.expire", "off"));
    assert_ok(ebb_config_set(policy, "eviction.expire.min_l2", "0.5"));
    assert_ok(ebb_set_policy(store, policy));
    ebb_config_destroy(policy);

    ebb_store *twin = open_store(
        "{eviction: {order: score, action: drop, expire: {min_l2: 0.5}}, memory: {limit: 1TiB}, "
        "disk: {limit: 1GiB}, tables: [{name: t, dim: 4}, {name: u, dim: 4, eviction: {order: lfu, "
        "min_rows: 7, action: keep}}]}");
    assert_same_settings(store, twin);
    close_store(store);
    close_store(twin);
}

static void any_other_change_is_refused_whole(void **state)
{
    (void)state;
    static const struct {
        const char *yaml, *named;
    } cases[] = {{"seed: 5", "\"seed\": 5"},
                 {"optimizer: {lr: 0.5}", "\"lr\": 0.5"},
                 {"scratch: /elsewhere", "/elsewhere"},
                 {"memory: {device: 1GiB}", "\"device\": \"1GiB\""},
                 {"tables: [{name: u, dim: 8}]", "{\"name\": \"u\", \"dim\": 8"},
                 {"tables: [{name: u, features: [a, b]}]", "{\"name\": \"b\""},
                 {"tables: [{name: v, dim: 4}]", "config:2: tables.v: the store has no such table"},
                 {"tables: [{name: t, eviction: {half_life: 1h, expire: {ttl: 5 steps}}}]",
                  "config:2: tables.t.eviction.expire.ttl: expected a table's durations"},
                 {"eviction: twice", "could not be read"}};
    ebb_store *store = open_store(TABLES), *twin = open_store(TABLES);
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        assert_refused(set_policy(store, "eviction: {action: drop}\n%s", cases[i].yaml),
                       EBB_BAD_CONFIG, cases[i].named);
        assert_same_settings(store, twin);
    }
    assert_ok(set_policy(store, TABLES "seed: 0"));
    assert_same_settings(store, twin);
    close_store(store);
    close_store(twin);
}

/* Writes the file anew, as an editor does, and reads it by the name `given`. */
static ebb_config *config_of_file(const char *folder, const char *given, const char *yaml)
{
    char path[PATH_MAX];
    (void)snprintf(path, sizeof path, "%s/store.yaml", folder);
    (void)remove(path);
    FILE *file = fopen(path, "w");
    assert_true(file && fputs(yaml, file) >= 0 && fclose(file) == 0);
    (void)snprintf(path, sizeof path, "%s/%s", folder, given);
    ebb_config *config;
    assert_ok(ebb_config_create(&config));
    assert_ok(ebb_config_load(config, path));
    return config;
}

static ebb_status read_anew(ebb_store *store, const char *folder, const char *yaml)
{
    ebb_config *policy = config_of_file(folder, "./store.yaml", yaml);
    ebb_status result = ebb_set_policy(store, policy);
    ebb_config_destroy(policy);
    return result;
}

static void a_file_that_is_given_again_replaces_its_own_layer(void **state)
{
    (void)state;
    char *folder = temp_folder_create();
    ebb_config *config =
        config_of_file(folder, "store.yaml", TABLES "seed: 3\neviction: {expire: {ttl: 5 steps}}");
    assert_ok(ebb_config_add_table(config, "v", 2));
    ebb_store *store;
    assert_ok(ebb_open(config, NULL, &store));
    ebb_config_destroy(config);
    assert_ok(set_policy(store, "eviction: {action: drop, min_rows: 5}"));
    assert_ok(read_anew(store, folder, TABLES "seed: 3\neviction: {half_life: 1h}"));
    assert_ok(read_anew(store, folder, TABLES "seed: 3\neviction: {min_rows: 9}"));

    assert_refused(read_anew(store, folder, TABLES), EBB_BAD_CONFIG, "\"seed\": 0");
    assert_refused(read_anew(store, folder, "seed: 3\ntables: [{name: t, dim: 4}]"), EBB_BAD_CONFIG,
                   "no longer has table u");
    ebb_store *twin =
        open_store("{seed: 3, eviction: {action: drop, min_rows: 9}, tables: [{name: "
                   "t, dim: 4}, {name: u, dim: 4, eviction: {order: lfu}}, {name: v, dim: 2}]}");
    assert_same_settings(store, twin);
    close_store(store);
    close_store(twin);
    temp_folder_remove(folder);
}

static void train_steps(ebb_store *store, int steps)
{
    for (int step = 0; step < steps; step++) {
        uint64_t ids[300], seed = stats_of(store).step;
        for (size_t i = 0; i < COUNT_OF(ids); i++) ids[i] = random_below(&seed, 3000);
        train_ids(store, "t", ids, COUNT_OF(ids));
        step_at(store, 0);
    }
}

static void it_acts_as_reopening_with_the_policy_does(void **state)
{
    (void)state;
    static const char *const policies[] = {
        "{check_interval: 7, action: drop, order: lfu, half_life: 6 steps, triggers: {ID_COUNT: "
        "{above: 900}}}",
        "{check_interval: 3, admit_after: 3, expire: {ttl: 5 steps}, triggers: {ITERATION: {every: "
        "6}}}"};
    for (size_t i = 0; i < COUNT_OF(policies); i++) {
        char *path = temp_folder_create();
        ebb_open_options options = {.path = path};
        ebb_store *store = open_store(TABLES), *twin = open_store_with(&options, TABLES);
        train_steps(store, 5);
        train_steps(twin, 5);
        assert_ok(set_policy(store, "eviction: %s", policies[i]));
        assert_ok(ebb_close(twin, true));
        twin = open_store_with(&options, TABLES "eviction: %s", policies[i]);
        train_steps(store, 30);
        train_steps(twin, 30);
        assert_true(stats_of_table(store, "t").dropped > 500);
        assert_int_equal(contents_of(store, "t").digest, contents_of(twin, "t").digest);
        close_store(store);
        close_store(twin);
        temp_folder_remove(path);
    }
}

static void a_running_round_ends_under_the_old_policy(void **state)
{
    (void)state;
    ebb_store *store =
        open_store(TABLES "eviction: {spread: 50, triggers: {ID_COUNT: {above: 1000}}}");
    train_range(store, "t", 0, 2000);
    step_until_a_round_starts(store);
    assert_ok(set_policy(store, "eviction: {action: drop}"));
    assert_false(stats_of(store).round_active);
    assert_int_equal(stats_of_table(store, "t").spilled, 1200);
    assert_int_equal(count_found(store, "t", 0, 2000), 2000);
    close_store(store);
}

static void an_expired_row_stays_expired_and_no_other_follows_it(void **state)
{
    (void)state;
    ebb_store *store = open_store(TABLES "eviction: {" SPILL_ALL "}");
    train_range(store, "t", 0, 1000);
    step_at(store, 0);
    assert_ok(ebb_evict(store));
    assert_ok(set_policy(store, "eviction: {expire: {min_count: 2}, spread: 1, check_interval: 1, "
                                "triggers: {ITERATION: {every: 1}}}"));
    assert_true(step_at(store, 0));
    assert_ok(set_policy(store, "eviction: {expire: off}"));
    assert_int_equal(count_found(store, "t", 0, 1000), 0);

    /* By their count and their last use, the old rule would take these too. */
    uint64_t *ids = id_range(5000, 100), *zeros = zeroed(100, 4 * sizeof(float));
    ebb_rows rows = {.size = sizeof rows, .values = (float *)zeros, .last_steps = zeros};
    assert_ok(ebb_write(store, "t", ids, 100, &rows));
    assert_ok(ebb_evict(store));
    assert_int_equal(stats_of_table(store, "t").rows_in_memory, 0);
    assert_int_equal(contents_of(store, "t").rows, 100);
    free(ids);
    free(zeros);
    close_store(store);
}

static void a_disk_limit_can_come_and_go(void **state)
{
    (void)state;
    enum { BATCH = 500, BATCHES = 16 };
    ebb_store *store = open_store("{tables: [{name: t, dim: 128}], eviction: {" SPILL_ALL "}}");
    for (uint64_t limited = 2, first = 0; limited-- > 0;) {
        assert_ok(set_policy(store, "disk: {limit: %s}", limited ? "1MiB" : "none"));
        for (int i = 0; i < BATCHES; i++, first += BATCH) train_range(store, "t", first, BATCH);
        assert_ok(ebb_evict(store));
        size_t kept = count_found(store, "t", first - BATCH * BATCHES, BATCH * BATCHES);
        assert_in_range(kept, limited ? 1000 : BATCH * BATCHES, limited ? 2000 : BATCH * BATCHES);
    }
    close_store(store);
}

static void a_lower_memory_limit_holds_from_that_call_on(void **state)
{
    (void)state;
    if (SANITIZED) skip();
    enum { BATCH = 1000, ROWS = 250 * BATCH };
    int64_t limit = resident_bytes() + (int64_t)(48 * MIB);
    ebb_store *store = open_with_room(GIB, "{}");
    for (uint64_t first = 0; first < 2 * ROWS; first += BATCH) {
        if (first == ROWS) {
            assert_true(resident_bytes() > limit);
            assert_ok(set_policy(store, "memory: {limit: %ld B}", (long)limit));
            take_peak_resident_bytes();
        }
        train_range(store, "t", first, BATCH);
        step_at(store, 0);
    }
    assert_in_range(take_peak_resident_bytes(), 0, limit);
    assert_int_equal(stats_of(store).total_bytes, limit);
    assert_int_equal(count_found(store, "t", 0, 10 * BATCH), 10 * BATCH);
    close_store(store);
}

static void a_reader_s_cache_follows_its_policy(void **state)
{
    (void)state;
    char *path = temp_folder_create();
    ebb_store *store = open_store_with(&(ebb_open_options){.path = path}, TABLES);
    train_range(store, "t", 0, 2000);
    assert_ok(ebb_close(store, true));
    store = open_store_with((&(ebb_open_options){.path = path, .readonly = true}), "{}");
    assert_int_equal(stats_of_table(store, "t").rows_in_memory, 2000);
    assert_ok(set_policy(store, "tables: [{name: t, eviction: {action: drop, triggers: {ID_COUNT: "
                                "{above: 1000}}}}]"));
    assert_in_range(stats_of_table(store, "t").rows_in_memory, 700, 1000);
    assert_int_equal(count_found(store, "t", 0, 2000), 2000);
    close_store(store);
    temp_folder_remove(path);
}

static void *watch_and_look_up(void *store)
{
    simple_call call = call_of_range(store, "t", 0, 500);
    for (int turn = 0; turn < 40; turn++) {
        char *text;
        assert_ok(ebb_stats_text(store, turn % 2 ? EBB_STATS_JSON : EBB_STATS_PROMETHEUS, &text));
        ebb_free(text);
        ebb_free(described(store));
        assert_ok(ebb_lookup(store, &call.input, &call.output));
    }
    call_free(&call);
    return NULL;
}

static void other_threads_may_watch_while_the_policy_changes(void **state)
{
    (void)state;
    ebb_store *store = open_store(TABLES), *twin = open_store(TABLES);
    pthread_t threads[2];
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        assert_int_equal(pthread_create(&threads[i], NULL, watch_and_look_up, store), 0);
    for (int turn = 0; turn < 10; turn++) {
        assert_ok(set_policy(store,
                             "{memory: {limit: %dTiB}, eviction: {check_interval: 1, expire: {ttl: "
                             "%d steps}, triggers: {ID_COUNT: {above: %d}}}}",
                             1 + turn, 100 + turn, 200 + turn));
        train_steps(store, 2);
        train_steps(twin, 2);
    }
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        assert_int_equal(pthread_join(threads[i], NULL), 0);
    assert_int_equal(contents_of(store, "t").digest, contents_of(twin, "t").digest);
    close_store(store);
    close_store(twin);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_lower_memory_limit_holds_from_that_call_on),
        cmocka_unit_test(a_policy_is_one_more_layer),
        cmocka_unit_test(any_other_change_is_refused_whole),
        cmocka_unit_test(a_file_that_is_given_again_replaces_its_own_layer),
        cmocka_unit_test(it_acts_as_reopening_with_the_policy_does),
        cmocka_unit_test(a_running_round_ends_under_the_old_policy),
        cmocka_unit_test(an_expired_row_stays_expired_and_no_other_follows_it),
        cmocka_unit_test(a_disk_limit_can_come_and_go),
        cmocka_unit_test(a_reader_s_cache_follows_its_policy),
        cmocka_unit_test(other_threads_may_watch_while_the_policy_changes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
