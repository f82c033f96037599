/* One database that a tier reads, in either format. */
#pragma once

#include "kvstore/disk/delta.h"
#include "kvstore/disk/rocksdb/format1.h"
#include "kvstore/disk/settings.h"

/* Zero it to start. */
typedef struct row_source {
    hash_range held;
    const row_shape *shapes;
    run_set *runs; /* or, for format 1, the next two */
    format1_db *format1;
    expiry_rules format1_rules;
    run_delta delta; /* until loading ends */
} row_source;

/* Opens a checkpoint's shard to read. `previous`, which may be NULL, is the source that it
 * replaces. Close it even after a failure. */
status source_open(row_source *self, const stored_shard *stored, const tier_options *options,
                   const row_source *previous);
void source_close(row_source *self);

const expiry_rules *source_rules(const row_source *self);

/* As run_set_read, run_set_list and tier_stream. Only the last leaves expired rows out. */
status source_read(const row_source *self, uint32_t table, const uint64_t *hashes, size_t count,
                   uint64_t *addresses, char *rows);
status source_list(const row_source *self, uint32_t table, hash_range *range, size_t limit,
                   buffer *items, size_t *count);
status source_stream(const row_source *self, hash_range range, stream_kind kind,
                     stream_visitor visit, void *context);

/* The rows that STREAM_NEW gives, or more. */
uint64_t source_count_new(const row_source *self);

/* Frees a reader's bitmaps, which only streaming and the delta need. */
void source_end_loading(row_source *self);

/* Adds its part. */
void source_measure(const row_source *self, disk_usage *usage);
