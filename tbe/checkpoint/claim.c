#include "tbe/checkpoint/claim.h"

#include "tbe/checkpoint/choose.h"

/* What rank 0 tells the others. */
typedef union findings {
    struct {
        path_rule rule;
        checkpoint_id probe;
    };
    int64_t words[6];
} findings;

_Static_assert(sizeof(findings) == sizeof((findings){0}).words, "the words cover the findings");

/* The probe is an empty checkpoint at a random step. So no other folder has one of its name, and
 * what a kill leaves is removed like any checkpoint that is incomplete. */
static status begin_probe(const char *path, checkpoint_id *probe)
{
    lineage random;
    uint64_t step;
    TRY(lineage_draw(&random));
    memcpy(&step, random.bytes, sizeof step);
    return checkpoint_begin(path, step, probe);
}

status path_claim(collective *group, const chosen_checkpoint *chosen, uint32_t named_keep,
                  path_rule *rule)
{
    const char *path = chosen->path;
    const communicator *comm = group->comm;
    *rule = (path_rule){.lineage = chosen->stored.lineage, .keep = named_keep};
    rule->is_named = named_keep > 0;
    if (!path) return collective_agree(group, lineage_draw(&rule->lineage), 0, 0);
    if (comm->ranks == 1) return path_rule_complete(path, rule);

    findings found = {.words = {0}};
    status result = STATUS_OK;
    if (comm->rank == 0) {
        found.rule = *rule;
        result = path_rule_complete(path, &found.rule);
        if (result == STATUS_OK) result = begin_probe(path, &found.probe);
    }
    checkpoint_id own_probe = found.probe;
    result = collective_sum(group, result, found.words, COUNT_OF(found.words));
    if (result == STATUS_OK)
        result = collective_agree(group, checkpoint_check_shared(comm, path, found.probe), 0, 0);
    *rule = found.rule;
    failure outcome;
    failure_capture(&outcome, result);
    if (own_probe.serial) (void)checkpoint_remove(path, own_probe);
    return failure_raise(&outcome);
}
