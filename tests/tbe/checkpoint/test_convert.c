/* Conversions and changes, each against what a reader's ebb_items gives of the same checkpoints. */
#include "kvstore/checkpoint/contents.h"
#include "tests/tbe/checkpoint/io_hooks.h"
#include "tests/tbe/checkpoint/job.h"
#include "tests/tbe/checkpoint/ranks.h"

#include <errno.h>
#include <stdatomic.h>

#define TABLES                                                                                     \
    "threads: 1\nkeep_checkpoints: 3\n"                                                            \
    "tables: [{name: a, dim: 4, eviction: {expire: {ttl: 9 steps}}}, "                             \
    "{name: b, dim: 4, dtype: fp16, optimizer: adam, eviction: {admit_after: 2}}]\n"               \
    "eviction: {check_interval: 2, triggers: {ID_COUNT: {above: 300, target: 100}, "               \
    "MEM_UTIL: {above: 4MiB}}}\n"

enum { DIM = 4, IDS = 2000, BATCH = 120, KEPT = 3, MOST_STEPS = 5000 };
static const char *const NAMES[] = {"a", "b"};

typedef struct dictionary {
    bool has[IDS];
    float rows[IDS][DIM];
} dictionary;

static ebb_store *open_reader(const char *path, const uint64_t *step)
{
    return open_store_with(AT(.path = path, .readonly = true, .step = step), "threads: 1");
}

static void read_all(ebb_store *store, const char *table, dictionary *all)
{
    uint64_t ids[IDS];
    float values[IDS][DIM];
    memset(all, 0, sizeof *all);
    for (ebb_cursor cursor = {0}; !cursor.done;) {
        size_t count;
        ebb_rows rows = {.size = sizeof rows, .values = values[0]};
        assert_ok(ebb_items(store, table, &cursor, IDS, ids, &rows, &count));
        for (size_t i = 0; i < count; i++) {
            all->has[ids[i]] = true;
            memcpy(all->rows[ids[i]], values[i], sizeof values[i]);
        }
    }
}

typedef struct tally {
    size_t given, removed, rows;
} tally;

static void apply_changes(ebb_store *reader, ebb_changes_options options, size_t capacity,
                          dictionary *all, tally *sum)
{
    uint64_t ids[IDS];
    float values[IDS][DIM];
    bool seen[IDS] = {0}, removed;
    ebb_change_list *list;
    options.size = sizeof options;
    assert_ok(ebb_changes(reader, &options, &list));
    for (size_t count = 1; count;) {
        assert_ok(ebb_changes_next(list, capacity, ids, values[0], &count, &removed));
        assert_in_range(count, 0, capacity);
        *(removed ? &sum->removed : &sum->given) += count;
        for (size_t i = 0; i < count; i++) {
            assert_false(seen[ids[i]] || (removed && !all->has[ids[i]]));
            seen[ids[i]] = true;
            all->has[ids[i]] = !removed;
            for (size_t d = 0; d < DIM; d++) all->rows[ids[i]][d] = removed ? 0 : values[i][d];
        }
    }
    ebb_changes_close(list);
}

static void check_changes(const char *path, uint64_t from, uint64_t to, uint64_t *seed, tally *sum)
{
    static dictionary applied, expected;
    ebb_store *older = open_reader(path, &from), *newer = open_reader(path, &to);
    for (size_t t = 0; t < COUNT_OF(NAMES); t++) {
        read_all(older, NAMES[t], &applied);
        read_all(newer, NAMES[t], &expected);
        apply_changes(newer, (ebb_changes_options){.table = NAMES[t], .since = from},
                      1 + random_below(seed, 200), &applied, sum);
        assert_memory_equal(&applied, &expected, sizeof applied);
        for (size_t id = 0; id < IDS; id++) sum->rows += expected.has[id];
    }
    close_store(older);
    close_store(newer);
}

static void check_refusal(const char *path, uint64_t from)
{
    ebb_store *reader = open_reader(path, NULL);
    ebb_change_list *list;
    ebb_changes_options options = {sizeof options, NAMES[0], from};
    assert_refused(ebb_changes(reader, &options, &list), EBB_NOT_FOUND, "more than once");
    close_store(reader);
}

static void act_at_random(ebb_store *store, uint64_t *seed)
{
    uint64_t ids[BATCH], action = random_below(seed, 20);
    const char *table = NAMES[random_below(seed, COUNT_OF(NAMES))];
    for (size_t i = 0; i < BATCH; i++) ids[i] = random_below(seed, IDS);
    simple_call call = call_of(store, table, ids, BATCH);
    call.input.no_touch = action < 4;
    ebb_erase_options erasing = {.size = sizeof erasing, .no_purge = action != 16};
    if (action < 12) assert_ok(call_train(&call, store));
    if (action == 12 || action == 13)
        fill_rows(store, table, DIM, ids[0] / 2, BATCH, random_float(seed));
    if (action >= 14 && action <= 16)
        assert_ok(ebb_erase_with(store, table, ids, BATCH / 4, &erasing, NULL));
    if (action == 17 || action == 18) assert_ok(ebb_evict(store));
    if (action == 19 && ids[0] % 4 == 0) assert_ok(ebb_compact(store));
    call_free(&call);
    step_at(store, 1000);
}

static ebb_converted convert(const char *source, const char *dest, ebb_convert_options options)
{
    ebb_converted done = {.size = sizeof done};
    options.size = sizeof options;
    assert_ok(ebb_convert(source, dest, &options, &done));
    return done;
}

static table_contents contents_at(const char *path, const uint64_t *step, const char *table)
{
    ebb_store *reader = open_reader(path, step);
    table_contents contents = contents_of(reader, table);
    close_store(reader);
    return contents;
}

/* Some conversions are of an older step, and some come after their base has been pruned. */
static void changes_and_repeated_conversions_follow_a_random_life(void **state)
{
    file_path path = path_of("%s/store", (char *)*state), copy = path_of("%s/copy", (char *)*state);
    uint64_t seed = 29, steps[KEPT], highest = 0;
    bool came_again[MOST_STEPS] = {0};
    tally sum = {0};
    ebb_converted total = {0};
    io_watch(*state, io_let_pass);
    ebb_store *store = open_store_with(AT(.path = path.chars), TABLES);
    for (int day = 0; day < (long_tests() ? 600 : SANITIZED ? 8 : 24); day++) {
        size_t count;
        assert_ok(ebb_checkpoints(store, steps, KEPT, &count));
        if (day % 8 == 7) assert_ok(ebb_restore(store, &steps[0], NULL, NULL));
        for (uint64_t actions = 1 + random_below(&seed, 6); actions--;) act_at_random(store, &seed);
        ebb_checkpoint_options options = {.size = sizeof options, .no_wait = day % 3 == 0};
        assert_ok(ebb_checkpoint_with(store, &options, NULL));
        if (options.no_wait) act_at_random(store, &seed);
        assert_ok(ebb_wait_checkpoint(store, NULL));

        assert_ok(ebb_checkpoints(store, steps, KEPT, &count));
        uint64_t one = steps[count - 1], other = steps[random_below(&seed, MAX(count - 1, 1))];
        uint64_t from = day % 4 ? other : one, to = day % 4 ? one : other;
        came_again[one] = one <= highest;
        highest = MAX(highest, one);
        if (came_again[from])
            check_refusal(path.chars, from);
        else
            check_changes(path.chars, from, to, &seed, &sum);
        if (day % 12 > 8) continue;
        const uint64_t *step = day % 5 ? NULL : &other;
        ebb_converted done = convert(path.chars, copy.chars, (ebb_convert_options){.step = step});
        total.written += done.written;
        total.removed += done.removed;
        for (size_t t = 0; t < COUNT_OF(NAMES); t++)
            assert_contents(contents_at(copy.chars, NULL, NAMES[t]),
                            contents_at(path.chars, step, NAMES[t]));
    }
    print_message("of %zu rows, changes gave %zu and removed %zu; convert wrote %zu\n", sum.rows,
                  sum.given, sum.removed, (size_t)total.written);
    assert_true(stats_of_table(store, "a").expired && sum.removed && total.removed);
    assert_true(sum.given < sum.rows && total.written < sum.rows / 2);
    close_store(store);
    io_watch(NULL, NULL);
}

static void every_format_converts(void **state)
{
    static const char *const KEPT_TABLES[] = {"t0", "t3"};
    static const ebb_pair SWAP[] = {{"t0", "t3"}, {"t3", "t0"}};
    io_watch(*state, io_let_pass);
    for (int version = 1; version <= FORMAT_VERSION; version++) {
        file_path sample = path_of(FIXTURES "/format-%d", version),
                  path = path_of("%s/%d", (char *)*state, version);
        copy_tree(sample.chars, path.chars);
        convert(path.chars, path.chars,
                (ebb_convert_options){
                    .tables = KEPT_TABLES, .num_tables = 2, .rename = SWAP, .num_rename = 2});
        assert_contents(contents_at(path.chars, NULL, "t3"), contents_at(sample.chars, NULL, "t0"));
        assert_contents(contents_at(path.chars, NULL, "t0"), contents_at(sample.chars, NULL, "t3"));
    }
    io_watch(NULL, NULL);
}

static atomic_long changes_left;

static int fail_when_due(const io_call *call)
{
    return call->kind > IO_READ_AT && --changes_left < 0 ? EIO : 0;
}

/* Once every change to a file fails, the conversion can no more clean up than a killed one can. */
static void a_conversion_that_stops_at_any_change_leaves_the_previous_one(void **state)
{
    file_path path = path_of("%s/store", (char *)*state), copy = path_of("%s/copy", (char *)*state),
              start = path_of("%s/start", (char *)*state);
    io_watch(*state, io_let_pass);
    ebb_store *store = open_store_with(AT(.path = path.chars), JOB_TABLES SPILLING);
    table_contents expected[4];
    for (uint64_t step = 1; step <= 3; step++) {
        job_train(store, 1);
        ebb_pair file = {"dense", FIXTURES "/job.h"};
        ebb_checkpoint_options options = {.size = sizeof options, .files = &file, .num_files = 1};
        assert_ok(ebb_checkpoint_with(store, &options, NULL));
        expected[step] = contents_of(store, "user");
        if (step < 3) convert(path.chars, start.chars, (ebb_convert_options){0});
    }
    close_store(store);
    unsigned stayed = 0;
    long stride = long_tests() ? 1 : SANITIZED ? 29 : 7;
    for (long doomed = (long)(sampling_seed() % (uint64_t)stride);; doomed += stride) {
        assert_ok(folder_remove(copy.chars));
        copy_tree(start.chars, copy.chars);
        changes_left = doomed;
        io_watch(copy.chars, fail_when_due);
        ebb_status result = ebb_convert(path.chars, copy.chars, NULL, NULL);
        io_watch(*state, io_let_pass);
        if (changes_left >= 0) break;
        store = open_reader(copy.chars, NULL);
        uint64_t step = stats_of(store).step;
        assert_in_range(step, result == EBB_OK ? 3 : 2, 3);
        assert_contents(contents_of(store, "user"), expected[step]);
        close_store(store);
        stayed += step == 2;
        convert(path.chars, copy.chars, (ebb_convert_options){0});
        assert_contents(contents_at(copy.chars, NULL, "user"), expected[3]);
    }
    assert_true(stayed);
    io_watch(NULL, NULL);
}

#define NEXT_TABLES                                                                                \
    "threads: 1\ntables: [{name: new, dim: 2, eviction: {expire: {ttl: 3 steps}}}, " TAG_TABLE     \
    ", {name: person, dim: 16}]\n"

static void save_three_tables(const ebb_comm *comm, void *path)
{
    ebb_store *store = open_store_with(AT(.comm = comm, .path = path), JOB_TABLES SPILLING);
    job_train(store, 9);
    assert_ok(ebb_close(store, true));
}

static uint64_t digest_of_all(ebb_store *store, const char *table)
{
    int64_t digest = (int64_t)(contents_of(store, table).digest & UINT32_MAX);
    assert_ok(ebb_all_reduce(store, &digest, 1));
    return (uint64_t)digest & UINT32_MAX;
}

static void restore_other_tables(const ebb_comm *comm, void *path)
{
    ebb_store *store = open_store_with(AT(.comm = comm), NEXT_TABLES SPILLING);
    ebb_restore_options options = {.size = sizeof options,
                                   .dir = path,
                                   .rename = &(ebb_pair){"user", "person"},
                                   .num_rename = 1};
    for (int strict = 0; strict < 2; strict++) {
        fill_rows(store, "new", 2, 0, 900, 0.5F);
        fill_rows(store, "person", 16, JOB_IDS, 50, 0.5F);
        assert_ok(ebb_evict(store));
        size_t own = count_found(store, "new", 0, 900);
        options.no_strict = !strict;
        assert_ok(ebb_restore_with(store, &options, NULL));
        assert_int_equal(digest_of_all(store, "person"),
                         contents_at(path, NULL, "user").digest & UINT32_MAX);
        assert_int_equal(digest_of_all(store, "tag"),
                         contents_at(path, NULL, "tag").digest & UINT32_MAX);
        /* The step has leapt by more than the table's ttl. */
        assert_ok(ebb_evict(store));
        assert_true(own > 200);
        assert_int_equal(count_found(store, "new", 0, 900), strict ? 0 : own);
    }
    close_store(store);
}

static void restore_skips_renames_and_keeps_tables_on_any_ranks(void **state)
{
    io_watch(*state, io_let_pass);
    run_ranks(2, save_three_tables, *state);
    for (int ranks = SANITIZED ? MAX_RANKS : 1; ranks <= MAX_RANKS; ranks++)
        run_ranks(ranks, restore_other_tables, *state);
    io_watch(NULL, NULL);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        FOLDER_TEST(changes_and_repeated_conversions_follow_a_random_life),
        FOLDER_TEST(every_format_converts),
        FOLDER_TEST(a_conversion_that_stops_at_any_change_leaves_the_previous_one),
        FOLDER_TEST(restore_skips_renames_and_keeps_tables_on_any_ranks),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
