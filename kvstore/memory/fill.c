/* Filling a reader's cache. Lookups share the store's lock, so they only queue the rows that they
 * fetch. One of them then takes the lock alone, and moves the queue into memory. */
#include "kvstore/memory/fill.h"

/* The clock ticks this often while the cache turns over once. That is fine enough to rank rows,
 * and a hot row's metadata is then rarely written. */
enum { TICKS_PER_TURN = 256, AHEAD = 24 };

/* An entry of the queue. The row's weights follow it. */
typedef struct queued_row {
    uint32_t address_low;
    row_record record;
} queued_row;

status shard_drop_state(row_shard *shard, uint32_t table)
{
    row_set *set = &shard->tables[table].sets[SET_ADMITTED];
    row_shape shape = {set->shape.dim, set->shape.type, 0};
    row_set_free(set);
    return row_set_init(set, &shape, shard->ranks);
}

void fill_serve(row_shard *shard, disk_reader *reader, const uint32_t *numbers, size_t budget)
{
    shard->reader = reader;
    shard->buffer_bytes = write_buffer_share(&(disk_settings){.budget = budget});
    for (uint32_t t = 0; t < shard->table_count; t++) shard->tables[t].number = numbers[t];
    pthread_mutex_lock(&shard->fill_lock);
    shard->fill_limit = fill_share(budget);
    record_map_clear(&shard->fill_queue);
    pthread_mutex_unlock(&shard->fill_lock);
    shard_clear_upper_cache(shard);
}

void fill_touch(row_shard *shard, uint32_t table, const uint32_t *slots, size_t count)
{
    /* A cache that has never missed has nothing to choose between, and its lookups stay fast. */
    uint32_t clock = shard->cache_clock;
    if (!clock) return;
    row_meta *meta = row_set_meta(&shard->tables[table].sets[SET_ADMITTED]);
    for (size_t i = 0; i < count; i++) {
        if (i + AHEAD < count) prefetch_line(&meta[slots[i + AHEAD]]);
        if (slots[i] != NO_SLOT && fill_last_lookup(&meta[slots[i]]) != clock)
            __atomic_store_n(&meta[slots[i]].cached.last_lookup, clock, __ATOMIC_RELAXED);
    }
}

void fill_offer(row_shard *shard, uint32_t table, uint64_t hash, const row_record *record,
                uint64_t address)
{
    record_map *queue = &shard->fill_queue;
    size_t record_bytes = record_size(&table_set_of(&shard->tables[table], record)->shape, true);
    size_t size = offsetof(queued_row, record) + record_bytes;
    pthread_mutex_lock(&shard->fill_lock);
    if (record_map_size_with(queue, 1, size) <= shard->fill_limit &&
        record_map_reserve(queue, 1, size) == STATUS_OK) {
        queued_row *queued = record_map_value(queue, record_map_put(queue, table, hash, size));
        queued->address_low = (uint32_t)address;
        memcpy((char *)queued + offsetof(queued_row, record), record, record_bytes);
    }
    pthread_mutex_unlock(&shard->fill_lock);
}

double shard_fill_queue_share(row_shard *shard)
{
    pthread_mutex_lock(&shard->fill_lock);
    size_t queued = record_map_size_with(&shard->fill_queue, 0, 0);
    double share = (double)queued / (double)shard->fill_limit;
    pthread_mutex_unlock(&shard->fill_lock);
    return share;
}

static void advance_clock(row_shard *shard, size_t added)
{
    uint64_t rows = 0;
    for (uint32_t t = 0; t < shard->table_count; t++) rows += table_rows(&shard->tables[t]);
    shard->rows_since_tick += added;
    if (shard->cache_clock && shard->rows_since_tick <= rows / TICKS_PER_TURN) return;
    shard->cache_clock++;
    shard->rows_since_tick = 0;
}

void shard_fill(row_shard *shard)
{
    record_map *queue = &shard->fill_queue;
    pthread_mutex_lock(&shard->fill_lock);
    advance_clock(shard, queue->count);
    for (size_t i = 0; i < queue->count; i++) {
        const map_entry *entry = record_map_entry(queue, i);
        const queued_row *queued = record_map_value(queue, entry);
        const row_record *record = &queued->record;
        row_table *table = &shard->tables[entry->table];
        uint32_t slot;
        row_meta *meta;
        if (!row_set_find(table_set_of(table, record), &entry->hash, 1, &slot)) continue;
        if (table_load(table, entry->hash, record, &meta) != STATUS_OK) break;
        fill_label(meta, queued->address_low, shard->cache_clock);
    }
    record_map_clear(queue);
    pthread_mutex_unlock(&shard->fill_lock);
}
