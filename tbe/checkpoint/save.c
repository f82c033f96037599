#include "tbe/checkpoint/save.h"

#include "kvstore/base/clock.h"
#include "kvstore/base/log.h"
#include "kvstore/checkpoint/attached.h"
#include "tbe/checkpoint/exit_commit.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>

/* A step's slice of the capture, as a share of the time since the last one. */
static const double SLICE_SHARE = 0.0625, LONGEST_SLICE_SECONDS = 0.02;

typedef enum save_phase { IDLE, CAPTURING, WRITING, COMMITTING } save_phase;

/* While the thread runs, it alone changes these. */
typedef struct save_job {
    save_kind kind;
    bool in_background, at_exit;
    file_path path;
    writer_lock *lock; /* on a copy's path */
    checkpoint_id id;
    prune_rule rule;
    checkpoint_view *view; /* until the shard is written */
    shard_manifest shard;
    file_digest digest; /* of `shard` */
    failure own;        /* this rank's result in the phase */

    /* Rank 0's. */
    manifest stored;
    bool committed;
    failure pruning;
} save_job;

struct checkpoint_saver {
    const row_parts *parts;
    live_database *database;
    const writer_lock *own_lock;
    path_rule rule;
    checkpoint_id origin;    /* under the path: the last that was opened, restored or written */
    file_path measured_path; /* the thread's, between checkpoints */

    save_phase phase;
    save_job job;
    background thread;
    double slice_ended;
    _Atomic int64_t readiness;
    int64_t agreements; /* the readiness that the ranks have acted on */

    uint64_t last_step;
    failure last_result;
};

status saver_create(const row_parts *parts, live_database *database, const writer_lock *own_lock,
                    const path_rule *rule, checkpoint_saver **created)
{
    TRY(ALLOC(*created, 1));
    checkpoint_saver *self = *created;
    self->parts = parts;
    self->database = database;
    self->own_lock = own_lock;
    self->last_step = UINT64_MAX;
    self->rule = *rule;
    background_init(&self->thread);
    return STATUS_OK;
}

void saver_set_origin(checkpoint_saver *self, checkpoint_id id)
{
    self->origin = id;
}

static communicator *comm_of(const checkpoint_saver *self)
{
    return self->parts->group->comm;
}

/* ---- This rank's work ---- */

static void become_ready(checkpoint_saver *self, status result)
{
    failure_capture(&self->job.own, result);
    self->readiness++;
}

static status write_shard(checkpoint_saver *self)
{
    save_job *job = &self->job;
    checkpoint_id *pruned = NULL;
    size_t pruned_count = 0;
    checkpoint_view *view = job->view;
    job->view = NULL;
    pending_checkpoint pending = {job->id, job->rule};
    status result = job->kind != SAVE_TO_PATH
                        ? STATUS_OK
                        : checkpoint_list_surplus(job->path.chars, &self->rule, &pending, &pruned,
                                                  &pruned_count);
    if (result != STATUS_OK) {
        view_close(view, false);
        return result;
    }
    shard_target target = {job->path.chars,
                           job->id,
                           comm_of(self)->rank,
                           .links = job->kind != SAVE_COPY,
                           .ancestor = job->kind == SAVE_TO_PATH ? &self->database->ancestor : NULL,
                           .pruned = pruned,
                           .pruned_count = pruned_count};
    result = database_write(view, &target, &job->shard, &job->digest);
    free(pruned);
    return result;
}

static status commit(checkpoint_saver *self)
{
    save_job *job = &self->job;
    const char *path = job->path.chars;
    if (comm_of(self)->rank != 0) return STATUS_OK;
    TRY(job->at_exit ? checkpoint_commit_at_exit(path, job->id, &job->stored, &self->rule)
                     : checkpoint_commit(path, job->id, &job->stored));
    job->committed = true;
    if (job->kind == SAVE_TO_PATH && !job->at_exit)
        failure_capture(&job->pruning, checkpoint_prune(path, &self->rule));
    return STATUS_OK;
}

static void work(checkpoint_saver *self)
{
    become_ready(self, self->phase == WRITING ? write_shard(self) : commit(self));
}

static void *work_behind(void *self)
{
    (void)pthread_setname_np(pthread_self(), "ebbkv-saver");
    work(self);
    return NULL;
}

/* With no thread to be had, the caller does the work. */
static void enter_phase(checkpoint_saver *self, save_phase phase, bool waiting)
{
    self->phase = phase;
    if (waiting || background_start(&self->thread, 1, work_behind, self) != STATUS_OK) work(self);
}

static void join_thread(checkpoint_saver *self)
{
    background_destroy(&self->thread);
    background_init(&self->thread);
}

static void give_up(checkpoint_saver *self)
{
    database_give_up(self->parts->shard, self->job.view);
    self->job.view = NULL;
}

static void capture(checkpoint_saver *self, double seconds)
{
    bool done;
    status result = database_capture(self->parts->shard, seconds, &done);
    self->slice_ended = monotonic_seconds();
    if (result != STATUS_OK) {
        self->phase = WRITING;
        become_ready(self, result);
        give_up(self);
    } else if (done) {
        enter_phase(self, WRITING, isinf(seconds));
    }
}

void saver_write_shard(checkpoint_saver *self)
{
    if (self->phase == CAPTURING) capture(self, INFINITY);
    join_thread(self);
}

/* ---- Starting and ending ---- */

/* The caller has set stored->ranks. */
static status describe_tables(const row_parts *parts, manifest *stored)
{
    const settings *config = &parts->catalog->config;
    stored->table_count = config->table_count;
    TRY(ALLOC(stored->shards, stored->ranks));
    TRY(ALLOC(stored->tables, stored->table_count));
    for (uint32_t t = 0; t < stored->table_count; t++) {
        const table_settings *table = &config->tables[t];
        stored_table *entry = &stored->tables[shard_table_number(parts->shard, t)];
        *entry = (stored_table){NULL,
                                table->shape,
                                table->optimizer.type,
                                parts->progress->learning_rates[t],
                                table->optimizer.lr,
                                progress_table_steps(parts->progress, t)};
        TRY(alloc_string(&entry->name, table->name));
    }
    return settings_describe(config, DESCRIBE_TABLES, &stored->config);
}

status save_own_rows(const row_parts *parts, chosen_checkpoint *saved)
{
    saved->stored = (manifest){FORMAT_VERSION, .ranks = 1, .by_owner = true};
    TRY(describe_tables(parts, &saved->stored));
    TRY(checkpoint_begin(saved->path, 0, &saved->id));
    (void)headroom_take(parts->room, database_memory_to_save(parts->shard));
    shard_manifest shard = {0};
    checkpoint_view *view = NULL;
    status result = database_open_view(parts->shard, true, &shard, &view);
    if (result == STATUS_OK) result = database_capture(parts->shard, INFINITY, &(bool){0});
    if (result == STATUS_OK)
        result = database_write(view, &(shard_target){saved->path, saved->id, .links = true},
                                &shard, saved->stored.shards);
    else
        database_give_up(parts->shard, view);
    shard_manifest_free(&shard);
    return result == STATUS_OK ? checkpoint_commit(saved->path, saved->id, &saved->stored) : result;
}

/* No step has passed since the origin, so its files still go with the rows. Without them, the
 * checkpoint that replaces it would lose the model's dense part. */
static status keep_attached(checkpoint_saver *self)
{
    save_job *job = &self->job;
    const char *path = job->path.chars;
    manifest origin;
    status result = checkpoint_read_manifest(path, self->origin, &origin);
    if (result == STATUS_OK) result = ALLOC(job->stored.attached, origin.attached_count);
    /* Such a checkpoint is gone, or will not be pruned. */
    bool is_unreadable = result == STATUS_CORRUPT || result == STATUS_NOT_FOUND;
    for (uint32_t i = 0; i < origin.attached_count && result == STATUS_OK; i++)
        result =
            attached_carry(path, self->origin, &origin.attached[i], path, job->id, &job->stored);
    manifest_free(&origin);
    if (is_unreadable) return STATUS_OK;
    if (result != STATUS_CORRUPT) return result;
    return FAIL(result, "%s. Take a checkpoint that names its `files` anew", status_message());
}

static status attach_files(checkpoint_saver *self, const save_request *request)
{
    save_job *job = &self->job;
    if (!request->files.count && job->kind == SAVE_TO_PATH && self->origin.serial &&
        self->origin.step == job->id.step)
        return keep_attached(self);
    TRY(ALLOC(job->stored.attached, request->files.count));
    for (size_t i = 0; i < request->files.count; i++)
        TRY(attached_add(job->path.chars, job->id, request->files.pairs[i].name,
                         request->files.pairs[i].value, request->links_files, &job->stored));
    return STATUS_OK;
}

static status create_folder(checkpoint_saver *self, const save_request *request, uint64_t step)
{
    save_job *job = &self->job;
    const char *path = job->path.chars;
    if (job->kind == SAVE_COPY && writer_lock_covers(self->own_lock, path))
        return FAIL(STATUS_INVALID_ARGUMENT,
                    "%s is the store's own path: checkpoint there without a dir", path);
    if (job->kind != SAVE_TO_PATH) TRY(checkpoint_lock_path(path, &job->lock));
    uint32_t ranks = comm_of(self)->ranks;
    job->stored = (manifest){.step = step,
                             .ranks = ranks,
                             .by_owner = self->parts->group->routed || ranks == 1,
                             .lineage = self->rule.lineage,
                             .time = wall_seconds(),
                             .pruning = job->rule,
                             .keep = job->rule == PRUNE_NEVER ? 0 : self->rule.keep};
    TRY(describe_tables(self->parts, &job->stored));
    TRY(path_note_steps(path, &job->stored));
    TRY(checkpoint_begin(path, step, &job->id));
    return attach_files(self, request);
}

static status start(checkpoint_saver *self, const save_request *request, status own)
{
    collective *group = self->parts->group;
    const training_progress *progress = self->parts->progress;
    save_job *job = &self->job;
    if (own == STATUS_OK) own = path_absolute(&job->path, request->path);
    TRY(collective_agree(group, own, 0, progress->now.step - 1));
    job->id.step = collective_max(group);

    job->shard = (shard_manifest){.step = progress->now.step - 1,
                                  .updates = progress->updates,
                                  .clock_started = progress->clock_started,
                                  .second = progress->now.second,
                                  .clock_origin = progress->clock_origin,
                                  .trainer_peak = peak_to_save(&self->parts->room->monitor->peak),
                                  .purged_at = progress->purged_at};
    own = group->comm->rank == 0 ? create_folder(self, request, job->id.step) : STATUS_OK;
    /* A store that can make no room needs its checkpoint all the more. */
    if (own == STATUS_OK)
        (void)headroom_take(self->parts->room, database_memory_to_save(self->parts->shard));
    if (own == STATUS_OK)
        own = database_open_view(self->parts->shard, !job->in_background, &job->shard, &job->view);
    if (own == STATUS_OK) self->phase = CAPTURING;
    TRY(collective_agree(group, own, 0, job->id.serial));
    job->id.serial = collective_value(group, 0);
    self->slice_ended = monotonic_seconds();
    return STATUS_OK;
}

static void *measure_checkpoints(void *context)
{
    checkpoint_saver *self = context;
    database_measure_checkpoints(self->database, self->measured_path.chars, comm_of(self)->rank,
                                 comm_of(self)->ranks);
    return NULL;
}

static void note_success(checkpoint_saver *self, bool waiting)
{
    save_job *job = &self->job;
    if (job->pruning.code != STATUS_OK)
        log_line(LOG_WARNING, "an old checkpoint stays for now: %s", job->pruning.message);
    if (job->kind != SAVE_TO_PATH) return;
    self->origin = job->id;
    shard_manifest_free(&self->database->ancestor.shard);
    self->database->ancestor = (shard_ancestor){job->id, job->shard};
    job->shard = (shard_manifest){0};
    self->measured_path = job->path;
    if (waiting || background_start(&self->thread, 1, measure_checkpoints, self) != STATUS_OK)
        measure_checkpoints(self);
}

/* Unless the ranks have `agreed` on a failure, others may still be writing to the folder. */
static status end_job(checkpoint_saver *self, status result, bool agreed)
{
    save_job *job = &self->job;
    if (result != STATUS_OK && job->in_background && self->phase > CAPTURING)
        status_set_message("the checkpoint of step %" PRIu64 " failed: %s", job->id.step,
                           status_message());
    failure_capture(&self->last_result, result);
    self->last_step = job->id.step;
    give_up(self);
    if (agreed && comm_of(self)->rank == 0 && job->id.serial && !job->committed)
        (void)checkpoint_remove(job->path.chars, job->id);
    writer_lock_release(job->lock);
    shard_manifest_free(&job->shard);
    manifest_free(&job->stored);
    *job = (save_job){0};
    self->phase = IDLE;
    return failure_raise(&self->last_result);
}

/* Every rank must be ready, or become so without this one. */
static status agree(checkpoint_saver *self, bool waiting)
{
    collective *group = self->parts->group;
    save_job *job = &self->job;
    join_thread(self);
    status result = collective_agree(group, failure_raise(&job->own), self->phase,
                                     job->digest.size << 32 | job->digest.crc);
    /* A rank that is in another call has not moved on, so this one must not either. */
    if (result == STATUS_RANK_MISMATCH) return result;
    self->agreements++;
    if (result == STATUS_OK && self->phase == COMMITTING) note_success(self, waiting);
    if (result != STATUS_OK || self->phase == COMMITTING)
        return end_job(self, result, !comm_is_broken(group->comm));
    for (uint32_t r = 0; r < job->stored.ranks; r++) {
        uint64_t packed = collective_value(group, r);
        job->stored.shards[r] = (file_digest){packed >> 32, (uint32_t)packed};
    }
    enter_phase(self, COMMITTING, waiting || group->comm->rank != 0);
    return STATUS_OK;
}

status saver_wait(checkpoint_saver *self)
{
    saver_write_shard(self);
    while (self->phase != IDLE) TRY(agree(self, true));
    return STATUS_OK;
}

status saver_start(checkpoint_saver *self, const save_request *request, status own, uint64_t *step)
{
    ASSERT(self->phase == IDLE);
    join_thread(self);
    self->job.kind = request->kind;
    self->job.rule = request->kind != SAVE_TO_PATH ? PRUNE_NEVER
                     : request->no_replace         ? PRUNE_BY_COUNT_BESIDE
                                                   : PRUNE_BY_COUNT;
    self->job.at_exit = request->at_exit;
    self->job.in_background = request->in_background;
    status result = start(self, request, own);
    if (result != STATUS_OK) return end_job(self, result, !comm_is_broken(comm_of(self)));
    uint64_t started = self->job.id.step;
    if (!request->in_background) TRY(saver_wait(self));
    if (step) *step = started;
    return STATUS_OK;
}

int64_t saver_readiness(const checkpoint_saver *self)
{
    return self->readiness;
}

status saver_step(checkpoint_saver *self, int64_t least_readiness)
{
    if (self->phase == CAPTURING) {
        double since = monotonic_seconds() - self->slice_ended;
        capture(self, fmin(SLICE_SHARE * since, LONGEST_SLICE_SECONDS));
    }
    if (least_readiness <= self->agreements) return STATUS_OK;
    collective_enter(self->parts->group, CALL_CHECKPOINT);
    return agree(self, false);
}

bool saver_is_active(const checkpoint_saver *self)
{
    return self->phase != IDLE;
}

status saver_last_result(const checkpoint_saver *self, uint64_t *step)
{
    *step = self->last_step;
    return failure_raise(&self->last_result);
}

void saver_destroy(checkpoint_saver *self)
{
    if (!self) return;
    if (comm_of(self)->ranks == 1 && saver_wait(self) != STATUS_OK)
        log_line(LOG_WARNING, "%s", status_message());
    background_destroy(&self->thread);
    if (self->phase == CAPTURING || self->phase == WRITING)
        log_line(LOG_WARNING,
                 "rank %u gives up the checkpoint of step %" PRIu64 ", which needs all ranks to "
                 "complete: call wait_checkpoint before a close that takes no checkpoint",
                 comm_of(self)->rank, self->job.id.step);
    if (self->phase != IDLE) (void)end_job(self, STATUS_INTERRUPTED, false);
    free(self);
}
