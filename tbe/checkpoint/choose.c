#include "tbe/checkpoint/choose.h"

#include "kvstore/checkpoint/reader.h"

#include <errno.h>
#include <unistd.h>

static status share_choice(collective *group, status own, checkpoint_id *id)
{
    TRY(collective_agree(group, own, 0, id->serial));
    id->serial = collective_value(group, 0);
    TRY(collective_agree(group, STATUS_OK, 0, id->step));
    id->step = collective_value(group, 0);
    return STATUS_OK;
}

#define SHARE_IT "Give all ranks one folder, on a file system that they share"

status checkpoint_check_shared(const communicator *comm, const char *path, checkpoint_id id)
{
    file_path folder;
    TRY(checkpoint_folder(path, id, &folder));
    if (access(folder.chars, F_OK) == 0) return STATUS_OK;
    if (errno != ENOENT) return file_error("look at", folder.chars);
    return FAIL(STATUS_RANK_MISMATCH, "rank %u does not see in %s what rank 0 sees. " SHARE_IT,
                comm->rank, path);
}

static status compare_choices(collective *group, status own, const chosen_checkpoint *chosen)
{
    TRY(collective_agree(group, own, 0, own == STATUS_OK ? checkpoint_identity(chosen) : 0));
    for (uint32_t r = 1; r < group->comm->ranks; r++)
        if (collective_value(group, r) != collective_value(group, 0))
            return FAIL(STATUS_RANK_MISMATCH,
                        "ranks 0 and %u see different checkpoints in %s. " SHARE_IT, r,
                        chosen->path);
    return STATUS_OK;
}

status checkpoint_choose(collective *group, status own, const uint64_t *step, bool for_reader,
                         chosen_checkpoint *chosen)
{
    const char *path = chosen->path;
    if (own == STATUS_OK && path && (!group || group->comm->rank == 0))
        own = checkpoint_find(path, step, &chosen->id, &chosen->pin);
    TRY(group ? share_choice(group, own, &chosen->id) : own);

    if (!chosen->id.serial && for_reader)
        own = FAIL(STATUS_NOT_FOUND, "%s has no checkpoint for a readonly store to open", path);
    if (chosen->id.serial && group) own = checkpoint_check_shared(group->comm, path, chosen->id);
    if (chosen->id.serial && own == STATUS_OK)
        own = checkpoint_advise(path, chosen->id,
                                checkpoint_read_manifest(path, chosen->id, &chosen->stored));
    return group ? compare_choices(group, own, chosen) : own;
}

void checkpoint_release(chosen_checkpoint *chosen)
{
    manifest_free(&chosen->stored);
    checkpoint_unpin(&chosen->pin);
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

status checkpoint_match_tables(const table_catalog *catalog, const manifest *stored,
                               bool for_reader, uint32_t **matched)
{
    TRY(ALLOC(*matched, catalog->config.table_count));
    uint32_t *numbers = *matched;
    const uint32_t unmatched = UINT32_MAX;
    for (uint32_t t = 0; t < catalog->config.table_count; t++) numbers[t] = unmatched;
    for (uint32_t number = 0; number < stored->table_count; number++) {
        uint32_t t;
        if (catalog_find_table(catalog, stored->tables[number].name, &t) == STATUS_OK) {
            if (numbers[t] != unmatched)
                return FAIL(STATUS_CORRUPT, "the checkpoint lists table \"%s\" twice",
                            stored->tables[number].name);
            TRY(check_unchanged(&catalog->config.tables[t], &stored->tables[number]));
            numbers[t] = number;
        } else if (!for_reader) {
            return FAIL(STATUS_INCOMPATIBLE,
                        "the checkpoint has a table \"%.255s\" that the config lacks, and its rows "
                        "would be lost",
                        stored->tables[number].name);
        }
    }
    for (uint32_t t = 0, next = stored->table_count; t < catalog->config.table_count; t++) {
        if (numbers[t] != unmatched) continue;
        if (for_reader)
            return FAIL(STATUS_INCOMPATIBLE, "the checkpoint has no table \"%s\"",
                        catalog->config.tables[t].name);
        numbers[t] = next++;
    }
    return STATUS_OK;
}
