/* The cold tier: every row that is not in memory. A read asks, in this order,
 *
 *     filter -> staging -> write buffers -> RocksDB
 *
 * and then applies the last round's expiry rule. A trainer's tier has one database of its own. A
 * reader's has those of a checkpoint, and neither a filter nor write buffers. Tables go by their
 * stored numbers. */
#pragma once

#include "kvstore/base/alloc.h"
#include "kvstore/disk/rocksdb/disk.h"

typedef struct cold_tier cold_tier;

typedef struct tier_options {
    const row_shape *shapes;
    uint32_t table_count;
    size_t memory_budget; /* what the store may use in all; each buffer gets a small share */
} tier_options;

/* A trainer's tier. If `folder` already holds a database, call tier_adopt next. */
status tier_create(const char *folder, const tier_options *options, cold_tier **created);

/* A reader's tier, to which tier_attach adds up to `shard_count` databases. Each holds only hashes
 * in [first, last], and has its own rules, by table number. */
status tier_create_readonly(const tier_options *options, uint32_t shard_count, cold_tier **created);
status tier_attach(cold_tier *tier, const char *folder, uint64_t first, uint64_t last,
                   const expiry_rule *rules);

void tier_destroy(cold_tier *tier);

/* ---- Reading: thread-safe among themselves ---- */

/* Visits those of the rows that exist, tagged by their place in `hashes`. */
status tier_fetch(cold_tier *tier, uint32_t table, const uint64_t *hashes, size_t count,
                  record_visitor visit, void *context);

/* Appends to `items`, as keys, every hash in [first, *last] that may have a row, some more than
 * once. Lowers *last if a database holds more than `limit` of them. */
status tier_list(cold_tier *tier, uint32_t table, uint64_t first, uint64_t *last, size_t limit,
                 buffer *items, size_t *count);

/* Gives each row of a table in [first, last] that RocksDB holds, expired ones too, in batches.
 * `visit` may write to the tier. */
typedef status (*batch_visitor)(void *context, const record_map *rows, const expiry_rule *rule);
status tier_stream(cold_tier *tier, uint32_t table, uint64_t first, uint64_t last,
                   batch_visitor visit, void *context);

/* ---- Reading ahead: see staging.h. These and all that follow exclude other calls ---- */

void tier_prefetch_begin(cold_tier *tier);
status tier_prefetch_add(cold_tier *tier, uint32_t table, const uint64_t *hashes, size_t count);
status tier_prefetch_submit(cold_tier *tier);

/* ---- Writing ---- */

bool tier_is_empty(const cold_tier *tier);
bool tier_may_hold(const cold_tier *tier, uint32_t table, uint64_t hash);

/* Waits for room. Until tier_write_end, that many puts and deletes cannot fail. */
status tier_write_begin(cold_tier *tier, size_t count, size_t record_bytes);
row_record *tier_put(cold_tier *tier, uint32_t table, uint64_t hash, size_t size);
void tier_delete(cold_tier *tier, uint32_t table, uint64_t hash);
void tier_write_end(cold_tier *tier);

/* How many bytes of records one tier_write_begin should stay within. */
size_t tier_write_unit(const cold_tier *tier);

/* The usual size of the files that the write buffers become. */
size_t tier_file_bytes(const cold_tier *tier);

/* The memory that noting the rows in that much of files may take. */
size_t tier_filter_bytes_for(const cold_tier *tier, uint64_t file_bytes);

/* Opens the database that was put in the tier's folder. Each of its rows must then be noted. */
status tier_adopt(cold_tier *tier);
status tier_note_stored(cold_tier *tier, const record_map *rows);

void tier_set_rule(cold_tier *tier, uint32_t table, const expiry_rule *rule);
const expiry_rule *tier_rule(const cold_tier *tier, uint32_t table);

/* Writes all buffered rows, and frees the buffers. */
status tier_drain(cold_tier *tier);

/* Waits a bounded time for forgotten rows' disk space. */
void tier_await_reclaim(cold_tier *tier);

/* Drains, then creates `folder` as a database of hard links. */
status tier_link_snapshot(cold_tier *tier, const char *folder);

typedef struct tier_usage {
    size_t memory_bytes;
    size_t in_flight_bytes; /* the part of them that is on its way to disk */
    double wait_seconds;    /* in tier_fetch, summed over threads */
} tier_usage;

tier_usage tier_measure(cold_tier *tier);
uint64_t tier_disk_bytes(cold_tier *tier);
