/* The disk tier against a plain array. Its budget is so small that the locator is flushed, the
 * index merged and runs collected all the time, beside the test's own calls. */
#include "kvstore/base/files.h"
#include "kvstore/base/sort.h"
#include "kvstore/disk/tier.h"
#include "tests/support/process.h"
#include "tests/support/testing.h"

#include <pthread.h>

enum { TABLES = 3, IDS = 6000, BATCH = 300, BUDGET = 256 * 1024 };

static const row_shape shapes[TABLES] = {
    {1, DTYPE_FP32, 0}, {7, DTYPE_FP16, 14}, {40, DTYPE_FP32, 0}};
static const tier_options options = {shapes, TABLES, {.budget = BUDGET}};

typedef enum place { ON_DISK, DIRTY, CLEAN } place;

typedef struct model_row {
    uint32_t version; /* 0: there is no row */
    place where;
    bool seen;
    bool owed; /* to the open cut */
} model_row;

typedef struct model {
    const char *folder;
    cold_tier *tier;
    model_row rows[TABLES][IDS];
    uint64_t seed;
    uint32_t versions, checkpoints;
    struct model *at_cut; /* while one is open */

    /* The batch under way. */
    uint32_t table;
    uint64_t hashes[IDS], addresses[IDS];
    size_t count;
} model;

static model_row *row_of(model *all, uint32_t table, uint64_t hash)
{
    assert_in_range(id_of_hash(hash), 0, IDS - 1);
    return &all->rows[table][id_of_hash(hash)];
}

/* One version in five has no vector. */
static size_t size_of(uint32_t table, uint32_t version)
{
    return record_size(&shapes[table], version % 5);
}

/* A `resident` row goes to the checkpoint as it is. Any other gets a new version, and is spilled.
 */
static void put(model *all, uint32_t table, uint64_t hash, bool resident)
{
    model_row *row = row_of(all, table, hash);
    if (!resident) row->version = ++all->versions;
    row->where = resident ? CLEAN : ON_DISK;
    row->owed = false;
    size_t size = size_of(table, row->version);
    assert_ok(tier_write_begin(all->tier, 1, size));
    row_record *record = resident ? tier_put_at_cut(all->tier, table, hash, size)
                                  : tier_put(all->tier, table, hash, size, false);
    memset(record, (int)row->version, size);
    record->flags = (row->version % 5 ? RECORD_HAS_VECTOR : 0) | (resident ? RECORD_RESIDENT : 0);
    record->usage.last.step = row->version;
    tier_write_end(all->tier);
}

static void check_record(model *all, uint32_t table, uint64_t hash, const row_record *record)
{
    model_row *row = row_of(all, table, hash);
    assert_false(row->seen);
    row->seen = true;
    assert_int_equal(record->usage.last.step, row->version);
    assert_int_equal(record_weights(record) != NULL, row->version % 5 != 0);
    assert_int_equal(((const uint8_t *)record)[size_of(table, row->version) - 1],
                     row->version % 256);
}

static status check_fetched(void *context, uint64_t tag, const row_record *record, uint64_t address)
{
    model *all = context;
    check_record(all, all->table, all->hashes[tag], record);
    all->addresses[tag] = address;
    return STATUS_OK;
}

static void fetch_batch(model *all, cold_tier *tier)
{
    assert_ok(tier_fetch(tier, all->table, all->hashes, all->count, check_fetched, all));
    for (size_t i = 0; i < all->count; i++) {
        model_row *row = row_of(all, all->table, all->hashes[i]);
        assert_int_equal(row->seen, row->version != 0);
        row->seen = false;
    }
}

/* Distinct ids. With `on_disk`, only those that are not in memory. */
static void draw_batch(model *all, bool on_disk)
{
    all->table = (uint32_t)random_below(&all->seed, TABLES);
    uint64_t id = random_below(&all->seed, IDS), step = 1 + random_below(&all->seed, 12);
    all->count = 0;
    for (size_t left = random_below(&all->seed, BATCH); left--; id = (id + step) % IDS)
        if (!on_disk || all->rows[all->table][id].where == ON_DISK)
            all->hashes[all->count++] = hash_of_id(id);
}

static void spill_batch(model *all, bool deleting)
{
    for (size_t i = 0; i < all->count; i++) {
        model_row *row = row_of(all, all->table, all->hashes[i]);
        if (row->owed) put(all, all->table, all->hashes[i], true);
        if (!deleting && row->where != CLEAN) {
            put(all, all->table, all->hashes[i], false);
            continue;
        }
        assert_ok(tier_write_begin(all->tier, 1, 0));
        (deleting ? tier_delete : tier_leave)(all->tier, all->table, all->hashes[i]);
        tier_write_end(all->tier);
        *row = (model_row){.version = deleting ? 0 : row->version};
    }
}

static void bring_into_memory(model *all)
{
    size_t count = 0;
    for (size_t i = 0; i < all->count; i++) {
        model_row *row = row_of(all, all->table, all->hashes[i]);
        if (!row->version) continue;
        row->where = DIRTY;
        row->version = ++all->versions;
        all->hashes[count] = all->hashes[i];
        all->addresses[count++] = all->addresses[i];
    }
    for (size_t i = 0; i < count; i += PIECE_ROWS)
        tier_release(all->tier, all->table, all->hashes + i, all->addresses + i,
                     MIN(count - i, PIECE_ROWS));
}

/* Every row is listed, and nothing else can be fetched. No row may be dirty. */
static void check_all(model *all, cold_tier *tier)
{
    buffer items = {0};
    for (all->table = 0; all->table < TABLES; all->table++) {
        for (hash_range range = {0, 0}; range.last != UINT64_MAX; range.first = range.last + 1) {
            size_t count = 0;
            range.last = UINT64_MAX;
            assert_ok(tier_list(tier, all->table, &range, 700, &items, &count));
            for (const sort_item *item = items.data; count--; item++)
                row_of(all, all->table, item->key)->seen |=
                    item->key >= range.first && item->key <= range.last;
        }
        uint64_t on_disk = 0;
        for (all->count = 0; all->count < IDS; all->count++) {
            model_row *row = &all->rows[all->table][all->count];
            assert_true(row->seen || !row->version);
            row->seen = false;
            on_disk += row->version && (tier != all->tier || row->where == ON_DISK);
            all->hashes[all->count] = hash_of_id(all->count);
        }
        fetch_batch(all, tier);
        assert_int_equal(tier_count(tier, all->table).only_on_disk, on_disk);
    }
    buffer_free(&items);
}

static status load_every_other(void *context, const streamed_row *row, bool *resident)
{
    model *all = context;
    check_record(all, row->table, row->hash, row->record);
    assert_true(*resident && row_of(all, row->table, row->hash)->where == CLEAN);
    *resident = row->hash % 2;
    return STATUS_OK;
}

static void resume(model *all, const char *folder)
{
    assert_ok(tier_create(folder, &options, &all->tier));
    assert_ok(tier_adopt(all->tier));
    assert_ok(tier_stream(all->tier, ALL_HASHES, STREAM_RESIDENT, load_every_other, all));
    tier_end_loading(all->tier);
    for (uint32_t table = 0; table < TABLES; table++) {
        for (uint64_t id = 0; id < IDS; id++) {
            model_row *row = &all->rows[table][id];
            assert_int_equal(row->seen, row->where == CLEAN);
            *row = (model_row){.version = row->version,
                               .where = hash_of_id(id) % 2 ? row->where : ON_DISK};
        }
    }
}

/* Their copies on disk stay live. They are read ahead too, as a row without a vector may be. */
static void change_clean_rows(model *all)
{
    for (size_t i = 0; i < all->count; i++) {
        model_row *row = row_of(all, all->table, all->hashes[i]);
        if (row->where == CLEAN) *row = (model_row){.version = ++all->versions, .where = DIRTY};
    }
    assert_ok(tier_prefetch(all->tier, all->table, all->hashes, all->count));
}

static void do_something(model *all)
{
    uint64_t kind = random_below(&all->seed, 200);
    draw_batch(all, kind >= 100);
    if (kind == 0 && !all->at_cut) assert_ok(tier_compact(all->tier));
    if (kind < 70) spill_batch(all, kind < 10);
    if (kind >= 70 && kind < 100) change_clean_rows(all);
    if (kind >= 100 && kind < 140) {
        assert_ok(tier_prefetch(all->tier, all->table, all->hashes, all->count));
        /* What was read ahead may be outdated by the time that it is asked for. */
        if (kind < 110) spill_batch(all, kind < 103);
        if (kind < 106) assert_ok(tier_write_begin(all->tier, BUDGET / 64, 0));
        if (kind < 106) tier_write_end(all->tier);
    }
    if (kind >= 100) fetch_batch(all, all->tier);
    if (kind >= 160) bring_into_memory(all);
}

static void open_cut(model *all)
{
    assert_ok(tier_open_cut(all->tier));
    all->at_cut = zeroed(1, sizeof *all);
    for (uint32_t table = 0; table < TABLES; table++) {
        for (uint64_t id = 0; id < IDS; id++) {
            model_row *row = &all->rows[table][id];
            all->at_cut->rows[table][id] = (model_row){
                .version = row->version, .where = row->where == DIRTY ? CLEAN : row->where};
            row->owed = row->where == DIRTY;
        }
    }
}

/* Makes that many other calls between its puts. */
static void put_owed_rows(model *all, uint64_t calls)
{
    for (uint32_t table = 0; table < TABLES; table++) {
        for (uint64_t id = 0; id < IDS; id++) {
            if (all->rows[table][id].owed) put(all, table, hash_of_id(id), true);
            if (random_below(&all->seed, (uint64_t)TABLES * IDS) < calls) do_something(all);
        }
    }
}

static void *link_cut(void *context)
{
    const model *all = context;
    assert_ok(tier_link_cut(all->tier, all->at_cut->folder));
    return NULL;
}

static void check_checkpoint(model *saved)
{
    cold_tier *reader;
    assert_ok(tier_create_readonly(&options, 1, &reader));
    assert_ok(tier_attach(
        reader, &(stored_shard){.folder = saved->folder, .held = ALL_HASHES, .file_count = 100}));
    tier_end_loading(reader);
    check_all(saved, reader);
    tier_destroy(reader);
    resume(saved, saved->folder);
    check_all(saved, saved->tier);
}

/* That many calls change the rows while the cut is open. */
static void checkpoint(model *all, uint64_t calls)
{
    if (all->checkpoints++ % 3 == 1) {
        open_cut(all);
        put_owed_rows(all, calls / 10);
        tier_give_up_cut(all->tier);
        free(all->at_cut);
    }
    open_cut(all);
    model *saved = all->at_cut;
    file_path folder;
    assert_ok(path_format(&folder, "%s/checkpoint-%u", all->folder, all->checkpoints));
    saved->folder = folder.chars;
    put_owed_rows(all, calls / 2);
    pthread_t linker;
    assert_int_equal(pthread_create(&linker, NULL, link_cut, all), 0);
    for (uint64_t call = 0; call < calls / 2; call++) do_something(all);
    pthread_join(linker, NULL);
    all->at_cut = NULL;
    if (!calls) check_all(all, all->tier);

    check_checkpoint(saved);
    bool goes_back = all->checkpoints % 4 == 3;
    tier_destroy(goes_back ? all->tier : saved->tier);
    if (goes_back) {
        all->tier = saved->tier;
        memcpy(all->rows, saved->rows, sizeof all->rows);
    }
    free(saved);
}

static void random_calls_agree_with_a_plain_array(void **state)
{
    (void)state;
    const char *fast = getenv("EBBKV_FAST_READS");
    for (uint64_t seed = 1; seed <= (long_tests() ? 20 : 1); seed++) {
        char *folder = temp_folder_create();
        model *all = zeroed(1, sizeof *all);
        all->folder = folder;
        all->seed = seed;
        file_path path;
        assert_ok(path_format(&path, "%s/rows", folder));
        assert_ok(tier_create(path.chars, &options, &all->tier));
        for (int round = 0; round < (SANITIZED ? 2 : 4); round++) {
            for (int call = 0; call < 400; call++) do_something(all);
            disk_usage usage = tier_measure(all->tier);
            assert_true(usage.written_bytes > usage.spilled_bytes);
            assert_ok(tier_take_failure(all->tier));
            checkpoint(all, 0);
            for (int call = 0; call < 100; call++) do_something(all);
            checkpoint(all, round % 2 ? 300 : 30);
        }
        /* RocksDB lays its files out as the fast path expects. */
        assert_int_equal(tier_measure(all->tier).slow_files != 0, fast && strcmp(fast, "0") == 0);
        tier_destroy(all->tier);
        free(all);
        temp_folder_remove(folder);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(random_calls_agree_with_a_plain_array)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
