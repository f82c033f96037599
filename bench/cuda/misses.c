/* Usage: ebbkv-bench-misses ROWS THREADS...
 * Times the host's work for a row that a GPU's cache lacks, and for its dirty victim. It needs no
 * GPU. The tables are those of `sequence` with ROWS rows each, and a step misses 80,000 of them.
 * The last column is one thread's plain copy of as many bytes as cross in one direction. */
#include "tbe/cuda/host/misses.h"
#include "bench/base/measure.h"
#include "kvstore/base/clock.h"
#include "kvstore/cuda/transfer.h"
#include "tbe/store/store.h"

#include <stdio.h>
#include <stdlib.h>

enum { TABLES = 10, DIM = 128, TABLE_MISSES = 8000, MISSES = TABLES * TABLE_MISSES, STEPS = 21 };
enum { RECORD_BYTES = sizeof(record_header) + DIM * sizeof(float), LARGER_THAN_CACHES = 128 << 20 };
enum { LOCATE, CHECK_OUT, CHECK_IN, TOTAL, PLAIN_COPY, FIGURES };

static struct {
    ebb_store *store;
    uint64_t rows, step;
    uint32_t table_starts[TABLES + 1], counts[MISSES], slots[MISSES], table_sectors[TABLES];
    uint64_t hashes[MISSES];
    float scores[MISSES];
    uint8_t has_slot[MISSES];
    row_reply replies[MISSES];
    record_span spans[TABLES];
    buffer records, victims, ballast;
} run;

static status fill_table(const char *name)
{
    static float values[TABLE_MISSES * DIM];
    ebb_rows rows = {.size = sizeof rows, .values = values};
    for (uint64_t first = 0; first < run.rows; first += TABLE_MISSES) {
        size_t count = MIN(run.rows - first, TABLE_MISSES);
        for (size_t i = 0; i < count; i++) run.hashes[i] = first + i;
        TRY((status)ebb_write(run.store, name, run.hashes, count, &rows));
    }
    return STATUS_OK;
}

static status open_store(void)
{
    ebb_config *config;
    char names[TABLES][2] = {0};
    TRY((status)ebb_config_create(&config));
    TRY((status)ebb_config_parse(config, "{threads: 1, optimizer: {type: sgd}}"));
    for (uint32_t t = 0; t < TABLES; t++) {
        names[t][0] = (char)('a' + t);
        TRY((status)ebb_config_add_table(config, names[t], DIM));
        run.table_starts[t + 1] = (t + 1) * TABLE_MISSES;
        run.spans[t] = (record_span){(uint64_t)t * TABLE_MISSES * RECORD_BYTES, t * TABLE_MISSES,
                                     TABLE_MISSES, t, RECORD_BYTES};
    }
    TRY((status)ebb_open(config, NULL, &run.store));
    ebb_config_destroy(config);
    for (uint32_t t = 0; t < TABLES; t++) TRY(fill_table(names[t]));
    for (size_t i = 0; i < MISSES; i++) run.counts[i] = run.has_slot[i] = 1;
    TRY(buffer_reserve(&run.records, (size_t)MISSES * RECORD_BYTES));
    TRY(buffer_reserve(&run.victims, (size_t)MISSES * RECORD_BYTES));
    TRY(buffer_reserve(&run.ballast, LARGER_THAN_CACHES));
    memset(run.ballast.data, 1, LARGER_THAN_CACHES);
    return STATUS_OK;
}

static void empty_caches(void)
{
    for (size_t at = 0; at < LARGER_THAN_CACHES; at += 64)
        (void)((volatile char *)run.ballast.data)[at];
}

/* Draws distinct rows in no order: one from each range of ids, with a prime stride over the ranges.
 */
static void draw_misses(void)
{
    uint64_t stretch = run.rows / TABLE_MISSES;
    for (uint64_t i = 0; i < MISSES; i++)
        run.hashes[i] =
            hash_of_id(i * 3001 % TABLE_MISSES * stretch + hash_combine(run.step, i) % stretch);
    run.step++;
}

/* Checks rows out, empties the CPU's caches, and checks the same rows in again as victims. */
static status time_step(miss_server *server, double nanoseconds[FIGURES])
{
    empty_caches();
    draw_misses();
    row_requests requests = {FOR_TRAINING, run.table_starts, run.hashes,
                             run.counts,   run.scores,       run.has_slot};
    double start = monotonic_seconds();
    TRY(misses_locate(server, &requests));
    double located = monotonic_seconds();
    misses_check_out(server, (reply_arrays){run.replies, run.table_sectors, run.records.data});
    misses_release(server);
    double checked_out = monotonic_seconds();

    memcpy(run.victims.data, run.records.data, (size_t)MISSES * RECORD_BYTES);
    nanoseconds[PLAIN_COPY] = (monotonic_seconds() - checked_out) * 1e9 / MISSES;
    empty_caches();
    returned_rows victims = {run.spans,        TABLES,    MISSES, run.hashes,
                             run.victims.data, run.slots, false};
    double arrived = monotonic_seconds();
    shard_check_in(server->parts->shard, server->parts->pool, &victims);
    nanoseconds[CHECK_IN] = (monotonic_seconds() - arrived) * 1e9 / MISSES;
    nanoseconds[LOCATE] = (located - start) * 1e9 / MISSES;
    nanoseconds[CHECK_OUT] = (checked_out - located) * 1e9 / MISSES;
    nanoseconds[TOTAL] = nanoseconds[LOCATE] + nanoseconds[CHECK_OUT] + nanoseconds[CHECK_IN];
    return STATUS_OK;
}

static status time_threads(unsigned threads)
{
    row_parts parts = run.store->parts;
    miss_server server;
    TRY(pool_create(threads, &parts.pool));
    TRY(misses_init(&server, &parts));
    double figures[FIGURES][STEPS], step[FIGURES];
    for (size_t i = 0; i < STEPS; i++) {
        TRY(time_step(&server, step));
        for (int f = 0; f < FIGURES; f++) figures[f][i] = step[f];
    }
    printf("%7u", threads);
    for (int f = 0; f < FIGURES; f++) printf(" %10.1f", summarize(figures[f], STEPS).median);
    printf("\n");
    misses_free(&server);
    pool_destroy(parts.pool);
    return STATUS_OK;
}

int main(int argc, char **argv)
{
    run.rows = argc > 2 ? strtoull(argv[1], NULL, 10) : 0;
    if (run.rows < TABLE_MISSES) {
        (void)fprintf(stderr, "Usage: %s ROWS THREADS...\nROWS is at least %d.\n", argv[0],
                      TABLE_MISSES);
        return 2;
    }
    status result = open_store();
    printf("threads     locate  check out   check in   ns a miss     memcpy\n");
    for (int i = 2; i < argc && result == STATUS_OK; i++)
        result = time_threads((unsigned)strtoul(argv[i], NULL, 10));
    if (result != STATUS_OK) (void)fprintf(stderr, "%s: %s\n", argv[0], status_message());
    (void)ebb_close(run.store, false);
    return result != STATUS_OK;
}
