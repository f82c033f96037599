#include "tbe/checkpoint/save.h"

#include "kvstore/base/log.h"

typedef struct save_job {
    const row_parts *parts;
    const save_request *request;
    file_path path;
    writer_lock *lock; /* on a copy's path */
    checkpoint_id id;
    shard_manifest shard;
    manifest stored; /* rank 0's */
} save_job;

static status describe_store(const row_parts *parts, uint64_t step, manifest *stored)
{
    const settings *config = &parts->catalog->config;
    uint32_t ranks = parts->group->comm->ranks;
    *stored = (manifest){.step = step,
                         .ranks = ranks,
                         .by_owner = parts->group->routed || ranks == 1,
                         .table_count = config->table_count};
    TRY(ALLOC(stored->shards, stored->ranks));
    TRY(ALLOC(stored->tables, stored->table_count));
    for (uint32_t t = 0; t < stored->table_count; t++) {
        const table_settings *table = &config->tables[t];
        stored_table *entry = &stored->tables[shard_table_number(parts->shard, t)];
        *entry = (stored_table){NULL, table->shape, table->optimizer.type,
                                parts->progress->learning_rates[t], table->optimizer.lr};
        TRY(alloc_string(&entry->name, table->name));
    }
    return settings_describe(config, DESCRIBE_TABLES, &stored->config);
}

static status begin(save_job *job, uint64_t step)
{
    const char *path = job->path.chars;
    if (job->request->is_copy && writer_lock_covers(job->request->own_lock, path))
        return FAIL(STATUS_INVALID_ARGUMENT,
                    "%s is the store's own path: checkpoint there without a dir", path);
    if (job->request->is_copy) TRY(writer_lock_take(path, &job->lock));
    TRY(describe_store(job->parts, step, &job->stored));
    return checkpoint_begin(path, step, &job->id);
}

static status write_shard(save_job *job, file_digest *digest)
{
    const training_progress *progress = job->parts->progress;
    job->shard = (shard_manifest){.step = progress->now.step - 1,
                                  .updates = progress->updates,
                                  .clock_started = progress->clock_started,
                                  .second = progress->now.second,
                                  .clock_origin = progress->clock_origin};
    shard_target target = {job->path.chars, job->id, job->parts->group->comm->rank,
                           job->request->is_copy};
    return database_save(job->request->database, job->parts->shard, &target, &job->shard, digest);
}

static status commit(save_job *job)
{
    for (uint32_t r = 0; r < job->stored.ranks; r++) {
        uint64_t packed = collective_value(job->parts->group, r);
        job->stored.shards[r] = (file_digest){packed >> 32, (uint32_t)packed};
    }
    return checkpoint_commit(job->path.chars, job->id, &job->stored);
}

static status run(save_job *job, status own)
{
    collective *group = job->parts->group;
    bool leads = group->comm->rank == 0;
    if (own == STATUS_OK) own = path_absolute(&job->path, job->request->path);
    TRY(collective_agree(group, own, 0, job->parts->progress->now.step - 1));
    uint64_t step = collective_max(group);

    own = leads ? begin(job, step) : STATUS_OK;
    TRY(collective_agree(group, own, 0, job->id.serial));
    job->id = (checkpoint_id){collective_value(group, 0), step};
    file_digest digest = {0};
    own = write_shard(job, &digest);
    TRY(collective_agree(group, own, 0, digest.size << 32 | digest.crc));
    return collective_agree(group, leads ? commit(job) : STATUS_OK, 0, 0);
}

status checkpoint_save(const row_parts *parts, const save_request *request, status own,
                       uint64_t *step)
{
    save_job job = {.parts = parts, .request = request};
    failure outcome;
    failure_capture(&outcome, run(&job, own));
    const communicator *comm = parts->group->comm;
    if (outcome.code == STATUS_OK && step) *step = job.id.step;
    if (outcome.code == STATUS_OK && !request->is_copy) {
        shard_manifest_free(&request->database->ancestor.shard);
        request->database->ancestor = (shard_ancestor){job.id, job.shard};
        job.shard = (shard_manifest){0};
        uint32_t keep = parts->catalog->config.keep_checkpoints;
        if (comm->rank == 0 && checkpoint_prune(job.path.chars, keep) != STATUS_OK)
            log_line(LOG_WARNING, "an old checkpoint stays for now: %s", status_message());
        /* So that every rank returns to the same list of checkpoints. */
        (void)collective_agree(parts->group, STATUS_OK, 0, 0);
        if (!request->is_elsewhere)
            database_note_checkpoints(request->database, parts->shard, job.path.chars, comm->rank,
                                      true);
    }
    /* After a lost connection it may be complete, or other ranks may still be writing to it. */
    if (outcome.code != STATUS_OK && comm->rank == 0 && job.id.serial && !comm_is_broken(comm))
        (void)checkpoint_remove(job.path.chars, job.id);
    writer_lock_release(job.lock);
    shard_manifest_free(&job.shard);
    manifest_free(&job.stored);
    return failure_raise(&outcome);
}
