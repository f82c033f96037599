/* ebb_open and ebb_close. Each stage of opening ends with the ranks agreeing on its result. */
#include "kvstore/base/clock.h"
#include "tbe/api/call.h"

#include <stdlib.h>
#include <unistd.h>

/* Past this, `threads: auto` gains little: the work is bound by memory. */
enum { MAX_AUTO_THREADS = 16 };

/* For the first agreement, should the config fail to give one. */
static const double DEFAULT_TIMEOUT_SECONDS = 600;

typedef struct opening {
    ebb_store *store;
    const ebb_config *config;
    ebb_open_options options;
    chosen_checkpoint chosen;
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

/* Whether the tables are to come from the checkpoint. */
static bool inherits_tables(const opening *job)
{
    return job->options.readonly && !config_defined_tables(job->config);
}

static status read_settings(opening *job)
{
    ebb_store *store = job->store;
    TRY(require(job->config, "config"));
    TRY(inherits_tables(job) ? settings_resolve_policy(job->config, &store->config)
                             : settings_resolve(job->config, &store->config));
    store->comm.timeout_seconds = store->config.timeout_seconds;
    if (!store->config.table_count && !inherits_tables(job))
        return FAIL(STATUS_BAD_CONFIG, "the config has no tables: each needs a name and a dim");
    store->routed = !store->config.caller_routes && store->comm.ranks > 1;
    store->group.lockstep = !store->config.eviction.local && !store->readonly;

    const char *path = job->options.path ? job->options.path : store->config.path;
    store->files.has_path = path != NULL;
    if (path) return path_absolute(&store->files.path, path);
    if (store->readonly || job->options.step)
        return FAIL(STATUS_BAD_CONFIG, "opening %s needs a `path`",
                    store->readonly ? "a readonly store" : "at a step");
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
    if (own == STATUS_OK) own = settings_describe(&store->config, DESCRIBE_SHARED, &json);
    uint64_t options = hash_combine(store->readonly + 2 * store->files.has_path,
                                    job->options.step ? *job->options.step + 1 : 0);
    uint64_t digest = json ? hash_of_string(0, json) : 0;
    status result =
        collective_agree(group, own, options, digest << 1 | (store->config.cuda_device >= 0));
    bool differ = false;
    for (uint32_t r = 1; result == STATUS_OK && r < store->comm.ranks; r++) {
        uint64_t difference = collective_value(group, r) ^ collective_value(group, 0);
        differ |= difference > 1;
        /* The two engines lay rows out differently on their way between ranks. */
        if ((difference & 1) && store->routed && !differ)
            result = FAIL(STATUS_RANK_MISMATCH,
                          "of ranks 0 and %u only one has a GPU as its `device`. Under `routing: "
                          "auto`, all must or none",
                          r);
    }
    if (differ && json) result = compare_lines(group, json);
    free(json);
    return result;
}

static status lock_path(ebb_store *store)
{
    store_files *files = &store->files;
    if (store->readonly || !files->has_path || store->comm.rank != 0) return STATUS_OK;
    TRY(writer_lock_take(files->path.chars, &files->lock));
    /* With the lock held, whatever a killed writer left on any host is dead. */
    file_path scratch;
    TRY(path_format(&scratch, "%s/scratch", files->path.chars));
    return scratch_clear(scratch.chars);
}

static status inherit_tables(opening *job)
{
    ebb_config *combined;
    TRY(config_copy(job->config, &combined));
    settings_free(&job->store->config);
    job->store->config = (settings){0};
    status result = (status)ebb_config_parse(combined, job->chosen.stored.config);
    if (result == STATUS_OK) result = settings_resolve(combined, &job->store->config);
    ebb_config_destroy(combined);
    return result;
}

static status create_tables(ebb_store *store)
{
    uint32_t count = store->config.table_count;
    TRY(store_index_names(store));
    TRY(ALLOC(store->table_names, count));
    TRY(ALLOC(store->policies, count));
    TRY(ALLOC(store->table_keys, count));
    TRY(ALLOC(store->learning_rates, count));
    TRY(ALLOC(store->shard.tables, count));
    store->shard.table_count = count;
    store->shard.now.step = 1;
    for (uint32_t t = 0; t < count; t++) {
        const table_settings *table = &store->config.tables[t];
        store->table_names[t] = table->name;
        store->policies[t] = table->policy;
        /* A reader's memory is a cache, which must stay in budget whatever the trainer keeps. */
        if (store->readonly) store->policies[t].action = ACTION_SPILL;
        store->table_keys[t] = hash_of_string(store->config.seed, table->name);
        store->learning_rates[t] = table->optimizer.lr;
        TRY(table_init(&store->shard.tables[t], &table->shape, store->comm.ranks));
    }
    return STATUS_OK;
}

static unsigned choose_threads(const ebb_store *store, uint32_t host_ranks)
{
    if (store->config.threads) return store->config.threads;
    /* A launcher that binds ranks to cores has already given each its share. */
    long online = sysconf(_SC_NPROCESSORS_ONLN);
    unsigned allowed = meminfo_cpus(store->memory);
    unsigned share = MIN(allowed, (unsigned)MAX(online, 1) / host_ranks);
    return CLAMP(share, 1, MAX_AUTO_THREADS);
}

static status build(opening *job, uint32_t host_ranks)
{
    ebb_store *store = job->store;
    store->kernels = cpu_kernels_choose();
    if (!store->kernels)
        return FAIL(STATUS_BAD_CONFIG, "EBBKV_KERNELS names kernels that this CPU cannot run: %s",
                    getenv("EBBKV_KERNELS"));
    if (inherits_tables(job)) TRY(inherit_tables(job));
    TRY(create_tables(store));
    TRY(pool_create(choose_threads(store, host_ranks), &store->pool));
    TRY(store->config.cuda_device < 0 ? cpu_engine_open(store, &store->bags)
                                      : device_engine_open(store, &store->bags));
    store->monitor = (memory_monitor){.policy = &store->config.eviction,
                                      .tables = store->policies,
                                      .table_names = store->table_names,
                                      .shard = &store->shard,
                                      .hooks = store->bags->hooks,
                                      .source = store->memory,
                                      .host_ranks = host_ranks};
    TRY(monitor_init(&store->monitor, store->config.memory_limit));
    TRY(evictor_init(&store->eviction, &store->monitor, &store->comm));
    TRY(headroom_init(&store->room, &store->monitor, store->comm.rank, store->comm.ranks));
    store->serving.budget = (size_t)monitor_budget(&store->monitor);
    TRY(store->readonly ? serving_open(store, &job->chosen) : restore_trainer(store, &job->chosen));
    evictor_start(&store->eviction);
    store->disk_watch_time = monotonic_seconds();
    return STATUS_OK;
}

static status open_store(opening *job)
{
    ebb_store *store = job->store;
    collective *group = &store->group;
    TRY(adopt_comm(store, &job->options));
    TRY(compare_settings(job, read_settings(job)));

    status own = meminfo_open("", &store->memory);
    uint64_t host = own == STATUS_OK ? (uint64_t)meminfo_host(store->memory) : 0;
    TRY(collective_agree(group, own, 0, host));
    uint32_t host_ranks = 0;
    for (uint32_t r = 0; r < store->comm.ranks; r++)
        host_ranks += collective_value(group, r) == host;

    TRY(checkpoint_choose(store, lock_path(store), job->options.step, true, &job->chosen));
    return collective_agree(group, build(job, MAX(host_ranks, 1)), 0, 0);
}

ebb_status ebb_open(const ebb_config *config, const ebb_open_options *options, ebb_store **store)
{
    opening job = {.config = config, .chosen = NO_CHECKPOINT};
    API_TRY(require(store, "the place for the store"));
    *store = NULL;
    if (options) API_TRY(IMPORT(&job.options, options, "options"));
    API_TRY(ALLOC(job.store, 1));
    job.store->process = getpid();
    job.store->readonly = job.options.readonly;
    shared_lock_init(&job.store->lock);
    serving_init(&job.store->serving);

    failure outcome;
    failure_capture(&outcome, open_store(&job));
    checkpoint_release(&job.chosen);
    if (outcome.code == STATUS_OK)
        *store = job.store;
    else
        store_destroy(job.store);
    return (ebb_status)failure_raise(&outcome);
}

static status close_together(ebb_store *store)
{
    collective *group = &store->group;
    collective_enter(group, CALL_CLOSE);
    TRY(collective_agree(group, STATUS_OK, 0, store->changed));
    bool changed = false;
    for (uint32_t r = 0; r < store->comm.ranks; r++) changed |= collective_value(group, r) != 0;
    if (changed && store->files.has_path) return checkpoint_write(store, NULL, NULL);
    /* No row outlives this, so of a pending check only the all-reduce needs finishing. */
    return comm_wait(&store->comm, CHANNEL_CHECK);
}

ebb_status ebb_close(ebb_store *store, bool checkpoint)
{
    if (!store || store->process != getpid()) return EBB_OK;
    API_TRY(api_enter(store, "close", ACCESS_EXCLUSIVE));
    bool together = checkpoint && !store->readonly && !comm_is_broken(&store->comm);
    ebb_status result = api_leave(store, together ? close_together(store) : STATUS_OK);
    if (result == EBB_OK) store_destroy(store);
    return result;
}
