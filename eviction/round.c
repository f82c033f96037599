#include "eviction/round.h"

#include <stdlib.h>

status round_init(eviction_round *sweep, row_shard *shard, const table_policy *policies)
{
    *sweep = (eviction_round){.shard = shard, .policies = policies};
    TRY(ALLOC(sweep->ranges, shard_table_count(shard)));
    return ALLOC(sweep->sweeps, shard_table_count(shard));
}

void round_free(eviction_round *sweep)
{
    free(sweep->sweeps);
    free(sweep->ranges);
    row_scan_free(&sweep->scan);
    buffer_free(&sweep->sample);
}

static uint64_t owed(const table_sweep *part, int cut)
{
    return part->finished ? 0 : part->cuts[cut].quota - part->cuts[cut].taken;
}

uint64_t round_owed_rows(const eviction_round *sweep, uint32_t table)
{
    return MIN(owed(&sweep->sweeps[table], CUT_LEAVE), shard_table_usage(sweep->shard, table).rows);
}

/* A GPU may hold newer usage for the rows in the ranges. Only `min_l2` needs their weights too. */
static status flush_ranges(const eviction_round *sweep)
{
    bool usage_only = true;
    for (uint32_t t = 0; t < shard_table_count(sweep->shard); t++)
        usage_only &= sweep->policies[t].expire.min_l2 == 0;
    return shard_flush(sweep->shard, sweep->ranges, usage_only);
}

/* A table with a count of its own does not answer to another table's. */
static bool is_triggered(const table_policy *policy, const round_goal *goal, uint32_t t)
{
    bool is_under = policy->rows_above && goal->keep_rows && goal->keep_rows[t] == UINT64_MAX;
    return policy_forgets_in(policy, goal->triggers & ~(uint32_t)(is_under ? TRIGGER_ID_COUNT : 0));
}

static row_ranking ranking_for(const table_policy *policy, const round_goal *goal, bool expires)
{
    row_ranking ranking = {.order = goal->kind == ROUND_DISCARD ? ORDER_LRU : policy->order,
                           .rule = {.decay = policy->decay, .at = goal->at},
                           .last_step = goal->kind == ROUND_PACED ? goal->at.step : UINT32_MAX};
    if (expires && (goal->kind == ROUND_PACED || goal->kind == ROUND_AT_ONCE))
        ranking.rule.limits = policy->expire;
    return ranking;
}

static void set_demands(const eviction_round *sweep, const round_goal *goal, uint32_t t,
                        bool takes_over, demand *demands)
{
    eviction_action action = sweep->policies[t].action;
    demands[CUT_LEAVE] = demands[CUT_DROP] = (demand){0};
    if (action == ACTION_KEEP) return;
    uint64_t rows = shard_table_usage(sweep->shard, t).rows;
    uint64_t excess = goal->keep_rows && rows > goal->keep_rows[t] ? rows - goal->keep_rows[t] : 0;
    for (int cut = 0; cut < CUTS; cut++)
        demands[cut].rows = MAX(excess, takes_over ? owed(&sweep->sweeps[t], cut) : 0);
    demands[CUT_LEAVE].byte_share = goal->leave_share;
    demands[CUT_DROP].byte_share = goal->drop_share;
    if (action == ACTION_SPILL) {
        demands[CUT_DROP] = (demand){0};
    } else if (policy_drops_only_to_target(&sweep->policies[t])) {
        demands[CUT_DROP].byte_share = 0;
        if (!is_triggered(&sweep->policies[t], goal, t))
            demands[CUT_DROP].rows = takes_over ? owed(&sweep->sweeps[t], CUT_DROP) : 0;
    } else if (goal->drop_is_enough) {
        demands[CUT_LEAVE].byte_share = goal->drop_share;
    }
}

status round_begin(eviction_round *sweep, const round_goal *goal, bool takes_over)
{
    row_shard *shard = sweep->shard;
    sweep->kind = goal->kind;
    sweep->tally = (round_tally){0};

    for (uint32_t t = 0; t < shard_table_count(shard); t++)
        sweep->ranges[t] = sampled_range(shard, t);
    status result = flush_ranges(sweep);
    for (uint32_t t = 0; t < shard_table_count(shard); t++) {
        demand demands[CUTS];
        set_demands(sweep, goal, t, takes_over, demands);
        table_sweep *part = &sweep->sweeps[t];
        bool triggered = is_triggered(&sweep->policies[t], goal, t);
        bool expires = triggered || (takes_over && part->triggered && !part->finished);
        *part = (table_sweep){.ranking = ranking_for(&sweep->policies[t], goal, expires),
                              .triggered = triggered,
                              .origin = takes_over ? part->origin + part->swept : 0};
        if (result == STATUS_OK)
            result = cutoffs_find(shard, t, &part->ranking, demands, part->cuts, CUTS, &sweep->scan,
                                  &sweep->sample);
        part->finished = !part->cuts[CUT_LEAVE].quota && !expiry_is_set(&part->ranking.rule.limits);
    }
    return result;
}

/* Leaves in the scan the rows that go, and counts them. */
static void pick_victims(row_scan *scan, cutoff *cuts, uint64_t hash_scale, uint64_t origin,
                         round_tally *tally)
{
    bool drops_all = cuts[CUT_DROP].quota >= cuts[CUT_LEAVE].quota;
    size_t count = 0;
    for (size_t i = 0; i < scan->count; i++) {
        scanned_row row = scan->rows[i];
        double progress = (double)(row.hash * hash_scale - origin) * 0x1p-64;
        if (row.key == KEY_EXPIRED) {
            tally->expired++;
        } else if (!cutoff_take(&cuts[CUT_LEAVE], row.key, progress)) {
            continue;
        } else if (cutoff_take(&cuts[CUT_DROP], row.key, progress) || drops_all) {
            tally->dropped++;
        } else {
            tally->spilled++;
            row.spills = true;
        }
        tally->bytes += row.bytes;
        scan->rows[count++] = row;
    }
    scan->count = count;
}

static status sweep_piece(eviction_round *sweep, uint32_t t, uint64_t first, uint64_t last)
{
    table_sweep *part = &sweep->sweeps[t];
    uint64_t limit = MAX(owed(part, CUT_LEAVE) ? part->cuts[CUT_LEAVE].maybe : 0, KEY_EXPIRED + 1);
    TRY(shard_scan(sweep->shard, t, &part->ranking, first, last, limit - 1, &sweep->scan));
    /* On copies, which only count once the rows have left. */
    cutoff cuts[CUTS] = {part->cuts[CUT_LEAVE], part->cuts[CUT_DROP]};
    round_tally tally = sweep->tally;
    pick_victims(&sweep->scan, cuts, shard_hash_scale(sweep->shard), part->origin, &tally);
    /* An emergency has no room for a slab's slack. */
    TRY(shard_evict(sweep->shard, t, &sweep->scan, sweep->kind == ROUND_EMERGENCY));
    memcpy(part->cuts, cuts, sizeof cuts);
    sweep->tally = tally;
    return STATUS_OK;
}

/* Piece by piece, so that rows leave memory as fast as the write buffers fill. */
static status sweep_table(eviction_round *sweep, uint32_t t, uint64_t up_to)
{
    table_sweep *part = &sweep->sweeps[t];
    /* Fixed up front: the part that is not yet swept stays as dense as the table is now. */
    uint64_t span = shard_scan_span(sweep->shard, t);
    while (!part->finished && part->swept <= up_to) {
        uint64_t first = part->origin + part->swept;
        uint64_t length = MIN(MIN(span, up_to - part->swept), UINT64_MAX - first);
        TRY(sweep_piece(sweep, t, first, first + length));
        part->finished = part->swept + length == UINT64_MAX;
        part->swept += length + 1;
    }
    return STATUS_OK;
}

static sweep_range slice_range(const eviction_round *sweep, uint32_t t, uint64_t up_to)
{
    const table_sweep *part = &sweep->sweeps[t];
    if (part->finished || part->swept > up_to) return (sweep_range){0};
    return (sweep_range){shard_hash_scale(sweep->shard), part->origin + part->swept,
                         up_to - part->swept, UINT64_MAX};
}

status round_advance(eviction_round *sweep, uint64_t done, uint64_t slices)
{
    uint64_t due = done >= slices ? UINT64_MAX : UINT64_MAX / slices * done;
    for (uint32_t t = 0; t < shard_table_count(sweep->shard); t++)
        sweep->ranges[t] = slice_range(sweep, t, due);
    TRY(flush_ranges(sweep));
    for (uint32_t t = 0; t < shard_table_count(sweep->shard); t++) {
        if (sweep->sweeps[t].finished) continue;
        shard_sweep_begin(sweep->shard, t);
        status result = sweep_table(sweep, t, due);
        shard_sweep_end(sweep->shard, t);
        shard_trim(sweep->shard, t, false);
        TRY(result);
    }
    return STATUS_OK;
}

void round_end(eviction_round *sweep)
{
    row_shard *shard = sweep->shard;
    for (uint32_t t = 0; t < shard_table_count(shard); t++) {
        const expiry_rule *rule = &sweep->sweeps[t].ranking.rule;
        if (expiry_is_set(&rule->limits)) shard_expire_on_disk(shard, t, rule);
        shard_trim(shard, t, true);
    }
}
