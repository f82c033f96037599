#include "tbe/config/review.h"

#include "kvstore/base/files.h"
#include "kvstore/base/log.h"
#include "kvstore/base/text.h"
#include "kvstore/memory/shard.h"

#include <inttypes.h>
#include <linux/magic.h>
#include <sys/vfs.h>

#define NOTE(...)                                                                                  \
    do {                                                                                           \
        char warning[STATUS_MESSAGE_SIZE];                                                         \
        (void)snprintf(warning, sizeof warning, __VA_ARGS__);                                      \
        note(context, warning);                                                                    \
    } while (0)

void review_log(void *context, const char *warning)
{
    log_line(LOG_WARNING, "rank %u: %s", *(const uint32_t *)context, warning);
}

/* ---- Tables ---- */

static bool count_is_idle(const eviction_policy *shared, const table_policy *policy)
{
    (void)shared;
    return policy->rows_above && policy->action == ACTION_KEEP;
}

static bool min_rows_is_over_count(const eviction_policy *shared, const table_policy *policy)
{
    (void)shared;
    return policy->rows_above && policy->action != ACTION_KEEP &&
           policy->min_rows > policy->rows_target;
}

/* The triggers that fire by themselves and apply the table's `expire`. */
static uint32_t expiring_triggers(const eviction_policy *shared, const table_policy *policy)
{
    uint32_t on = (shared->free_mem.on ? TRIGGER_FREE_MEM : 0) |
                  (shared->mem_util.on ? TRIGGER_MEM_UTIL : 0) |
                  (shared->iteration_every ? TRIGGER_ITERATION : 0) |
                  (policy->rows_above && policy->action != ACTION_KEEP ? TRIGGER_ID_COUNT : 0);
    return on & policy->expires_in;
}

/* A list of MANUAL alone asks for just that. */
static bool expiry_is_idle(const eviction_policy *shared, const table_policy *policy)
{
    return expiry_is_set(&policy->expire) && !expiring_triggers(shared, policy) &&
           policy->expires_in != TRIGGER_MANUAL;
}

static bool expiry_awaits_pressure(const eviction_policy *shared, const table_policy *policy)
{
    return expiry_is_set(&policy->expire) && policy->expires_in == TRIGGER_ANY &&
           expiring_triggers(shared, policy) == TRIGGER_FREE_MEM;
}

static const struct table_rule {
    bool (*holds)(const eviction_policy *shared, const table_policy *policy);
    const char *warning;
} table_rules[] = {
    {count_is_idle, "ID_COUNT never fires, because `action: keep` lets no row leave"},
    {min_rows_is_over_count,
     "ID_COUNT's `target` is under `min_rows`, which only memory rounds respect"},
    {expiry_is_idle,
     "no trigger that is on applies `expire`, so a `ttl` or other condition "
     "forgets no row by itself. Turn ITERATION on, or list it in `expire.triggers`"},
    {expiry_awaits_pressure,
     "with ITERATION off, no trigger applies `expire` until memory runs short, so a row may "
     "outlive its `ttl` or other condition by any time"}};

/* One warning for all the tables that share a fault. */
void review_policy(const settings *resolved, review_note note, void *context)
{
    const table_settings *tables = resolved->table_count ? resolved->tables : &resolved->defaults;
    for (const struct table_rule *rule = table_rules; rule < table_rules + COUNT_OF(table_rules);
         rule++) {
        const table_settings *first = NULL;
        uint32_t count = 0;
        for (uint32_t t = 0; t < MAX(resolved->table_count, 1); t++)
            if (rule->holds(&resolved->eviction, &tables[t].policy) && !count++) first = &tables[t];
        if (count > 1)
            NOTE("table %s and %u more: %s", first->name, count - 1, rule->warning);
        else if (count)
            NOTE("%s%s: %s", first->name ? "table " : "eviction", first->name ? first->name : "",
                 rule->warning);
    }
}

/* ---- The machine ---- */

void review_memory(const settings *resolved, const memory_reading *reading, uint32_t ranks,
                   review_note note, void *context)
{
    const eviction_policy *policy = &resolved->eviction;
    int64_t total = reading_total(reading), share = reading_share(reading);
    levels free_mem = free_mem_levels(policy, total), util = mem_util_levels(policy, share);
    if (policy->free_mem.on && free_mem.target >= total)
        NOTE("FREE_MEM's target of %s can never be free, as there is only %s in all",
             size_label(free_mem.target).chars, size_label(total).chars);
    if (policy->mem_util.on && util.threshold >= share)
        NOTE("MEM_UTIL never fires, as memory runs out first: `above` is %s for each rank, but a "
             "rank's share of the %s here is %s",
             size_label(util.threshold).chars, size_label(total).chars, size_label(share).chars);

    double min_rows_bytes = 0;
    for (const table_settings *table = resolved->tables;
         table < resolved->tables + resolved->table_count; table++)
        if (table->shape.dim)
            min_rows_bytes +=
                (double)table->policy.min_rows * (double)shard_row_bytes(&table->shape);
    int64_t room = policy->mem_util.on ? MIN(share, util.target) : share;
    if (min_rows_bytes / ranks > (double)room)
        NOTE("the tables' `min_rows` take %s on each rank, which has room for %s",
             size_label((int64_t)fmin(min_rows_bytes / ranks, 0x1p62)).chars,
             size_label(room).chars);
}

void review_store(const settings *resolved, const memory_reading *reading, communicator *comm,
                  bool trains)
{
    if (trains) review_policy(resolved, review_log, &comm->rank);
    review_memory(resolved, reading, comm->ranks, review_log, &comm->rank);
}

/* The file system's name if the folder, or its nearest parent that exists, is in memory. */
static const char *memory_system_of(const char *folder)
{
    file_path nearest;
    struct statfs system;
    if (path_absolute(&nearest, folder) != STATUS_OK) return NULL;
    while (statfs(nearest.chars, &system) != 0) {
        char *slash = strrchr(nearest.chars, '/');
        if (!slash || slash == nearest.chars) return NULL;
        *slash = '\0';
    }
    return system.f_type == TMPFS_MAGIC ? "tmpfs" : system.f_type == RAMFS_MAGIC ? "ramfs" : NULL;
}

const char *default_scratch(void)
{
    return memory_system_of(temporary_folder()) ? "/var/tmp" : temporary_folder();
}

void review_scratch(const char *folder, review_note note, void *context)
{
    const char *system = memory_system_of(folder);
    if (system)
        NOTE("the scratch folder %.700s is on %s, which is memory, so spilling there frees none. "
             "Set `scratch` to a folder on a disk",
             folder, system);
}
