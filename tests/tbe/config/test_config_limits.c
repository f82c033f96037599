/* Configs at and past each limit, and allocations that fail. */
#include "kvstore/base/text.h"
#include "tests/support/process.h"
#include "tests/tbe/config/configs.h"

#include <stdio.h>

void *__real_calloc(size_t count, size_t size);
void *__real_aligned_alloc(size_t alignment, size_t size);

/* Counts down to the one that fails. */
static long allocations_left = -1;
static size_t largest_allocation;

static bool may_allocate(size_t bytes)
{
    largest_allocation = MAX(largest_allocation, bytes);
    return allocations_left-- != 0;
}

void *__wrap_calloc(size_t count, size_t size)
{
    return may_allocate(count * size) ? __real_calloc(count, size) : NULL;
}

void *__wrap_aligned_alloc(size_t alignment, size_t size)
{
    return may_allocate(size) ? __real_aligned_alloc(alignment, size) : NULL;
}

/* `item` is a format, given its number and the one before. */
static char *repeat(const char *head, const char *item, int count, const char *tail)
{
    text out = {0};
    text_append(&out, "%s", head);
    for (int i = 1; i <= count; i++) text_append(&out, item, i, i - 1);
    text_append(&out, "%s", tail);
    char *yaml;
    assert_ok(text_finish(&out, &yaml));
    return yaml;
}

static void assert_too_big(char *yaml, const char *message)
{
    largest_allocation = 0;
    assert_refused(check_config(yaml), EBB_BAD_CONFIG, message);
    assert_true(largest_allocation < 64 * MIB);
    free(yaml);
}

static void each_limit_is_refused_by_name(void **state)
{
    (void)state;
    resources_cap();
    assert_too_big(repeat("", "#%1023d", 16 * 1024 + 1, ""), "the limit is 16 MiB");
    assert_too_big(repeat("tables: ", "[", 100000, ""), "the limit is 32 levels");
    assert_too_big(repeat("- &a0 {}\n", "- &a%d {<<: *a%d}\n", 100, ""), "the limit is 32 levels");
    assert_too_big(repeat("- &a0 x\n", "- &a%1$d [*a%2$d, *a%2$d, *a%2$d, *a%2$d]\n", 25, ""),
                   "the limit is 1000000, with aliases written out");
    assert_too_big(repeat("", "- &a%d x\n", 1025, ""), "too many anchors");
    assert_too_big(repeat("", "%%TAG !t%d! x\n", 100000, "---\n"), "too many %TAG");
    assert_too_big(repeat("path: ", "x", 4097, ""), "the limit is 4096 bytes");
    assert_too_big(repeat("tables: [{dim: 1, name: ", "x", 256, "}]"), "1 to 255 bytes");
    assert_too_big(repeat("tables:\n", "- {name: t%d, dim: 1}\n", MAX_TABLES + 1, ""),
                   ":4098: tables: too many tables: the limit is 4096");
    assert_too_big(repeat("tables: [{name: a, dim: 1}, {name: b, dim: 1, features: [", "f%d,",
                          MAX_FEATURES, "]}]"),
                   "too many features: the limit is 65536");
    assert_too_big(repeat("tables: [{name: a, dim: 1, features: [", "%0255d,", 17000, "]}]"),
                   "4 MiB of names");

    ebb_config *config = config_of("");
    assert_refused(ebb_config_load(config, "/dev/zero"), EBB_BAD_CONFIG, "the limit is 16 MiB");
    ebb_config_destroy(config);
    resources_uncap();
}

static void the_largest_config_is_accepted_and_reads_back(void **state)
{
    (void)state;
    text features = {0};
    text_append(&features, "- {name: t%%1$d, dim: 4096, features: [");
    for (int i = 0; i < MAX_FEATURES / MAX_TABLES; i++) text_append(&features, "f%d_%%1$d,", i);
    text_append(&features, "]}\n");
    char *item;
    assert_ok(text_finish(&features, &item));
    char *yaml = repeat("tables:\n", item, MAX_TABLES, "");
    ebb_config *config = config_of(yaml);
    assert_refused(ebb_config_add_table(config, "one more", 1), EBB_BAD_CONFIG, "too many tables");
    settings got = resolve_and_destroy(config);
    assert_true(got.table_count == MAX_TABLES && got.feature_count == MAX_FEATURES);
    settings_free(&got);
    free(yaml), free(item);
}

enum { CALLS = 6 };

static ebb_status make_call(int call, ebb_config **config, char **json)
{
    static const char file[] = "path: p\ntables: [{name: a, dim: 1, features: [x, y]}]";
    if (call == 0) return ebb_config_create(config);
    if (call == 1) return load_bytes(*config, file, sizeof file - 1);
    if (call == 2) return ebb_config_add_table(*config, "b", 2);
    if (call == 3) return ebb_config_set(*config, "tables.a.optimizer", "{lr: 1}");
    if (call == 4) return ebb_config_describe(*config, json);
    ebb_config *copy;
    ebb_status result = (ebb_status)config_copy(*config, &copy);
    ebb_config_destroy(copy);
    return result;
}

/* Repeats the call that fails. Returns the description. */
static char *run_with_failure(long allocation, int *failures)
{
    ebb_config *config = NULL;
    char *json = NULL;
    allocations_left = allocation;
    for (int call = 0; call < CALLS; call++) {
        ebb_status result = make_call(call, &config, &json);
        if (result == EBB_OK) continue;
        ++*failures;
        assert_refused(result, EBB_NO_MEMORY, "out of memory");
        assert_ok(make_call(call, &config, &json));
    }
    ebb_config_destroy(config);
    return json;
}

static void any_allocation_may_fail(void **state)
{
    (void)state;
    int failures = 0;
    char *expected = run_with_failure(-1, &failures);
    long allocation = 0;
    do {
        char *json = run_with_failure(allocation++, &failures);
        assert_string_equal(json, expected);
        free(json);
    } while (allocations_left < 0);
    allocations_left = -1;
    assert_true(failures > 20 && failures == allocation - 1);
    free(expected);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_limit_is_refused_by_name),
        cmocka_unit_test(the_largest_config_is_accepted_and_reads_back),
        cmocka_unit_test(any_allocation_may_fail),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
