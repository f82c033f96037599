#include "eviction/round.h"

#include <stdlib.h>

enum { SHARED_SAMPLE_ROWS = 16384, LEAST_SAMPLE_ROWS = 4096 };

/* What a round does once for each table adds up, so with more tables than this it is spread out:
 * the shared sample gets the first step to itself, ID_COUNT's samples share the first half, and the
 * tables take turns to finish in the last quarter. */
enum { FEW_TABLES = 16 };

/* Memory's cut-offs are not paced, so this bounds the harm of a sample that misleads. */
static const double MOST_OVER_GOAL = 1.25;

status round_init(eviction_round *sweep, row_shard *shard, const table_policy *policies)
{
    *sweep = (eviction_round){.shard = shard, .policies = policies};
    TRY(ALLOC(sweep->ranges, shard_table_count(shard)));
    TRY(ALLOC(sweep->contenders, shard_table_count(shard)));
    TRY(ALLOC(sweep->slices, shard_table_count(shard)));
    return ALLOC(sweep->sweeps, shard_table_count(shard));
}

void round_free(eviction_round *sweep)
{
    free(sweep->sweeps);
    free(sweep->contenders);
    free(sweep->ranges);
    free(sweep->slices);
    row_scan_free(&sweep->space.scan);
    buffer_free(&sweep->space.items);
}

static bool has_many_tables(const eviction_round *sweep)
{
    return shard_table_count(sweep->shard) > FEW_TABLES;
}

static uint64_t owed(const table_sweep *part, int cut)
{
    return part->finished ? 0 : part->cuts[cut].quota - part->cuts[cut].taken;
}

uint64_t round_owed_rows(const eviction_round *sweep, uint32_t table)
{
    return MIN(owed(&sweep->sweeps[table], CUT_LEAVE), shard_table_usage(sweep->shard, table).rows);
}

/* A GPU may hold newer usage than the shard. Only `min_l2` needs its weights too. */
static bool needs_usage_only(const eviction_round *sweep)
{
    for (uint32_t t = 0; t < shard_table_count(sweep->shard); t++)
        if (sweep->policies[t].expire.min_l2 > 0) return false;
    return true;
}

/* ---- Beginning ---- */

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
    if (goal->kind != ROUND_DISCARD)
        ranking.newest_step = (uint32_t)MIN((uint64_t)goal->at.step + goal->spread + 1, UINT32_MAX);
    if (expires && (goal->kind == ROUND_PACED || goal->kind == ROUND_AT_ONCE))
        ranking.rule.limits = policy->expire;
    return ranking;
}

static void begin_table(eviction_round *sweep, const round_goal *goal, uint32_t t, bool takes_over)
{
    const table_policy *policy = &sweep->policies[t];
    const table_sweep last = takes_over ? sweep->sweeps[t] : (table_sweep){.finished = true};
    table_sweep *part = &sweep->sweeps[t];
    *part = (table_sweep){.triggered = is_triggered(policy, goal, t),
                          .origin = last.origin + last.swept};
    bool expires = part->triggered || (last.triggered && !last.finished);
    sweep->contenders[t] = (contender){.takes_part = policy->action != ACTION_KEEP,
                                       .ranking = ranking_for(policy, goal, expires),
                                       .floor = goal->floors ? goal->floors[t] : 0};
    if (policy->action == ACTION_KEEP) return;

    uint64_t rows = shard_table_usage(sweep->shard, t).rows;
    uint64_t excess = goal->keep_rows && rows > goal->keep_rows[t] ? rows - goal->keep_rows[t] : 0;
    bool drops =
        policy->action == ACTION_DROP && (part->triggered || !policy_drops_only_to_target(policy));
    part->cuts[CUT_LEAVE].quota = MAX(excess, owed(&last, CUT_LEAVE));
    part->cuts[CUT_DROP].quota = MAX(drops ? excess : 0, owed(&last, CUT_DROP));
    part->unsampled = part->cuts[CUT_LEAVE].quota > 0;
}

static void apply_action(const table_policy *policy, const round_goal *goal, contender *table)
{
    if (policy->action != ACTION_DROP || policy_drops_only_to_target(policy))
        table->drop_below = KEY_EXPIRED;
    else if (goal->drop_is_enough)
        table->leave_below = table->drop_below;
}

static bool has_no_work(const eviction_round *sweep, uint32_t t)
{
    const contender *table = &sweep->contenders[t];
    return !sweep->sweeps[t].cuts[CUT_LEAVE].quota && table->leave_below == KEY_EXPIRED &&
           !expiry_is_set(&table->ranking.rule.limits);
}

static size_t sample_size(const eviction_round *sweep, const round_goal *goal)
{
    if (goal->kind == ROUND_AT_ONCE) return (size_t)4 * SHARED_SAMPLE_ROWS;
    /* Rows of many tables are slower to draw, and must not outweigh a small batch. */
    if (goal->kind == ROUND_PACED && has_many_tables(sweep))
        return CLAMP(goal->ids_per_step / 2, LEAST_SAMPLE_ROWS, SHARED_SAMPLE_ROWS);
    return SHARED_SAMPLE_ROWS;
}

status round_begin(eviction_round *sweep, const round_goal *goal, bool takes_over)
{
    sweep->goal = *goal;
    sweep->goal.keep_rows = sweep->goal.floors = NULL;
    sweep->tally = (round_tally){0};
    sweep->progress = 0;
    for (uint32_t t = 0; t < shard_table_count(sweep->shard); t++)
        begin_table(sweep, goal, t, takes_over);

    shared_sample sample = {sweep->shard,  sweep->contenders, sample_size(sweep, goal),
                            goal->at.step, sweep->ranges,     &sweep->space};
    status result =
        shared_cutoffs_find(&sample, goal->leave_bytes, goal->drop_bytes, needs_usage_only(sweep));
    for (uint32_t t = 0; t < shard_table_count(sweep->shard); t++) {
        apply_action(&sweep->policies[t], goal, &sweep->contenders[t]);
        sweep->sweeps[t].finished = has_no_work(sweep, t);
    }
    return result;
}

/* Sets ID_COUNT's cut-offs for this slice's part of the tables that lack them. */
static status sample_tables(eviction_round *sweep, uint64_t done, uint64_t slices)
{
    uint32_t table_count = shard_table_count(sweep->shard);
    uint64_t due = 0;
    for (uint32_t t = 0; t < table_count; t++) due += sweep->sweeps[t].unsampled;
    if (!due) return STATUS_OK;
    if (has_many_tables(sweep) && done < slices / 2) due = divide_up(due, slices / 2 - done + 1);
    for (uint32_t t = 0; t < table_count; t++) {
        bool is_due = due && sweep->sweeps[t].unsampled;
        sweep->ranges[t] = is_due ? sampled_range(sweep->shard, t) : (sweep_range){0};
        due -= is_due;
    }
    TRY(shard_flush(sweep->shard, sweep->ranges, needs_usage_only(sweep)));
    for (uint32_t t = 0; t < table_count; t++) {
        if (!sweep->ranges[t].hash_scale) continue;
        table_sweep *part = &sweep->sweeps[t];
        contender *table = &sweep->contenders[t];
        table_sample drawn;
        sweep->space.count = 0;
        TRY(sample_draw(sweep->shard, t, &table->ranking, &sweep->ranges[t], &sweep->space,
                        &drawn));
        cutoffs_find(&sweep->space, shard_table_usage(sweep->shard, t).rows, part->cuts, CUTS);
        table->crowding = drawn.crowding;
        part->unsampled = false;
        part->finished = has_no_work(sweep, t);
    }
    return STATUS_OK;
}

/* ---- Sweeping ---- */

typedef enum row_fate { ROW_STAYS, ROW_SPILLS, ROW_DROPS } row_fate;

static row_fate fate_by_count(cutoff *cuts, uint64_t key, double progress)
{
    if (!cutoff_take(&cuts[CUT_LEAVE], key, progress)) return ROW_STAYS;
    bool drops_all = cuts[CUT_DROP].quota >= cuts[CUT_LEAVE].quota;
    return cutoff_take(&cuts[CUT_DROP], key, progress) || drops_all ? ROW_DROPS : ROW_SPILLS;
}

static row_fate fate_by_memory(const round_goal *goal, const contender *table,
                               const scanned_row *row, round_tally *tally)
{
    if (row->key >= table->leave_below ||
        (double)tally->left_for_memory >= MOST_OVER_GOAL * goal->leave_bytes)
        return ROW_STAYS;
    row_fate fate = ROW_SPILLS;
    if (row->key < table->drop_below) {
        if ((double)tally->dropped_for_memory < MOST_OVER_GOAL * goal->drop_bytes)
            fate = ROW_DROPS;
        else if (goal->drop_is_enough)
            return ROW_STAYS;
    }
    tally->left_for_memory += row->bytes;
    if (fate == ROW_DROPS) tally->dropped_for_memory += row->bytes;
    return fate;
}

/* Leaves in the scan the rows that go, and counts them. */
static void pick_victims(eviction_round *sweep, uint32_t t, cutoff *cuts, round_tally *tally)
{
    row_scan *scan = &sweep->space.scan;
    const contender table = sweep->contenders[t];
    uint64_t hash_scale = shard_hash_scale(sweep->shard), origin = sweep->sweeps[t].origin;
    uint64_t rows = shard_table_usage(sweep->shard, t).rows;
    size_t count = 0;
    for (size_t i = 0; i < scan->count; i++) {
        scanned_row row = scan->rows[i];
        if (row.key == KEY_EXPIRED) {
            tally->expired++;
        } else {
            double progress = (double)(row.hash * hash_scale - origin) * 0x1p-64;
            row_fate fate = fate_by_count(cuts, row.key, progress);
            if (rows - count > table.floor) {
                row_fate for_memory = fate_by_memory(&sweep->goal, &table, &row, tally);
                fate = MAX(fate, for_memory);
            }
            if (fate == ROW_STAYS) continue;
            row.spills = fate == ROW_SPILLS;
            ++*(row.spills ? &tally->spilled : &tally->dropped);
        }
        tally->bytes += row.bytes;
        scan->rows[count++] = row;
    }
    scan->count = count;
}

/* Of the rows that may still leave. It only falls while a sweep goes on. */
static uint64_t highest_key(const eviction_round *sweep, uint32_t t)
{
    const table_sweep *part = &sweep->sweeps[t];
    uint64_t limit = MAX(owed(part, CUT_LEAVE) ? part->cuts[CUT_LEAVE].maybe : 0, KEY_EXPIRED + 1);
    return MAX(limit, sweep->contenders[t].leave_below) - 1;
}

static status sweep_piece(eviction_round *sweep, uint32_t t, uint64_t first, uint64_t last)
{
    table_sweep *part = &sweep->sweeps[t];
    TRY(shard_scan(sweep->shard, t, &sweep->contenders[t].ranking, first, last,
                   highest_key(sweep, t), &sweep->space.scan));
    /* On copies, which only count once the rows have left. */
    cutoff cuts[CUTS] = {part->cuts[CUT_LEAVE], part->cuts[CUT_DROP]};
    round_tally tally = sweep->tally;
    pick_victims(sweep, t, cuts, &tally);
    if (!sweep->space.scan.count) return STATUS_OK;
    /* An emergency has no room for a slab's slack. */
    TRY(shard_evict(sweep->shard, t, &sweep->space.scan, sweep->goal.kind == ROUND_EMERGENCY));
    if (sweep->goal.kind == ROUND_DISCARD)
        shard_counters(sweep->shard, t)->spilled += sweep->space.scan.count;
    memcpy(part->cuts, cuts, sizeof cuts);
    sweep->tally = tally;
    return STATUS_OK;
}

/* Piece by piece, so that rows leave memory as fast as the write buffers fill. */
static status sweep_table(eviction_round *sweep, uint32_t t, uint64_t up_to)
{
    table_sweep *part = &sweep->sweeps[t];
    /* Fixed up front: the part that is not yet swept stays as dense as the table is now. */
    uint64_t span = shard_scan_span(sweep->shard, t) / MAX(sweep->contenders[t].crowding, 1);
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
    if (part->finished || part->unsampled || !up_to || part->swept > up_to) return (sweep_range){0};
    return (sweep_range){shard_hash_scale(sweep->shard), part->origin + part->swept,
                         up_to - part->swept, UINT64_MAX};
}

/* How far the table is swept by the end of this slice. */
static uint64_t due_position(const eviction_round *sweep, uint32_t t, uint64_t done,
                             uint64_t slices)
{
    if (has_many_tables(sweep) && slices >= 8) {
        done--;
        slices -= 1 + t % (slices / 4);
    }
    return done >= slices ? UINT64_MAX : UINT64_MAX / slices * done;
}

status round_advance(eviction_round *sweep, uint64_t done, uint64_t slices)
{
    TRY(sample_tables(sweep, done, slices));
    for (uint32_t t = 0; t < shard_table_count(sweep->shard); t++)
        sweep->slices[t] =
            (sweep_slice){slice_range(sweep, t, due_position(sweep, t, done, slices)),
                          sweep->contenders[t].ranking, highest_key(sweep, t)};
    TRY(shard_recall(sweep->shard, sweep->slices));
    for (uint32_t t = 0; t < shard_table_count(sweep->shard); t++) {
        if (!sweep->slices[t].range.hash_scale) continue;
        shard_sweep_begin(sweep->shard, t);
        status result = sweep_table(sweep, t, due_position(sweep, t, done, slices));
        shard_sweep_end(sweep->shard, t);
        shard_trim(sweep->shard, t, sweep->sweeps[t].finished);
        TRY(result);
    }
    sweep->progress = fmin((double)done / (double)slices, 1);
    return STATUS_OK;
}

void round_end(eviction_round *sweep)
{
    row_shard *shard = sweep->shard;
    expiry_rule *rules = NULL;
    sweep->expires_on_disk = false;
    (void)ALLOC(rules, shard_table_count(shard));
    for (uint32_t t = 0; t < shard_table_count(shard); t++) {
        const expiry_rule *rule = &sweep->contenders[t].ranking.rule;
        if (rules) rules[t] = *rule;
        sweep->expires_on_disk |= expiry_is_set(&rule->limits) && shard_uses_disk(shard);
        shard_trim(shard, t, sweep->progress == 1 && !has_many_tables(sweep));
    }
    /* After a failure, the next round's rules expire those rows. */
    if (rules) (void)shard_expire_on_disk(shard, rules);
    free(rules);
}
