#include "tests/eviction/fake_rank.h"

#include "tests/support/testing.h"

static void take_bytes(row_shard *shard, int64_t bytes)
{
    shard->bytes += bytes;
    shard->host->used += bytes;
}

/* ---- The disk ---- */

/* A row here stands for many, of which each takes 304 bytes in memory and 15 in the locator. */
enum { ROW_OVER_LOCATOR = 20, LOCATOR_OVER_FILTERS = 10, IDLE_STEPS = 20 };

static void set_part(row_shard *shard, int64_t *part, int64_t bytes)
{
    take_bytes(shard, bytes - *part);
    *part = bytes;
}

static int64_t buffer_bytes(const fake_disk *disk)
{
    return disk->budget / WRITE_BUFFER_DIVISOR;
}

static void spill_bytes(row_shard *shard, int64_t bytes)
{
    fake_disk *disk = &shard->disk;
    set_part(shard, &disk->buffered, MIN(disk->buffered + bytes, 2 * buffer_bytes(disk)));
    set_part(shard, &disk->locator, disk->locator + bytes / ROW_OVER_LOCATOR);
    disk->idle_steps = 0;
}

status shard_shrink_locator(row_shard *shard)
{
    fake_disk *disk = &shard->disk;
    if (disk->locator <= disk->budget / LEAST_LOCATOR_DIVISOR) return STATUS_OK;
    int64_t filters = disk->filters + disk->locator / LOCATOR_OVER_FILTERS;
    set_part(shard, &disk->filters, MIN(filters, disk->budget / FILTER_DIVISOR));
    set_part(shard, &disk->locator, 0);
    return STATUS_OK;
}

static void write_file(row_shard *shard)
{
    fake_disk *disk = &shard->disk;
    int64_t share = disk->budget / DISK_INDEX_DIVISOR;
    set_part(shard, &disk->rocksdb, 13 * (int64_t)MIB);
    disk->written += (uint64_t)disk->buffered;
    if (disk->locator + disk->filters >= share) shard_shrink_locator(shard);
}

status shard_drain(row_shard *shard)
{
    if (shard->disk.buffered) write_file(shard);
    set_part(shard, &shard->disk.buffered, 0);
    return STATUS_OK;
}

void fake_disk_step(row_shard *shard)
{
    if (shard->disk.buffered >= buffer_bytes(&shard->disk)) write_file(shard);
    if (++shard->disk.idle_steps == IDLE_STEPS) shard_drain(shard);
}

bool shard_uses_disk(const row_shard *shard)
{
    return shard->disk.written || shard->disk.buffered;
}

disk_usage shard_disk_usage(const row_shard *shard)
{
    const fake_disk *disk = &shard->disk;
    return (disk_usage){.memory_bytes = (uint64_t)(disk->buffered + disk->locator + disk->filters),
                        .in_flight_bytes = (uint64_t)MIN(disk->buffered, buffer_bytes(disk)),
                        .written_bytes = disk->written};
}

/* ---- Rows ---- */

static fake_row *cell_of(const fake_table *table, uint64_t hash)
{
    return &table->cells[hash >> (64 - table->bits)];
}

fake_row *fake_find(const fake_table *table, uint64_t hash)
{
    return hash && cell_of(table, hash)->hash == hash ? cell_of(table, hash) : NULL;
}

static void double_cells(fake_table *table)
{
    fake_table old = *table;
    table->cells = zeroed((size_t)1 << ++table->bits, sizeof(fake_row));
    for (size_t i = 0; old.cells && i < (size_t)1 << old.bits; i++)
        if (old.cells[i].hash) *cell_of(table, old.cells[i].hash) = old.cells[i];
    free(old.cells);
}

static void count_rows(row_shard *shard, fake_table *table, int64_t rows)
{
    table->usage.rows += (uint64_t)rows;
    table->usage.slab_bytes = table->usage.row_bytes = table->usage.rows * table->row_bytes;
    take_bytes(shard, rows * table->row_bytes);
}

fake_row *fake_add(row_shard *shard, uint32_t table, bool is_new, uint64_t *seed)
{
    fake_table *rows = &shard->tables[table];
    if (!rows->cells || 3 * rows->usage.rows >= (size_t)2 << rows->bits) double_cells(rows);
    uint64_t hash;
    do hash = random_next(seed) | 1;
    while (cell_of(rows, hash)->hash);
    count_rows(shard, rows, 1);
    rows->usage.rows_added++;
    rows->usage.bytes_added += rows->row_bytes;
    rows->usage.bytes_created += is_new ? rows->row_bytes : 0;
    *cell_of(rows, hash) = (fake_row){.hash = hash};
    return cell_of(rows, hash);
}

void fake_free(row_shard *shard)
{
    for (uint32_t t = 0; t < shard->table_count; t++) free(shard->tables[t].cells);
    free(shard->tables);
    buffer_free(&shard->dropped);
}

/* ---- The shard's calls ---- */

static status list_rows(const fake_table *table, const row_ranking *ranking, hash_range range,
                        uint64_t highest_key, size_t cells_apart, row_scan *scan)
{
    scan->count = 0;
    if (!table->cells) return STATUS_OK;
    const fake_row *first = cell_of(table, range.first), *last = cell_of(table, range.last);
    TRY(buffer_reserve(&scan->memory, (size_t)(last - first + 1) * sizeof(scanned_row)));
    scan->rows = scan->memory.data;
    for (size_t i = 0; i <= (size_t)(last - first); i += cells_apart) {
        const fake_row *row = first + i;
        if (!row->hash || row->hash < range.first || row->hash > range.last) continue;
        uint64_t key = ranking_key(ranking, &(row_shape){0}, row->hash, &row->usage, NULL);
        if (key <= highest_key)
            scan->rows[scan->count++] = (scanned_row){row->hash, key, .bytes = table->row_bytes};
    }
    return STATUS_OK;
}

status shard_scan(const row_shard *shard, uint32_t table, const row_ranking *ranking,
                  uint64_t first, uint64_t last, uint64_t highest_key, row_scan *scan)
{
    return list_rows(&shard->tables[table], ranking, (hash_range){first, last}, highest_key, 1,
                     scan);
}

status shard_sample(const row_shard *shard, uint32_t table, const row_ranking *ranking,
                    double rows_apart, row_scan *scan)
{
    return list_rows(&shard->tables[table], ranking, ALL_HASHES, KEY_STAYS,
                     (size_t)lround(rows_apart), scan);
}

status shard_recall(row_shard *shard, const sweep_slice *slices)
{
    shard->slices = slices;
    return STATUS_OK;
}

status shard_evict(row_shard *shard, uint32_t table, row_scan *victims, bool exactly)
{
    (void)exactly;
    fake_table *rows = &shard->tables[table];
    TRY(buffer_extend(&shard->dropped,
                      (shard->dropped_count + victims->count) * sizeof(dropped_row)));
    for (const scanned_row *row = victims->rows; row < victims->rows + victims->count; row++) {
        fake_row *cell = fake_find(rows, row->hash);
        assert_true(cell && range_holds(&shard->slices[table].range, row->hash) &&
                    row->key <= shard->slices[table].highest_key);
        if (!row->spills)
            ((dropped_row *)shard->dropped.data)[shard->dropped_count++] =
                (dropped_row){table, cell->usage};
        ++*(row->spills ? &rows->counters.spilled : &rows->counters.dropped);
        cell->hash = 0;
        if (row->spills) spill_bytes(shard, rows->row_bytes);
        shard->most_bytes = MAX(shard->most_bytes, shard->bytes);
        shard->most_of_host =
            fmax(shard->most_of_host, (double)shard->host->used / (double)shard->host->total);
        count_rows(shard, rows, -1);
    }
    return STATUS_OK;
}

void row_scan_free(row_scan *scan)
{
    buffer_free(&scan->memory);
}

uint32_t shard_table_count(const row_shard *shard)
{
    return shard->table_count;
}

table_usage shard_table_usage(const row_shard *shard, uint32_t table)
{
    return shard->tables[table].usage;
}

table_counters *shard_counters(const row_shard *shard, uint32_t table)
{
    return (table_counters *)&shard->tables[table].counters;
}

uint64_t shard_scan_span(const row_shard *shard, uint32_t table)
{
    return UINT64_MAX / (shard->tables[table].usage.rows / 4096 + 1);
}

/* There is no GPU and no open batch, and freed memory returns at once. */
// NOLINTBEGIN(misc-unused-parameters)
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-parameter"
// clang-format off
uint64_t shard_hash_scale(const row_shard *shard) { return 1; }
bool shard_has_upper_cache(const row_shard *shard) { return false; }
bool shard_is_cache(const row_shard *shard) { return false; }
disk_rows shard_disk_rows(const row_shard *shard, uint32_t table) { return (disk_rows){0}; }
status shard_flush(row_shard *shard, const sweep_range *ranges, bool usage_only) { return STATUS_OK; }
void shard_set_probation(row_shard *shard, uint32_t table, bool applies) {}
void shard_settle(row_shard *shard) {}
void shard_sweep_begin(row_shard *shard, uint32_t table) {}
void shard_sweep_end(row_shard *shard, uint32_t table) {}
void shard_trim(row_shard *shard, uint32_t table, bool exactly) {}
status shard_expire_on_disk(row_shard *shard, const expiry_rule *rules) { return STATUS_OK; }
void sampler_destroy(rss_sampler *self) {}
// clang-format on
#pragma GCC diagnostic pop
// NOLINTEND(misc-unused-parameters)

/* ---- The process ---- */

static int64_t resident_of(const meminfo *source)
{
    return source->outside + source->shard->bytes;
}

process_memory meminfo_process(const meminfo *source)
{
    return (process_memory){.resident = resident_of(source), .high_water = source->high_water};
}

status meminfo_read(const meminfo *source, int64_t limit, memory_reading *reading)
{
    const fake_host *host = source->shard->host;
    *reading = (memory_reading){.shared_free = host->total - host->used,
                                .shared_total = host->total,
                                .shared_part = host->total / host->ranks,
                                .pool = host->name,
                                .pool_ranks = host->ranks,
                                .limit = limit ? limit : INT64_MAX,
                                .limit_free = limit ? limit - resident_of(source) : INT64_MAX,
                                .process = meminfo_process(source)};
    return STATUS_OK;
}

int64_t fake_peak(meminfo *process, int64_t bytes)
{
    int64_t resident = resident_of(process) + bytes;
    process->high_water = MAX(process->high_water, resident);
    /* Samples just miss the top. */
    if (process->sampling) process->sampled = MAX(process->sampled, resident - bytes / 32);
    return resident;
}

status sampler_create(const meminfo *source, rss_sampler **created)
{
    *created = (rss_sampler *)source;
    return STATUS_OK;
}

int64_t sampler_take(rss_sampler *self, bool go_on)
{
    meminfo *process = (meminfo *)self;
    int64_t highest = process->sampled;
    process->sampled = 0;
    process->sampling = go_on;
    return highest;
}
