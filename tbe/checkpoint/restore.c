#include "tbe/checkpoint/restore.h"

#include "kvstore/checkpoint/attached.h"
#include "tbe/checkpoint/choose.h"
#include "tbe/checkpoint/save.h"
#include "tbe/config/review.h"

#include <stdlib.h>

static void restore_progress(const conversion *plan, const shard_manifest *state, uint64_t step,
                             training_progress *progress)
{
    const manifest *stored = plan->stored;
    const settings *config = plan->config;
    progress->now = (moment){(uint32_t)step + 1, state->second};
    progress->updates = state->updates;
    progress->clock_started = state->clock_started;
    progress->clock_origin = state->clock_origin;
    progress->purged_at = state->purged_at;
    for (uint32_t t = 0; t < config->table_count; t++) {
        const stored_table *table =
            conversion_keeps_state(plan, t) ? &stored->tables[plan->sources[t]] : NULL;
        /* A rank that keeps its own step keeps its distance from rank 0's, too. */
        progress->step_offsets[t] =
            table ? (int64_t)table->steps - (int64_t)stored->step : -(int64_t)step;
        const table_settings *own = &config->tables[t];
        if (table && (!own->names_lr || own->optimizer.lr == table->configured_lr))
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
    TRY(check_ranks(parts, stored));
    status result =
        comm->rank ? STATUS_OK : checkpoint_verify_attached(chosen->path, chosen->id, stored);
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

/* Free load->tables even after a failure. */
static status list_quotas(const row_parts *parts, const uint32_t *sources, row_load *load)
{
    const table_catalog *catalog = parts->catalog;
    TRY(ALLOC(load->tables, catalog->config.table_count));
    for (uint32_t t = 0; t < catalog->config.table_count; t++)
        load->tables[t] = (table_quota){sources ? sources[t] : shard_table_number(parts->shard, t),
                                        .first = catalog->policies[t].action == ACTION_KEEP};
    return STATUS_OK;
}

/* `so_far` is the result of picking the source. */
static status finish_load(const row_parts *parts, status so_far, row_load *load)
{
    status result =
        so_far == STATUS_OK ? load_rows(load, headroom_for_loading(parts->room)) : so_far;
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

static row_load trainer_load(const row_parts *parts, const chosen_checkpoint *chosen,
                             conversion *plan, live_database *database)
{
    return (row_load){parts->shard,
                      chosen,
                      database,
                      database->settings,
                      .convert = plan->is_verbatim ? NULL : conversion_apply,
                      .conversion = plan};
}

status restore_trainer(const row_parts *parts, const char *path, const chosen_checkpoint *chosen,
                       conversion *plan, live_database *database, training_progress *progress)
{
    const settings *config = &parts->catalog->config;
    const manifest *stored = &chosen->stored;
    memory_monitor *monitor = parts->room->monitor;
    disk_settings disk = disk_settings_of(config, (size_t)monitor_budget(monitor));
    file_path parent;
    TRY(scratch_parent(config, path, &parent));
    TRY(database_create(database, parent.chars, meminfo_host(monitor->source), path, parts->shard,
                        plan->numbers, parts->catalog->table_names, &disk));
    if (!chosen->id.serial) return STATUS_OK;

    row_load load = trainer_load(parts, chosen, plan, database);
    status result = list_quotas(parts, plan->sources, &load);
    if (result == STATUS_OK) result = pick_trainer_source(parts, &load);
    headroom_expect_peak(parts->room, load.state.trainer_peak);
    TRY(finish_load(parts, result, &load));
    /* The next checkpoint must not look for shared files under another folder's serial. */
    if (chosen->path != path)
        database->ancestor = (shard_ancestor){.shard = database->ancestor.shard};
    if (path)
        database_measure_checkpoints(database, path, parts->group->comm->rank,
                                     parts->group->comm->ranks);
    /* Ranks that were not in lockstep keep their own steps, as long as they still are not. */
    bool own_step = stored->ranks == parts->group->comm->ranks && config->eviction.local;
    restore_progress(plan, &load.state, own_step ? load.state.step : stored->step, progress);
    return headroom_shed_buffers(parts->room);
}

status restore_at_open(const row_parts *parts, const chosen_checkpoint *chosen, settings *config,
                       live_database *database, training_progress *progress)
{
    conversion plan;
    status result = conversion_plan(&plan, &chosen->stored, parts->catalog, (pair_list){0});
    if (result == STATUS_OK) result = conversion_check_none(&plan, false);
    if (result == STATUS_OK) result = conversion_check_pooling(&plan);
    if (result == STATUS_OK && chosen->id.serial && parts->group->comm->rank == 0)
        result = checkpoint_advise(
            chosen->path, chosen->id,
            checkpoint_verify_attached(chosen->path, chosen->id, &chosen->stored));
    if (result == STATUS_OK)
        result = restore_trainer(parts, chosen->path, chosen, &plan, database, progress);
    if (result == STATUS_OK) conversion_adopt_rates(&plan, config);
    conversion_free(&plan);
    return result;
}

/* ---- Tables that stay as they are ---- */

status kept_tables_save(const row_parts *parts, const char *path, const conversion *plan,
                        kept_tables *kept)
{
    uint64_t rows = 0;
    TRY(shard_flush(parts->shard, NULL, false));
    for (uint32_t t = 0; t < plan->config->table_count; t++)
        if (plan->sources[t] == NO_TABLE)
            rows += shard_table_usage(parts->shard, t).rows +
                    shard_disk_rows(parts->shard, t).only_on_disk;
    if (!rows) return STATUS_OK;
    file_path parent;
    TRY(scratch_parent(plan->config, path, &parent));
    TRY(scratch_create(parent.chars, meminfo_host(parts->room->monitor->source), path,
                       &kept->scratch));
    kept->rows = NO_CHECKPOINT(kept->scratch.path.chars);
    return save_own_rows(parts, &kept->rows);
}

static status load_kept_rows(const row_parts *parts, const conversion *plan,
                             const kept_tables *kept, conversion *back, live_database *database)
{
    for (uint32_t t = 0; t < plan->config->table_count; t++) {
        back->numbers[t] = plan->numbers[t];
        if (plan->sources[t] != NO_TABLE) conversion_leave_out(back, t);
    }
    row_load load = trainer_load(parts, &kept->rows, back, database);
    status result = list_quotas(parts, back->sources, &load);
    if (result == STATUS_OK) result = load_from_own_shard(&load, 0);
    TRY(finish_load(parts, result, &load));
    return headroom_shed_buffers(parts->room);
}

status kept_tables_load(const row_parts *parts, const conversion *plan, const kept_tables *kept,
                        live_database *database, training_progress *progress)
{
    const training_progress *old = parts->progress;
    for (uint32_t t = 0; t < plan->config->table_count; t++) {
        if (plan->sources[t] != NO_TABLE) continue;
        progress->learning_rates[t] = old->learning_rates[t];
        progress_set_table_steps(progress, t, progress_table_steps(old, t));
    }
    if (!kept->rows.id.serial) return STATUS_OK;
    conversion back;
    status result = conversion_plan(&back, &kept->rows.stored, parts->catalog, (pair_list){0});
    /* The rows keep their ages, so that the new step and clock expire none. */
    back.step_shift = (int64_t)progress->now.step - old->now.step;
    back.second_shift = progress->now.second - old->now.second;
    if (result == STATUS_OK) result = load_kept_rows(parts, plan, kept, &back, database);
    conversion_free(&back);
    return result;
}

void kept_tables_free(kept_tables *kept)
{
    manifest_free(&kept->rows.stored);
    scratch_remove(&kept->scratch);
}

/* ---- Readers ---- */

status next_checkpoint_open(const table_catalog *catalog, const collective *group,
                            const chosen_checkpoint *chosen, const checkpoint_reader *served,
                            size_t budget, next_checkpoint *next)
{
    TRY(conversion_plan(&next->tables, &chosen->stored, catalog, (pair_list){0}));
    TRY(conversion_check_none(&next->tables, true));
    TRY(attached_describe(chosen, &next->attached));
    rank_span ranks = checkpoint_served_ranks(group, &chosen->stored);
    disk_settings disk = disk_settings_of(&catalog->config, budget);
    status result = checkpoint_verify_attached(chosen->path, chosen->id, &chosen->stored);
    if (result == STATUS_OK)
        result =
            checkpoint_reader_open(chosen, ranks.first, ranks.last, &disk, served, &next->reader);
    return checkpoint_advise(chosen->path, chosen->id, result);
}

void next_checkpoint_serve(const row_parts *parts, size_t budget, next_checkpoint *next,
                           checkpoint_reader *served, char **attached, training_progress *progress)
{
    checkpoint_reader old = *served;
    *served = next->reader;
    next->reader = old;
    free(*attached);
    *attached = next->attached;
    next->attached = NULL;
    if (next->cache) cache_refresh_apply(next->cache);
    checkpoint_reader_serve(served, parts->shard, next->tables.sources, budget);
    restore_progress(&next->tables, &served->shards[0], next->tables.stored->step, progress);
}

void next_checkpoint_free(next_checkpoint *next)
{
    cache_refresh_free(next->cache);
    checkpoint_reader_close(&next->reader);
    conversion_free(&next->tables);
    free(next->attached);
}

status restore_reader_cache(const row_parts *parts, const chosen_checkpoint *chosen,
                            const checkpoint_reader *served)
{
    row_load load = {.shard = parts->shard, .chosen = chosen};
    status result = list_quotas(parts, NULL, &load);
    if (result == STATUS_OK) load_from_reader(&load, served);
    TRY(finish_load(parts, result, &load));
    return headroom_fit_cache(parts->room);
}
