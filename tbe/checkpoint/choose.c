/* What opening, refreshing and restoring share: picking a checkpoint and matching it to a config.
 */
#include "tbe/checkpoint/choose.h"

#include "tbe/store/store.h"

#include <stdlib.h>

void storage_close(store_files *files)
{
    scratch_remove(&files->scratch);
    writer_lock_release(files->lock);
    shard_manifest_free(&files->ancestor.shard);
    free(files->left_behind);
}

static status share_choice(collective *group, status own, checkpoint_id *id)
{
    TRY(collective_agree(group, own, 0, id->serial));
    id->serial = collective_value(group, 0);
    TRY(collective_agree(group, STATUS_OK, 0, id->step));
    id->step = collective_value(group, 0);
    return STATUS_OK;
}

status checkpoint_choose(ebb_store *store, status own, const uint64_t *step, bool collective,
                         chosen_checkpoint *chosen)
{
    const char *path = store->files.path.chars;
    if (own == STATUS_OK && store->files.has_path && (!collective || store->comm.rank == 0))
        own = checkpoint_find(path, step, &chosen->id, &chosen->hold);
    TRY(collective ? share_choice(&store->group, own, &chosen->id) : own);

    if (chosen->id.serial)
        own = checkpoint_advise(path, chosen->id,
                                checkpoint_read_manifest(path, chosen->id, &chosen->stored));
    else if (store->readonly)
        own = FAIL(STATUS_NOT_FOUND, "%s has no checkpoint for a readonly store to open", path);
    return collective ? collective_agree(&store->group, own, 0, 0) : own;
}

void checkpoint_release(chosen_checkpoint *chosen)
{
    manifest_free(&chosen->stored);
    checkpoint_release_hold(&chosen->hold);
}

static status check_unchanged(const table_settings *table, const stored_table *stored)
{
    if (table->shape.dim != stored->shape.dim)
        return FAIL(STATUS_INCOMPATIBLE,
                    "table \"%s\" has dim %u in the checkpoint, but %u in the config", table->name,
                    stored->shape.dim, table->shape.dim);
    if (table->shape.type != stored->shape.type)
        return FAIL(STATUS_INCOMPATIBLE,
                    "table \"%s\" has dtype %s in the checkpoint, but %s in the config",
                    table->name, dtype_name(stored->shape.type), dtype_name(table->shape.type));
    if (table->optimizer.type != stored->optimizer ||
        table->shape.state_floats != stored->shape.state_floats)
        return FAIL(STATUS_INCOMPATIBLE,
                    "table \"%s\" has optimizer type %s in the checkpoint, but %s in the config",
                    table->name, optimizer_name((optimizer_type)stored->optimizer),
                    optimizer_name(table->optimizer.type));
    return STATUS_OK;
}

status checkpoint_match_tables(const ebb_store *store, const chosen_checkpoint *chosen,
                               uint32_t *numbers)
{
    const manifest *stored = &chosen->stored;
    const uint32_t unmatched = UINT32_MAX;
    for (uint32_t t = 0; t < store->config.table_count; t++) numbers[t] = unmatched;
    for (uint32_t number = 0; number < stored->table_count; number++) {
        uint32_t t;
        if (store_find_table(store, stored->tables[number].name, &t) == STATUS_OK) {
            if (numbers[t] != unmatched)
                return FAIL(STATUS_CORRUPT, "the checkpoint lists table \"%s\" twice",
                            stored->tables[number].name);
            TRY(check_unchanged(&store->config.tables[t], &stored->tables[number]));
            numbers[t] = number;
        } else if (!store->readonly) {
            return FAIL(STATUS_INCOMPATIBLE,
                        "the checkpoint has a table \"%.255s\" that the config lacks, and its rows "
                        "would be lost",
                        stored->tables[number].name);
        }
    }
    for (uint32_t t = 0, next = stored->table_count; t < store->config.table_count; t++) {
        if (numbers[t] != unmatched) continue;
        if (store->readonly)
            return FAIL(STATUS_INCOMPATIBLE, "the checkpoint has no table \"%s\"",
                        store->config.tables[t].name);
        numbers[t] = next++;
    }
    return STATUS_OK;
}

void checkpoint_restore_state(ebb_store *store, const manifest *stored, const shard_manifest *shard)
{
    /* Ranks that were not in lockstep keep their own steps, as long as they still are not. */
    bool own_step = stored->ranks == store->comm.ranks && store->config.eviction.local;
    store->shard.now =
        (moment){(uint32_t)(own_step ? shard->step : stored->step) + 1, shard->second};
    store->updates = shard->updates;
    store->clock_started = shard->clock_started;
    store->clock_origin = shard->clock_origin;
    for (uint32_t t = 0; t < store->config.table_count; t++) {
        uint32_t number = store->shard.tables[t].number;
        if (number < stored->table_count &&
            stored->tables[number].configured_lr == store->config.tables[t].optimizer.lr)
            store->learning_rates[t] = stored->tables[number].lr;
    }
}
