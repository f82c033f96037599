#include "tests/tbe/checkpoint/job.h"

#include <inttypes.h>
#include <stdio.h>
#include <sys/stat.h>

static const char *table_name(ebb_store *store, size_t index)
{
    ebb_table_info info = {.size = sizeof info};
    assert_ok(ebb_table_at(store, index, &info));
    return info.name;
}

simple_call job_call(ebb_store *store, const char *table)
{
    ebb_store_stats stats = stats_of(store);
    uint64_t seed = hash_of_string(stats.step * 100 + (uint64_t)stats.rank, table);
    uint64_t ids[JOB_BATCH];
    float *scores = zeroed(JOB_BATCH, sizeof *scores);
    for (size_t i = 0; i < JOB_BATCH; i++) {
        ids[i] = random_below(&seed, random_below(&seed, JOB_IDS) + 1);
        scores[i] = random_float(&seed);
    }
    simple_call call = call_of(store, table, ids, JOB_BATCH);
    call.input.scores = scores;
    return call;
}

void job_call_free(simple_call *call)
{
    free((void *)call->input.scores);
    call_free(call);
}

double job_clock(ebb_store *store)
{
    return 1e9 + 7.0 * (double)stats_of(store).step;
}

void job_train(ebb_store *store, uint64_t steps)
{
    static const char *const tables[] = {"user", "item", "tag"};
    for (uint64_t step = 0; step < steps; step++) {
        for (size_t t = 0; t < COUNT_OF(tables); t++) {
            simple_call call = job_call(store, tables[t]);
            assert_ok(call_train(&call, store));
            job_call_free(&call);
        }
        step_at(store, job_clock(store));
    }
}

table_contents job_contents(ebb_store *store)
{
    table_contents all = {0};
    for (size_t t = 0; t < ebb_table_count(store); t++) {
        const char *name = table_name(store, t);
        table_contents one = contents_of(store, name);
        all.rows += one.rows;
        all.digest += one.digest * (hash_of_string(0, name) | 1);
    }
    return all;
}

table_contents job_total(ebb_store *store)
{
    table_contents own = job_contents(store);
    int64_t sums[] = {(int64_t)own.rows, (int64_t)own.digest};
    assert_ok(ebb_all_reduce(store, sums, COUNT_OF(sums)));
    return (table_contents){(uint64_t)sums[0], (uint64_t)sums[1]};
}

table_contents job_reference(uint64_t steps)
{
    ebb_store *store = open_store(JOB_TABLES);
    job_train(store, steps);
    table_contents contents = job_contents(store);
    assert_int_equal(job_rows_in_memory(store), contents.rows);
    close_store(store);
    return contents;
}

uint64_t job_rows_in_memory(ebb_store *store)
{
    uint64_t rows = 0;
    for (size_t t = 0; t < ebb_table_count(store); t++)
        rows += stats_of_table(store, table_name(store, t)).rows_in_memory;
    return rows;
}

uint64_t checkpoint(ebb_store *store)
{
    uint64_t step = UINT64_MAX;
    assert_ok(ebb_checkpoint(store, NULL, &step));
    return step;
}

file_path listed_steps(ebb_store *store)
{
    uint64_t steps[16];
    size_t count = 0;
    assert_ok(ebb_checkpoints(store, steps, COUNT_OF(steps), &count));
    assert_true(count <= COUNT_OF(steps));
    file_path list = {""};
    for (size_t i = 0; i < count; i++)
        list = path_of("%s%s%" PRIu64, list.chars, i ? " " : "", steps[i]);
    return list;
}

file_path path_of(const char *format, ...)
{
    file_path path;
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(path.chars, sizeof path.chars, format, arguments);
    va_end(arguments);
    assert_in_range(length, 0, sizeof path.chars - 1);
    return path;
}

void fill_rows(ebb_store *store, const char *table, uint32_t dim, uint64_t first, size_t count,
               float value)
{
    enum { CHUNK = 1000 };
    int rank = stats_of(store).rank;
    ebb_rows rows = {.size = sizeof rows, .values = zeroed((size_t)CHUNK * dim, sizeof(float))};
    for (size_t i = 0; i < (size_t)CHUNK * dim; i++) rows.values[i] = value;
    for (size_t done = 0; done < count; done += CHUNK) {
        uint64_t *ids = id_range(first + done, CHUNK);
        int32_t owners[CHUNK];
        assert_ok(ebb_owner(store, ids, CHUNK, owners));
        size_t own = 0;
        for (size_t i = 0; i < MIN(count - done, CHUNK); i++)
            if (owners[i] == rank) ids[own++] = ids[i];
        assert_ok(ebb_write(store, table, ids, own, &rows));
        free(ids);
    }
    free(rows.values);
}

static status count_entry(void *count, const char *name)
{
    (void)name;
    ++*(size_t *)count;
    return STATUS_OK;
}

size_t count_entries(const char *folder)
{
    size_t count = 0;
    assert_ok(folder_visit(folder, count_entry, &count));
    return count;
}

static status copy_entry(void *context, const char *name)
{
    const char **folders = context;
    copy_tree(path_of("%s/%s", folders[0], name).chars, path_of("%s/%s", folders[1], name).chars);
    return STATUS_OK;
}

void copy_tree(const char *from, const char *to)
{
    struct stat info;
    assert_int_equal(stat(from, &info), 0);
    assert_ok(S_ISDIR(info.st_mode) ? folder_create(to) : file_copy(from, to));
    if (S_ISDIR(info.st_mode))
        assert_ok(folder_visit(from, copy_entry, (const char *[]){from, to}));
}

static status compare_entry(void *folders, const char *name)
{
    file_path original = path_of("%s/%s", ((const char **)folders)[0], name);
    file_path copy = path_of("%s/%s", ((const char **)folders)[1], name);
    struct stat info;
    assert_int_equal(stat(original.chars, &info), 0);
    if (S_ISDIR(info.st_mode)) {
        assert_int_equal(count_entries(copy.chars), count_entries(original.chars));
        assert_same_files(original.chars, copy.chars);
        return STATUS_OK;
    }
    file_digest expected, found;
    assert_ok(file_measure(original.chars, &expected));
    assert_ok(file_measure(copy.chars, &found));
    assert_true(found.size == expected.size && found.crc == expected.crc);
    return STATUS_OK;
}

void assert_same_files(const char *original, const char *copy)
{
    assert_ok(folder_visit(original, compare_entry, (const char *[]){original, copy}));
}

int folder_setup(void **state)
{
    *state = temp_folder_create();
    return 0;
}

int folder_teardown(void **state)
{
    temp_folder_remove(*state);
    return 0;
}
