/* Numbers and units, against literals and the C library, in two locales. */
#include "tbe/config/units.h"
#include "tests/support/testing.h"

#include <locale.h>
#include <stdio.h>

static void counts_are_exact(void **state)
{
    (void)state;
    static const char *const ten_million[] = {"10M",
                                              "10 m",
                                              "1e7",
                                              "10_000_000",
                                              "10000k",
                                              ".01B",
                                              "10000000.0",
                                              "+1E+7",
                                              "0x98_9680",
                                              "0o46113200",
                                              "0b100110001001011010000000"};
    static const char *const bad[] = {"",
                                      "M",
                                      "-1",
                                      "1.5",
                                      "1,000",
                                      "1 000",
                                      "1e20",
                                      "1__0",
                                      "_1",
                                      "10MB",
                                      "1e",
                                      "0x",
                                      "0x1g",
                                      "0x_1",
                                      "0o8",
                                      "0b2",
                                      "0x10000000000000000",
                                      "1.2.3",
                                      "18446744073709551616"};
    uint64_t count;
    for (size_t i = 0; i < COUNT_OF(ten_million); i++)
        assert_true(parse_count(ten_million[i], &count) && count == 10000000);
    assert_true(parse_count("9007199254740993", &count) && count == 9007199254740993U);
    for (size_t i = 0; i < COUNT_OF(bad); i++) assert_false(parse_count(bad[i], &count));
}

static void sizes_need_a_unit(void **state)
{
    (void)state;
    static const struct {
        const char *string, *printed;
        amount size;
    } good[] = {{"512MiB", "512MiB", {536870912, false}}, {"1.5 GB", "1500MB", {1.5e9, false}},
                {"0.5gi", "512MiB", {536870912, false}},  {"2TiB", "2TiB", {0x1p41, false}},
                {"1001 B", "1001B", {1001, false}},       {"7 %", "7%", {0.07, true}},
                {"0.35%", "0.35%", {0.0035, true}}};
    static const char *const bad[] = {"8", "0.1", "8G", "GiB", "-1GiB", "1,5GB", "1e999B", "5%%"};
    amount size;
    for (size_t i = 0; i < COUNT_OF(good); i++) {
        assert_true(parse_size(good[i].string, &size));
        assert_true(size.value == good[i].size.value &&
                    size.is_fraction == good[i].size.is_fraction);
        assert_string_equal(print_size(size).chars, good[i].printed);
    }
    for (size_t i = 0; i < COUNT_OF(bad); i++) assert_false(parse_size(bad[i], &size));
}

static void durations_need_a_unit(void **state)
{
    (void)state;
    static const struct {
        const char *string, *printed;
        duration span;
    } good[] = {
        {"90s", "90s", {90, UNIT_SECONDS}},         {"30min", "30min", {1800, UNIT_SECONDS}},
        {"0.5 Days", "12h", {43200, UNIT_SECONDS}}, {"7d", "7d", {604800, UNIT_SECONDS}},
        {"250ms", "0.25s", {0.25, UNIT_SECONDS}},   {"5k steps", "5000 steps", {5000, UNIT_STEPS}}};
    static const char *const bad[] = {"90", "30m", "steps", "1h30min", "2 weeks"};
    duration span;
    for (size_t i = 0; i < COUNT_OF(good); i++) {
        assert_true(parse_duration(good[i].string, &span));
        assert_true(span.length == good[i].span.length && span.unit == good[i].span.unit);
        assert_string_equal(print_duration(span).chars, good[i].printed);
    }
    for (size_t i = 0; i < COUNT_OF(bad); i++) assert_false(parse_duration(bad[i], &span));
}

static void any_number_reads_back_exactly(void **state)
{
    (void)state;
    locale_t plain = newlocale(LC_ALL_MASK, "C", NULL);
    uint64_t seed = 1;
    for (int i = 0; i < 3000; i++) {
        int range = i % 2 ? 70 : 1000;
        double number = ldexp((double)(int64_t)random_next(&seed) * 0x1p-63,
                              (int)random_below(&seed, 2 * range) - range);
        double read;
        assert_true(strtod_l(print_number(number).chars, NULL, plain) == number);
        assert_true(parse_number(print_number(number).chars, &read) && read == number);
        amount size;
        assert_true(parse_size(print_size((amount){fabs(number), true}).chars, &size));
        assert_true(size.value == fabs(number));
    }
    assert_string_equal(print_float(0.01F).chars, "0.01");
    assert_string_equal(print_number(-1e-8).chars, "-1.0e-8");
    freelocale(plain);
}

static void a_decimal_comma_locale_changes_nothing(void **state)
{
    setenv("LOCPATH", LOCALE_FOLDER, 1);
    if (!setlocale(LC_NUMERIC, "de_DE")) {
        print_message("Skipped: glibc's de_DE locale source is not installed.\n");
        skip();
    }
    assert_string_equal(localeconv()->decimal_point, ",");
    sizes_need_a_unit(state);
    durations_need_a_unit(state);
    any_number_reads_back_exactly(state);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(counts_are_exact),
        cmocka_unit_test(sizes_need_a_unit),
        cmocka_unit_test(durations_need_a_unit),
        cmocka_unit_test(any_number_reads_back_exactly),
        cmocka_unit_test(a_decimal_comma_locale_changes_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
