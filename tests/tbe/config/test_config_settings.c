/* What accepted configs mean: defaults, overrides, layers, and the ways that files are saved. */
#include "tests/tbe/config/configs.h"

#include <stdio.h>

#define assert_amount(size, expected, fraction)                                                    \
    assert_true((size).value == (expected) && (size).is_fraction == (fraction))

static settings resolve(const char *yaml)
{
    return resolve_and_destroy(config_of(yaml));
}

static void a_name_and_a_dim_are_enough(void **state)
{
    (void)state;
    settings got = resolve("tables: [{name: user, dim: 64}]");
    assert_true(!got.path && !got.scratch && got.keep_checkpoints == 0 && got.seed == 0);
    assert_true(got.threads == 0 && got.cuda_device == -1 && got.timeout_seconds == 600);
    assert_true(!got.caller_routes && got.mean_gradients && got.memory_limit.value == 0);
    assert_amount(got.device_memory, 0.25, true);
    const eviction_policy *eviction = &got.eviction;
    assert_true(eviction->check_interval == 10 && eviction->check_lag == 1 && !eviction->spread);
    assert_true(!eviction->local && !eviction->mem_util.on && !eviction->iteration_every);
    assert_true(eviction->free_mem.on);
    assert_amount(eviction->free_mem.threshold, 0.1, true);
    assert_amount(eviction->free_mem.target, 0.15, true);

    const table_settings *table = got.tables;
    assert_true(got.table_count == 1 && table->shape.dim == 64 && table->shape.type == DTYPE_FP32);
    assert_true(table->init.type == INIT_UNIFORM && table->init.low == -0.01F);
    assert_true(table->init.high == 0.01F && table->optimizer.type == OPTIMIZER_ROWWISE_ADAGRAD);
    assert_true(table->optimizer.lr == 0.01 && table->optimizer.eps == 1e-8);
    assert_true(table->optimizer.beta1 == 0.9 && table->optimizer.beta2 == 0.999);
    assert_true(table->optimizer.weight_decay == 0 && table->shape.state_floats == 0);
    assert_true(table->policy.order == ORDER_LRU && table->policy.action == ACTION_SPILL);
    assert_true(table->policy.decay.half_life == 0 && !expiry_is_set(&table->policy.expire));
    assert_true(table->policy.admit_after == 1 && table->policy.rows_above == 0);
    assert_true(got.feature_count == 1 && got.features->pool == POOLING_SUM);
    assert_string_equal(got.features->name, "user");
    settings_free(&got);
}

static const char every_key[] =
    "path: ./store\n"
    "scratch: /mnt/ssd\n"
    "keep_checkpoints: 3\n"
    "seed: 18446744073709551615\n"
    "threads: 4\n"
    "device: CUDA:1\n"
    "routing: Caller\n"
    "gradient_reduce: SUM\n"
    "timeout: 1.5h\n"
    "memory: {limit: 1.5 GB, device: 12.5%}\n"
    "disk: {limit: 2 TB, direct_reads: yes}\n"
    "optimizer: {type: Adam, lr: 1e-3, eps: 1e-6, beta1: 0.8, beta2: 0.99, weight_decay: 0.1}\n"
    "eviction:\n"
    "  check_interval: 50\n"
    "  check_lag: 0\n"
    "  spread: 10\n"
    "  sync: local\n"
    "  triggers:\n"
    "    free_mem: {below: 5%, target: 2GiB}\n"
    "    Mem_Util: {above: 6GiB, target: 5GiB}\n"
    "    ID_COUNT: {above: 10M, target: 7_000_000}\n"
    "    ITERATION: {every: 1e4}\n"
    "  order: score\n"
    "  action: keep\n"
    "  half_life: 1d\n"
    "  expire: {ttl: 7d, min_count: 2, min_l2: 1e-4, triggers: [manual, ID_COUNT]}\n"
    "  admit_after: 3\n"
    "tables:\n"
    "  - {name: user, dim: 64, dtype: bf16, init: {low: -1, high: 2}}\n"
    "  - name: item\n"
    "    dim: 128\n"
    "    rows: 25M\n"
    "    dtype: fp16\n"
    "    pooling: mean\n"
    "    features: [cart, {name: history, pooling: none}]\n"
    "    init: {type: normal, mean: 1, std: 0.5}\n"
    "    optimizer: {lr: 0.05}\n"
    "    eviction:\n"
    "      {order: lfu, action: drop, half_life: 5000 steps, expire: {min_count: 4},\n"
    "       admit_after: 5, triggers: {ID_COUNT: {above: 1M}}}\n";

static void check_top_level(const settings *got)
{
    assert_string_equal(got->path, "./store");
    assert_string_equal(got->scratch, "/mnt/ssd");
    assert_true(got->keep_checkpoints == 3 && got->seed == UINT64_MAX && got->threads == 4);
    assert_true(got->cuda_device == 1 && got->caller_routes && !got->mean_gradients);
    assert_true(got->timeout_seconds == 5400);
    assert_amount(got->memory_limit, 1.5e9, false);
    assert_amount(got->disk_limit, 2e12, false);
    assert_true(got->direct_reads);
    assert_amount(got->device_memory, 0.125, true);
    const eviction_policy *eviction = &got->eviction;
    assert_true(eviction->check_interval == 50 && !eviction->check_lag && eviction->spread == 10);
    assert_true(eviction->local && eviction->mem_util.on && eviction->iteration_every == 10000);
    assert_amount(eviction->free_mem.threshold, 0.05, true);
    assert_amount(eviction->free_mem.target, 2 * GIB, false);
    assert_amount(eviction->mem_util.threshold, 6 * GIB, false);
    assert_amount(eviction->mem_util.target, 5 * GIB, false);
}

static void check_inheriting_table(const table_settings *user)
{
    assert_true(user->shape.type == DTYPE_BF16 && user->shape.state_floats == 128);
    assert_true(user->init.low == -1 && user->init.high == 2 && user->optimizer.lr == 1e-3);
    const table_policy *policy = &user->policy;
    assert_true(policy->order == ORDER_SCORE && policy->action == ACTION_KEEP);
    assert_true(policy->decay.unit == UNIT_SECONDS && policy->decay.half_life == 86400);
    assert_true(policy->expire.ttl == 604800 && policy->expire.min_count == 2);
    assert_int_equal(policy->expires_in, TRIGGER_ID_COUNT | TRIGGER_MANUAL);
    assert_true(policy->expire.min_l2 == 1e-4 && policy->admit_after == 3);
    assert_true(policy->rows_above == 10000000 && policy->rows_target == 7000000);
}

/* The optimizer is overridden key by key; `expire` and ID_COUNT as a whole. */
static void check_overriding_table(const table_settings *item)
{
    assert_true(item->shape.dim == 128 && item->shape.type == DTYPE_FP16);
    assert_int_equal(item->expected_rows, 25000000);
    assert_true(item->init.type == INIT_NORMAL && item->init.mean == 1 && item->init.std == 0.5F);
    const optimizer_settings *optimizer = &item->optimizer;
    assert_true(optimizer->type == OPTIMIZER_ADAM && optimizer->lr == 0.05 &&
                optimizer->eps == 1e-6);
    assert_true(optimizer->beta1 == 0.8 && optimizer->beta2 == 0.99 &&
                optimizer->weight_decay == 0.1);
    const table_policy *policy = &item->policy;
    assert_true(policy->order == ORDER_LFU && policy->action == ACTION_DROP);
    assert_true(policy->decay.unit == UNIT_STEPS && policy->decay.half_life == 5000);
    assert_true(policy->expire.ttl == 0 && policy->expire.min_count == 4);
    assert_int_equal(policy->expires_in, TRIGGER_ANY);
    assert_true(policy->expire.min_l2 == 0 && policy->admit_after == 5);
    assert_true(policy->rows_above == 1000000 && policy->rows_target == 800000);
}

static void check_every_key(ebb_config *config)
{
    settings got = resolve_and_destroy(config);
    check_top_level(&got);
    assert_true(got.table_count == 2 && got.feature_count == 3);
    check_inheriting_table(&got.tables[0]);
    check_overriding_table(&got.tables[1]);
    assert_string_equal(got.features[1].name, "cart");
    assert_true(got.features[1].table == 1 && got.features[1].pool == POOLING_MEAN);
    assert_true(got.features[2].table == 1 && got.features[2].pool == POOLING_NONE);
    settings_free(&got);
}

static void every_key_takes_effect_and_survives_describe_and_copy(void **state)
{
    (void)state;
    ebb_config *config = config_of(every_key), *copy;
    char *json;
    assert_ok(ebb_config_describe(config, &json));
    assert_ok(config_copy(config, &copy));
    check_every_key(config);
    check_every_key(copy);
    check_every_key(config_of(json));
    free(json);
}

static void files_are_read_as_windows_saves_them(void **state)
{
    (void)state;
    static char utf8[2 * sizeof every_key] = "\xef\xbb\xbf",
                                utf16[4 * sizeof every_key] = "\xff\xfe";
    size_t length = 3;
    for (const char *at = every_key; *at; at++) {
        if (*at == '\n') utf8[length++] = '\r';
        utf8[length++] = *at;
    }
    for (size_t i = 3; i < length; i++) utf16[2 * (i - 2)] = utf8[i];
    ebb_config *narrow = config_of(""), *wide = config_of("");
    assert_ok(load_bytes(narrow, utf8, length));
    assert_ok(load_bytes(wide, utf16, 2 * (length - 2)));
    check_every_key(narrow);
    check_every_key(wide);
}

static void own_keys_win_over_merged_ones_and_earlier_merges_over_later(void **state)
{
    (void)state;
    settings got = resolve("---\n"
                           "tables:\n"
                           "- &a {name: a, dim: 1, dtype: fp16, optimizer: &fast {lr: 5}}\n"
                           "- &b {name: b, dim: 2, pooling: mean, optimizer: *fast}\n"
                           "- {name: c, <<: [*b, *a]}\n"
                           "---\n");
    assert_string_equal(got.tables[2].name, "c");
    assert_true(got.tables[2].shape.dim == 2 && got.tables[2].shape.type == DTYPE_FP16);
    assert_true(got.tables[2].optimizer.lr == 5 && got.features[2].pool == POOLING_MEAN);
    settings_free(&got);
}

static eviction_policy eviction_of(const char *yaml)
{
    settings got = resolve(yaml);
    eviction_policy eviction = got.eviction;
    settings_free(&got);
    return eviction;
}

static void defaults_follow_the_keys_that_they_depend_on(void **state)
{
    (void)state;
    assert_int_equal(eviction_of("eviction: {check_interval: 1}").check_lag, 0);
    eviction_policy got = eviction_of("eviction: {triggers: {MEM_UTIL: {above: 10GiB}}}");
    assert_true(got.free_mem.on);
    assert_amount(got.mem_util.target, 8 * GIB, false);
    got = eviction_of("eviction: {triggers: {FREE_MEM: {below: 2GiB}}}");
    assert_amount(got.free_mem.target, 3 * GIB, false);
    got = eviction_of("eviction: {triggers: {FREE_MEM: {below: 90%}}}");
    assert_amount(got.free_mem.target, 1, true);
    assert_false(eviction_of("eviction: {triggers: {FREE_MEM: OFF}}").free_mem.on);
    assert_false(eviction_of("{\n\t\"eviction\":{\"triggers\":{\"FREE_MEM\":false}}}").free_mem.on);

    got = eviction_of("eviction: {check_interval: 7}\n"
                      "tables: [{name: a, dim: 1, eviction: {expire: {min_l2: 1}}}]");
    assert_int_equal(got.iteration_every, 10003);
    assert_int_equal(eviction_of("eviction: {expire: {ttl: 1h}}").iteration_every, 10000);
    got = eviction_of("eviction: {expire: {ttl: 1h, triggers: ITERATION}}");
    assert_int_equal(got.iteration_every, 10000);
    got = eviction_of("eviction: {expire: {ttl: 1h, triggers: [MANUAL]}}");
    assert_int_equal(got.iteration_every, 0);
    got = eviction_of("eviction: {expire: {ttl: 1h}, triggers: {ITERATION: off}}");
    assert_int_equal(got.iteration_every, 0);
    got = eviction_of("eviction: {expire: {ttl: 1h}}\n"
                      "tables: [{name: a, dim: 1, eviction: {expire: {}}}]");
    assert_int_equal(got.iteration_every, 0);
}

static void code_adds_tables_to_a_policy_in_its_own_order(void **state)
{
    (void)state;
    ebb_config *config = config_of("tables: [{name: item, eviction: {order: lfu}}]");
    assert_int_equal(config_defined_tables(config), 0);
    assert_ok(ebb_config_add_table(config, "user", 8));
    assert_ok(ebb_config_add_table(config, "item", 16));
    assert_ok(ebb_config_add_table(config, "user", 4));
    settings got = resolve_and_destroy(config);
    assert_int_equal(got.table_count, 2);
    assert_true(got.tables[0].shape.dim == 4 && got.tables[0].policy.order == ORDER_LRU);
    assert_true(got.tables[1].shape.dim == 16 && got.tables[1].policy.order == ORDER_LFU);
    assert_string_equal(got.features[1].name, "item");
    settings_free(&got);
}

static void a_later_layer_overrides_single_keys(void **state)
{
    (void)state;
    ebb_config *config = config_of(every_key);
    assert_ok(ebb_config_parse(config, "path: null\nmemory:\noptimizer: sgd"));
    assert_ok(ebb_config_set(config, "scratch", "~/spill"));
    assert_ok(ebb_config_set(config, "eviction.triggers.mem_util", "off"));
    assert_ok(ebb_config_set(config, "eviction.triggers.MEM_UTIL.above", "10MiB"));
    assert_ok(ebb_config_set(config, "eviction.expire.ttl", "never"));
    assert_ok(ebb_config_set(config, "tables.item", "{init: zeros, features: [seen]}"));
    assert_ok(ebb_config_set(config, "tables.item.eviction.triggers.ID_COUNT", "off"));
    settings got = resolve_and_destroy(config);
    assert_true(!got.path && got.memory_limit.value == 1.5e9);
    assert_string_equal(got.scratch, "/home/test/spill");
    assert_amount(got.eviction.mem_util.target, 8 * MIB, false);
    const table_settings *user = &got.tables[0], *item = &got.tables[1];
    assert_true(user->optimizer.type == OPTIMIZER_SGD && user->optimizer.lr == 1e-3);
    assert_true(user->policy.expire.ttl == 0 && user->policy.expire.min_count == 2);
    assert_true(item->init.type == INIT_ZEROS && item->policy.rows_above == 0);
    assert_int_equal(got.feature_count, 2);
    assert_string_equal(got.features[1].name, "seen");
    settings_free(&got);
}

static void names_stay_text(void **state)
{
    (void)state;
    static const char *const names[] = {"a",        "a.b",  "x.dim", "../../etc", "<b>&\"'\\",
                                        "{a: [1]}", "null", "007",   " #%*! ",    "é漢😀"};
    ebb_config *config = config_of("");
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        char *key;
        assert_ok(ebb_config_add_table(config, names[i], 1 + i));
        assert_true(asprintf(&key, "tables.%s.optimizer.lr", names[i]) > 0);
        assert_ok(ebb_config_set(config, key, "3"));
        free(key);
    }
    settings got = resolve_and_destroy(config);
    assert_int_equal(got.table_count, COUNT_OF(names));
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        assert_string_equal(got.tables[i].name, names[i]);
        assert_true(got.tables[i].shape.dim == 1 + i && got.tables[i].optimizer.lr == 3);
    }
    settings_free(&got);
}

static void json_may_escape_any_character(void **state)
{
    (void)state;
    settings got = resolve(" {\"path\": \"\\u00e9\\uD83D\\ude00\\\\ud83d\\\\ude00\"}");
    assert_string_equal(got.path, "é😀\\ud83d\\ude00");
    settings_free(&got);
}

static char *describe_with(describe_scope scope, const char *layer)
{
    ebb_config *config = config_of(every_key);
    assert_ok(ebb_config_parse(config, layer));
    settings got = resolve_and_destroy(config);
    char *json;
    assert_ok(settings_describe(&got, scope, &json));
    settings_free(&got);
    return json;
}

static void a_description_keeps_to_its_scope(void **state)
{
    (void)state;
    char *plain = describe_with(DESCRIBE_SHARED, "");
    char *local = describe_with(DESCRIBE_SHARED, "{path: a, scratch: b, threads: 1, device: cpu, "
                                                 "memory: {limit: 1GiB}}");
    char *reseeded = describe_with(DESCRIBE_SHARED, "seed: 1");
    assert_string_equal(plain, local);
    assert_string_not_equal(plain, reseeded);
    char *tables = describe_with(DESCRIBE_TABLES, "");
    settings got = resolve(tables);
    assert_int_equal(got.seed, 0);
    assert_true(got.tables[0].shape.type == DTYPE_BF16 && got.tables[0].optimizer.lr == 1e-3);
    assert_true(got.tables[1].init.type == INIT_NORMAL && got.tables[1].optimizer.beta1 == 0.8);
    assert_null(strstr(tables, "eviction"));
    settings_free(&got);
    free(plain), free(local), free(reseeded), free(tables);
}

int main(void)
{
    setenv("HOME", "/home/test", 1);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_name_and_a_dim_are_enough),
        cmocka_unit_test(every_key_takes_effect_and_survives_describe_and_copy),
        cmocka_unit_test(files_are_read_as_windows_saves_them),
        cmocka_unit_test(own_keys_win_over_merged_ones_and_earlier_merges_over_later),
        cmocka_unit_test(defaults_follow_the_keys_that_they_depend_on),
        cmocka_unit_test(code_adds_tables_to_a_policy_in_its_own_order),
        cmocka_unit_test(a_later_layer_overrides_single_keys),
        cmocka_unit_test(names_stay_text),
        cmocka_unit_test(json_may_escape_any_character),
        cmocka_unit_test(a_description_keeps_to_its_scope),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
