/* Opening and closing. Each stage of opening ends with the ranks agreeing on its result. */
#include "kvstore/checkpoint/attached.h"
#include "tbe/api/checkpoints.h"
#include "tbe/checkpoint/choose.h"
#include "tbe/checkpoint/claim.h"
#include "tbe/checkpoint/restore.h"
#include "tbe/checkpoint/save.h"
#include "tbe/config/inherit.h"
#include "tbe/config/review.h"
#include "tbe/cpu/engine.h"
#include "tbe/cuda/host/engine.h"
#include "tbe/store/machine.h"

#include <stdlib.h>
#include <unistd.h>

/* For the first agreement, should the config fail to give one. */
static const double DEFAULT_TIMEOUT_SECONDS = 600;

typedef struct opening {
    ebb_store *store;
    const ebb_config *config;
    ebb_open_options options;
    chosen_checkpoint chosen;
    path_rule rule; /* a trainer's */
} opening;

static status adopt_comm(ebb_store *store, const ebb_open_options *options)
{
    ebb_comm given = {.world_size = 1};
    if (options->comm) TRY(IMPORT(&given, options->comm, "comm"));
    if (given.world_size < 1 || given.rank < 0 || given.rank >= given.world_size)
        return FAIL(STATUS_INVALID_ARGUMENT, "comm has rank %d of %d", given.rank,
                    given.world_size);
    if (given.world_size > 1 && !(given.all_reduce && given.all_to_all && given.poll))
        return FAIL(STATUS_INVALID_ARGUMENT, "comm lacks all_reduce, all_to_all or poll");
    store->comm = (communicator){.rank = (uint32_t)given.rank,
                                 .ranks = (uint32_t)given.world_size,
                                 .context = given.context,
                                 .all_reduce = given.all_reduce,
                                 .all_to_all = given.all_to_all,
                                 .poll = given.poll,
                                 .abort = given.abort,
                                 .error = given.error,
                                 .all_to_all_device = given.all_to_all_device,
                                 .timeout_seconds = DEFAULT_TIMEOUT_SECONDS,
                                 .interrupted = options->interrupted,
                                 .interrupted_context = options->interrupted_context};
    TRY(collective_init(&store->group, &store->comm));
    collective_enter(&store->group, CALL_OPEN);
    return STATUS_OK;
}

static status read_settings(opening *job)
{
    ebb_store *store = job->store;
    TRY(require(job->config, "config"));
    TRY(config_copy(job->config, &store->catalog.given));
    TRY(store->reader ? settings_resolve_policy(job->config, &store->catalog.config)
                      : settings_resolve(job->config, &store->catalog.config));
    store->comm.timeout_seconds = store->catalog.config.timeout_seconds;
    if (!store->catalog.config.table_count && store->trainer)
        return FAIL(STATUS_BAD_CONFIG, "the config has no tables: each needs a name and a dim");
    store->group.routed = !store->catalog.config.caller_routes && store->comm.ranks > 1;
    store->group.lockstep = !store->catalog.config.eviction.local && store->trainer;

    const char *path = job->options.path ? job->options.path : store->catalog.config.path;
    if (path) store->path = job->chosen.path = store->path_memory.chars;
    if (path) return checkpoint_resolve_path(path, &store->path_memory);
    if (job->options.readonly || job->options.step || job->options.no_create)
        return FAIL(STATUS_BAD_CONFIG, "opening %s needs a `path`",
                    job->options.readonly ? "a readonly store"
                    : job->options.step   ? "at a step"
                                          : "a store that exists");
    return STATUS_OK;
}

/* Line by line only if they differ, to say where. */
static status compare_lines(collective *group, const char *json)
{
    for (const char *line = json;;) {
        size_t length = strcspn(line, "\n");
        uint64_t digest = length;
        for (size_t i = 0; i < length; i++) digest = hash_combine(digest, (unsigned char)line[i]);
        status result = collective_agree(group, STATUS_OK, hash_combine(digest, line[length]), 0);
        if (result == STATUS_RANK_MISMATCH)
            return FAIL(result,
                        "the ranks' configs differ, and only `memory`, `threads`, `device` and "
                        "`scratch` may. Rank %u has: %.*s",
                        group->comm->rank, (int)MIN(length, 800), line);
        if (result != STATUS_OK || !line[length]) return result;
        line += length + 1;
    }
}

static status compare_settings(opening *job, status own)
{
    ebb_store *store = job->store;
    collective *group = &store->group;
    char *json = NULL;
    if (own == STATUS_OK) own = settings_describe(&store->catalog.config, DESCRIBE_SHARED, &json);
    uint64_t options = hash_combine(job->options.readonly + 2 * (store->path != NULL),
                                    job->options.step ? *job->options.step + 1 : 0);
    uint64_t digest = json ? hash_of_string(0, json) : 0;
    status result = collective_agree(group, own, options,
                                     digest << 1 | (store->catalog.config.cuda_device >= 0));
    bool differ = false;
    for (uint32_t r = 1; result == STATUS_OK && r < store->comm.ranks; r++) {
        uint64_t difference = collective_value(group, r) ^ collective_value(group, 0);
        differ |= difference > 1;
        /* The two engines lay rows out differently on their way between ranks. */
        if ((difference & 1) && store->group.routed && !differ)
            result = FAIL(STATUS_RANK_MISMATCH,
                          "of ranks 0 and %u only one has a GPU as its `device`. Under `routing: "
                          "auto`, all must or none",
                          r);
    }
    if (differ && json) result = compare_lines(group, json);
    free(json);
    return result;
}

static status inherit_tables(opening *job)
{
    table_catalog *catalog = &job->store->catalog;
    store_reader *reader = job->store->reader;
    settings_free(&catalog->config);
    reader->own_config = catalog->given;
    catalog->given = NULL;
    return config_inherit(reader->own_config, job->chosen.stored.config, &catalog->given,
                          &catalog->config);
}

static status start_trainer(ebb_store *store, const chosen_checkpoint *chosen,
                            const path_rule *rule)
{
    store_trainer *trainer = store->trainer;
    TRY(trainer_init(trainer, &store->catalog, &store->progress, &store->room, &store->comm));
    TRY(saver_create(&store->parts, &trainer->database, trainer->lock, rule, &store->saver));
    saver_set_origin(store->saver, chosen->id);
    TRY(restore_at_open(&store->parts, chosen, &store->catalog.config, &trainer->database,
                        &store->progress));
    TRY(attached_describe(chosen, &store->attached));
    trainer_start(trainer);
    return STATUS_OK;
}

static status start_reader(ebb_store *store, const chosen_checkpoint *chosen)
{
    store_reader *reader = store->reader;
    reader->budget = (size_t)monitor_budget(&store->monitor);
    next_checkpoint next = {0};
    status result =
        next_checkpoint_open(&store->catalog, &store->group, chosen, NULL, reader->budget, &next);
    if (result == STATUS_OK)
        next_checkpoint_serve(&store->parts, reader->budget, &next, &reader->served,
                              &store->attached, &store->progress);
    next_checkpoint_free(&next);
    if (result == STATUS_OK) result = restore_reader_cache(&store->parts, chosen, &reader->served);
    monitor_restart(&store->monitor);
    return result;
}

static status build(opening *job)
{
    ebb_store *store = job->store;
    const settings *config = &store->catalog.config;
    store->parts.kernels = cpu_kernels_choose();
    if (!store->parts.kernels)
        return FAIL(STATUS_BAD_CONFIG, "EBBKV_KERNELS names kernels that this CPU cannot run: %s",
                    getenv("EBBKV_KERNELS"));
    if (store->reader) TRY(inherit_tables(job));
    TRY(store_create_tables(store));
    TRY((config->cuda_device < 0 ? cpu_engine_open : device_engine_open)(&store->parts,
                                                                         &store->engine));
    store->monitor = (memory_monitor){.policy = &config->eviction,
                                      .tables = store->catalog.policies,
                                      .table_names = store->catalog.table_names,
                                      .shard = store->parts.shard,
                                      .now = &store->progress.now,
                                      .engine_bytes = engine_bytes,
                                      .engine = store->engine,
                                      .source = store->memory};
    TRY(monitor_init(&store->monitor, config->memory_limit, store->comm.ranks));
    review_store(config, &store->monitor.reading, &store->comm, store->trainer != NULL);
    TRY(headroom_init(&store->room, &store->monitor, store->comm.rank, store->comm.ranks));
    return store->trainer ? start_trainer(store, &job->chosen, &job->rule)
                          : start_reader(store, &job->chosen);
}

/* It looks before it locks, since locking creates the folder. */
static status lock_path(opening *job)
{
    const char *path = job->store->path;
    if (job->options.no_create) {
        checkpoint_id *ids;
        size_t count;
        TRY(checkpoint_list(path, &ids, &count));
        free(ids);
        if (!count)
            return FAIL(STATUS_NOT_FOUND,
                        "%s has no checkpoint to resume. Check the path, or allow `create` to "
                        "start a new store there",
                        path);
    }
    return trainer_lock_path(job->store->trainer, path);
}

static status open_store(opening *job)
{
    ebb_store *store = job->store;
    collective *group = &store->group;
    TRY(adopt_comm(store, &job->options));
    TRY(compare_settings(job, read_settings(job)));

    TRY(machine_survey(group, &store->memory));

    status own = STATUS_OK;
    if (store->trainer && store->path && store->comm.rank == 0) own = lock_path(job);
    TRY(checkpoint_choose(group, own, job->options.step, job->options.readonly, &job->chosen));
    if (store->trainer)
        TRY(path_claim(group, &job->chosen, store->catalog.config.keep_checkpoints, &job->rule));
    return collective_agree(group, build(job), 0, 0);
}

static void destroy(ebb_store *store)
{
    if (!store) return;
    housekeeper_destroy(&store->keeper);
    saver_destroy(store->saver);
    comm_abandon(&store->comm);
    engine_close(store->engine);
    store_destroy(store);
}

ebb_status ebb_open(const ebb_config *config, const ebb_open_options *options, ebb_store **store)
{
    opening job = {.config = config, .chosen = NO_CHECKPOINT(NULL)};
    API_TRY(require(store, "the place for the store"));
    *store = NULL;
    if (options) API_TRY(IMPORT(&job.options, options, "options"));

    failure outcome;
    status created = store_create(job.options.readonly, &job.store);
    failure_capture(&outcome, created == STATUS_OK ? open_store(&job) : created);
    checkpoint_release(&job.chosen);
    if (outcome.code == STATUS_OK)
        *store = job.store;
    else
        destroy(job.store);
    return (ebb_status)failure_raise(&outcome);
}

static status close_together(ebb_store *store, bool at_exit)
{
    collective *group = &store->group;
    collective_enter(group, CALL_CLOSE);
    TRY(collective_agree(group, STATUS_OK, 0, store->trainer->changed));
    bool changed = collective_max(group);
    TRY(finish_checkpoint(store));
    if (changed && store->path) return take_checkpoint(store, at_exit);
    /* No row outlives this, so of a pending check only the all-reduce needs finishing. */
    return comm_wait(&store->comm, CHANNEL_CHECK);
}

static status close_alone(ebb_store *store)
{
    if (!store->path || !(store->trainer->changed || saver_is_active(store->saver)))
        return STATUS_OK;
    return FAIL(
        store->comm.broken.code,
        "close cannot save the store at %s, since the ranks have lost each other: %s. Close it "
        "with `checkpoint` false, and resume from its last checkpoint",
        store->path, store->comm.broken.message);
}

static ebb_status close_store(ebb_store *store, bool checkpoint, bool at_exit)
{
    if (!store || store->process != getpid()) return EBB_OK;
    API_TRY(api_enter(store, "close", ACCESS_RECOVERY));
    status result = STATUS_OK;
    if (checkpoint && store->trainer && !store->trainer->emptied)
        result = comm_is_broken(&store->comm) ? close_alone(store) : close_together(store, at_exit);
    API_TRY((status)api_leave(store, result));
    /* The lock ends with the process, so it outlasts the commit. */
    if (at_exit && store->trainer) store->trainer->lock = NULL;
    destroy(store);
    return EBB_OK;
}

ebb_status ebb_close(ebb_store *store, bool checkpoint)
{
    return close_store(store, checkpoint, false);
}

ebb_status ebb_close_at_exit(ebb_store *store)
{
    return close_store(store, true, true);
}
