#include "tbe/checkpoint/choose.h"

#include "kvstore/checkpoint/reader.h"

#include <errno.h>
#include <inttypes.h>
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

status checkpoint_choose_since(uint64_t step, chosen_checkpoint *chosen)
{
    TRY(checkpoint_choose(NULL, STATUS_OK, &step, true, chosen));
    if (step >= chosen->stored.steps_used) return STATUS_OK;
    return FAIL(STATUS_NOT_FOUND,
                "%s has reached step %" PRIu64 " more than once, as after an erase or an import "
                "between two steps, or after going back. Your rows may be those of an earlier "
                "checkpoint of that step, so apply all rows again",
                chosen->path, step);
}

void checkpoint_release(chosen_checkpoint *chosen)
{
    manifest_free(&chosen->stored);
    checkpoint_unpin(&chosen->pin);
}

rank_span checkpoint_served_ranks(const collective *group, const manifest *stored)
{
    const communicator *comm = group ? group->comm : NULL;
    if (comm && stored->by_owner && group->routed) {
        hash_range own = owner_range(comm->rank, comm->ranks);
        return (rank_span){hash_owner(own.first, stored->ranks),
                           hash_owner(own.last, stored->ranks)};
    }
    if (comm && !stored->by_owner && !group->routed && stored->ranks == comm->ranks)
        return (rank_span){comm->rank, comm->rank};
    return (rank_span){0, stored->ranks - 1};
}
