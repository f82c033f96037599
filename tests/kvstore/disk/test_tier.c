/* The disk tier against a plain array. Its budget is so small that the locator is flushed, the
 * index merged and files collected all the time, beside the test's own calls. */
#include "kvstore/base/files.h"
#include "kvstore/base/sort.h"
#include "kvstore/disk/view.h"
#include "kvstore/reader/reader.h"
#include "tests/support/process.h"
#include "tests/support/testing.h"

#include <pthread.h>

enum { TABLES = 3, IDS = 6000, BATCH = 300, BUDGET = 256 * 1024 };

static const row_shape shapes[TABLES] = {
    {1, DTYPE_FP32, 0}, {7, DTYPE_FP16, 14}, {40, DTYPE_FP32, 0}};
static const disk_tables tables = {TABLES, shapes, (const char *[]){"a", "b", "c"}};
static const disk_settings disk = {.budget = BUDGET};

typedef enum place { ON_DISK, DIRTY, CLEAN } place;

typedef struct model_row {
    uint32_t version; /* 0: there is no row */
    place where;
    bool seen;
    bool owed; /* to the open view */
} model_row;

typedef struct model {
    const char *folder;
    disk_tier *tier;
    disk_reader *reader; /* which serves in the tier's place, if it is set */
    model_row rows[TABLES][IDS];
    uint64_t seed;
    uint32_t versions, checkpoints;
    checkpoint_view *view;
    struct model *at_view; /* while one is open */
    stored_shard stored;   /* of a model that a checkpoint holds */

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

typedef struct versioned_change {
    row_change change;
    uint32_t version;
} versioned_change;

static void fill_record(void *context, size_t index, row_record *record)
{
    const versioned_change *written = (const versioned_change *)context + index;
    memset(record, (int)written->version, written->change.size);
    record->flags = written->version % 5 ? RECORD_HAS_VECTOR : 0;
    record->usage.last.step = written->version;
}

/* A `captured` row goes to the checkpoint as it is. Any other gets a new version, and is spilled.
 */
static void put(model *all, uint32_t table, uint64_t hash, bool captured)
{
    model_row *row = row_of(all, table, hash);
    if (!captured) row->version = ++all->versions;
    row->where = captured ? CLEAN : ON_DISK;
    row->owed = false;
    versioned_change written = {
        {hash, (uint32_t)size_of(table, row->version), captured ? CHANGE_CAPTURE : CHANGE_SPILL},
        row->version};
    assert_ok(tier_write(all->tier, table, &written.change, 1, fill_record, &written));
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

static void fetch_batch(model *all)
{
    assert_ok(
        all->reader
            ? reader_fetch(all->reader, all->table, all->hashes, all->count, check_fetched, all)
            : tier_fetch(all->tier, all->table, all->hashes, all->count, check_fetched, all));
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
        /* Every other checkpoint has something to purge. */
        change_kind removal = all->checkpoints % 4 < 2 ? CHANGE_ERASE : CHANGE_DELETE;
        row_change change = {all->hashes[i], .kind = deleting ? removal : CHANGE_LEAVE};
        assert_ok(tier_write(all->tier, all->table, &change, 1, NULL, NULL));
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
static void check_all(model *all)
{
    buffer items = {0};
    for (all->table = 0; all->table < TABLES; all->table++) {
        for (hash_range range = {0, 0}; range.last != UINT64_MAX; range.first = range.last + 1) {
            size_t count = 0;
            range.last = UINT64_MAX;
            assert_ok(all->reader
                          ? reader_list(all->reader, all->table, &range, 700, &items, &count)
                          : tier_list(all->tier, all->table, &range, 700, &items, &count));
            for (const sort_item *item = items.data; count--; item++)
                row_of(all, all->table, item->key)->seen |=
                    item->key >= range.first && item->key <= range.last;
        }
        uint64_t on_disk = 0;
        for (all->count = 0; all->count < IDS; all->count++) {
            model_row *row = &all->rows[all->table][all->count];
            assert_true(row->seen || !row->version);
            row->seen = false;
            on_disk += row->version && (all->reader || row->where == ON_DISK);
            all->hashes[all->count] = hash_of_id(all->count);
        }
        fetch_batch(all);
        disk_rows counted =
            all->reader ? reader_count(all->reader, all->table) : tier_count(all->tier, all->table);
        assert_int_equal(counted.only_on_disk, on_disk);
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

static void resume(model *all)
{
    assert_ok(tier_create(all->folder, &tables, &disk, &all->stored, &all->tier));
    assert_ok(tier_load(
        all->tier, &(row_stream){ALL_HASHES, true, .visit = load_every_other, .context = all}));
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
    if (kind == 0 && !all->at_view) assert_ok(tier_compact(all->tier));
    if (kind < 70) spill_batch(all, kind < 10);
    if (kind >= 70 && kind < 100) change_clean_rows(all);
    if (kind >= 100 && kind < 140) {
        assert_ok(tier_prefetch(all->tier, all->table, all->hashes, all->count));
        /* What was read ahead may be outdated by the time that it is asked for. */
        if (kind < 110) spill_batch(all, kind < 103);
        if (kind < 106)
            assert_ok(tier_expire(all->tier, (expiry_rule[TABLES]){0})); /* which seals */
    }
    if (kind >= 100) fetch_batch(all);
    if (kind >= 160) bring_into_memory(all);
}

static void open_view(model *all, bool will_wait)
{
    assert_ok(view_open(all->tier, will_wait, &all->view));
    all->at_view = zeroed(1, sizeof *all);
    for (uint32_t table = 0; table < TABLES; table++) {
        for (uint64_t id = 0; id < IDS; id++) {
            model_row *row = &all->rows[table][id];
            all->at_view->rows[table][id] = (model_row){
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

static void *link_view(void *context)
{
    const model *all = context;
    const char *folder = all->at_view->folder;
    view_contents contents;
    assert_ok(view_finish(all->view, &contents));
    assert_ok(folder_create(folder));
    stored_file *files = zeroed(contents.file_count + LISTING_FILES, sizeof *files);
    for (size_t i = 0; i < contents.file_count; i++) {
        file_path path;
        assert_ok(data_file_describe(contents.files[i], &files[i]));
        assert_ok(path_format(&path, "%s/%s", folder, files[i].name));
        assert_true(data_file_link(contents.files[i], path.chars));
    }
    assert_ok(files_write_database(contents.files, contents.file_count, folder,
                                   files + contents.file_count));
    all->at_view->stored = (stored_shard){
        folder, ALL_HASHES, 3, files, .file_count = (uint32_t)contents.file_count + LISTING_FILES};
    view_close(all->view, true);
    return NULL;
}

static void check_checkpoint(model *saved)
{
    assert_ok(reader_create(&(reader_options){&tables, disk, .shard_count = 1}, &saved->reader));
    assert_ok(reader_add_shard(saved->reader, &saved->stored));
    check_all(saved);
    reader_close(saved->reader);
    saved->reader = NULL;
    resume(saved);
    check_all(saved);
    for (uint32_t i = 0; i < saved->stored.file_count; i++) free(saved->stored.files[i].name);
    free((stored_file *)saved->stored.files);
}

/* That many calls change the rows while the view is open. */
static void checkpoint(model *all, uint64_t calls)
{
    if (all->checkpoints++ % 3 == 1) {
        open_view(all, false);
        put_owed_rows(all, calls / 10);
        view_close(all->view, false);
        free(all->at_view);
    }
    open_view(all, !calls);
    model *saved = all->at_view;
    file_path folder;
    assert_ok(path_format(&folder, "%s/checkpoint-%u", all->folder, all->checkpoints));
    saved->folder = folder.chars;
    put_owed_rows(all, calls / 2);
    pthread_t linker;
    assert_int_equal(pthread_create(&linker, NULL, link_view, all), 0);
    for (uint64_t call = 0; call < calls / 2; call++) do_something(all);
    pthread_join(linker, NULL);
    all->at_view = NULL;
    if (!calls) check_all(all);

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
        assert_ok(tier_create(path.chars, &tables, &disk, NULL, &all->tier));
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
        assert_int_equal(tier_measure(all->tier).reads_slowly, fast && strcmp(fast, "0") == 0);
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
