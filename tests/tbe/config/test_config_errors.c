/* A bad config is refused with its file, line, key and cause, and changes nothing. */
#include "tests/tbe/config/configs.h"

#define TRIGGER(body) "eviction: {triggers: {" body "}}"
#define TABLE(body) "tables: [{name: t, dim: 4, " body "}]"

static const struct {
    const char *yaml, *message;
} refusals[] = {
    /* Keys */
    {"seed: 1\neviciton: {}", "config:2: unknown key \"eviciton\". Did you mean eviction?"},
    {"eviction:\n  interval: 5",
     ":2: eviction: unknown key \"interval\". Did you mean check_interval?"},
    {TRIGGER("FREE_MEMORY: off"), "Did you mean FREE_MEM?"},
    {TRIGGER("MANUAL: on"), "Expected one of: FREE_MEM, MEM_UTIL, ID_COUNT, ITERATION"},
    {"lr: 0.1", "It belongs at optimizer.lr."},
    {"dim: 8", "It belongs at tables.NAME.dim."},
    {"tables:\n- Dim: 4\n  name: t", ":2: tables.t: unknown key \"Dim\". Did you mean dim?"},
    {TABLE("eviction: {sync: local}"),
     "tables.t.eviction: unknown key \"sync\". It belongs at eviction.sync"},
    {TABLE("features: [{name: f, poolng: sum}]"), "tables.t.features: unknown key \"poolng\""},
    {"optimizer: {lr: 0,05}", "with no comma"},
    {"seed: 1\nseed: 2", ":2: seed: given twice; the first is on line 1"},
    {TRIGGER("free_mem: on, FREE_MEM: off"), "eviction.triggers.FREE_MEM: given twice"},
    /* Values */
    {"memory:\n  limit: 8", ":2: memory.limit: expected auto, or a size with its unit"},
    {"memory: {limit: 8G}", "but got \"8G\""},
    {"memory: {limit: 0GiB}", "memory.limit: expected"},
    {"memory: {device: 101%}", "memory.device: expected"},
    {"disk: {limit: 50%}", "disk.limit: expected none, or a size of at least 1MiB"},
    {"disk: {limit: 10KiB}", "but got \"10KiB\""},
    {"disk: {direct_reads: maybe}", "disk.direct_reads: expected true or false"},
    {"memory: 8GiB", "memory: expected a map of keys and values, but got \"8GiB\""},
    {"timeout: 600", "timeout: expected a time"},
    {"timeout: 5 steps", "timeout: expected a time"},
    {"eviction: {half_life: 0s}", "half_life: expected never, or a duration above 0"},
    {"eviction: {expire: {triggers: [MANUAL, FREEMEM]}}", "Did you mean FREE_MEM?"},
    {"eviction: {expire: {triggers: []}}", "eviction.expire.triggers: expected all, or a list"},
    {"eviction: {expire: {ttl: 0 steps}}", "eviction.expire.ttl: expected"},
    {"eviction: {order: lur}",
     "expected lru, lfu, score or auto, but got \"lur\". Did you mean lru?"},
    {"optimizer: adagard", "Did you mean adagrad?"},
    {"optimizer: {lr: -1}", "optimizer.lr: expected a number, 0 or more"},
    {"optimizer: {lr: .nan}", "optimizer.lr: expected"},
    {"optimizer: {beta2: 1}", "optimizer.beta2: expected"},
    {"optimizer: {eps: 0}", "optimizer.eps: expected"},
    {"threads: atuo", "Did you mean auto?"},
    {"device: gpu", "device: expected cpu or cuda:N"},
    {"seed: -1", "seed: expected a whole number"},
    {"seed:", "but got nothing"},
    {"seed: [1]", "but got a list"},
    {"path: ''", "path: expected a folder's path"},
    {TRIGGER("ID_COUNT: 1M"), "ID_COUNT: expected off, or a map such as"},
    {TRIGGER("ID_COUNT: {above: 0}"), "ID_COUNT.above: expected a count above 0"},
    {"eviction: {triggers: [FREE_MEM]}", "expected a map of triggers"},
    /* Tables */
    {"tables: {t: {dim: 4}}", "tables: expected a list of tables"},
    {"tables: [t]", "tables: expected a list of tables"},
    {"tables: [{dim: 4}]", "tables: a table needs a name"},
    {"tables: [{name: \"a\\nb\", dim: 4}]", "tables.name: expected a name"},
    {"tables: [{name: t, dim: 4097}]", "tables.t.dim: expected a whole number from 1 to 4096"},
    {"tables: [{name: t, dim: 1.5}]", "tables.t.dim: expected"},
    {"tables:\n- {name: item, dim: 4}\n- name: itme",
     ":3: tables.itme: a table needs a dim. Did you mean item?"},
    {"tables:\n- {name: t, dim: 4}\n- {name: t, dim: 8}",
     ":3: tables.t: given twice; the first is on line 2"},
    {"tables:\n- {name: a, dim: 4}\n- {name: b, dim: 4, features: [a]}",
     ":3: tables.b.features: expected a feature name of its own, but table a already has \"a\""},
    {TABLE("features: []"), "tables.t.features: expected a list of one or more"},
    {TABLE("features: [{pooling: sum}]"), "expected a name, or a map with a name"},
    {TABLE("init: {std: 1}"), "tables.t.init.std: expected only with type: normal"},
    {TABLE("init: {low: 1}"), "expected low (1) to be at most high (0.01)"},
    /* Keys that go together */
    {"eviction:\n  check_lag: 5\n  check_interval: 5",
     ":2: eviction.check_lag: expected at most check_interval - 1 (4), but got 5"},
    {TRIGGER("ITERATION: {every: 155}"), "expected a multiple of check_interval (10), but got 155"},
    {TRIGGER("FREE_MEM: {target: 5%}"), "expected at least `below` (10%), but got 5%"},
    {TRIGGER("MEM_UTIL: {above: 1GB, target: 1GiB}"), "at most `above` (1GB), but got 1GiB"},
    {TRIGGER("MEM_UTIL: {target: 1GiB}"), "MEM_UTIL: expected an `above`"},
    {TRIGGER("ID_COUNT: on"), "ID_COUNT: expected an `above`"},
    {TABLE(TRIGGER("ID_COUNT: {above: 5, target: 6}")),
     "tables.t.eviction.triggers.ID_COUNT.target"},
    {"eviction: {half_life: 1d}\n" TABLE("eviction: {expire: {ttl: 9 steps}}"),
     ":2: tables.t.eviction.expire.ttl: expected a table's durations all in steps or all in time"},
    /* YAML */
    {"just words", "expected a map of keys and values"},
    {"seed: 1\ntables: [{name: t\n", "not valid YAML"},
    {"eviction:\n\torder: lru", ":2: not valid YAML: indent with spaces, not tabs"},
    {"```yaml\nseed: 1\n```", ":1: not valid YAML: remove the backticks"},
    {"// exported\n{\n  \"seed\": 1\n}", "Line 1 starts with //"},
    {"seed:\u00a01\nthreads: 2", "Line 1 has a no-break space"},
    {"{\"path\": \"\\ud83d\\u0041\"}", "invalid Unicode"},
    {"seed: 1\n---\nseed: 2", ":3: expected one YAML document"},
    {"seed: 1\npath: caf\xe9 x", ":2: expected text in UTF-8"},
    {"path: \"a\\0b\"", "zero byte"},
    {"path: !!python/object:pathlib.Path a", "expected a plain value"},
    {"optimizer: *fast", "*fast has no anchor"},
    {"optimizer: &loop {<<: *loop}", "*loop contains itself"},
    {"optimizer: {<<: 5}", "<< takes a map"},
};

static void each_mistake_is_named(void **state)
{
    (void)state;
    for (size_t i = 0; i < COUNT_OF(refusals); i++)
        assert_refused(check_config(refusals[i].yaml), EBB_BAD_CONFIG, refusals[i].message);
}

static void a_check_of_the_whole_names_the_layer_at_fault(void **state)
{
    (void)state;
    static const char file[] = "# policy\r\n\r\neviction:\r\n  check_lag: 9\r\n";
    ebb_config *config = config_of("seed: 1");
    assert_ok(load_bytes(config, file, sizeof file - 1));
    assert_ok(ebb_config_set(config, "eviction.check_interval", "4"));
    char *json;
    assert_refused(ebb_config_describe(config, &json), EBB_BAD_CONFIG,
                   "/config.yaml:4: eviction.check_lag");
    assert_null(json);
    ebb_config_destroy(config);
}

static void a_refused_call_changes_nothing(void **state)
{
    (void)state;
    ebb_config *config = config_of("tables: [{name: a.b, dim: 4}]");
    char *before, *after;
    assert_ok(ebb_config_describe(config, &before));
    assert_refused(
        ebb_config_parse(config, "seed: 7\ntables: [{name: c, dim: 1}, {name: d, dim: 0}]"),
        EBB_BAD_CONFIG, "tables.d.dim");
    assert_refused(ebb_config_set(config, "eviction.ordr", "lfu"), EBB_BAD_CONFIG,
                   "Did you mean order?");
    assert_refused(ebb_config_set(config, "tables.a.b.dimm", "1"), EBB_BAD_CONFIG,
                   "tables.a.b: unknown key \"dimm\"");
    assert_refused(ebb_config_set(config, "tables.a.b.name", "c"), EBB_BAD_CONFIG, "renamed");
    assert_refused(ebb_config_set(config, "seed", "{"), EBB_BAD_CONFIG, "seed: not valid YAML");
    assert_refused(ebb_config_add_table(config, "c", 0), EBB_BAD_CONFIG, "tables.c.dim");
    assert_refused(ebb_config_add_table(config, "", 1), EBB_BAD_CONFIG, "expected a name");
    assert_refused(ebb_config_add_table(config, "\xc0\xaf", 1), EBB_BAD_CONFIG, "UTF-8");
    assert_refused(ebb_config_add_table(config, NULL, 1), EBB_INVALID_ARGUMENT, "NULL");
    assert_refused(ebb_config_load(config, "no/such.yaml"), EBB_IO_ERROR, "no/such.yaml: No such");
    assert_refused(ebb_config_load(config, "."), EBB_IO_ERROR, "Is a directory");
    assert_ok(ebb_config_describe(config, &after));
    assert_string_equal(before, after);
    free(before), free(after);
    ebb_config_destroy(config);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_mistake_is_named),
        cmocka_unit_test(a_check_of_the_whole_names_the_layer_at_fault),
        cmocka_unit_test(a_refused_call_changes_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
