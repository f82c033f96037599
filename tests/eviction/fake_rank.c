#include "tests/eviction/fake_rank.h"

#include "tests/support/testing.h"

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
    shard->bytes += rows * table->row_bytes;
    shard->host->used += rows * table->row_bytes;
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
    }
    count_rows(shard, rows, -(int64_t)victims->count);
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

/* There is no disk, no GPU and no open batch, and freed memory returns at once. */
// NOLINTBEGIN(misc-unused-parameters)
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-parameter"
// clang-format off
uint64_t shard_hash_scale(const row_shard *shard) { return 1; }
bool shard_uses_disk(const row_shard *shard) { return true; }
disk_usage shard_disk_usage(const row_shard *shard) { return (disk_usage){0}; }
disk_rows shard_disk_rows(const row_shard *shard, uint32_t table) { return (disk_rows){0}; }
status shard_drain(row_shard *shard) { return STATUS_OK; }
status shard_flush(row_shard *shard, const sweep_range *ranges, bool usage_only) { return STATUS_OK; }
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

int64_t meminfo_resident(const meminfo *source)
{
    return source->outside + source->shard->bytes;
}

int64_t meminfo_high_water(const meminfo *source)
{
    return source->high_water;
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
                                .limit_free = limit ? limit - meminfo_resident(source) : INT64_MAX,
                                .resident = meminfo_resident(source)};
    return STATUS_OK;
}

int64_t fake_peak(meminfo *process, int64_t bytes)
{
    int64_t resident = meminfo_resident(process) + bytes;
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
