/* The Bounded promise, beside what a real trainer does. Each test has a process of its own, since
 * VmHWM and the heap that others leave behind would change it. */
#include "kvstore/base/alloc.h"
#include "tests/support/process.h"
#include "tests/support/stores.h"

#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

enum { DIM = 256, BATCH = 512 }; /* so a batch of new ids takes 540 KiB */
static const int64_t ROOM = 96 * MIB;

typedef struct trainer {
    ebb_store *store;
    int64_t limit, highest; /* the resident set that it has seen at its own peaks */
    uint64_t next_id;
} trainer;

static trainer trainer_open(const char *eviction)
{
    logs_capture();
    int64_t limit = resident_bytes() + ROOM;
    return (trainer){
        open_store("{threads: 1, memory: {limit: %ld B}, eviction: %s, tables: [{name: "
                   "t, dim: %d}]}",
                   (long)limit, eviction, DIM),
        .limit = limit};
}

/* As ballast_create, on huge pages. */
static void *take_quickly(size_t bytes)
{
    char *taken = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    assert_true(taken != MAP_FAILED);
    (void)madvise(taken, bytes, MADV_HUGEPAGE);
    for (size_t at = 0; at < bytes; at += 4 * KIB) taken[at] = 1;
    return taken;
}

/* Activations come between the forward and the backward pass. Ids are new, or else the same. */
static void train(trainer *self, int steps, size_t new_ids, int64_t activations)
{
    for (int step = 0; step < steps; step++) {
        simple_call call = call_of_range(self->store, "t", self->next_id, new_ids ? new_ids : 8);
        self->next_id += new_ids;
        assert_ok(call_forward(&call, self->store));
        if (activations) {
            void *taken = take_quickly((size_t)activations);
            int64_t resident = resident_bytes();
            self->highest = MAX(self->highest, resident);
            ballast_free(taken, (size_t)activations);
        }
        assert_ok(ebb_backward(self->store, &call.gradient, 1, 1));
        call_free(&call);
        step_at(self->store, 0);
    }
}

static void load(trainer *self, int64_t bytes, bool stepping)
{
    ebb_rows rows = {.size = sizeof rows, .values = zeroed(BATCH, DIM * sizeof(float))};
    for (int64_t done = 0; done < bytes; done += (int64_t)(sizeof(float) * BATCH * DIM)) {
        uint64_t *ids = id_range(self->next_id, BATCH);
        assert_ok(ebb_write(self->store, "t", ids, BATCH, &rows));
        self->next_id += BATCH;
        free(ids);
        if (stepping) step_at(self->store, 0);
    }
    free(rows.values);
}

static void assert_bounded(const trainer *self, uint64_t most_emergencies)
{
    assert_in_range(self->highest, self->limit * 3 / 4, self->limit);
    assert_in_range(stats_of(self->store).emergencies, 0, most_emergencies);
}

/* ---- The trainer's peak ---- */

static void a_peak_in_each_step_is_allowed_for(void)
{
    trainer self = trainer_open("{action: drop}");
    train(&self, 180, BATCH, self.limit / 4);
    assert_bounded(&self, 0);
    assert_in_range(take_peak_resident_bytes(), self.highest - MIB, self.limit);
    assert_in_range(stats_of(self.store).peak_bytes, self.limit / 5, self.limit / 3);
    assert_int_equal(stats_of_table(self.store, "t").spilled, 0);
    assert_non_null(strstr(logs_last(EBB_LOG_INFO, "FREE_MEM"), "the trainer's peak takes"));
}

static void an_earlier_high_hides_no_peak_and_is_left_as_it_was(void)
{
    ballast_free(ballast_create(2 * ROOM), 2 * ROOM);
    trainer self = trainer_open("{action: drop}");
    train(&self, 180, BATCH, self.limit / 4);
    assert_bounded(&self, 1);
    assert_true(take_peak_resident_bytes() >= 2 * ROOM);
}

static void a_peak_that_grows_moves_rows_out_of_a_store_that_does_not(void)
{
    trainer self = trainer_open("{action: drop}");
    train(&self, 110, BATCH, 0);
    train(&self, 100, 0, 0);
    for (int64_t percent = 1; percent <= 50; percent++)
        train(&self, 1, 0, self.limit * percent / 100);
    assert_bounded(&self, 10);
    assert_int_equal(count_found(self.store, "t", 0, self.next_id), self.next_id);
}

static void a_peak_is_remembered_for_long_and_then_forgotten(void)
{
    trainer self = trainer_open("{action: drop}");
    train(&self, 1, 0, self.limit / 3);
    for (int cycle = 0; cycle < 2; cycle++) {
        train(&self, 950, 64, 0);
        train(&self, 1, 0, self.limit / 3);
    }
    assert_bounded(&self, 0);
    uint64_t held = stats_of(self.store).store_bytes;
    train(&self, 2100, 0, 0);
    assert_in_range(stats_of(self.store).peak_bytes, 0, self.limit / 20);
    train(&self, 100, BATCH, 0);
    assert_true(stats_of(self.store).store_bytes > held + (uint64_t)self.limit / 8);
}

static void a_peak_that_the_allocator_keeps_is_not_counted_twice(void)
{
    for (int is_kept = 0; is_kept < 2; is_kept++) {
        trainer self = trainer_open("{}");
        train(&self, 1, 0, ROOM / 4);
        if (!is_kept) train(&self, 10, 0, 0);
        void *held = ballast_create(ROOM / 4);
        train(&self, 10, 0, 0);
        assert_int_equal(stats_of(self.store).peak_bytes < (uint64_t)ROOM / 8, is_kept);
        ballast_free(held, ROOM / 4);
        close_store(self.store);
    }
}

static void half_of_each_batch_may_be_new(void)
{
    trainer self = trainer_open("{}");
    for (int step = 0; step < 100; step++) {
        train_range(self.store, "t", 0, 4 * BATCH);
        train(&self, 1, 4 * BATCH, 0);
    }
    self.highest = take_peak_resident_bytes();
    assert_bounded(&self, 0);
}

/* ---- Loads ---- */

static void a_load_that_fits_starts_no_round(void)
{
    trainer self = trainer_open("{action: drop}");
    for (int part = 0; part < 3; part++) {
        /* The array of pretrained rows is no peak either. */
        void *array = ballast_create(ROOM / 4);
        load(&self, ROOM / 7, part == 1);
        ballast_free(array, ROOM / 4);
        train(&self, 110, 0, 0);
    }
    ebb_store_stats stats = stats_of(self.store);
    assert_int_equal(stats.rounds + stats.emergencies + stats.growth_bytes, 0);
    assert_in_range(stats.peak_bytes, 0, ROOM / 16);
    assert_int_equal(logs_count(EBB_LOG_WARNING, ""), 0);
}

static void a_load_that_goes_on_is_paced_and_drops_nothing(void)
{
    trainer self = trainer_open("{action: drop}");
    load(&self, ROOM * 3 / 2, true);
    assert_int_equal(stats_of(self.store).emergencies, 0);
    assert_in_range(take_peak_resident_bytes(), 0, self.limit);
    assert_int_equal(logs_count(EBB_LOG_WARNING, ""), 0);
    train(&self, 20, 0, 0);
    /* Training has made 8 rows, and may drop about as many. */
    assert_in_range(stats_of_table(self.store, "t").dropped, 0, 10);
}

static void a_load_that_fills_memory_leaves_room_for_the_first_step(void)
{
    trainer self = trainer_open("{action: drop}");
    load(&self, ROOM * 3 / 2, false);
    uint64_t emergencies = stats_of(self.store).emergencies;
    train(&self, 30, 0, self.limit / 4);
    assert_bounded(&self, emergencies + 1);
    /* Training has made 8 rows, and may drop about as many. */
    assert_in_range(stats_of_table(self.store, "t").dropped, 0, 10);
}

/* The first job has room for all of its rows. Its peak is more than a quarter of the second's
 * limit.
 */
static void a_resumed_job_has_room_for_the_peak_that_it_had(void)
{
    char *path = temp_folder_create();
    int64_t limit = resident_bytes() + ROOM, activations = limit * 55 / 100;
    trainer self = {0};
    for (int job = 0; job < 2; job++) {
        self.limit = job ? limit : 3 * limit;
        self.store =
            open_store_with(&(ebb_open_options){.path = path},
                            "{threads: 1, memory: {limit: %ld B}, tables: [{name: t, dim: %d}]}",
                            (long)self.limit, DIM);
        self.highest = 0;
        /* The peak comes only now and then. */
        train(&self, job ? 5 : 150, BATCH, 0);
        train(&self, 1, BATCH, activations);
        if (job) assert_bounded(&self, 0);
        assert_ok(ebb_close(self.store, true));
        alloc_purge();
    }
}

/* ---- What counts ---- */

static void a_mapped_data_set_does_not_count(void)
{
    char path[] = "/var/tmp/ebbkv-data-XXXXXX"; /* the temporary folder may be memory */
    int file = mkstemp(path);
    assert_true(file >= 0 && unlink(path) == 0 && ftruncate(file, 2 * ROOM) == 0);
    const volatile char *data = mmap(NULL, 2 * ROOM, PROT_READ, MAP_SHARED, file, 0);
    trainer self = trainer_open("{}");
    for (int64_t at = 0; at < 2 * ROOM; at += 4 * KIB) {
        assert_int_equal(data[at], 0);
        if (at % (4 * MIB) == 0) train(&self, 1, BATCH, 0);
    }
    ebb_store_stats stats = stats_of(self.store);
    assert_true(resident_bytes() > 2 * ROOM);
    assert_int_equal(stats.rounds + stats.emergencies, 0);
}

static void thousands_of_small_tables_give_their_memory_back(void)
{
    enum { TABLES = 4000, IDS = 5 * TABLES };
    ebb_config *config;
    assert_ok(ebb_config_create(&config));
    char word[32];
    for (int t = 0; t < TABLES; t++) {
        (void)snprintf(word, sizeof word, "t%d", t);
        assert_ok(ebb_config_add_table(config, word, 8));
    }
    int64_t limit = resident_bytes() + ROOM, offsets[TABLES + 1];
    (void)snprintf(word, sizeof word, "%ld B", (long)limit);
    assert_ok(ebb_config_set(config, "memory.limit", word));
    ebb_store *store;
    assert_ok(ebb_open(config, NULL, &store));
    for (int t = 0; t <= TABLES; t++) offsets[t] = t * IDS / TABLES;
    ebb_output output = {sizeof output, zeroed(TABLES, 8 * sizeof(float)), 8 * TABLES, NULL};
    for (uint64_t step = 0; step < 100; step++) {
        uint64_t *ids = id_range(step * IDS, IDS);
        ebb_input input = {sizeof input, ids, IDS, offsets, .num_offsets = TABLES + 1};
        ebb_gradient gradient = {sizeof gradient, .pooled = output.pooled,
                                 .pooled_len = 8 * TABLES};
        assert_ok(ebb_forward(store, &input, &output, &gradient.batch));
        assert_ok(ebb_backward(store, &gradient, 1, 1));
        step_at(store, 0);
        free(ids);
    }
    free(output.pooled);
    assert_in_range(take_peak_resident_bytes(), limit * 3 / 4, limit);
    assert_true(stats_of_table(store, "t0").spilled > 0);
    assert_int_equal(count_found(store, "t0", 0, 5), 5);
}

static void rows_do_not_spill_into_a_temporary_folder_that_is_memory(void)
{
    char in_memory[] = "/dev/shm/ebbkv-test-XXXXXX";
    assert_non_null(mkdtemp(in_memory));
    setenv("TMPDIR", in_memory, 1);
    trainer self = trainer_open("{triggers: {ID_COUNT: {above: 1M, target: 0}}}");
    train(&self, 1, BATCH, 0);
    assert_ok(ebb_evict(self.store));
    bool is_empty = rmdir(in_memory) == 0;
    assert_true(stats_of(self.store).disk_bytes > 0);
    close_store(self.store);
    assert_true(is_empty);
}

/* ---- The scheduler's limits ---- */

static trainer open_under(int resource, const char *field, int64_t room)
{
    rlim_t cap = (rlim_t)(status_bytes(field) + room);
    assert_int_equal(setrlimit(resource, &(struct rlimit){cap, cap}), 0);
    return (trainer){.store = open_store("{threads: 1, tables: [{name: t, dim: %d}]}", DIM)};
}

static void overfill_under(int resource, const char *field, int64_t room)
{
    trainer self = open_under(resource, field, room);
    assert_in_range(stats_of(self.store).free_bytes, room * 3 / 4, room);
    train(&self, (int)(room * 9 / 8 / (4 * BATCH * DIM * 4)), 4 * BATCH, 0);
    assert_true(stats_of_table(self.store, "t").spilled > self.next_id / 5);
    assert_int_equal(count_found(self.store, "t", 0, 5000), 5000);
}

static void a_limit_on_address_space_is_a_limit(void)
{
    overfill_under(RLIMIT_AS, "VmSize:", long_tests() ? GIB : 256 * MIB);
}

static void *allocate_a_little(void *unused)
{
    (void)unused;
    return zeroed(1, 64);
}

static void under_a_small_limit_a_thread_maps_no_arena(void)
{
    open_under(RLIMIT_AS, "VmSize:", 256 * MIB);
    int64_t before = status_bytes("VmSize:");
    pthread_t thread;
    void *allocated;
    assert_int_equal(pthread_create(&thread, NULL, allocate_a_little, NULL), 0);
    assert_int_equal(pthread_join(thread, &allocated), 0);
    assert_in_range(status_bytes("VmSize:") - before, 0, 63 * MIB);
    free(allocated);
}

static void a_limit_on_data_is_a_limit(void)
{
    overfill_under(RLIMIT_DATA, "VmData:", long_tests() ? GIB : 160 * MIB);
}

static void run_in_child(void **state)
{
    char *scratch = temp_folder_create();
    pid_t child = fork();
    if (!child) {
        setenv("TMPDIR", scratch, 1);
        setenv("CMOCKA_TEST_ABORT", "1", 1);
        (*(void (**)(void)) * state)();
        _exit(0);
    }
    int result;
    assert_int_equal(waitpid(child, &result, 0), child);
    temp_folder_remove(scratch);
    assert_int_equal(result, 0);
}

#define IN_CHILD(test)                                                                             \
    {                                                                                              \
#test, run_in_child, .initial_state = &(void (*)(void))                                    \
        {                                                                                          \
            test                                                                                   \
        }                                                                                          \
    }

int main(int argc, char **argv)
{
    if (SANITIZED) return SKIPPED;
    if (argc > 1) cmocka_set_test_filter(argv[1]);
    const struct CMUnitTest tests[] = {
        IN_CHILD(a_peak_in_each_step_is_allowed_for),
        IN_CHILD(an_earlier_high_hides_no_peak_and_is_left_as_it_was),
        IN_CHILD(a_peak_that_grows_moves_rows_out_of_a_store_that_does_not),
        IN_CHILD(a_peak_is_remembered_for_long_and_then_forgotten),
        IN_CHILD(a_peak_that_the_allocator_keeps_is_not_counted_twice),
        IN_CHILD(half_of_each_batch_may_be_new),
        IN_CHILD(a_load_that_fits_starts_no_round),
        IN_CHILD(a_load_that_goes_on_is_paced_and_drops_nothing),
        IN_CHILD(a_load_that_fills_memory_leaves_room_for_the_first_step),
        IN_CHILD(a_resumed_job_has_room_for_the_peak_that_it_had),
        IN_CHILD(a_mapped_data_set_does_not_count),
        IN_CHILD(thousands_of_small_tables_give_their_memory_back),
        IN_CHILD(rows_do_not_spill_into_a_temporary_folder_that_is_memory),
        IN_CHILD(a_limit_on_address_space_is_a_limit),
        IN_CHILD(under_a_small_limit_a_thread_maps_no_arena),
        IN_CHILD(a_limit_on_data_is_a_limit),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
