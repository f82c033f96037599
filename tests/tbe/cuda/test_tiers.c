/* The cache over the host's tiers: rounds, reads, writes, open batches and checkpoints. */
#include "tests/eviction/policy_text.h"
#include "tests/tbe/cuda/trainer.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* Room for all rows, for fewer than the tables have, and for fewer than one batch uses. */
static const char *const CACHES[] = {"4MiB", "100KiB", "16KiB", NULL};

#define TABLES                                                                                     \
    "tables:\n"                                                                                    \
    "  - {name: a, dim: 8}\n"                                                                      \
    "  - {name: b, dim: 6, optimizer: {type: adam, eps: 0.1}, pooling: mean}\n"                    \
    "  - {name: c, dim: 8, optimizer: {type: sgd}}\n"

enum { IDS = 1000 };

static const batch_recipe USUAL = {.samples = 40, .longest_bag = 4, .id_count = IDS};

static void note_history(trainer *self)
{
    ebb_store_stats stats = {.size = sizeof stats};
    assert_ok(ebb_stats(self->store, &stats));
    assert_true(stats.rounds > 0);
    for (size_t i = 0; i < stats.history_len; i++) {
        ebb_round_stats round = {.size = sizeof round};
        assert_ok(ebb_stats_round(self->store, i, &round));
        float facts[] = {(float)round.start_step, (float)round.end_step, (float)round.rows};
        trace_add(&self->results, facts, COUNT_OF(facts));
    }
}

/* Steps, with a batch that stays open through several of them, and so through rounds. */
static void train_through_rounds(trainer *self)
{
    batch_recipe recipe = USUAL;
    recipe.scores = true;
    for (int cycle = 0; cycle < 4; cycle++) {
        trainer_run(self, &recipe, 3);
        drawn_batch held, batch;
        trainer_forward(self, &recipe, &held);
        for (int i = 0; i < 5; i++) {
            trainer_forward(self, &recipe, &batch);
            assert_ok(ebb_backward(self->store, &batch.gradient, 1, 1));
            assert_ok(ebb_step(self->store, NULL, NULL));
        }
        assert_ok(ebb_backward(self->store, &held.gradient, 1, 1));
        if (cycle == 2) assert_ok(ebb_evict(self->store));
        trainer_settle(self);
    }
    ebb_table_stats stats = trainer_table_stats(self, "a");
    assert_true(stats.spilled + stats.dropped > 0);
    note_history(self);
    trainer_note_rows(self, 0, IDS);
}

static void rounds_take_the_rows_that_they_take_on_the_cpu(void **state)
{
    (void)state;
#define BY_COUNT "triggers: {ID_COUNT: {above: 300, target: 120}}"
#define BY_STEP "triggers: {ITERATION: {every: 4}}"
    static const char *const policies[] = {
        BY_COUNT ", spread: 3",
        BY_COUNT ", action: drop, spread: 1",
        BY_COUNT ", action: drop, order: lfu, half_life: 5 steps, admit_after: 2, spread: 2",
        BY_COUNT ", action: drop, order: score, spread: 2",
        BY_STEP ", expire: {ttl: 2 steps}, spread: 2",
        BY_STEP ", expire: {min_count: 1.5}, half_life: 10 steps, spread: 1",
        BY_STEP ", expire: {min_l2: 0.03}, spread: 2",
    };
    for (size_t i = 0; i < COUNT_OF(policies); i++) {
        char config[1024];
        (void)snprintf(config, sizeof config, TABLES "eviction: {check_interval: 2, %s}",
                       policies[i]);
        assert_matches_cpu(config, train_through_rounds, CACHES);
    }
}

static void change_the_policy_midway(trainer *self)
{
    trainer_run(self, &USUAL, 3);
    assert_ok(set_policy(self->store, "eviction: {half_life: 2 steps, order: lfu, action: drop, "
                                      "admit_after: 2, triggers: {ID_COUNT: {above: 300}}}"));
    train_through_rounds(self);
}

static void a_new_policy_reaches_the_cached_rows(void **state)
{
    (void)state;
    assert_matches_cpu(TABLES "eviction: {check_interval: 2}", change_the_policy_midway, CACHES);
}

static void jump_ahead(trainer *self)
{
    const double times[] = {0, 10, 9000, 9010};
    for (size_t i = 0; i < COUNT_OF(times); i++) {
        drawn_batch batch;
        trainer_forward(self, &USUAL, &batch);
        assert_ok(ebb_backward(self->store, &batch.gradient, 1, 1));
        assert_ok(ebb_step(self->store, &times[i], NULL));
    }
    assert_ok(ebb_evict(self->store));
    trainer_settle(self);
    assert_in_range(trainer_table_stats(self, "a").rows_in_memory, 40, 120);
    trainer_note_rows(self, 0, IDS);
}

static void a_confirmed_time_reaches_the_cached_rows(void **state)
{
    (void)state;
    assert_matches_cpu(TABLES "eviction: {expire: {ttl: 1h}}", jump_ahead, CACHES);
}

/* Every id is used twice, many steps apart, and the table outgrows its memory in between. */
static trace train_on_wide_rows(const char *policy, const char *cache, ebb_store_stats *stats)
{
    char config[512];
    (void)snprintf(config, sizeof config,
                   "tables: [{name: wide, dim: 4096, optimizer: {type: adam}}]\n%s", policy);
    trainer self;
    trainer_open(&self, config, cache);
    for (uint64_t step = 0; step < 40; step++)
        trainer_run(&self, &(batch_recipe){2, 50, .first_id = step % 30 * 50, .id_count = 50}, 1);
    *stats = (ebb_store_stats){.size = sizeof *stats};
    assert_ok(ebb_stats(self.store, stats));
    assert_true((trainer_table_stats(&self, "wide").disk_reads > 0) == (*policy != '\0'));
    trainer_note_rows(&self, 0, 40);
    trainer_close(&self, false);
    return self.results;
}

static void assert_lossless(const trace *expected, const char *policy, const char *cache,
                            ebb_store_stats *stats)
{
    trace got = train_on_wide_rows(policy, cache, stats);
    assert_true(traces_are_identical(expected, &got));
    trace_free(&got);
}

static void memory_rounds_lose_nothing(void **state)
{
    (void)state;
    ebb_store_stats stats;
    trace expected = train_on_wide_rows("", "64MiB", &stats);
    const char *by_use = "eviction: {check_interval: 2, triggers: {MEM_UTIL: {above: 24MiB}}}";
    assert_lossless(&expected, by_use, "64MiB", &stats);
    assert_lossless(&expected, by_use, "2MiB", &stats);
    assert_true(stats.rounds > 0);
    /* No host has this much free, so every check fires. */
    assert_lossless(&expected,
                    "eviction: {check_interval: 4, triggers: {FREE_MEM: {below: 99.8%, target: "
                    "99.9%}}}",
                    "64MiB", &stats);
    assert_true(stats.rounds > 0);
    trace_free(&expected);
}

static uint64_t resident_bytes(void)
{
    char fields[128];
    FILE *file = fopen("/proc/self/statm", "r");
    assert_true(file && fgets(fields, sizeof fields, file));
    (void)fclose(file);
    return strtoull(strchr(fields, ' '), NULL, 10) * (uint64_t)sysconf(_SC_PAGESIZE);
}

/* No step is ended, so no check can help. Each batch hits the oldest rows, which are the first that
 * an emergency would take, and adds new ones. */
static trace outgrow_memory(uint64_t room, uint64_t *emergencies)
{
    char config[256];
    (void)snprintf(config, sizeof config,
                   "{memory: {limit: %" PRIu64 "B}, tables: [{name: wide, dim: 4096, "
                   "optimizer: {type: adam}}]}",
                   resident_bytes() + room);
    trainer self;
    trainer_open(&self, config, "16MiB");
    for (uint64_t round = 0; round < 80; round++) {
        drawn_batch batch;
        batch_recipe recipe = {.samples = 1, .longest_bag = 200, .id_count = 60};
        recipe.late_id_shift = 60 * round;
        trainer_forward(&self, &recipe, &batch);
        assert_ok(ebb_backward(self.store, &batch.gradient, 1, 1));
        trainer_settle(&self);
    }
    ebb_store_stats stats = {.size = sizeof stats};
    assert_ok(ebb_stats(self.store, &stats));
    *emergencies = stats.emergencies;
    trainer_note_rows(&self, 0, 80);
    trainer_close(&self, false);
    return self.results;
}

static void an_emergency_spares_the_call_that_it_is_for(void **state)
{
    (void)state;
#ifdef __SANITIZE_ADDRESS__
    skip(); /* its quarantine keeps freed memory resident */
#endif
    uint64_t emergencies;
    trace roomy = outgrow_memory(4 * GIB, &emergencies);
    assert_int_equal(emergencies, 0);
    alloc_purge();
    trace tight = outgrow_memory(72 * MIB, &emergencies);
    assert_true(emergencies > 0);
    assert_true(traces_are_identical(&roomy, &tight));
    trace_free(&roomy);
    trace_free(&tight);
}

static void write_rows(trainer *self, uint64_t first_id, uint8_t admitted)
{
    enum { COUNT = 30, DIM = 8 };
    uint64_t ids[COUNT];
    uint8_t flags[COUNT];
    float values[COUNT * DIM];
    for (size_t i = 0; i < COUNT; i++) ids[i] = first_id + i, flags[i] = admitted;
    for (size_t i = 0; i < COUNT_OF(values); i++) values[i] = random_float(&self->seed);
    ebb_rows rows = {.size = sizeof rows, .values = values, .admitted = flags};
    assert_ok(ebb_write(self->store, "a", ids, COUNT, &rows));
}

static void note_items(trainer *self)
{
    ebb_cursor cursor = {0};
    while (!cursor.done) {
        uint64_t ids[64];
        float values[64 * 8];
        size_t count;
        ebb_rows rows = {.size = sizeof rows, .values = values};
        assert_ok(ebb_items(self->store, "a", &cursor, 64, ids, &rows, &count));
        trace_add(&self->results, values, count * 8);
    }
}

static void act_at_random(trainer *self, const batch_recipe *recipe)
{
    uint64_t first_id = random_below(&self->seed, recipe->id_count), ids[40];
    batch_recipe untouched = *recipe;
    drawn_batch batch;
    switch (random_below(&self->seed, 9)) {
    case 0:
        for (size_t i = 0; i < COUNT_OF(ids); i++) ids[i] = first_id + i;
        assert_ok(ebb_erase(self->store, first_id % 2 ? "a" : "b", ids, COUNT_OF(ids)));
        break;
    case 1:
        write_rows(self, first_id, first_id % 4 != 0);
        break;
    case 2:
        trainer_draw(self, recipe, 1, &batch);
        assert_ok(ebb_lookup(self->store, &batch.input, &batch.output));
        break;
    case 3:
        trainer_draw(self, recipe, 0, &batch);
        assert_ok(ebb_prefetch(self->store, &batch.input));
        break;
    case 4:
        trainer_note_rows(self, first_id, 20);
        break;
    case 5:
        note_items(self);
        break;
    case 6:
        trainer_forward(self, recipe, &batch);
        assert_ok(ebb_backward(self->store, &batch.gradient, 1, 1));
        break;
    case 7:
        untouched.no_touch = true;
        trainer_forward(self, &untouched, &batch);
        assert_ok(ebb_backward(self->store, &batch.gradient, 1, 1));
        break;
    default:
        trainer_forward(self, recipe, &batch);
        assert_ok(ebb_release(self->store, batch.gradient.batch));
    }
}

static void interleave_calls(trainer *self)
{
    batch_recipe recipe = {.samples = 30, .longest_bag = 4, .id_count = 400, .weights = true};
    for (int step = 0; step < 40; step++) {
        drawn_batch batches[3];
        ebb_gradient gradients[3];
        size_t count = 1 + random_below(&self->seed, 3);
        for (size_t i = 0; i < count; i++) {
            recipe.no_touch = random_below(&self->seed, 4) == 0;
            trainer_forward(self, &recipe, &batches[i]);
            recipe.no_touch = false;
            gradients[i] = batches[i].gradient;
            act_at_random(self, &recipe);
        }
        if (step % 3 == 0) {
            trainer_draw_gradient(self, 0, &batches[0]);
            assert_ok(ebb_weight_grads(self->store, &batches[0].gradient));
        }
        if (step % 2 == 0) trainer_note_norm(self, gradients, count);
        assert_ok(ebb_backward(self->store, gradients, count, 0.5F));
        assert_ok(ebb_step(self->store, NULL, NULL));
        trainer_settle(self);
    }
    trainer_note_rows(self, 0, recipe.id_count + 40);
}

static void any_order_of_calls_matches_the_cpu(void **state)
{
    (void)state;
    assert_matches_cpu(TABLES, interleave_calls, CACHES);
    assert_matches_cpu(TABLES "eviction: {admit_after: 3, check_interval: 2, spread: 2,\n"
                              "           triggers: {ID_COUNT: {above: 200}}}",
                       interleave_calls, CACHES);
}

typedef struct lookup_thread {
    ebb_store *store;
    drawn_batch batch;
    int failures;
} lookup_thread;

static void *look_up_often(void *argument)
{
    lookup_thread *job = argument;
    for (int i = 0; i < 10; i++)
        job->failures += ebb_lookup(job->store, &job->batch.input, &job->batch.output) != EBB_OK;
    return NULL;
}

static void look_up_from_threads(trainer *self)
{
    trainer_run(self, &USUAL, 10);
    lookup_thread jobs[4];
    pthread_t threads[COUNT_OF(jobs)];
    for (int i = 0; i < (int)COUNT_OF(jobs); i++) {
        jobs[i] = (lookup_thread){.store = self->store};
        trainer_draw(self, &USUAL, i % 2, &jobs[i].batch);
    }
    for (size_t i = 0; i < COUNT_OF(jobs); i++)
        assert_int_equal(pthread_create(&threads[i], NULL, look_up_often, &jobs[i]), 0);
    for (size_t i = 0; i < COUNT_OF(jobs); i++) pthread_join(threads[i], NULL);
    for (size_t i = 0; i < COUNT_OF(jobs); i++) assert_int_equal(jobs[i].failures, 0);
    trainer_note_rows(self, 0, IDS);
}

static void threads_may_look_up_at_once(void **state)
{
    (void)state;
    assert_matches_cpu(TABLES, look_up_from_threads, CACHES);
}

/* Trains with one cache, and after a checkpoint with another. */
static trace train_and_resume(const char *before, const char *after, bool reopens)
{
    char *path = temp_folder_create();
    ebb_open_options options = {.size = sizeof options, .path = path};
    trainer self = {0};
    assert_ok(trainer_try_open(&self, TABLES, before, 0, &options));
    trainer_run(&self, &USUAL, 4);
    drawn_batch open;
    trainer_forward(&self, &USUAL, &open);
    assert_ok(ebb_checkpoint(self.store, NULL, NULL));
    /* The next checkpoint holds only changes, and this one is known only to the GPU. */
    assert_ok(ebb_backward(self.store, &open.gradient, 1, 1));
    assert_ok(ebb_step(self.store, NULL, NULL));
    trainer_settle(&self);
    if (reopens) {
        trainer_close(&self, true);
        assert_ok(trainer_try_open(&self, TABLES, after, 0, &options));
    }
    trainer_run(&self, &USUAL, 4);
    trainer_note_rows(&self, 0, IDS);
    trainer_close(&self, false);
    temp_folder_remove(path);
    return self.results;
}

static void a_checkpoint_holds_the_cached_rows(void **state)
{
    (void)state;
    trace runs[] = {train_and_resume("4MiB", NULL, false), train_and_resume("4MiB", "16KiB", true),
                    train_and_resume("4MiB", ON_CPU, true)};
    assert_true(traces_are_identical(&runs[0], &runs[1]));
    assert_true(traces_agree(&runs[0], &runs[2], false));
    for (size_t i = 0; i < COUNT_OF(runs); i++) trace_free(&runs[i]);
}

/* No step ends meanwhile, so the checkpoint has only the rows that it saved from being changed. */
static void train_through_a_background_checkpoint(trainer *self)
{
    char *folder = temp_folder_create();
    trainer_run(self, &USUAL, 10);
    drawn_batch batch;
    trainer_forward(self, &USUAL, &batch);
    ebb_checkpoint_options options = {.size = sizeof options, .dir = folder, .no_wait = true};
    assert_ok(ebb_checkpoint_with(self->store, &options, NULL));
    trace saved = trainer_rows(self, IDS);
    trainer_draw_gradient(self, 0, &batch);
    assert_ok(ebb_backward(self->store, &batch.gradient, 1, 1));
    for (int i = 0; i < 20; i++) act_at_random(self, &USUAL);
    assert_ok(ebb_evict(self->store));
    assert_true(trainer_table_stats(self, "a").spilled > 0);
    assert_ok(ebb_wait_checkpoint(self->store, NULL));
    trainer_settle(self);
    assert_ok(ebb_restore(self->store, NULL, folder, NULL));
    trace restored = trainer_rows(self, IDS);
    assert_true(traces_are_identical(&saved, &restored));
    trace_free(&saved);
    trace_free(&restored);
    trainer_run(self, &USUAL, 3);
    temp_folder_remove(folder);
}

static void a_background_checkpoint_holds_the_rows_of_its_step(void **state)
{
    (void)state;
    assert_matches_cpu(TABLES "eviction: {triggers: {ID_COUNT: {above: 300}}}",
                       train_through_a_background_checkpoint, CACHES);
}

static trace follow_a_trainer(const char *cache)
{
    char *path = temp_folder_create();
    ebb_open_options options = {.size = sizeof options, .path = path};
    trainer writer = {0}, reader = {0};
    assert_ok(trainer_try_open(&writer, TABLES, ON_CPU, 0, &options));
    options.readonly = true;
    for (int version = 0; version < 3; version++) {
        trainer_run(&writer, &USUAL, 5);
        assert_ok(ebb_checkpoint(writer.store, NULL, NULL));
        assert_ok(version == 0 ? trainer_try_open(&reader, TABLES, cache, 0, &options)
                               : ebb_refresh(reader.store, NULL));
        for (int i = 0; i < 5; i++) {
            drawn_batch batch;
            trainer_draw(&reader, &USUAL, i % 2, &batch);
            assert_ok(ebb_lookup(reader.store, &batch.input, &batch.output));
        }
        trainer_settle(&reader);
    }
    assert_true((trainer_table_stats(&reader, "a").device_hits > 0) == (cache != ON_CPU));
    trainer_close(&reader, false);
    trainer_close(&writer, false);
    trace_free(&writer.results);
    temp_folder_remove(path);
    return reader.results;
}

static void a_reader_forgets_its_cache_at_a_refresh(void **state)
{
    (void)state;
    trace cpu = follow_a_trainer(ON_CPU), gpu = follow_a_trainer("4MiB");
    assert_true(traces_agree(&cpu, &gpu, false));
    trace_free(&cpu);
    trace_free(&gpu);
}

int main(void)
{
    require_gpu();
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_order_of_calls_matches_the_cpu),
        cmocka_unit_test(rounds_take_the_rows_that_they_take_on_the_cpu),
        cmocka_unit_test(a_new_policy_reaches_the_cached_rows),
        cmocka_unit_test(a_confirmed_time_reaches_the_cached_rows),
        cmocka_unit_test(memory_rounds_lose_nothing),
        cmocka_unit_test(an_emergency_spares_the_call_that_it_is_for),
        cmocka_unit_test(threads_may_look_up_at_once),
        cmocka_unit_test(a_checkpoint_holds_the_cached_rows),
        cmocka_unit_test(a_background_checkpoint_holds_the_rows_of_its_step),
        cmocka_unit_test(a_reader_forgets_its_cache_at_a_refresh),
    };
    ebb_set_log(keep_last_warning, NULL);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
