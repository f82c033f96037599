#include "kvstore/disk/tier.h"

#include "kvstore/base/clock.h"
#include "kvstore/disk/filter.h"
#include "kvstore/disk/rocksdb/disk_key.h"
#include "kvstore/disk/staging.h"
#include "kvstore/disk/writeback.h"

#include <stdatomic.h>
#include <stdlib.h>

enum { FILTER_AHEAD = 8 };
static const double RECLAIM_PATIENCE_SECONDS = 30;

typedef struct tier_shard {
    disk_db *db;
    uint64_t first, last;
    expiry_rule *rules;
} tier_shard;

struct cold_tier {
    disk_options disk;
    row_shape *shapes;
    tier_shard *shards;
    uint32_t shard_count;
    staging *staged;
    _Atomic uint64_t wait_nanoseconds;

    /* A trainer's only. */
    row_filter filter;
    reclaimer *space;
    writeback *outgoing;
    record_map *open_map;
};

/* Passes on the records that a rule leaves. */
typedef struct rule_gate {
    const expiry_rule *rule;
    const row_shape *shape;
    record_visitor visit;
    void *context;
} rule_gate;

static status pass_unexpired(void *context, uint64_t tag, const row_record *record)
{
    const rule_gate *gate = context;
    if (record_has_expired(gate->rule, gate->shape, record)) return STATUS_OK;
    return gate->visit(gate->context, tag, record);
}

static status read_buffered(cold_tier *tier, uint32_t table, sort_item *wanted, size_t *count,
                            record_visitor visit, void *context)
{
    const record_map *maps[2];
    writeback_inspect(tier->outgoing, maps);
    status result = STATUS_OK;
    size_t left = 0;
    for (size_t i = 0; i < *count && result == STATUS_OK; i++) {
        const record_map *map = maps[0];
        const map_entry *entry = record_map_find(map, table, wanted[i].key);
        if (!entry) entry = record_map_find(map = maps[1], table, wanted[i].key);
        if (!entry)
            wanted[left++] = wanted[i];
        else if (entry->size)
            result = visit(context, wanted[i].value, record_map_record(map, entry));
    }
    writeback_end(tier->outgoing);
    *count = left;
    return result;
}

/* A trainer's rule changes while the staging thread is here, so tier_fetch applies that one. */
static status read_stored(void *source, uint32_t table, sort_item *wanted, size_t count,
                          record_visitor visit, void *context)
{
    cold_tier *tier = source;
    if (tier->outgoing) {
        TRY(read_buffered(tier, table, wanted, &count, visit, context));
        return disk_read(tier->shards[0].db, table, wanted, count, visit, context);
    }
    for (const tier_shard *shard = tier->shards; shard < tier->shards + tier->shard_count;
         shard++) {
        size_t first = 0;
        while (first < count && wanted[first].key < shard->first) first++;
        size_t end = first;
        while (end < count && wanted[end].key <= shard->last) end++;
        rule_gate gate = {&shard->rules[table], &tier->shapes[table], visit, context};
        if (end > first)
            TRY(disk_read(shard->db, table, wanted + first, end - first, pass_unexpired, &gate));
    }
    return STATUS_OK;
}

/* ---- Creating ---- */

static status add_shard(cold_tier *tier, const char *folder, uint64_t first, uint64_t last)
{
    tier_shard *shard = &tier->shards[tier->shard_count++];
    *shard = (tier_shard){.first = first, .last = last};
    TRY(ALLOC(shard->rules, tier->disk.table_count));
    return disk_open(folder, &tier->disk, &shard->db);
}

/* The write buffers, which fill at once when spilling starts, take well under what FREE_MEM keeps
 * free. The cache and the filter fill slowly enough for the checks to see them. */
static status set_up(cold_tier *tier, const tier_options *options, uint32_t shard_count,
                     const char *own_folder)
{
    size_t share = options->memory_budget / 64;
    TRY(ALLOC(tier->shapes, options->table_count));
    memcpy(tier->shapes, options->shapes, options->table_count * sizeof *tier->shapes);
    tier->disk = (disk_options){.shapes = tier->shapes,
                                .table_count = options->table_count,
                                .cache_bytes = CLAMP(2 * share / shard_count, 64 * KIB, GIB),
                                .write_bytes = CLAMP(share, 64 * KIB, 32 * MIB),
                                .readonly = !own_folder};
    /* It gets this large only with some 25 times as many rows on disk as fit in memory. A full one
     * sends every new id to RocksDB, which costs far more than the rows that it displaces. */
    tier->filter.byte_limit = 8 * share;
    TRY(ALLOC(tier->shards, shard_count));
    TRY(staging_create(read_stored, tier, CLAMP(share, 32 * KIB, 64 * MIB), &tier->staged));
    if (!own_folder) return STATUS_OK;

    TRY(add_shard(tier, own_folder, 0, UINT64_MAX));
    disk_db *db = tier->shards[0].db;
    TRY(reclaimer_create(db, tier->shapes, options->table_count, &tier->space));
    return writeback_create(db, tier->space, tier->disk.write_bytes, &tier->outgoing);
}

static status create(const tier_options *options, uint32_t shard_count, const char *own_folder,
                     cold_tier **created)
{
    cold_tier *tier;
    TRY(ALLOC(tier, 1));
    status result = set_up(tier, options, shard_count, own_folder);
    if (result == STATUS_OK)
        *created = tier;
    else
        tier_destroy(tier);
    return result;
}

status tier_create(const char *folder, const tier_options *options, cold_tier **created)
{
    return create(options, 1, folder, created);
}

status tier_create_readonly(const tier_options *options, uint32_t shard_count, cold_tier **created)
{
    return create(options, shard_count, NULL, created);
}

status tier_attach(cold_tier *tier, const char *folder, uint64_t first, uint64_t last,
                   const expiry_rule *rules)
{
    TRY(add_shard(tier, folder, first, last));
    memcpy(tier->shards[tier->shard_count - 1].rules, rules,
           tier->disk.table_count * sizeof *rules);
    return STATUS_OK;
}

void tier_destroy(cold_tier *tier)
{
    if (!tier) return;
    staging_destroy(tier->staged);
    if (tier->outgoing) disk_cancel(tier->shards[0].db);
    writeback_destroy(tier->outgoing);
    reclaimer_destroy(tier->space);
    for (uint32_t i = 0; i < tier->shard_count; i++) {
        disk_close(tier->shards[i].db);
        free(tier->shards[i].rules);
    }
    filter_free(&tier->filter);
    free(tier->shards);
    free(tier->shapes);
    free(tier);
}

/* ---- Reading ---- */

bool tier_is_empty(const cold_tier *tier)
{
    return tier->outgoing && !tier->filter.layer_count;
}

bool tier_may_hold(const cold_tier *tier, uint32_t table, uint64_t hash)
{
    return !tier->outgoing || filter_may_hold(&tier->filter, table, hash);
}

/* The hashes that pass the filter, sorted, with their places. */
static status select_candidates(const cold_tier *tier, uint32_t table, const uint64_t *hashes,
                                size_t *count, sort_item **wanted)
{
    TRY(ALLOC(*wanted, 2 * *count));
    size_t selected = 0;
    for (size_t i = 0; i < *count; i++) {
        if (i + FILTER_AHEAD < *count)
            filter_prefetch(&tier->filter, table, hashes[i + FILTER_AHEAD]);
        (*wanted)[selected] = (sort_item){hashes[i], i};
        selected += tier_may_hold(tier, table, hashes[i]);
    }
    sort_items(*wanted, selected);
    *count = selected;
    return STATUS_OK;
}

status tier_fetch(cold_tier *tier, uint32_t table, const uint64_t *hashes, size_t count,
                  record_visitor visit, void *context)
{
    if (!count || tier_is_empty(tier)) return STATUS_OK;
    sort_item *wanted;
    TRY(select_candidates(tier, table, hashes, &count, &wanted));
    static const expiry_rule already_applied;
    rule_gate gate = {tier->outgoing ? tier_rule(tier, table) : &already_applied,
                      &tier->shapes[table], visit, context};
    double started = monotonic_seconds();
    status result = staging_take(tier->staged, table, wanted, &count, pass_unexpired, &gate);
    if (result == STATUS_OK && count)
        result = read_stored(tier, table, wanted, count, pass_unexpired, &gate);
    tier->wait_nanoseconds += (uint64_t)((monotonic_seconds() - started) * 1e9);
    free(wanted);
    return result;
}

typedef struct listing {
    buffer *items;
    size_t count;
} listing;

static status list_hash(void *context, uint64_t hash, const row_record *record)
{
    (void)record;
    listing *found = context;
    TRY(buffer_extend(found->items, (found->count + 1) * sizeof(sort_item)));
    ((sort_item *)found->items->data)[found->count++] = (sort_item){hash, 0};
    return STATUS_OK;
}

static status list_buffered(cold_tier *tier, uint32_t table, uint64_t first, uint64_t last,
                            listing *found)
{
    const record_map *maps[2];
    writeback_inspect(tier->outgoing, maps);
    status result = STATUS_OK;
    for (size_t m = 0; m < COUNT_OF(maps); m++) {
        for (size_t i = 0; i < maps[m]->count && result == STATUS_OK; i++) {
            const map_entry *entry = record_map_entry(maps[m], i);
            if (entry->table == table && entry->size && entry->hash >= first && entry->hash <= last)
                result = list_hash(found, entry->hash, NULL);
        }
    }
    writeback_end(tier->outgoing);
    return result;
}

status tier_list(cold_tier *tier, uint32_t table, uint64_t first, uint64_t *last, size_t limit,
                 buffer *items, size_t *count)
{
    listing found = {items, *count};
    /* The buffers come first, as rows move from them to the database meanwhile. */
    if (tier->outgoing) TRY(list_buffered(tier, table, first, *last, &found));
    for (const tier_shard *shard = tier->shards; shard < tier->shards + tier->shard_count;
         shard++) {
        if (shard->last < first || shard->first > *last) continue;
        size_t before = found.count;
        TRY(disk_scan(shard->db, table, first, *last, limit, list_hash, &found));
        if (found.count - before == limit) *last = ((sort_item *)items->data)[found.count - 1].key;
    }
    *count = found.count;
    return STATUS_OK;
}

typedef struct stream {
    record_map rows;
    uint32_t table;
    const row_shape *shape;
} stream;

static status stream_record(void *context, uint64_t hash, const row_record *record)
{
    stream *batch = context;
    size_t size = record_size(batch->shape, record_weights(record));
    memcpy(record_map_put(&batch->rows, batch->table, hash, size), record, size);
    return STATUS_OK;
}

static status stream_shard(const cold_tier *tier, const tier_shard *shard, stream *batch,
                           uint64_t first, uint64_t last, batch_visitor visit, void *context)
{
    size_t size = record_size(batch->shape, true);
    size_t limit = tier_write_unit(tier) / size + 1;
    for (;;) {
        record_map_clear(&batch->rows);
        TRY(record_map_reserve(&batch->rows, limit, limit * size));
        TRY(disk_scan(shard->db, batch->table, first, last, limit, stream_record, batch));
        if (batch->rows.count) TRY(visit(context, &batch->rows, &shard->rules[batch->table]));
        if (batch->rows.count < limit) return STATUS_OK;
        first = record_map_entry(&batch->rows, limit - 1)->hash;
        if (first++ == last) return STATUS_OK;
    }
}

status tier_stream(cold_tier *tier, uint32_t table, uint64_t first, uint64_t last,
                   batch_visitor visit, void *context)
{
    stream batch = {.table = table, .shape = &tier->shapes[table]};
    status result = STATUS_OK;
    for (uint32_t i = 0; i < tier->shard_count && result == STATUS_OK; i++)
        result = stream_shard(tier, &tier->shards[i], &batch, first, last, visit, context);
    record_map_free(&batch.rows);
    return result;
}

void tier_prefetch_begin(cold_tier *tier)
{
    staging_begin(tier->staged);
}

status tier_prefetch_add(cold_tier *tier, uint32_t table, const uint64_t *hashes, size_t count)
{
    sort_item *wanted;
    TRY(select_candidates(tier, table, hashes, &count, &wanted));
    status result = staging_add(tier->staged, table, record_size(&tier->shapes[table], true),
                                wanted, drop_repeated_keys(wanted, count));
    free(wanted);
    return result;
}

status tier_prefetch_submit(cold_tier *tier)
{
    return staging_submit(tier->staged);
}

/* ---- Writing ---- */

status tier_write_begin(cold_tier *tier, size_t count, size_t record_bytes)
{
    TRY(filter_reserve(&tier->filter));
    return writeback_begin(tier->outgoing, count, record_bytes, &tier->open_map);
}

row_record *tier_put(cold_tier *tier, uint32_t table, uint64_t hash, size_t size)
{
    if (size) filter_add(&tier->filter, table, hash);
    staging_invalidate(tier->staged, table, hash);
    return record_map_put(tier->open_map, table, hash, size);
}

void tier_delete(cold_tier *tier, uint32_t table, uint64_t hash)
{
    if (tier_may_hold(tier, table, hash)) tier_put(tier, table, hash, 0);
}

void tier_write_end(cold_tier *tier)
{
    writeback_end(tier->outgoing);
}

size_t tier_write_unit(const cold_tier *tier)
{
    return MIN(tier->disk.write_bytes / 4, MIB);
}

size_t tier_file_bytes(const cold_tier *tier)
{
    return tier->disk.write_bytes;
}

size_t tier_filter_bytes_for(const cold_tier *tier, uint64_t file_bytes)
{
    return filter_bytes_for(&tier->filter, file_bytes / (KEY_BYTES + sizeof(row_record)));
}

status tier_adopt(cold_tier *tier)
{
    return disk_start(tier->shards[0].db);
}

status tier_note_stored(cold_tier *tier, const record_map *rows)
{
    TRY(filter_reserve(&tier->filter));
    for (size_t i = 0; i < rows->count; i++)
        filter_add(&tier->filter, record_map_entry(rows, i)->table,
                   record_map_entry(rows, i)->hash);
    return STATUS_OK;
}

void tier_set_rule(cold_tier *tier, uint32_t table, const expiry_rule *rule)
{
    tier->shards[0].rules[table] = *rule;
    disk_set_rule(tier->shards[0].db, table, rule);
    if (!tier_is_empty(tier)) reclaimer_note_rule(tier->space, table, rule);
}

const expiry_rule *tier_rule(const cold_tier *tier, uint32_t table)
{
    return &tier->shards[0].rules[table];
}

status tier_drain(cold_tier *tier)
{
    staging_release(tier->staged);
    return tier->outgoing ? writeback_drain(tier->outgoing) : STATUS_OK;
}

void tier_await_reclaim(cold_tier *tier)
{
    reclaimer_wait(tier->space, RECLAIM_PATIENCE_SECONDS);
}

status tier_link_snapshot(cold_tier *tier, const char *folder)
{
    TRY(writeback_drain(tier->outgoing));
    return disk_link_snapshot(tier->shards[0].db, folder);
}

tier_usage tier_measure(cold_tier *tier)
{
    tier_usage usage = {.wait_seconds = (double)tier->wait_nanoseconds * 1e-9};
    if (tier->outgoing) usage.in_flight_bytes = writeback_bytes(tier->outgoing);
    usage.memory_bytes = usage.in_flight_bytes + tier->filter.bytes + staging_bytes(tier->staged);
    for (uint32_t i = 0; i < tier->shard_count; i++)
        usage.memory_bytes += disk_memory_bytes(tier->shards[i].db);
    return usage;
}

uint64_t tier_disk_bytes(cold_tier *tier)
{
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < tier->shard_count; i++) bytes += disk_file_bytes(tier->shards[i].db);
    return bytes;
}
