/* The two files that describe a checkpoint, and their encoding. docs/storage.md has the layout. */
#pragma once

#include "kvstore/base/files.h"
#include "kvstore/row/hash.h"
#include "kvstore/row/record.h"

/* The one that is written. All up to it are read. */
enum { FORMAT_VERSION = 2 };

typedef struct stored_table {
    char *name;
    row_shape shape;
    uint32_t optimizer;
    double lr;            /* as last set */
    double configured_lr; /* so that a resume can tell whether the config has changed it */
} stored_table;

/* What all ranks share. Renaming it into place commits the checkpoint. */
typedef struct manifest {
    uint32_t version;
    uint64_t step;
    uint32_t ranks;
    uint32_t by_owner; /* 1 if each rank holds its range of hashes, and no others */
    uint32_t table_count;
    stored_table *tables; /* by the number in their keys */
    char *config;         /* the tables' settings, as JSON */
    file_digest *shards;  /* of each rank's shard manifest */
} manifest;

/* The hashes that a rank's shard may hold. */
static inline hash_range manifest_range(const manifest *stored, uint32_t rank)
{
    return stored->by_owner ? owner_range(rank, stored->ranks) : ALL_HASHES;
}

typedef struct stored_file {
    char *name;
    file_digest digest;
} stored_file;

/* Rows marked as resident, with and without vectors. There may be fewer. */
typedef struct resident_counts {
    uint64_t admitted, unadmitted;
} resident_counts;

/* One rank's part. */
typedef struct shard_manifest {
    uint64_t step;
    uint64_t updates;
    uint32_t clock_started;
    uint32_t second;
    double clock_origin;
    uint32_t table_count;
    expiry_rule *rules; /* by table number, like `resident`. NULL unless it is of format 1 */
    resident_counts *resident;
    uint32_t file_count;
    stored_file *files; /* of its database, sorted by name */
} shard_manifest;

/* Each leaves it all zeros, and accepts that. */
void manifest_free(manifest *stored);
void shard_manifest_free(shard_manifest *stored);

status manifest_encode(const manifest *stored, buffer *bytes, size_t *size);
status shard_manifest_encode(const shard_manifest *stored, buffer *bytes, size_t *size);

/* `name` is for messages. Free the result even after a failure. */
status manifest_decode(const void *bytes, size_t size, const char *name, manifest *stored);
status shard_manifest_decode(const void *bytes, size_t size, const char *name,
                             shard_manifest *stored);

/* NULL if it lists none of that name. */
const stored_file *shard_manifest_find(const shard_manifest *stored, const char *name);
void shard_manifest_sort(shard_manifest *stored);

/* Of the files that it lists. */
uint64_t shard_manifest_bytes(const shard_manifest *stored);
