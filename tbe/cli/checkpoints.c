/* `ebbkv info` and `ebbkv verify`. They only read, and may run beside a trainer. */
#include "kvstore/checkpoint/contents.h"
#include "kvstore/checkpoint/prune.h"
#include "tbe/cli/commands.h"
#include "tbe/config/settings.h"
#include "tbe/config/units.h"

#include <inttypes.h>
#include <stdlib.h>
#include <time.h>

/* What the manifests say of a checkpoint. */
typedef struct summary {
    manifest stored;
    uint64_t bytes;
    prune_record record;
    uint64_t *rows_in_memory, *rows; /* by table */
} summary;

typedef struct survey {
    const request *asked;
    report *out;
    bool verifies;
    size_t seen, damaged;
    summary newest; /* the newest checkpoint that is not damaged */
} survey;

static void summary_free(summary *facts)
{
    manifest_free(&facts->stored);
    free(facts->rows_in_memory);
    free(facts->rows);
    *facts = (summary){0};
}

static status summarize(const char *path, checkpoint_id id, summary *facts)
{
    TRY(checkpoint_read_manifest(path, id, &facts->stored));
    TRY(checkpoint_read_record(path, id, &facts->record));
    TRY(ALLOC(facts->rows_in_memory, facts->stored.table_count));
    TRY(ALLOC(facts->rows, facts->stored.table_count));
    for (uint32_t rank = 0; rank < facts->stored.ranks; rank++) {
        shard_manifest shard;
        status result = checkpoint_read_shard(path, id, &facts->stored, rank, &shard);
        if (result == STATUS_OK) {
            facts->bytes += shard_manifest_bytes(&shard);
            for (uint32_t i = 0; i < shard.table_count; i++) {
                facts->rows_in_memory[i] +=
                    shard.resident[i].admitted + shard.resident[i].unadmitted;
                if (shard.rows) facts->rows[i] += shard.rows[i];
            }
        }
        shard_manifest_free(&shard);
        TRY(result);
    }
    return STATUS_OK;
}

/* Older formats, and their conversions, record neither the time nor the lineage. */
static void report_origin(const manifest *stored, report *out)
{
    char when[64];
    struct tm parts;
    if (!lineage_is_known(&stored->lineage)) return;
    time_t seconds = (time_t)fmin(stored->time, UINT32_MAX);
    (void)strftime(when, sizeof when, "%FT%TZ", gmtime_r(&seconds, &parts));
    lineage_text hex = lineage_print(&stored->lineage);
    text_append(&out->plain, ", %s, lineage %s", when, hex.chars);
    json_string(&out->json, "time", when);
    json_string(&out->json, "lineage", hex.chars);
}

static void report_rule(const summary *facts, report *out)
{
    const prune_record *record = &facts->record;
    const char *kind = record->is_pulled                     ? "pulled"
                       : facts->stored.conversion            ? "converted"
                       : record->pruning == PRUNE_NEVER      ? "copy"
                       : record->pruning == PRUNE_UNRECORDED ? "older format"
                                                             : "trained";
    text_append(&out->plain, ", %s", kind);
    json_string(&out->json, "kind", kind);
    if (!record->keep) return;
    text_append(&out->plain, " with keep %u", record->keep);
    json_count(&out->json, "keep", record->keep);
}

static void report_checkpoint(const survey *job, checkpoint_id id, const summary *facts,
                              bool is_sound)
{
    report *out = job->out;
    file_path folder = {""};
    (void)checkpoint_folder(job->asked->subject, id, &folder);
    text_append(&out->plain, "step %" PRIu64 ": ", id.step);
    json_open(&out->json, NULL, JSON_OBJECT);
    json_count(&out->json, "step", id.step);
    json_string(&out->json, "folder", folder.chars);
    if (is_sound) {
        text_append(&out->plain, "%s%u rank%s, %s", job->verifies ? "whole, " : "",
                    facts->stored.ranks, facts->stored.ranks == 1 ? "" : "s",
                    size_label((int64_t)facts->bytes).chars);
        json_count(&out->json, "ranks", facts->stored.ranks);
        json_count(&out->json, "bytes", facts->bytes);
        if (!job->verifies) {
            report_origin(&facts->stored, out);
            report_rule(facts, out);
            text_append(&out->plain, "\n  in %s", folder.chars);
        }
        text_append(&out->plain, "\n");
    } else {
        text_append(&out->plain, "%s\n", status_message());
        json_string(&out->json, "error", status_message());
    }
    json_literal(&out->json, "ok", is_sound ? "true" : "false");
    json_close(&out->json);
}

static void examine(survey *job, checkpoint_id id)
{
    summary facts = {0};
    status result = summarize(job->asked->subject, id, &facts);
    if (result == STATUS_OK && job->verifies) result = checkpoint_verify(job->asked->subject, id);
    report_checkpoint(job, id, &facts, result == STATUS_OK);
    job->seen++;
    job->damaged += result != STATUS_OK;
    summary_free(result == STATUS_OK ? &job->newest : &facts);
    if (result == STATUS_OK) job->newest = facts;
}

/* Passes over a checkpoint that a trainer has pruned since it was listed. */
static status examine_if_current(survey *job, checkpoint_id id)
{
    int pin = NO_PIN;
    status result = checkpoint_pin(job->asked->subject, id, &pin);
    if (result == STATUS_OK) examine(job, id);
    checkpoint_unpin(&pin);
    return result == STATUS_NOT_FOUND ? STATUS_OK : result;
}

static status examine_all(survey *job)
{
    const request *asked = job->asked;
    checkpoint_id *ids, chosen;
    size_t count;
    /* One checkpoint is held throughout, so that it is shown however fast a trainer prunes. */
    int pin = NO_PIN;
    status result = checkpoint_find(asked->subject, asked->step, &chosen, &pin);
    if (result == STATUS_OK && !chosen.serial)
        result = FAIL(STATUS_NOT_FOUND, "there is no checkpoint in %s", asked->subject);
    if (result == STATUS_OK) result = checkpoint_list(asked->subject, &ids, &count);
    if (result == STATUS_OK) {
        json_open(&job->out->json, "checkpoints", JSON_ARRAY);
        for (size_t i = 0; i < count && result == STATUS_OK; i++) {
            if (ids[i].serial == chosen.serial)
                examine(job, chosen);
            else if (!asked->step)
                result = examine_if_current(job, ids[i]);
        }
        json_close(&job->out->json);
        free(ids);
    }
    checkpoint_unpin(&pin);
    return result;
}

static void report_tables(const summary *facts, report *out)
{
    text_append(&out->plain, "\nTables at step %" PRIu64 ":\n", facts->stored.step);
    json_count(&out->json, "step", facts->stored.step);
    json_open(&out->json, "tables", JSON_OBJECT);
    bool has_rows = facts->stored.version >= 3;
    for (uint32_t i = 0; i < facts->stored.table_count; i++) {
        const stored_table *table = &facts->stored.tables[i];
        const char *optimizer = optimizer_name((optimizer_type)table->optimizer);
        text_append(&out->plain, "  %s: dim %u, %s, %s at lr %s, ", table->name, table->shape.dim,
                    dtype_name(table->shape.type), optimizer, print_number(table->lr).chars);
        if (has_rows) text_append(&out->plain, "%" PRIu64 " rows, of which ", facts->rows[i]);
        text_append(&out->plain, "%" PRIu64 "%s were in memory\n", facts->rows_in_memory[i],
                    has_rows ? "" : " rows");
        json_open(&out->json, table->name, JSON_OBJECT);
        json_count(&out->json, "dim", table->shape.dim);
        json_string(&out->json, "dtype", dtype_name(table->shape.type));
        json_string(&out->json, "optimizer", optimizer);
        json_literal(&out->json, "lr", print_number(table->lr).chars);
        if (has_rows) json_count(&out->json, "rows", facts->rows[i]);
        json_count(&out->json, "rows_in_memory", facts->rows_in_memory[i]);
        json_close(&out->json);
    }
    json_close(&out->json);
}

static status run_survey(const request *asked, bool verifies, report *out)
{
    survey job = {.asked = asked, .out = out, .verifies = verifies};
    status result = examine_all(&job);
    bool any_sound = job.damaged < job.seen;
    if (any_sound && !verifies) report_tables(&job.newest, out);
    if (result == STATUS_OK && job.damaged) {
        result =
            FAIL(STATUS_CORRUPT, "%zu of %zu checkpoints cannot be used", job.damaged, job.seen);
        if (any_sound && verifies)
            status_set_message("%s. The newest whole one is at step %" PRIu64, status_message(),
                               job.newest.stored.step);
    }
    summary_free(&job.newest);
    return result;
}

status run_info(const request *asked, report *out)
{
    return run_survey(asked, false, out);
}

status run_verify(const request *asked, report *out)
{
    return run_survey(asked, true, out);
}
