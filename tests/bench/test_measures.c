/* What the benchmark's figures rest on: its ids, its model's gradient, and its sums. */
#include "bench/baselines/table_ops.h"
#include "bench/evict/plot.h"
#include "bench/train/model.h"
#include "tests/support/testing.h"

#include <unistd.h>

static void zipf_follows_its_law(void **state)
{
    (void)state;
    enum { PLACES = 1 << 17, DRAWS = 1000000, OCTAVES = 18 };
    double expected[OCTAVES] = {0}, seen[OCTAVES] = {0}, total = 0;
    for (int place = 1; place <= PLACES; place++) {
        expected[ilogb(place)] += pow(place, -1.05);
        total += pow(place, -1.05);
    }
    zipf law;
    assert_ok(zipf_init(&law, PLACES, 1.05));
    uint64_t random = 1;
    for (int i = 0; i < DRAWS; i++) seen[ilogb(zipf_draw(&law, &random) + 1)]++;
    zipf_free(&law);
    for (int octave = 0; octave < OCTAVES; octave++) {
        double mean = DRAWS * expected[octave] / total;
        assert_true(fabs(seen[octave] - mean) <= 5 * sqrt(mean) + 1);
    }
}

static void every_row_of_a_skewed_workload_is_drawn(void **state)
{
    (void)state;
    enum { ROWS = 300, IDS = 100000 };
    workload load = workload_named(WORKLOAD_hot);
    load.tables = 1, load.rows = ROWS, load.batch = IDS, load.bag = 1;
    id_stream stream = {0};
    assert_ok(stream_init(&stream, &load));
    static uint64_t ids[IDS];
    static uint32_t rows[IDS], times[ROWS + 1];
    stream_draw(&stream, ids, rows);
    for (int i = 0; i < IDS; i++) times[rows[i]]++;
    for (int row = 1; row <= ROWS; row++) assert_true(times[row] > 0);
    stream_free(&stream);
}

static void each_new_id_retires_a_live_one(void **state)
{
    (void)state;
    enum { ROWS = 500, IDS = 250, STEPS = 100 };
    workload load = workload_named(WORKLOAD_drift);
    load.tables = 1, load.rows = ROWS, load.batch = IDS, load.bag = 1;
    id_stream stream = {0};
    assert_ok(stream_init(&stream, &load));
    uint64_t holder[ROWS + 1], ids[IDS], serial = 0;
    uint32_t rows[IDS];
    for (; serial < ROWS; serial++) holder[serial + 1] = workload_id(0, serial);
    for (int step = 0; step < STEPS; step++) {
        stream_draw(&stream, ids, rows);
        for (int i = 0; i < IDS; i++) {
            assert_in_range(rows[i], 1, ROWS);
            if (ids[i] != holder[rows[i]]) assert_int_equal(ids[i], workload_id(0, serial++));
            holder[rows[i]] = ids[i];
        }
    }
    assert_int_equal(serial - ROWS, STEPS * IDS / 100);
    stream_free(&stream);
}

/* The sizes make the radix sort use two digits, and then three. */
static void the_baselines_group_by_row_in_input_order(void **state)
{
    (void)state;
    enum { IDS = 1000, DISTINCT = 50 };
    for (uint64_t rows = 100; rows <= 1000000000; rows *= 10) {
        workload load = workload_named(WORKLOAD_hot);
        load.rows = rows, load.batch = IDS, load.bag = 1;
        uint32_t slots[IDS];
        for (size_t i = 0; i < IDS; i++) slots[i] = rows - (i * 7 % DISTINCT) * (rows / 51);
        table_work work = {0};
        assert_ok(table_work_init(&work, &load));
        table_ops_group(&work, slots, work.gradient_rows, &work.groups);
        assert_int_equal(work.groups.count, DISTINCT);
        for (size_t at = 0, size = IDS / DISTINCT; at < IDS; at++) {
            assert_int_equal(work.groups.starts[at / size], at - at % size);
            assert_int_equal(slots[work.groups.terms[at]], work.groups.rows[at / size]);
            assert_int_equal(work.groups.terms[at] / DISTINCT, at % size);
        }
        table_work_free(&work);
    }
}

static void the_models_gradient_is_that_of_its_loss(void **state)
{
    (void)state;
    enum { FIELDS = 3, DIM = 4, FLOATS = FIELDS * DIM };
    click_model model = {.fields = FIELDS, .dim = DIM, .bias = 0.3};
    float rows[FLOATS], gradient[FLOATS], moved[FLOATS], sums[DIM];
    uint64_t seed = 1;
    for (int i = 0; i < FLOATS; i++) gradient[i] = rows[i] = random_float(&seed);
    (void)model_predict(&model, gradient, sums, 1, 1);
    for (int i = 0; i < FLOATS; i++) {
        double losses[2];
        for (int side = 0; side < 2; side++) {
            memcpy(moved, rows, sizeof rows);
            moved[i] += side ? 0.01F : -0.01F;
            losses[side] = log1p(exp(-(double)model_predict(&model, moved, sums, 1, 1)));
        }
        assert_float_equal(gradient[i], (losses[1] - losses[0]) / 0.02, 1e-4);
    }
}

static void percentiles_are_order_statistics(void **state)
{
    (void)state;
    double values[200];
    for (int i = 0; i < 200; i++) values[i] = (i * 7) % 200 + 1;
    summary got = summarize(values, 200), expected = {1, 100.5, 180, 198, 200, 100.5};
    assert_memory_equal(&got, &expected, sizeof got);
    assert_true(isnan(summarize(values, 0).median));
}

enum { RANKS = 2, PERIOD = 20, STEPS = 5 * PERIOD };

/* A step takes 1 s, and each rank has a round of two steps that each take 3 s more. */
static trace made_up_trace(size_t steps_apart)
{
    trace whole = {.ranks = RANKS, .steps = STEPS};
    assert_ok(ALLOC(whole.samples, RANKS * STEPS));
    assert_ok(ALLOC(whole.residents, RANKS * STEPS));
    assert_ok(timeline_init(&whole.job, STEPS, 1));
    for (size_t step = 0; step < STEPS; step++) {
        bool any = false;
        for (size_t rank = 0; rank < RANKS; rank++) {
            size_t since = (step + PERIOD - rank * steps_apart) % PERIOD;
            whole.samples[rank * STEPS + step] = (step_sample){.step_call_seconds = 3 * (since < 2),
                                                               .round_started = !since,
                                                               .in_round = since < 2};
            any |= since < 2;
        }
        whole.job.samples[whole.job.count++] =
            (step_sample){.seconds = 1 + 3 * any, .in_round = any};
    }
    return whole;
}

static void losses_and_projections_match_a_worked_case(void **state)
{
    (void)state;
    trace together = made_up_trace(0), apart = made_up_trace(PERIOD / 2);
    round_cost cost = trace_cost(&together);
    assert_true(cost.lost_seconds == 30 && cost.rounds == 5 && cost.together == 1);
    cost = trace_cost(&apart);
    assert_true(cost.lost_seconds == 60 && cost.rounds == 5 && cost.together == 0);
    double share;
    assert_ok(trace_project(&together, 1024, 0, &share));
    assert_float_equal(share, 20.0 / 26, 1e-6);
    assert_ok(trace_project(&apart, 2, 1, &share));
    assert_float_equal(share, 20.0 / 32, 1e-6);
    assert_ok(trace_project(&apart, 64, 1, &share));
    assert_float_equal(share, 20.0 / 80, 1e-6);
    trace_free(&together);
    trace_free(&apart);
}

static void names_stay_text_in_svg_and_json(void **state)
{
    (void)state;
    const char *name = "</text><a b=\"&\\\n";
    trace runs[] = {made_up_trace(0), made_up_trace(PERIOD / 2)};
    workload load = workload_named(WORKLOAD_drift);
    plot_file file = {"a temporary file", tmpfile()};
    FILE *written = fdopen(dup(fileno(file.file)), "r");
    assert_ok(rounds_plot_write(&(rounds_plot){name, name, {name, name}, runs, &load}, &file));
    static char svg[1 << 20];
    assert_true(pread(fileno(written), svg, sizeof svg - 1, 0) > 0);
    assert_int_equal(fclose(written), 0);
    assert_null(strstr(svg, "<a"));
    assert_non_null(strstr(svg, ">&lt;/text&#x3e;&lt;a b=\"&#x26;&#x5c; <"));
    for (size_t i = 0; i < COUNT_OF(runs); i++) trace_free(&runs[i]);

    report results = {.json = true};
    report_string(&results, "name", name);
    assert_string_equal(results.writer.out.bytes.data,
                        "{\n  \"name\": \"</text><a b=\\\"&\\\\\\u000a\"");
    assert_ok(report_finish(&results, false));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(zipf_follows_its_law),
        cmocka_unit_test(every_row_of_a_skewed_workload_is_drawn),
        cmocka_unit_test(each_new_id_retires_a_live_one),
        cmocka_unit_test(the_baselines_group_by_row_in_input_order),
        cmocka_unit_test(the_models_gradient_is_that_of_its_loss),
        cmocka_unit_test(percentiles_are_order_statistics),
        cmocka_unit_test(losses_and_projections_match_a_worked_case),
        cmocka_unit_test(names_stay_text_in_svg_and_json),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
