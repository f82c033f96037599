#include "kvstore/checkpoint/prune.h"

#include "kvstore/checkpoint/contents.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

enum { MARK_BYTES = 16 };

/* ---- Records ---- */

status checkpoint_mark_pulled(const char *folder, uint32_t keep)
{
    file_path draft, mark;
    char line[MARK_BYTES];
    TRY(path_format(&draft, "%s/" PULLED_DRAFT, folder));
    TRY(path_format(&mark, "%s/" PULLED, folder));
    TRY(file_write(draft.chars, line, (size_t)snprintf(line, sizeof line, "%u\n", keep)));
    TRY(file_rename(draft.chars, mark.chars));
    return file_sync(folder);
}

static status read_mark(const char *folder, prune_record *record)
{
    file_path mark;
    TRY(path_format(&mark, "%s/" PULLED, folder));
    buffer bytes = {0};
    size_t size;
    char line[MARK_BYTES] = "", *end;
    status result = file_read(mark.chars, sizeof line - 1, &bytes, &size);
    if (result == STATUS_OK && size) memcpy(line, bytes.data, size);
    buffer_free(&bytes);
    if (result != STATUS_OK) return result == STATUS_NOT_FOUND ? STATUS_OK : result;
    unsigned long long keep = strtoull(line, &end, 10);
    if (!keep || keep > UINT32_MAX || strcmp(end, "\n") != 0)
        return FAIL(STATUS_CORRUPT, "%s is damaged", mark.chars);
    record->pruning = PRUNE_BY_COUNT;
    record->keep = (uint32_t)keep;
    record->is_pulled = true;
    return STATUS_OK;
}

status checkpoint_read_record(const char *path, checkpoint_id id, prune_record *record)
{
    file_path folder;
    struct stat info;
    *record = (prune_record){.pruning = PRUNE_NEVER};
    TRY(checkpoint_folder(path, id, &folder));
    /* A link leads to a checkpoint of another path. */
    if (lstat(folder.chars, &info) == 0 && S_ISLNK(info.st_mode)) return STATUS_OK;
    manifest stored;
    status result = checkpoint_read_manifest(path, id, &stored);
    prune_record found = {stored.pruning, stored.keep, stored.lineage,
                          .is_converted = stored.conversion != 0, .steps_used = stored.steps_used};
    manifest_free(&stored);
    if (result == STATUS_OK) result = read_mark(folder.chars, &found);
    if (result == STATUS_OK) *record = found;
    return result == STATUS_CORRUPT || result == STATUS_INCOMPATIBLE ? STATUS_OK : result;
}

/* ---- The rule ---- */

static bool lets_go(const path_rule *rule, const prune_record *record)
{
    if (rule->is_pull) return record->is_pulled;
    if (record->pruning == PRUNE_NEVER) return false;
    if (!lineage_is_known(&record->lineage)) return rule->is_named;
    return lineages_match(&record->lineage, &rule->lineage);
}

/* Trainers and `pull` each record a count. Where both have written, the higher count holds. */
static status find_rule(const char *path, const checkpoint_id *ids, size_t count, path_rule *rule)
{
    uint32_t trained = 0, pulled = 0;
    while (count-- && !(rule->is_pull && pulled)) {
        prune_record record;
        TRY(checkpoint_read_record(path, ids[count], &record));
        if (!record.keep) continue;
        if (!record.is_pulled && !lineage_is_known(&rule->lineage)) rule->lineage = record.lineage;
        uint32_t *newest = record.is_pulled ? &pulled : &trained;
        if (!*newest && lets_go(rule, &record)) *newest = record.keep;
    }
    if (!rule->keep) rule->keep = trained || pulled ? MAX(trained, pulled) : DEFAULT_KEEP;
    return STATUS_OK;
}

status path_rule_complete(const char *path, path_rule *rule)
{
    checkpoint_id *ids;
    size_t count;
    TRY(checkpoint_list(path, &ids, &count));
    status result = find_rule(path, ids, count, rule);
    free(ids);
    TRY(result);
    return lineage_is_known(&rule->lineage) ? STATUS_OK : lineage_draw(&rule->lineage);
}

/* ---- Steps that come again ---- */

status path_note_steps(const char *path, manifest *written)
{
    checkpoint_id *ids;
    size_t count;
    TRY(checkpoint_list(path, &ids, &count));
    status result = STATUS_OK;
    for (size_t i = 0; i < count && result == STATUS_OK; i++) {
        prune_record record;
        result = checkpoint_read_record(path, ids[i], &record);
        written->steps_used = MAX(written->steps_used, MAX(ids[i].step + 1, record.steps_used));
    }
    free(ids);
    return result;
}

/* ---- Pruning ---- */

typedef struct kept_step {
    uint64_t step;
    bool is_replaced; /* a checkpoint that was written later has taken the place of the others */
} kept_step;

typedef struct selection {
    const char *path;
    const path_rule *rule;
    kept_step *steps;
    size_t step_count;
    size_t most_steps; /* that the counts of the checkpoints so far have let stay */
} selection;

/* Call it for the newest checkpoint first. What a count has once let go, but a reader had pinned,
 * still goes after the count has been raised: it may hold an erased row. */
static bool stays(selection *kept, uint64_t step, const prune_record *record)
{
    kept_step *own = kept->steps, *end = kept->steps + kept->step_count;
    while (own < end && own->step != step) own++;
    if (own == end && kept->step_count == kept->rule->keep) return false;
    if (record->keep && (size_t)(own - kept->steps) >= kept->most_steps) return false;
    if (own == end) kept->steps[kept->step_count++] = (kept_step){step, false};
    /* A count has pruned only what its own writer lets go, and nothing without a lineage. */
    bool has_pruned = record->is_pulled ? kept->rule->is_pull : lineage_is_known(&record->lineage);
    if (record->keep && has_pruned)
        kept->most_steps = MIN(kept->most_steps, kept->step_count - 1 + record->keep);
    if (own->is_replaced) return false;
    own->is_replaced = record->pruning != PRUNE_BY_COUNT_BESIDE;
    return true;
}

/* Keeps only the surplus in `ids`, which are oldest first. */
static status select_surplus(selection *kept, checkpoint_id *ids, size_t *count)
{
    size_t first = *count;
    for (size_t i = *count; i-- > 0;) {
        prune_record record;
        TRY(checkpoint_read_record(kept->path, ids[i], &record));
        if (lets_go(kept->rule, &record) && !stays(kept, ids[i].step, &record))
            ids[--first] = ids[i];
    }
    *count -= first;
    memmove(ids, ids + first, *count * sizeof *ids);
    return STATUS_OK;
}

status checkpoint_list_surplus(const char *path, const path_rule *rule,
                               const pending_checkpoint *pending, checkpoint_id **ids,
                               size_t *count)
{
    ASSERT(rule->keep);
    TRY(checkpoint_list(path, ids, count));
    selection kept = {.path = path, .rule = rule, .most_steps = SIZE_MAX};
    status result = ALLOC(kept.steps, *count + 1);
    if (result == STATUS_OK && pending)
        (void)stays(&kept, pending->id.step, &(prune_record){.pruning = pending->pruning});
    if (result == STATUS_OK) result = select_surplus(&kept, *ids, count);
    free(kept.steps);
    if (result != STATUS_OK) free(*ids);
    return result;
}

status checkpoint_prune(const char *path, const path_rule *rule)
{
    checkpoint_id *ids;
    size_t count;
    TRY(checkpoint_list_surplus(path, rule, NULL, &ids, &count));
    status result = STATUS_OK;
    for (size_t i = 0; i < count && result == STATUS_OK; i++)
        result = checkpoint_remove(path, ids[i]);
    free(ids);
    return result == STATUS_OK ? checkpoint_remove_incomplete(path) : result;
}
