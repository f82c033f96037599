#include "kvstore/checkpoint/view.h"

#include "kvstore/memory/fill.h"

#include <stdlib.h>

/* `context` has the two shards' manifests. */
static bool is_same_file(const void *context, const char *name)
{
    const shard_manifest *const *shards = context;
    const stored_file *one = shard_manifest_find(shards[0], name),
                      *other = shard_manifest_find(shards[1], name);
    return one && other && one->digest.size == other->digest.size &&
           one->digest.crc == other->digest.crc;
}

static status open_view_shard(const chosen_checkpoint *chosen, uint32_t rank,
                              const checkpoint_view *known, checkpoint_view *view)
{
    const char *path = chosen->path;
    shard_manifest *shard = &view->shards[rank - view->first_rank];
    bool was_open = known && known->first_rank == view->first_rank &&
                    rank - known->first_rank < known->shard_count;
    const shard_manifest *old = was_open ? &known->shards[rank - known->first_rank] : NULL;
    TRY(checkpoint_read_shard(path, chosen->id, &chosen->stored, rank, shard));
    TRY(checkpoint_verify_shard(path, chosen->id, rank, shard, old));
    file_path folder;
    TRY(checkpoint_shard_folder(path, chosen->id, rank, &folder));
    return tier_attach(view->cold,
                       &(stored_shard){folder.chars, manifest_range(&chosen->stored, rank),
                                       shard->file_count, shard->rules, view->only_streamed,
                                       old ? known->cold : NULL, is_same_file,
                                       (const shard_manifest *[]){old, shard}});
}

/* A run that starts over on the same path repeats serials and steps, but not its files. */
uint64_t checkpoint_identity(const chosen_checkpoint *chosen)
{
    uint64_t identity = hash_combine(chosen->id.serial, chosen->id.step);
    for (uint32_t rank = 0; rank < chosen->stored.ranks; rank++)
        identity = hash_combine(identity, chosen->stored.shards[rank].crc);
    return identity;
}

status view_open(const chosen_checkpoint *chosen, uint32_t first_rank, uint32_t last_rank,
                 const disk_settings *settings, const checkpoint_view *known, checkpoint_view *view)
{
    const manifest *stored = &chosen->stored;
    TRY(ALLOC(view->shards, last_rank - first_rank + 1));
    view->identity = checkpoint_identity(chosen);
    view->first_rank = first_rank;
    view->shard_count = last_rank - first_rank + 1;

    row_shape *shapes;
    TRY(ALLOC(shapes, stored->table_count));
    for (uint32_t number = 0; number < stored->table_count; number++)
        shapes[number] = stored->tables[number].shape;
    tier_options options = {shapes, stored->table_count, *settings};
    status result = tier_create_readonly(&options, view->shard_count, &view->cold);
    free(shapes);
    for (uint32_t rank = first_rank; rank <= last_rank && result == STATUS_OK; rank++)
        result = open_view_shard(chosen, rank, known, view);
    TRY(result);
    view->is_held = !tier_holds_files(view->cold);
    view->hold = NO_HOLD;
    return view->is_held ? checkpoint_hold(chosen->path, chosen->id, &view->hold) : STATUS_OK;
}

void view_close(checkpoint_view *view)
{
    tier_destroy(view->cold);
    if (view->is_held) checkpoint_release_hold(&view->hold);
    for (uint32_t i = 0; i < view->shard_count; i++) shard_manifest_free(&view->shards[i]);
    free(view->shards);
    *view = (checkpoint_view){0};
}

void view_serve(const checkpoint_view *view, row_shard *shard, const uint32_t *numbers,
                size_t budget)
{
    fill_serve(shard, view->cold, numbers, budget);
}

void view_end_loading(const checkpoint_view *view)
{
    tier_end_loading(view->cold);
}
