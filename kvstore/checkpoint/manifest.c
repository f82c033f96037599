#include "kvstore/checkpoint/manifest.h"

#include "kvstore/base/crc32c.h"
#include "kvstore/disk/expiry.h"
#include "kvstore/disk/rocksdb/data_file.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/random.h>

enum { MAGIC_BYTES = 8, MAX_OPTIMIZER = 6 };

status lineage_draw(lineage *drawn)
{
    if (getrandom(drawn->bytes, sizeof drawn->bytes, 0) == sizeof drawn->bytes) return STATUS_OK;
    return FAIL(STATUS_IO_ERROR, "cannot draw a random id for the store: %m");
}

lineage_text lineage_print(const lineage *id)
{
    lineage_text hex;
    for (size_t i = 0; i < sizeof id->bytes; i++)
        (void)snprintf(hex.chars + 2 * i, 3, "%02x", id->bytes[i]);
    return hex;
}

static void code_digest(codec *io, file_digest *digest)
{
    CODE(io, digest->size);
    CODE(io, digest->crc);
}

static void code_table(codec *io, stored_table *table)
{
    code_string(io, &table->name);
    table->shape.dim = code_choice(io, table->shape.dim, ROW_MAX_DIM);
    code_expect(io, table->shape.dim > 0);
    table->shape.type = (dtype)code_choice(io, table->shape.type, DTYPE_INT4);
    table->shape.state_floats = code_choice(io, table->shape.state_floats, 2 * table->shape.dim);
    table->optimizer = code_choice(io, table->optimizer, MAX_OPTIMIZER);
    code_amount(io, &table->lr);
    code_amount(io, &table->configured_lr);
}

/* A name must not lead out of its folder. */
static void code_files(codec *io, stored_file **files, uint32_t *count, bool with_contents)
{
    CODE(io, *count);
    if (!CODE_ARRAY(io, *files, *count)) return;
    for (stored_file *file = *files; file < *files + *count; file++) {
        code_string(io, &file->name);
        code_digest(io, &file->digest);
        if (io->result != STATUS_OK) return;
        code_expect(io, file->name[0] && file->name[0] != '.' && !strchr(file->name, '/'));
        code_expect(io, file == *files || strcmp(file[-1].name, file->name) < 0);
        if (!with_contents) continue;
        CODE(io, file->number);
        CODE(io, file->bytes);
        file->plain = code_choice(io, file->plain, 1);
        code_expect(io, file->bytes <= file->digest.size &&
                            is_table_file(file->name) == (file->bytes != 0));
    }
}

static void code_step(codec *io, uint64_t *step)
{
    CODE(io, *step);
    code_expect(io, *step < UINT32_MAX - 1);
}

static void code_manifest(codec *io, uint32_t version, void *value)
{
    manifest *stored = value;
    stored->version = version;
    code_step(io, &stored->step);
    CODE(io, stored->ranks);
    stored->by_owner = code_choice(io, stored->by_owner, 1);
    CODE(io, stored->table_count);
    code_expect(io, stored->ranks > 0 && stored->table_count > 0);
    if (!CODE_ARRAY(io, stored->tables, stored->table_count)) return;
    for (stored_table *table = stored->tables; table < stored->tables + stored->table_count;
         table++) {
        code_table(io, table);
        if (version < 3) table->steps = stored->step;
        if (version >= 3) code_step(io, &table->steps);
    }
    code_string(io, &stored->config);
    if (!CODE_ARRAY(io, stored->shards, stored->ranks)) return;
    for (uint32_t r = 0; r < stored->ranks; r++) code_digest(io, &stored->shards[r]);
    if (version < 3) return;
    CODE(io, stored->lineage);
    code_amount(io, &stored->time);
    stored->pruning = (prune_rule)code_choice(io, stored->pruning, PRUNE_BY_COUNT_BESIDE);
    CODE(io, stored->keep);
    code_expect(io, (stored->pruning >= PRUNE_BY_COUNT) == (stored->keep > 0));
    CODE(io, stored->conversion);
    CODE(io, stored->steps_used);
    code_files(io, &stored->attached, &stored->attached_count, false);
}

static void code_shard(codec *io, uint32_t version, void *value)
{
    shard_manifest *stored = value;
    stored->version = version;
    code_step(io, &stored->step);
    CODE(io, stored->updates);
    stored->clock_started = code_choice(io, stored->clock_started, 1);
    CODE(io, stored->second);
    CODE(io, stored->clock_origin);
    code_expect(io, isfinite(stored->clock_origin));
    CODE(io, stored->table_count);
    if (version == 1 && !CODE_ARRAY(io, stored->rules, stored->table_count)) return;
    if (!CODE_ARRAY(io, stored->resident, stored->table_count)) return;
    if (version >= 3 && !CODE_ARRAY(io, stored->rows, stored->table_count)) return;
    for (uint32_t t = 0; t < stored->table_count; t++) {
        if (version == 1) code_rule(io, &stored->rules[t]);
        CODE(io, stored->resident[t].admitted);
        CODE(io, stored->resident[t].unadmitted);
        if (version >= 3) CODE(io, stored->rows[t]);
    }
    if (version >= 3) CODE(io, stored->trainer_peak);
    if (version >= 3) code_amount(io, &stored->purged_at);
    code_files(io, &stored->files, &stored->file_count, version >= 3);
}

/* | magic | version | body | CRC-32C of all before it | */
typedef struct file_kind {
    char magic[MAGIC_BYTES + 1];
    void (*code)(codec *io, uint32_t version, void *value);
} file_kind;

static const file_kind MANIFEST = {"ebbkvMAN", code_manifest};
static const file_kind SHARD = {"ebbkvSHD", code_shard};

static status encode(const file_kind *kind, const void *value, buffer *bytes, size_t *size)
{
    text out = {.bytes = *bytes};
    codec io = {.out = &out};
    uint32_t version = FORMAT_VERSION;
    text_append_bytes(&out, kind->magic, MAGIC_BYTES);
    CODE(&io, version);
    kind->code(&io, version, (void *)value); /* which writes back only what it read */
    uint32_t crc = crc32c(0, out.bytes.data, out.length);
    CODE(&io, crc);
    *bytes = out.bytes;
    *size = out.length;
    return out.result;
}

static status decode(const file_kind *kind, const char *bytes, size_t size, const char *name,
                     void *value)
{
    uint32_t version;
    uint32_t crc;
    size_t head = MAGIC_BYTES + sizeof version;
    if (size < head + sizeof crc || memcmp(bytes, kind->magic, MAGIC_BYTES) != 0)
        return FAIL(STATUS_CORRUPT, "%s is damaged: it does not start as an ebbkv manifest", name);
    memcpy(&version, bytes + MAGIC_BYTES, sizeof version);
    memcpy(&crc, bytes + size - sizeof crc, sizeof crc);
    bool intact = crc == crc32c(0, bytes, size - sizeof crc);
    if (version > FORMAT_VERSION)
        return FAIL(
            STATUS_INCOMPATIBLE,
            "%s %shas format version %u, newer than the %d that this release of ebbkv reads", name,
            intact ? "" : "is damaged, or ", version, FORMAT_VERSION);
    if (!version || !intact)
        return FAIL(STATUS_CORRUPT, "%s is damaged: its checksum does not match", name);

    codec io = {.in = bytes + head, .left = size - head - sizeof crc};
    kind->code(&io, version, value);
    code_expect(&io, io.left == 0);
    if (io.result == STATUS_CORRUPT)
        return FAIL(STATUS_CORRUPT, "%s is damaged: its contents are malformed", name);
    return io.result;
}

status manifest_encode(const manifest *stored, buffer *bytes, size_t *size)
{
    return encode(&MANIFEST, stored, bytes, size);
}

status shard_manifest_encode(const shard_manifest *stored, buffer *bytes, size_t *size)
{
    return encode(&SHARD, stored, bytes, size);
}

status manifest_decode(const void *bytes, size_t size, const char *name, manifest *stored)
{
    *stored = (manifest){0};
    return decode(&MANIFEST, bytes, size, name, stored);
}

status shard_manifest_decode(const void *bytes, size_t size, const char *name,
                             shard_manifest *stored)
{
    *stored = (shard_manifest){0};
    return decode(&SHARD, bytes, size, name, stored);
}

uint32_t manifest_find_table(const manifest *stored, const char *name)
{
    for (uint32_t number = 0; number < stored->table_count; number++)
        if (strcmp(stored->tables[number].name, name) == 0) return number;
    return NO_TABLE;
}

uint64_t manifest_origin(const manifest *stored)
{
    uint64_t origin = hash_of_string(stored->step, lineage_print(&stored->lineage).chars);
    /* Older formats record no time, so only their files tell two of one step apart. */
    for (uint32_t rank = 0; stored->time == 0 && rank < stored->ranks; rank++)
        origin = hash_combine(origin, stored->shards[rank].crc);
    uint64_t time;
    memcpy(&time, &stored->time, sizeof time);
    return hash_combine(origin, time);
}

static void files_free(stored_file *files, uint32_t count)
{
    for (uint32_t i = 0; files && i < count; i++) free(files[i].name);
    free(files);
}

void manifest_free(manifest *stored)
{
    files_free(stored->attached, stored->attached_count);
    for (uint32_t t = 0; stored->tables && t < stored->table_count; t++)
        free(stored->tables[t].name);
    free(stored->tables);
    free(stored->config);
    free(stored->shards);
    *stored = (manifest){0};
}

void shard_manifest_free_files(shard_manifest *stored)
{
    files_free(stored->files, stored->file_count);
    stored->files = NULL;
    stored->file_count = 0;
}

void shard_manifest_free(shard_manifest *stored)
{
    shard_manifest_free_files(stored);
    free(stored->rows);
    free(stored->rules);
    free(stored->resident);
    *stored = (shard_manifest){0};
}

static int compare_files(const void *a, const void *b)
{
    return strcmp(((const stored_file *)a)->name, ((const stored_file *)b)->name);
}

const stored_file *shard_manifest_find(const shard_manifest *stored, const char *name)
{
    if (!stored->file_count) return NULL;
    return bsearch(&(stored_file){.name = (char *)name}, stored->files, stored->file_count,
                   sizeof *stored->files, compare_files);
}

uint64_t shard_manifest_bytes(const shard_manifest *stored)
{
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < stored->file_count; i++) bytes += stored->files[i].digest.size;
    return bytes;
}

void stored_files_sort(stored_file *files, uint32_t count)
{
    if (count) qsort(files, count, sizeof *files, compare_files);
}
