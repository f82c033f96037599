/* Writing a checkpoint, on all ranks or on none. */
#include "kvstore/base/log.h"
#include "tbe/api/call.h"

#include <stdlib.h>

typedef struct checkpoint_job {
    ebb_store *store;
    file_path path;
    bool is_copy;      /* not under the store's own path */
    writer_lock *lock; /* on a copy's path */
    checkpoint_id id;
    shard_manifest shard;
    file_digest digest;
    manifest stored; /* rank 0's */
} checkpoint_job;

static status describe_shard(const ebb_store *store, shard_manifest *shard)
{
    *shard = (shard_manifest){.step = store->shard.now.step - 1,
                              .updates = store->updates,
                              .clock_started = store->clock_started,
                              .second = store->shard.now.second,
                              .clock_origin = store->clock_origin,
                              .table_count = store->shard.table_count};
    TRY(ALLOC(shard->rules, shard->table_count));
    TRY(ALLOC(shard->resident, shard->table_count));
    for (uint32_t t = 0; t < shard->table_count; t++) {
        const row_table *table = &store->shard.tables[t];
        const resident_counts *left = &store->files.left_behind[table->number];
        shard->rules[table->number] = *tier_rule(store->shard.cold, table->number);
        shard->resident[table->number] =
            (resident_counts){table->sets[SET_ADMITTED].count + left->admitted,
                              table->sets[SET_UNADMITTED].count + left->unadmitted};
    }
    return STATUS_OK;
}

static status write_shard(checkpoint_job *job)
{
    ebb_store *store = job->store;
    if (store->bags->flush) TRY(store->bags->flush(store->bags));
    for (uint32_t t = 0; t < store->shard.table_count; t++)
        TRY(table_save_dirty(&store->shard.tables[t], store->shard.cold));
    TRY(describe_shard(store, &job->shard));

    file_path staged;
    TRY(path_format(&staged, "%s/staged", store->files.scratch.path.chars));
    status result = tier_link_snapshot(store->shard.cold, staged.chars);
    if (result == STATUS_OK)
        result = checkpoint_write_shard(job->path.chars, job->id, store->comm.rank, staged.chars,
                                        job->is_copy ? NULL : &store->files.ancestor, &job->shard,
                                        &job->digest);
    failure written;
    failure_capture(&written, result);
    (void)folder_remove(staged.chars);
    return failure_raise(&written);
}

static status describe_store(const ebb_store *store, uint64_t step, manifest *stored)
{
    *stored = (manifest){.step = step,
                         .ranks = store->comm.ranks,
                         .by_owner = store->routed || store->comm.ranks == 1,
                         .table_count = store->shard.table_count};
    TRY(ALLOC(stored->shards, stored->ranks));
    TRY(ALLOC(stored->tables, stored->table_count));
    for (uint32_t t = 0; t < stored->table_count; t++) {
        const table_settings *table = &store->config.tables[t];
        stored_table *entry = &stored->tables[store->shard.tables[t].number];
        *entry = (stored_table){NULL, table->shape, table->optimizer.type, store->learning_rates[t],
                                table->optimizer.lr};
        TRY(alloc_string(&entry->name, table->name));
    }
    return settings_describe(&store->config, DESCRIBE_TABLES, &stored->config);
}

static status begin(checkpoint_job *job, uint64_t step)
{
    ebb_store *store = job->store;
    if (job->is_copy && writer_lock_covers(store->files.lock, job->path.chars))
        return FAIL(STATUS_INVALID_ARGUMENT,
                    "%s is the store's own path: checkpoint there without a dir", job->path.chars);
    if (job->is_copy) TRY(writer_lock_take(job->path.chars, &job->lock));
    TRY(describe_store(store, step, &job->stored));
    return checkpoint_begin(job->path.chars, step, &job->id);
}

static status commit(checkpoint_job *job)
{
    for (uint32_t r = 0; r < job->stored.ranks; r++) {
        uint64_t packed = collective_value(&job->store->group, r);
        job->stored.shards[r] = (file_digest){packed >> 32, (uint32_t)packed};
    }
    return checkpoint_commit(job->path.chars, job->id, &job->stored);
}

static status run(checkpoint_job *job, const char *dir)
{
    ebb_store *store = job->store;
    collective *group = &store->group;
    bool leads = store->comm.rank == 0;
    status own = evictor_finish(&store->eviction);
    monitor_mark_rates(&store->monitor);
    if (own == STATUS_OK) own = path_absolute(&job->path, dir ? dir : store->files.path.chars);
    TRY(collective_agree(group, own, 0, store->shard.now.step - 1));
    uint64_t step = 0;
    for (uint32_t r = 0; r < store->comm.ranks; r++) step = MAX(step, collective_value(group, r));

    own = leads ? begin(job, step) : STATUS_OK;
    TRY(collective_agree(group, own, 0, job->id.serial));
    job->id = (checkpoint_id){collective_value(group, 0), step};
    own = write_shard(job);
    TRY(collective_agree(group, own, 0, job->digest.size << 32 | job->digest.crc));
    return collective_agree(group, leads ? commit(job) : STATUS_OK, 0, 0);
}

status checkpoint_write(ebb_store *store, const char *dir, uint64_t *step)
{
    checkpoint_job job = {.store = store, .is_copy = dir != NULL};
    failure outcome;
    failure_capture(&outcome, run(&job, dir));
    bool leads = store->comm.rank == 0;
    if (outcome.code == STATUS_OK && step) *step = job.id.step;
    if (outcome.code == STATUS_OK && !job.is_copy) {
        shard_manifest_free(&store->files.ancestor.shard);
        store->files.ancestor = (shard_ancestor){job.id, job.shard};
        job.shard = (shard_manifest){0};
        store->changed = false;
        if (leads && checkpoint_prune(job.path.chars, store->config.keep_checkpoints) != STATUS_OK)
            log_line(LOG_WARNING, "an old checkpoint stays for now: %s", status_message());
        /* So that every rank returns to the same list of checkpoints. */
        (void)collective_agree(&store->group, STATUS_OK, 0, 0);
    }
    /* After a lost connection it may be complete, or other ranks may still be writing to it. */
    if (outcome.code != STATUS_OK && leads && job.id.serial && !comm_is_broken(&store->comm))
        (void)checkpoint_remove(job.path.chars, job.id);
    writer_lock_release(job.lock);
    shard_manifest_free(&job.shard);
    manifest_free(&job.stored);
    return failure_raise(&outcome);
}

ebb_status ebb_checkpoint(ebb_store *store, const char *dir, uint64_t *step)
{
    API_TRY(api_enter(store, "checkpoint", ACCESS_WRITER));
    collective_enter(&store->group, CALL_CHECKPOINT);
    status result = STATUS_OK;
    if (!dir && !store->files.has_path)
        result = FAIL(STATUS_BAD_STATE, "the store has no `path`, so a checkpoint needs a dir");
    result = collective_agree(&store->group, result, dir ? hash_of_string(1, dir) : 0, 0);
    if (result == STATUS_OK) result = checkpoint_write(store, dir, step);
    return api_leave(store, result);
}

ebb_status ebb_checkpoints(ebb_store *store, uint64_t *steps, size_t capacity, size_t *count)
{
    API_TRY(api_check(store, "checkpoints"));
    API_TRY(require(count, "count"));
    if (capacity) API_TRY(require(steps, "steps"));
    *count = 0;
    if (!store->files.has_path) return EBB_OK;
    checkpoint_id *ids;
    API_TRY(checkpoint_list(store->files.path.chars, &ids, count));
    for (size_t i = 0; i < MIN(capacity, *count); i++) steps[i] = ids[i].step;
    free(ids);
    return EBB_OK;
}
