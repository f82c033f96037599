#include "kvstore/checkpoint/reader.h"

#include "kvstore/memory/fill.h"

#include <stdlib.h>

static status open_shard(const chosen_checkpoint *chosen, uint32_t rank,
                         const checkpoint_reader *known, checkpoint_reader *self)
{
    const char *path = chosen->path;
    shard_manifest *shard = &self->shards[rank - self->first_rank];
    bool was_open = known && rank - known->first_rank < known->shard_count;
    const shard_manifest *old = was_open ? &known->shards[rank - known->first_rank] : NULL;
    TRY(checkpoint_read_shard(path, chosen->id, &chosen->stored, rank, shard));
    if (!self->unverified) TRY(checkpoint_verify_shard(path, chosen->id, rank, shard, old));
    file_path folder;
    TRY(checkpoint_shard_folder(path, chosen->id, rank, &folder));
    stored_shard stored = checkpoint_stored_shard(&chosen->stored, rank, shard, folder.chars);
    return reader_add_shard(self->rows, &stored);
}

/* A run that starts over on the same path repeats serials and steps, but not its files. */
uint64_t checkpoint_identity(const chosen_checkpoint *chosen)
{
    uint64_t identity = hash_combine(chosen->id.serial, manifest_origin(&chosen->stored));
    for (uint32_t rank = 0; rank < chosen->stored.ranks; rank++)
        identity = hash_combine(identity, chosen->stored.shards[rank].crc);
    return identity;
}

status checkpoint_reader_open(const chosen_checkpoint *chosen, uint32_t first_rank,
                              uint32_t last_rank, const disk_settings *settings,
                              const checkpoint_reader *known, checkpoint_reader *self)
{
    const manifest *stored = &chosen->stored;
    TRY(ALLOC(self->shards, last_rank - first_rank + 1));
    self->id = chosen->id;
    self->identity = checkpoint_identity(chosen);
    self->first_rank = first_rank;
    self->shard_count = last_rank - first_rank + 1;

    row_shape *shapes;
    TRY(ALLOC(shapes, stored->table_count));
    for (uint32_t number = 0; number < stored->table_count; number++)
        shapes[number] = stored->tables[number].shape;
    /* Shards that overlap look each other's rows up. */
    bool needs_index = !self->only_streamed || (!stored->by_owner && self->shard_count > 1);
    reader_options options = {&(disk_tables){stored->table_count, .shapes = shapes}, *settings,
                              self->shard_count, !needs_index, known ? known->rows : NULL};
    status result = reader_create(&options, &self->rows);
    free(shapes);
    for (uint32_t rank = first_rank; rank <= last_rank && result == STATUS_OK; rank++)
        result = open_shard(chosen, rank, known, self);
    TRY(result);
    self->is_pinned = stored->attached_count || !reader_has_files_open(self->rows);
    self->pin = NO_PIN;
    return self->is_pinned ? checkpoint_pin(chosen->path, chosen->id, &self->pin) : STATUS_OK;
}

status checkpoint_reader_open_unverified(const chosen_checkpoint *chosen, uint32_t first_rank,
                                         uint32_t last_rank, const disk_settings *settings,
                                         bool with_index, checkpoint_reader *self)
{
    checkpoint_reader_close(self);
    *self = (checkpoint_reader){.only_streamed = !with_index, .unverified = true};
    return checkpoint_reader_open(chosen, first_rank, last_rank, settings, NULL, self);
}

void checkpoint_reader_close(checkpoint_reader *self)
{
    reader_close(self->rows);
    if (self->is_pinned) checkpoint_unpin(&self->pin);
    for (uint32_t i = 0; i < self->shard_count; i++) shard_manifest_free(&self->shards[i]);
    free(self->shards);
    *self = (checkpoint_reader){0};
}

void checkpoint_reader_serve(const checkpoint_reader *self, row_shard *shard,
                             const uint32_t *numbers, size_t budget)
{
    fill_serve(shard, self->rows, numbers, budget);
}
