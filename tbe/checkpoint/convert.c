#include "tbe/checkpoint/convert.h"

#include "eviction/min_free.h"
#include "kvstore/base/log.h"
#include "kvstore/checkpoint/attached.h"
#include "kvstore/checkpoint/reader.h"
#include "tbe/checkpoint/choose.h"
#include "tbe/checkpoint/convert_shard.h"
#include "tbe/checkpoint/convert_tables.h"

#include <inttypes.h>
#include <stdlib.h>

typedef struct convert_job {
    const ebb_convert_options *options;
    file_path source_path, dest_path;
    chosen_checkpoint source, newest, base; /* `newest` is in dest, and `base` beside the source */
    table_catalog catalog;
    conversion plan;
    row_shape *shapes; /* by number, like the names */
    const char **names;
    meminfo *memory;

    writer_lock *lock;
    scratch_folder scratch;
    path_rule rule;
    checkpoint_id *pruned;
    shard_conversion shards;
    manifest written;
    bool committed;
} convert_job;

/* ---- What to write ---- */

/* What the manifest records of a conversion that these options make of that checkpoint. */
static uint64_t conversion_hash(const convert_job *job, const chosen_checkpoint *from)
{
    uint64_t hash = hash_of_string(checkpoint_identity(from), job->written.config);
    for (uint32_t t = 0; t < job->catalog.config.table_count; t++)
        hash = hash_combine(hash, job->plan.sources[t]);
    return hash_combine(hash, job->options->skip_damaged) | 1;
}

static status describe_result(convert_job *job)
{
    const manifest *source = &job->source.stored;
    const settings *config = &job->catalog.config;
    manifest *written = &job->written;
    *written = (manifest){.step = source->step,
                          .ranks = source->ranks,
                          .by_owner = source->by_owner,
                          .table_count = config->table_count,
                          .lineage = source->lineage,
                          .time = source->time,
                          .pruning = PRUNE_BY_COUNT_BESIDE,
                          .steps_used = source->steps_used};
    TRY(ALLOC(written->shards, written->ranks));
    TRY(ALLOC(written->attached, source->attached_count));
    TRY(ALLOC(written->tables, written->table_count));
    TRY(ALLOC(job->shapes, written->table_count));
    TRY(ALLOC(job->names, written->table_count));
    for (uint32_t t = 0; t < config->table_count; t++) {
        const table_settings *table = &config->tables[t];
        uint32_t number = job->plan.numbers[t];
        if (job->plan.sources[t] == NO_TABLE)
            return FAIL(STATUS_CORRUPT, "the manifest in %s lacks its config's table \"%s\"",
                        job->source.path, table->name);
        const stored_table *from = &source->tables[job->plan.sources[t]];
        bool goes_on = conversion_keeps_state(&job->plan, t);
        written->tables[number] = (stored_table){NULL,
                                                 table->shape,
                                                 table->optimizer.type,
                                                 goes_on ? from->lr : from->configured_lr,
                                                 from->configured_lr,
                                                 goes_on ? from->steps : 0};
        TRY(alloc_string(&written->tables[number].name, table->name));
        job->shapes[number] = table->shape;
        job->names[number] = table->name;
    }
    TRY(settings_describe(config, DESCRIBE_TABLES, &written->config));
    written->conversion = conversion_hash(job, &job->source);
    return STATUS_OK;
}

/* ---- What the destination has ---- */

/* A trainer would resume from the conversion, and so lose what it has learned since. */
static status check_replaceable(const convert_job *job)
{
    const manifest *newest = &job->newest.stored, *written = &job->written;
    bool is_same_store = lineages_match(&newest->lineage, &written->lineage);
    if (!job->newest.id.serial || newest->conversion ||
        writer_lock_covers(job->lock, job->source.path) ||
        (is_same_store && newest->step <= written->step))
        return STATUS_OK;
    return FAIL(STATUS_INCOMPATIBLE,
                "%s holds %s checkpoint, of step %" PRIu64
                ", which a conversion would take the place of. Convert into another folder",
                job->newest.path, is_same_store ? "a trainer's later" : "another store's",
                newest->step);
}

static bool can_go_on_from(const manifest *earlier, const manifest *written)
{
    bool fits = earlier->conversion && lineages_match(&earlier->lineage, &written->lineage) &&
                earlier->ranks == written->ranks && earlier->by_owner == written->by_owner &&
                earlier->table_count == written->table_count;
    for (uint32_t i = 0; fits && i < written->table_count; i++)
        fits = strcmp(earlier->tables[i].name, written->tables[i].name) == 0 &&
               memcmp(&earlier->tables[i].shape, &written->tables[i].shape, sizeof(row_shape)) == 0;
    return fits;
}

/* Looks for the checkpoint that the earlier conversion was made from. It may have been pruned. */
static status find_base(convert_job *job)
{
    chosen_checkpoint *base = &job->base;
    checkpoint_id *ids;
    size_t count;
    TRY(checkpoint_list(base->path, &ids, &count));
    while (count-- && !job->shards.base) {
        checkpoint_release(base);
        base->id = ids[count];
        if (base->id.step == job->newest.id.step &&
            checkpoint_pin(base->path, base->id, &base->pin) == STATUS_OK &&
            checkpoint_read_manifest(base->path, base->id, &base->stored) == STATUS_OK &&
            conversion_hash(job, base) == job->newest.stored.conversion)
            job->shards.base = base;
    }
    free(ids);
    return STATUS_OK;
}

/* ---- Writing ---- */

static status attach_files(convert_job *job)
{
    const chosen_checkpoint *source = &job->source;
    for (uint32_t i = 0; i < source->stored.attached_count; i++) {
        status result = attached_carry(source->path, source->id, &source->stored.attached[i],
                                       job->dest_path.chars, job->shards.id, &job->written);
        if (result != STATUS_CORRUPT || !job->options->skip_damaged) TRY(result);
        if (result != STATUS_OK) log_line(LOG_WARNING, "%s, and is left out", status_message());
    }
    return STATUS_OK;
}

static status begin(convert_job *job)
{
    const char *dest = job->dest_path.chars;
    shard_conversion *shards = &job->shards;
    file_path parent;
    memory_reading reading;
    TRY(meminfo_open("", &job->memory));
    TRY(meminfo_read(job->memory, 0, &reading));
    if (lacks_room_for_arenas(&reading)) alloc_share_arenas();
    shards->most_budget = (size_t)MAX(reading_free(&reading) / 2, (int64_t)MIB);
    TRY(path_format(&parent, "%s/scratch", dest));
    TRY(scratch_clear(parent.chars, dest));
    TRY(scratch_create(parent.chars, meminfo_host(job->memory), dest, &job->scratch));

    /* An older format has no lineage, and completing the rule would lend it another store's. */
    job->rule.lineage = job->written.lineage;
    TRY(path_rule_complete(dest, &job->rule));
    job->rule.lineage = job->written.lineage;
    job->written.keep = job->rule.keep;
    TRY(path_note_steps(dest, &job->written));
    TRY(checkpoint_begin(dest, job->written.step, &shards->id));
    checkpoint_id *pruned;
    TRY(checkpoint_list_surplus(dest, &job->rule,
                                &(pending_checkpoint){shards->id, job->written.pruning}, &pruned,
                                &shards->pruned_count));
    shards->pruned = job->pruned = pruned;
    return STATUS_OK;
}

static status write_checkpoint(convert_job *job, ebb_converted *counts)
{
    const char *dest = job->dest_path.chars;
    disk_tables tables = {job->written.table_count, job->shapes, job->names};
    shard_conversion *shards = &job->shards;
    *shards = (shard_conversion){&job->plan,
                                 &job->source,
                                 .skips_damaged = job->options->skip_damaged,
                                 .dest = dest,
                                 .scratch = job->scratch.path.chars,
                                 .tables = &tables};
    if (!shards->skips_damaged && can_go_on_from(&job->newest.stored, &job->written)) {
        shards->earlier = &job->newest;
        TRY(find_base(job));
    }
    TRY(begin(job));
    status result = attach_files(job);
    for (uint32_t rank = 0; result == STATUS_OK && rank < job->written.ranks; rank++)
        result = convert_shard(shards, rank, counts, &job->written.shards[rank]);
    if (result == STATUS_CORRUPT && !shards->skips_damaged)
        status_set_message("%s. With skip_damaged, convert writes anew all that is whole",
                           status_message());
    TRY(result);
    TRY(checkpoint_commit(dest, shards->id, &job->written));
    job->committed = true;
    if (checkpoint_prune(dest, &job->rule) != STATUS_OK)
        log_line(LOG_WARNING, "an old checkpoint stays for now: %s", status_message());
    return STATUS_OK;
}

static status convert(convert_job *job, const char *source, const char *dest, ebb_converted *counts)
{
    const ebb_convert_options *options = job->options;
    TRY(checkpoint_resolve_path(source, &job->source_path));
    TRY(checkpoint_resolve_path(dest, &job->dest_path));
    TRY(checkpoint_choose(NULL, STATUS_OK, options->step, false, &job->source));
    if (!job->source.id.serial)
        return FAIL(STATUS_NOT_FOUND, "%s has no checkpoint to convert", job->source.path);
    file_path given;
    TRY(path_absolute(&given, source));
    if (strcmp(given.chars, job->source.path) != 0 && !job->source.stored.attached_count)
        return FAIL(
            STATUS_INCOMPATIBLE,
            "the newest rows in %s have no dense part attached, as in a save of release "
            "0.2. Load it and save it again, or convert its folder ebbkv for the rows alone",
            source);
    TRY(convert_tables(&job->source.stored, options, &job->catalog));
    TRY(conversion_plan(&job->plan, &job->source.stored, &job->catalog,
                        (pair_list){options->rename, options->num_rename}));
    TRY(describe_result(job));
    counts->step = job->written.step;

    TRY(checkpoint_lock_path(job->dest_path.chars, &job->lock));
    TRY(checkpoint_choose(NULL, STATUS_OK, NULL, false, &job->newest));
    checkpoint_unpin(&job->newest.pin); /* only the holder of the lock prunes */
    if (job->newest.stored.conversion == job->written.conversion && !options->skip_damaged)
        return STATUS_OK;
    TRY(check_replaceable(job));
    return write_checkpoint(job, counts);
}

status checkpoint_convert(const char *source, const char *dest, const ebb_convert_options *options,
                          ebb_converted *counts)
{
    convert_job *job;
    TRY(ALLOC(job, 1));
    job->options = options;
    job->source = job->base = NO_CHECKPOINT(job->source_path.chars);
    job->newest = NO_CHECKPOINT(job->dest_path.chars);
    failure outcome;
    failure_capture(&outcome, convert(job, source, dest, counts));
    if (job->shards.id.serial && !job->committed)
        (void)checkpoint_remove(job->dest_path.chars, job->shards.id);
    scratch_remove(&job->scratch);
    writer_lock_release(job->lock);
    if (job->memory) meminfo_close(job->memory);
    checkpoint_release(&job->source);
    checkpoint_release(&job->newest);
    checkpoint_release(&job->base);
    conversion_free(&job->plan);
    catalog_free(&job->catalog);
    manifest_free(&job->written);
    free(job->pruned);
    free(job->shapes);
    free(job->names);
    free(job);
    return failure_raise(&outcome);
}
