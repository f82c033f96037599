/* Filling a reader's cache. Lookups share the store's lock, so they only queue the rows that they
 * fetch. One of them then takes the lock alone, and moves the queue into memory. */
#include "kvstore/memory/fill.h"

void fill_start_over(row_shard *shard, cold_tier *cold, const uint32_t *numbers, size_t budget)
{
    shard->cold = cold;
    for (uint32_t t = 0; t < shard->table_count; t++) {
        shard->tables[t].number = numbers[t];
        for (int set = 0; set < SETS; set++) row_set_clear(&shard->tables[t].sets[set]);
    }
    pthread_mutex_lock(&shard->fill_lock);
    shard->fill_limit = CLAMP(budget / 64, 64 * KIB, 16 * MIB);
    record_map_clear(&shard->fill_queue);
    pthread_mutex_unlock(&shard->fill_lock);
    if (shard->upper) shard->upper->clear(shard->upper_context);
}

void fill_offer(row_shard *shard, uint32_t table, uint64_t hash, const row_record *record)
{
    record_map *queue = &shard->fill_queue;
    size_t size = record_size(table_shape(&shard->tables[table]), record_weights(record));
    pthread_mutex_lock(&shard->fill_lock);
    if (record_map_size_with(queue, 1, size) <= shard->fill_limit &&
        record_map_reserve(queue, 1, size) == STATUS_OK)
        memcpy(record_map_put(queue, table, hash, size), record, size);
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

void shard_fill(row_shard *shard)
{
    record_map *queue = &shard->fill_queue;
    pthread_mutex_lock(&shard->fill_lock);
    shard->fills++;
    for (size_t i = 0; i < queue->count; i++) {
        const map_entry *entry = record_map_entry(queue, i);
        const row_record *record = record_map_record(queue, entry);
        row_table *table = &shard->tables[entry->table];
        uint32_t slot;
        row_meta *meta;
        if (!row_set_find(table_set_of(table, record), &entry->hash, 1, &slot)) continue;
        if (table_load(table, entry->hash, record, &meta) != STATUS_OK) break;
        meta->usage.last.step = shard->fills;
    }
    record_map_clear(queue);
    pthread_mutex_unlock(&shard->fill_lock);
}
