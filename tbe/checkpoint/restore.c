#include "tbe/checkpoint/restore.h"

#include "tbe/checkpoint/choose.h"
#include "tbe/config/review.h"

#include <stdlib.h>

static void restore_progress(const row_parts *parts, const manifest *stored,
                             const shard_manifest *state, uint64_t step,
                             training_progress *progress)
{
    const settings *config = &parts->catalog->config;
    progress->now = (moment){(uint32_t)step + 1, state->second};
    progress->updates = state->updates;
    progress->clock_started = state->clock_started;
    progress->clock_origin = state->clock_origin;
    for (uint32_t t = 0; t < config->table_count; t++) {
        uint32_t number = shard_table_number(parts->shard, t);
        const stored_table *table = number < stored->table_count ? &stored->tables[number] : NULL;
        /* A rank that keeps its own step keeps its distance from rank 0's, too. */
        progress->step_offsets[t] =
            table ? (int64_t)table->steps - (int64_t)stored->step : -(int64_t)step;
        if (table && table->configured_lr == config->tables[t].optimizer.lr)
            progress->learning_rates[t] = table->lr;
    }
}

static bool keeps_its_shard(const row_parts *parts, const manifest *stored)
{
    return stored->ranks == parts->group->comm->ranks &&
           (stored->by_owner || !parts->group->routed);
}

static status check_ranks(const row_parts *parts, const manifest *stored)
{
    const communicator *comm = parts->group->comm;
    bool caller_routes = parts->catalog->config.caller_routes;
    if (keeps_its_shard(parts, stored)) return STATUS_OK;
    if (stored->by_owner && (!caller_routes || comm->ranks == 1)) return STATUS_OK;
    return FAIL(STATUS_INCOMPATIBLE,
                "the checkpoint was written by %u ranks with `routing: %s`, and cannot be resumed "
                "by %u with `routing: %s`: only `auto` knows where a row belongs",
                stored->ranks, stored->by_owner ? "auto" : "caller", comm->ranks,
                caller_routes ? "caller" : "auto");
}

static status pick_trainer_source(const row_parts *parts, row_load *load)
{
    TRY(check_ranks(parts, &load->chosen->stored));
    return keeps_its_shard(parts, &load->chosen->stored)
               ? load_from_own_shard(load, parts->group->comm->rank)
               : load_from_owners(load);
}

status restore_verify(const row_parts *parts, const chosen_checkpoint *chosen)
{
    const manifest *stored = &chosen->stored;
    const communicator *comm = parts->group->comm;
    uint32_t *numbers = NULL;
    status result = checkpoint_match_tables(parts->catalog, stored, false, &numbers);
    free(numbers);
    TRY(result);
    TRY(check_ranks(parts, stored));
    for (uint32_t rank = comm->rank; result == STATUS_OK && rank < stored->ranks;
         rank += comm->ranks) {
        shard_manifest shard;
        result = checkpoint_read_shard(chosen->path, chosen->id, stored, rank, &shard);
        if (result == STATUS_OK)
            result = checkpoint_verify_shard(chosen->path, chosen->id, rank, &shard, NULL);
        shard_manifest_free(&shard);
    }
    return checkpoint_advise(chosen->path, chosen->id, result);
}

/* From the checkpoint that a reader serves or, if `served` is NULL, into a trainer's database. */
static status restore_rows(const row_parts *parts, const checkpoint_reader *served, row_load *load)
{
    const table_catalog *catalog = parts->catalog;
    TRY(ALLOC(load->tables, catalog->config.table_count));
    for (uint32_t t = 0; t < catalog->config.table_count; t++)
        load->tables[t].first = catalog->policies[t].action == ACTION_KEEP;
    if (served) load_from_reader(load, served);
    status result = served ? STATUS_OK : pick_trainer_source(parts, load);
    if (!served) headroom_expect_peak(parts->room, load->state.trainer_peak);
    if (result == STATUS_OK) result = load_rows(load, headroom_for_loading(parts->room));
    free(load->tables);
    if (result != STATUS_CORRUPT) return result;
    return checkpoint_advise(load->chosen->path, load->chosen->id, result);
}

static disk_settings disk_settings_of(const settings *config, size_t budget)
{
    return (disk_settings){budget, (uint64_t)config->disk_limit.value, config->direct_reads};
}

static status scratch_parent(const settings *config, const char *path, file_path *parent)
{
    if (!config->scratch && path) return path_format(parent, "%s/scratch", path);
    return path_absolute(parent, config->scratch ? config->scratch : default_scratch());
}

status restore_trainer(const row_parts *parts, const char *path, const chosen_checkpoint *chosen,
                       live_database *database, training_progress *progress)
{
    const settings *config = &parts->catalog->config;
    const manifest *stored = &chosen->stored;
    memory_monitor *monitor = parts->room->monitor;
    row_load load = {.shard = parts->shard,
                     .chosen = chosen,
                     .database = database,
                     .settings = disk_settings_of(config, (size_t)monitor_budget(monitor))};
    file_path parent;
    uint32_t *numbers = NULL;
    TRY(scratch_parent(config, path, &parent));
    status result = checkpoint_match_tables(parts->catalog, stored, false, &numbers);
    if (result == STATUS_OK)
        result =
            database_create(database, parent.chars, meminfo_host(monitor->source), path,
                            parts->shard, numbers, parts->catalog->table_names, &load.settings);
    free(numbers);
    if (result != STATUS_OK || !chosen->id.serial) return result;

    TRY(restore_rows(parts, NULL, &load));
    /* The next checkpoint must not look for shared files under another folder's serial. */
    if (chosen->path != path)
        database->ancestor = (shard_ancestor){.shard = database->ancestor.shard};
    if (path)
        database_measure_checkpoints(database, path, parts->group->comm->rank,
                                     parts->group->comm->ranks);
    /* Ranks that were not in lockstep keep their own steps, as long as they still are not. */
    bool own_step = stored->ranks == parts->group->comm->ranks && config->eviction.local;
    restore_progress(parts, stored, &load.state, own_step ? load.state.step : stored->step,
                     progress);
    return headroom_shed_buffers(parts->room);
}

status next_checkpoint_open(const table_catalog *catalog, const collective *group,
                            const chosen_checkpoint *chosen, const checkpoint_reader *served,
                            size_t budget, next_checkpoint *next)
{
    const manifest *stored = &chosen->stored;
    const communicator *comm = group->comm;
    TRY(checkpoint_match_tables(catalog, stored, true, &next->numbers));
    uint32_t first = 0, last = stored->ranks - 1;
    if (stored->by_owner && group->routed) {
        hash_range own = owner_range(comm->rank, comm->ranks);
        first = hash_owner(own.first, stored->ranks);
        last = hash_owner(own.last, stored->ranks);
    } else if (!stored->by_owner && !group->routed && stored->ranks == comm->ranks) {
        first = last = comm->rank;
    }
    disk_settings disk = disk_settings_of(&catalog->config, budget);
    return checkpoint_advise(
        chosen->path, chosen->id,
        checkpoint_reader_open(chosen, first, last, &disk, served, &next->reader));
}

void next_checkpoint_serve(const row_parts *parts, const manifest *stored, size_t budget,
                           next_checkpoint *next, checkpoint_reader *served,
                           training_progress *progress)
{
    checkpoint_reader old = *served;
    *served = next->reader;
    next->reader = old;
    if (next->cache) cache_refresh_apply(next->cache);
    checkpoint_reader_serve(served, parts->shard, next->numbers, budget);
    restore_progress(parts, stored, &served->shards[0], stored->step, progress);
}

void next_checkpoint_free(next_checkpoint *next)
{
    cache_refresh_free(next->cache);
    checkpoint_reader_close(&next->reader);
    free(next->numbers);
}

status restore_reader_cache(const row_parts *parts, const chosen_checkpoint *chosen,
                            const checkpoint_reader *served)
{
    TRY(restore_rows(parts, served, &(row_load){.shard = parts->shard, .chosen = chosen}));
    return headroom_fit_cache(parts->room);
}
