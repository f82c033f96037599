/* A store and a plain array get the same random calls, on 1 to 3 ranks. The limits are so small
 * that spills, merges and collection never stop.
 *
 *     test_model SEED    repeats one run */
#include "tests/tbe/checkpoint/io_hooks.h"
#include "tests/tbe/checkpoint/job.h"
#include "tests/tbe/checkpoint/ranks.h"

#include <inttypes.h>
#include <math.h>

enum { TABLES = 2, IDS = 2500, MOST_DIM = 24, BATCH = 240, OPEN_BATCHES = 2, KEPT = 3 };
enum { LIVES = 3, CALLS = 130, ADMIT_AFTER = 3 };

static const char *const NAMES[TABLES] = {"plain", "gated"};
static const uint32_t DIMS[TABLES] = {MOST_DIM, 3};

/* Every weight of a row is the same small whole number, so sums are exact in any order. */
#define CONFIG                                                                                     \
    "threads: 1\nkeep_checkpoints: 3\noptimizer: {type: sgd, lr: 1}\n"                             \
    "tables: [{name: plain, dim: 24, init: {type: zeros}},\n"                                      \
    "         {name: gated, dim: 3, init: {type: zeros}, eviction: {admit_after: 3}}]\n"
#define POLICY                                                                                     \
    "eviction: {check_interval: 3, check_lag: 1, spread: 2, expire: {ttl: %u steps},\n"            \
    "  triggers: {ID_COUNT: {above: %u, target: 20}, MEM_UTIL: {above: 1MiB}}}"

typedef struct model_row {
    bool exists, admitted;
    float weight, count;
    uint64_t last_step;
    uint64_t births; /* so that an open batch can tell a new row from the one that it pinned */
} model_row;

typedef struct model {
    model_row rows[TABLES][IDS];
    uint64_t step;
} model;

/* The ranks share it. Each touches only the rows that it owns, except between two barriers. */
typedef struct world {
    const char *path;
    uint64_t seed;
    model now, saved[KEPT]; /* the newest checkpoint last */
    size_t saved_count;
    ebb_store *reader; /* rank 0's */
    uint64_t expired, spilled_bytes, written_bytes;
} world;

typedef struct open_batch {
    bool is_open;
    uint32_t table;
    simple_call call;
    uint64_t births[BATCH]; /* 0 for a row that had no vector */
} open_batch;

typedef struct player {
    world *all;
    ebb_store *store;
    uint32_t rank, ranks;
    uint64_t seed, step;
    uint32_t ttl;
    open_batch batches[OPEN_BATCHES];
    bool is_saving;
} player;

static bool owns(const player *self, uint64_t id)
{
    return hash_owner(hash_of_id(id), self->ranks) == self->rank;
}

static void barrier(const player *self)
{
    assert_ok(ebb_all_reduce(self->store, &(int64_t){0}, 1));
}

/* Distinct ids, mostly low ones. With `only_own`, other ranks' are left out. */
static size_t draw_ids(player *self, uint64_t *ids, bool only_own)
{
    uint64_t first = random_below(&self->seed, 1 + random_below(&self->seed, IDS));
    uint64_t stride = 1 + random_below(&self->seed, 10),
             wanted = 1 + random_below(&self->seed, BATCH);
    size_t count = 0;
    for (uint64_t i = 0; i < wanted; i++)
        if (!only_own || owns(self, (first + i * stride) % IDS))
            ids[count++] = (first + i * stride) % IDS;
    return count;
}

/* ---- Comparing ---- */

static void assert_table_is(ebb_store *store, uint32_t table, const model_row *rows,
                            const player *only)
{
    uint64_t *ids = id_range(0, IDS), expected_rows = 0;
    ebb_rows got = {sizeof got,
                    zeroed(IDS * MOST_DIM, sizeof(float)),
                    .counts = zeroed(IDS, sizeof(float)),
                    .last_steps = zeroed(IDS, sizeof(uint64_t)),
                    .admitted = zeroed(IDS, 1),
                    .found = zeroed(IDS, 1)};
    assert_ok(ebb_read(store, NAMES[table], ids, IDS, &got));
    for (uint64_t id = 0; id < IDS; id++) {
        if (only && !owns(only, id)) continue;
        model_row row = rows[id].exists ? rows[id] : (model_row){0};
        const float *values = got.values + id * DIMS[table];
        expected_rows += row.exists;
        if (got.found[id] != row.exists || got.admitted[id] != row.admitted ||
            values[0] != row.weight || values[DIMS[table] - 1] != row.weight ||
            fabsf(got.counts[id]) != row.count || got.last_steps[id] != row.last_step)
            fail_msg("id %" PRIu64 " of %s: found %d with weight %g, expected %d with %g", id,
                     NAMES[table], got.found[id], values[0], row.exists, row.weight);
    }
    assert_int_equal(contents_of(store, NAMES[table]).rows, expected_rows);
    void *arrays[] = {ids, got.values, got.counts, got.last_steps, got.admitted, got.found};
    for (size_t i = 0; i < COUNT_OF(arrays); i++) free(arrays[i]);
}

static void assert_store_is(ebb_store *store, const model *expected, const player *only)
{
    for (uint32_t t = 0; t < TABLES; t++) assert_table_is(store, t, expected->rows[t], only);
}

/* When a round reaches a row is the store's business. So a row past its ttl may go in any call that
 * works on a round, and the model follows. No other row may go, and none may come back. */
static void follow_expiry(player *self, bool must_expire)
{
    for (uint32_t t = 0; t < TABLES; t++) {
        uint64_t ids[IDS];
        uint8_t found[IDS];
        size_t count = 0;
        model_row *rows = self->all->now.rows[t];
        for (uint64_t id = 0; id < IDS; id++)
            if (owns(self, id) && rows[id].exists && rows[id].last_step + self->ttl <= self->step)
                ids[count++] = id;
        assert_ok(ebb_read(self->store, NAMES[t], ids, count,
                           &(ebb_rows){sizeof(ebb_rows), .found = found}));
        for (size_t i = 0; i < count; i++) {
            assert_false(must_expire && found[i] &&
                         rows[ids[i]].last_step + self->ttl < self->step);
            rows[ids[i]].exists = found[i];
            __atomic_fetch_add(&self->all->expired, !found[i], __ATOMIC_RELAXED);
        }
    }
}

/* ---- Calls on rows ---- */

static model_row *use_row(player *self, uint32_t table, uint64_t id)
{
    model_row *row = &self->all->now.rows[table][id];
    if (!row->exists) *row = (model_row){.exists = true, .births = row->births + 1};
    row->last_step = self->step + 1;
    return row;
}

static void begin_batch(player *self, open_batch *batch, uint32_t table)
{
    uint64_t ids[BATCH];
    size_t count = draw_ids(self, ids, false);
    *batch = (open_batch){true, table, .call = call_of(self->store, NAMES[table], ids, count)};
    if (count % 2) assert_ok(ebb_prefetch(self->store, &batch->call.input));
    assert_ok(call_forward(&batch->call, self->store));
    for (size_t i = 0; i < count; i++) {
        if (!owns(self, ids[i])) continue;
        model_row *row = use_row(self, table, ids[i]);
        row->count += (float)self->ranks;
        row->admitted |= !table || row->count >= ADMIT_AFTER;
        batch->births[i] = row->admitted ? row->births : 0;
        assert_true(batch->call.output.pooled[i * DIMS[table]] == row->weight);
    }
}

static void end_batch(player *self, open_batch *batch)
{
    simple_call *call = &batch->call;
    if (!batch->is_open) return;
    for (size_t i = 0; i < call->gradient.pooled_len; i++) ((float *)call->gradient.pooled)[i] = -1;
    assert_ok(ebb_backward(self->store, &call->gradient, 1, 1));
    for (size_t i = 0; i < call->input.num_ids; i++) {
        model_row *row = &self->all->now.rows[batch->table][call->input.ids[i]];
        if (owns(self, call->input.ids[i]) && row->exists && row->births == batch->births[i])
            row->weight++; /* the ranks' gradients are averaged */
    }
    call_free(call);
    batch->is_open = false;
}

static void end_batches(player *self)
{
    for (size_t i = 0; i < OPEN_BATCHES; i++) end_batch(self, &self->batches[i]);
}

static void write_rows(player *self, uint32_t table)
{
    uint64_t ids[BATCH];
    float values[BATCH * MOST_DIM], weight = (float)random_below(&self->seed, 1000);
    size_t count = draw_ids(self, ids, true);
    for (size_t i = 0; i < COUNT_OF(values); i++) values[i] = weight;
    assert_ok(ebb_write(self->store, NAMES[table], ids, count,
                        &(ebb_rows){sizeof(ebb_rows), .values = values}));
    for (size_t i = 0; i < count; i++) {
        model_row *row = use_row(self, table, ids[i]);
        row->weight = weight;
        row->admitted = true;
    }
}

static void erase_rows(player *self, uint32_t table)
{
    uint64_t ids[BATCH], found = 0, expected = 0;
    ebb_erase_options options = {sizeof options, .no_purge = random_below(&self->seed, 2)};
    size_t count = draw_ids(self, ids, true);
    assert_ok(ebb_erase_with(self->store, NAMES[table], ids, count, &options, &found));
    for (size_t i = 0; i < count; i++) {
        expected += self->all->now.rows[table][ids[i]].exists;
        self->all->now.rows[table][ids[i]].exists = false;
    }
    assert_int_equal(found, expected);
}

static void end_step(player *self)
{
    step_at(self->store, 0);
    self->step++;
    follow_expiry(self, false);
}

static void change_policy(player *self)
{
    uint32_t ttl = 4 + (uint32_t)random_below(&self->seed, 40);
    ebb_config *policy;
    assert_ok(ebb_config_create(&policy));
    assert_ok(ebb_config_parse(
        policy, path_of(POLICY, ttl, 30 + (unsigned)random_below(&self->seed, 400)).chars));
    assert_ok(ebb_set_policy(self->store, policy));
    ebb_config_destroy(policy);
    follow_expiry(self, false);
    self->ttl = ttl;
}

/* ---- Checkpoints ---- */

static void finish_saving(player *self)
{
    world *all = self->all;
    if (!self->is_saving) return;
    assert_ok(ebb_wait_checkpoint(self->store, NULL));
    self->is_saving = false;
    if (self->rank != 0) return;
    const model *saved = &all->saved[all->saved_count - 1];
    if (all->reader) assert_ok(ebb_refresh(all->reader, NULL));
    if (!all->reader)
        all->reader = open_store_with(AT(.path = all->path, .readonly = true), "threads: 1");
    assert_store_is(all->reader, saved, NULL);
    /* `read` goes to the files, and a lookup to the cache that the refresh has kept. */
    simple_call call = call_of_range(all->reader, NAMES[0], 0, IDS);
    assert_ok(ebb_lookup(all->reader, &call.input, &call.output));
    for (size_t id = 0; id < IDS; id++)
        assert_true(call.output.pooled[id * MOST_DIM] ==
                    (saved->rows[0][id].exists ? saved->rows[0][id].weight : 0));
    call_free(&call);
}

/* A checkpoint replaces another at its step, and else the oldest. */
static void note_saved(world *all, uint64_t step)
{
    size_t kept = 0;
    for (size_t i = 0; i < all->saved_count; i++)
        if (all->saved[i].step != step) all->saved[kept++] = all->saved[i];
    if (kept == KEPT) memmove(all->saved, all->saved + 1, --kept * sizeof *all->saved);
    all->saved[kept] = all->now;
    all->saved[kept].step = step;
    all->saved_count = kept + 1;
}

static void save(player *self, bool in_background)
{
    finish_saving(self);
    assert_ok(ebb_checkpoint_with(
        self->store,
        &(ebb_checkpoint_options){sizeof(ebb_checkpoint_options), .no_wait = in_background}, NULL));
    follow_expiry(self, false);
    barrier(self);
    if (self->rank == 0) note_saved(self->all, self->step);
    barrier(self);
    self->is_saving = true;
}

static void go_back(player *self)
{
    world *all = self->all;
    end_batches(self);
    finish_saving(self);
    barrier(self);
    if (!all->saved_count) return;
    const model *saved = &all->saved[random_below(&self->seed, all->saved_count)];
    if (self->rank == 0) all->now = *saved;
    assert_ok(ebb_restore(self->store, &saved->step, NULL, &self->step));
    assert_store_is(self->store, &all->now, self);
}

/* ---- The runs ---- */

static void call_something(player *self)
{
    uint64_t kind = random_below(&self->seed, 100);
    uint32_t table = random_below(&self->seed, 3) == 0;
    open_batch *batch = &self->batches[random_below(&self->seed, OPEN_BATCHES)];
    if (kind < 36) {
        end_batch(self, batch);
        begin_batch(self, batch, table);
        if (kind < 24) end_batch(self, batch);
    } else if (kind < 66) {
        end_step(self);
    } else if (kind < 76) {
        write_rows(self, table);
    } else if (kind < 82) {
        erase_rows(self, table);
    } else if (kind < 85) {
        if (kind < 84) end_batches(self);
        assert_ok(ebb_evict(self->store));
        follow_expiry(self, kind < 84);
    } else if (kind < 87) {
        change_policy(self);
    } else if (kind < 94) {
        save(self, kind < 92);
    } else if (kind < 95) {
        go_back(self);
    } else if (kind < 96) {
        assert_ok(ebb_compact(self->store));
    } else {
        assert_store_is(self->store, &self->all->now, self);
    }
}

/* One job, which resumes from the last one's checkpoint. */
static void live(const ebb_comm *comm, void *context)
{
    world *all = context;
    player self = {all, .rank = (uint32_t)comm->rank, (uint32_t)comm->world_size, all->seed,
                   .ttl = 15};
    self.store = open_store_with(AT(.path = all->path, .comm = comm), CONFIG POLICY, self.ttl, 100);
    self.step = stats_of(self.store).step;
    assert_store_is(self.store, &all->now, &self);
    for (int call = 0; call < CALLS; call++) call_something(&self);
    end_batches(&self);
    save(&self, false);
    finish_saving(&self);
    ebb_store_stats stats = stats_of(self.store);
    if (self.rank == 0) all->spilled_bytes += stats.disk_spilled_bytes;
    if (self.rank == 0) all->written_bytes += stats.disk_written_bytes;
    barrier(&self);
    close_store(self.store);
}

static const char *only_seed;

static void the_store_agrees_with_a_plain_array(void **state)
{
    uint64_t first = only_seed ? strtoull(only_seed, NULL, 10) : sampling_seed() % 1000000;
    uint64_t runs = only_seed ? 1 : long_tests() ? 200 : SANITIZED ? 1 : 4, expired = 0;
    io_watch(*state, io_let_pass);
    logs_capture();
    for (uint64_t seed = first; seed < first + runs; seed++) {
        print_message("seed %" PRIu64 "\n", seed);
        file_path path = path_of("%s/store", (char *)*state);
        world *all = zeroed(1, sizeof *all);
        all->path = path.chars;
        for (uint64_t life = 0, draws = seed; life < LIVES; life++) {
            all->seed = random_next(&draws);
            run_ranks(1 + (int)random_below(&draws, MAX_RANKS), live, all);
        }
        assert_true(all->written_bytes > all->spilled_bytes);
        expired += all->expired;
        close_store(all->reader);
        free(all);
        assert_ok(folder_remove(path.chars));
    }
    assert_true(expired > 0);
    io_watch(NULL, NULL);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {FOLDER_TEST(the_store_agrees_with_a_plain_array)};
    if (argc > 1) only_seed = argv[1];
    return cmocka_run_group_tests(tests, NULL, NULL);
}
