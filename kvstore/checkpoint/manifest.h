/* The two files that describe a checkpoint, and their encoding. docs/format.md has the layout. */
#pragma once

#include "kvstore/disk/settings.h"

/* The one that is written. All up to it are read. */
enum { FORMAT_VERSION = 3 };

typedef struct stored_table {
    char *name;
    row_shape shape;
    uint32_t optimizer;
    double lr;            /* as last set */
    double configured_lr; /* so that a resume can tell whether the config has changed it */
    uint64_t steps;       /* for Adam's bias correction */
} stored_table;

/* Names a store, and all its checkpoints and their copies. It is all zeros before format 3. */
typedef struct lineage {
    uint8_t bytes[16];
} lineage;

static inline bool lineage_is_known(const lineage *id)
{
    return memcmp(id, &(lineage){0}, sizeof *id) != 0;
}

static inline bool lineages_match(const lineage *one, const lineage *other)
{
    return memcmp(one, other, sizeof *one) == 0;
}

status lineage_draw(lineage *drawn);

typedef struct lineage_text {
    char chars[2 * sizeof(lineage) + 1];
} lineage_text;

/* In hex. */
lineage_text lineage_print(const lineage *id);

/* What may prune a checkpoint. */
typedef enum prune_rule {
    PRUNE_UNRECORDED, /* before format 3 */
    PRUNE_NEVER,      /* a copy */
    PRUNE_BY_COUNT,   /* its path keeps the newest `keep` steps. It replaces others of its step */
    PRUNE_BY_COUNT_BESIDE /* the same, but the others of its step stay */
} prune_rule;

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

    lineage lineage;
    double time; /* when it was started, in seconds since 1970; 0 before format 3 */
    prune_rule pruning;
    uint32_t keep;
    uint64_t conversion; /* 0, or else a hash of what `convert` made it from, and how */
    uint64_t steps_used; /* one more than the highest step that its path had before it, or 0 */
    uint32_t attached_count;
    stored_file *attached; /* the user's files, sorted by name */
} manifest;

#define NO_TABLE UINT32_MAX

/* A table's number, or NO_TABLE. */
uint32_t manifest_find_table(const manifest *stored, const char *name);

/* Names the instant of training that a checkpoint holds, alike for its copies and conversions. */
uint64_t manifest_origin(const manifest *stored);

/* The hashes that a rank's shard may hold. */
static inline hash_range manifest_range(const manifest *stored, uint32_t rank)
{
    return stored->by_owner ? owner_range(rank, stored->ranks) : ALL_HASHES;
}

/* Rows marked as resident, with and without vectors. There may be fewer. */
typedef struct resident_counts {
    uint64_t admitted, unadmitted;
} resident_counts;

/* One rank's part. */
typedef struct shard_manifest {
    uint32_t version;
    uint64_t step;
    uint64_t updates;
    uint32_t clock_started;
    uint32_t second;
    double clock_origin;
    uint32_t table_count;
    expiry_rule *rules; /* by table number, like `resident`. NULL unless it is of format 1 */
    resident_counts *resident;
    uint64_t *rows;        /* in all tiers; some may have expired. NULL before format 3 */
    uint64_t trainer_peak; /* bytes; 0 if it is not known */
    double purged_at;      /* when rows were last purged, in seconds since 1970; or 0 */
    uint32_t file_count;
    stored_file *files; /* of its database, sorted by name */
} shard_manifest;

/* Each leaves its manifest all zeros, and accepts one that is. */
void manifest_free(manifest *stored);
void shard_manifest_free(shard_manifest *stored);

status manifest_encode(const manifest *stored, buffer *bytes, size_t *size);
status shard_manifest_encode(const shard_manifest *stored, buffer *bytes, size_t *size);

/* `name` is for messages. Free the result even after a failure. */
status manifest_decode(const void *bytes, size_t size, const char *name, manifest *stored);
status shard_manifest_decode(const void *bytes, size_t size, const char *name,
                             shard_manifest *stored);

/* NULL if the shard lists no file of that name. */
const stored_file *shard_manifest_find(const shard_manifest *stored, const char *name);
void shard_manifest_free_files(shard_manifest *stored);
void stored_files_sort(stored_file *files, uint32_t count);

/* The sum of the sizes of the shard's files. */
uint64_t shard_manifest_bytes(const shard_manifest *stored);
