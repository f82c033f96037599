#include "eviction/round.h"

#include "kvstore/base/budget.h"

#include <stdlib.h>

status round_init(eviction_round *sweep, row_shard *shard, const table_policy *policies)
{
    uint32_t tables = shard_table_count(shard);
    *sweep = (eviction_round){.shard = shard, .policies = policies};
    TRY(ALLOC(sweep->sweeps, tables));
    TRY(ALLOC(sweep->rankings, tables));
    TRY(ALLOC(sweep->rules, tables));
    TRY(ALLOC(sweep->for_count, tables));
    TRY(ALLOC(sweep->for_memory, tables));
    TRY(ALLOC(sweep->ranges, tables));
    return ALLOC(sweep->slices, tables);
}

void round_free(eviction_round *sweep)
{
    free(sweep->sweeps);
    free(sweep->rankings);
    free(sweep->rules);
    free(sweep->for_count);
    free(sweep->for_memory);
    free(sweep->ranges);
    free(sweep->slices);
    row_scan_free(&sweep->space.scan);
    buffer_free(&sweep->space.items);
}

static amounts owed_rows(const table_sweep *part)
{
    if (part->finished) return (amounts){0};
    return (amounts){fmax(part->rows.goal.leave - part->rows.taken.leave, 0),
                     fmax(part->rows.goal.drop - part->rows.taken.drop, 0)};
}

uint64_t round_owed_rows(const eviction_round *sweep, uint32_t table)
{
    uint64_t owed = (uint64_t)owed_rows(&sweep->sweeps[table]).leave;
    return MIN(owed, shard_table_usage(sweep->shard, table).rows);
}

bool round_only_spills(const eviction_round *sweep)
{
    for (uint32_t t = 0; t < shard_table_count(sweep->shard); t++)
        if (policy_forgets(&sweep->policies[t], &sweep->rankings[t].rule.limits)) return false;
    return true;
}

/* ---- Cut-offs ---- */

static table_group group_of(eviction_round *sweep, uint32_t first, uint32_t count, amounts goal,
                            table_cutoff *cutoffs)
{
    return (table_group){.shard = sweep->shard,
                         .first = first,
                         .count = count,
                         .counts_rows = cutoffs == sweep->for_count,
                         .goal = goal,
                         .most_sample_rows = sweep->goal.kind == ROUND_EMERGENCY
                                                 ? EMERGENCY_SAMPLE_ROWS
                                                 : DEEP_SAMPLE_FACTOR * CUTOFF_SAMPLE_ROWS,
                         .seed = sweep->goal.at.step,
                         .rankings = sweep->rankings,
                         .cutoffs = cutoffs,
                         .ranges = sweep->ranges,
                         .space = &sweep->space};
}

static table_group count_group(eviction_round *sweep, uint32_t t)
{
    return group_of(sweep, t, 1, sweep->sweeps[t].rows.goal, sweep->for_count);
}

/* A GPU may hold newer usage than the shard. Only `min_l2` needs its weights too. */
static status flush_samples(eviction_round *sweep)
{
    bool any = false, usage_only = true;
    for (uint32_t t = 0; t < shard_table_count(sweep->shard); t++) {
        any |= sweep->ranges[t].hash_scale != 0;
        usage_only &= sweep->policies[t].expire.min_l2 == 0;
    }
    return any ? shard_flush(sweep->shard, sweep->ranges, usage_only) : STATUS_OK;
}

static void clear_ranges(eviction_round *sweep)
{
    memset(sweep->ranges, 0, shard_table_count(sweep->shard) * sizeof *sweep->ranges);
}

/* Of the rows that may leave. */
static uint64_t highest_key(const eviction_round *sweep, uint32_t t)
{
    uint64_t below = MAX(sweep->for_count[t].leave_below, sweep->for_memory[t].leave_below);
    return MAX(below, KEY_EXPIRED + 1) - 1;
}

/* ---- Beginning ---- */

static row_ranking ranking_for(const table_policy *policy, const round_goal *goal, bool expires)
{
    row_ranking ranking = {.order = goal->kind == ROUND_DISCARD ? ORDER_LRU : policy->order,
                           .rule = {.decay = policy->decay, .at = goal->at},
                           .last_step = goal->kind == ROUND_PACED ? goal->at.step : UINT32_MAX};
    if (goal->kind != ROUND_DISCARD)
        ranking.newest_step = (uint32_t)MIN((uint64_t)goal->at.step + goal->spread + 1, UINT32_MAX);
    if (expires) ranking.rule.limits = policy->expire;
    return ranking;
}

static void begin_table(eviction_round *sweep, const round_goal *goal, uint32_t t, bool takes_over)
{
    const table_policy *policy = &sweep->policies[t];
    const table_sweep last = takes_over ? sweep->sweeps[t] : (table_sweep){.finished = true};
    uint64_t most = goal->most_rows ? goal->most_rows[t] : UINT64_MAX;
    uint32_t triggers = goal->triggers;
    if (triggers & TRIGGER_ID_COUNT && policy->rows_above && most == UINT64_MAX)
        triggers ^= TRIGGER_ID_COUNT | TRIGGER_OTHER_COUNT;

    uint64_t rows = shard_table_usage(sweep->shard, t).rows;
    double excess = (double)(rows - MIN(most, rows));
    amounts owed = owed_rows(&last);
    table_sweep *part = &sweep->sweeps[t];
    *part = (table_sweep){.rows.goal = {fmax(excess, owed.leave),
                                        fmax(policy->drops_in & triggers ? excess : 0, owed.drop)},
                          .origin = last.origin + last.swept,
                          .expires = policy->expires_in & triggers};
    sweep->rankings[t] =
        ranking_for(policy, goal, part->expires || (last.expires && !last.finished));
    bool may_leave = policy->action != ACTION_KEEP;
    sweep->for_count[t] = (table_cutoff){.takes_part = may_leave};
    sweep->for_memory[t] =
        (table_cutoff){.takes_part = may_leave, .min_rows = goal->min_rows ? goal->min_rows[t] : 0};
}

status round_begin(eviction_round *sweep, const round_goal *goal, bool takes_over)
{
    uint32_t tables = shard_table_count(sweep->shard);
    sweep->goal = *goal;
    sweep->goal.most_rows = sweep->goal.min_rows = NULL;
    sweep->tally = (round_tally){.memory.goal = goal->bytes};
    sweep->progress = 0;
    for (uint32_t t = 0; t < tables; t++) begin_table(sweep, goal, t, takes_over);

    table_group all = group_of(sweep, 0, tables, goal->bytes, sweep->for_memory);
    if (goal->free_bytes)
        all.most_sample_rows =
            MIN(all.most_sample_rows,
                MAX(goal->free_bytes / SAMPLE_BYTES_PER_ROW, EMERGENCY_SAMPLE_ROWS));
    clear_ranges(sweep);
    group_pick_sample(&all);
    status result = flush_samples(sweep);
    if (result == STATUS_OK) result = group_set_cutoffs(&all);
    for (uint32_t t = 0; t < tables; t++) {
        table_cutoff *cutoff = &sweep->for_memory[t];
        if (!sweep->policies[t].drops_for_memory)
            cutoff->drop_below = KEY_EXPIRED;
        else if (goal->drop_is_enough)
            cutoff->leave_below = cutoff->drop_below;
    }
    return result;
}

/* ---- The schedule ---- */

/* The slices in which a table is swept, counted from 1. Each turn starts and ends a slice later
 * than the one before, and the last turn ends with the round. */
typedef struct slice_span {
    uint64_t first, last;
} slice_span;

static slice_span slices_of(const eviction_round *sweep, uint32_t t, uint64_t slices)
{
    uint64_t turns = divide_up(shard_table_count(sweep->shard), TABLES_PER_TURN);
    turns = CLAMP(slices / TURNS_DIVISOR, 1, turns);
    uint64_t turn = t / TABLES_PER_TURN % turns;
    return (slice_span){1 + turn, slices - turns + 1 + turn};
}

/* How far the table is swept by the end of slice `done`. */
static uint64_t due_position(const eviction_round *sweep, uint32_t t, uint64_t done,
                             uint64_t slices)
{
    slice_span span = slices_of(sweep, t, slices);
    if (done >= span.last) return UINT64_MAX;
    return UINT64_MAX / (span.last - span.first + 1) * (done + 1 - MIN(span.first, done + 1));
}

static bool is_due_to_start(const eviction_round *sweep, uint32_t t, uint64_t done, uint64_t slices)
{
    return !sweep->sweeps[t].started && done >= slices_of(sweep, t, slices).first;
}

/* Sets ID_COUNT's cut-offs for the tables whose turn has come. */
static status start_tables(eviction_round *sweep, uint64_t done, uint64_t slices)
{
    uint32_t tables = shard_table_count(sweep->shard);
    clear_ranges(sweep);
    for (uint32_t t = 0; t < tables; t++) {
        if (!is_due_to_start(sweep, t, done, slices)) continue;
        table_group own = count_group(sweep, t);
        group_pick_sample(&own);
    }
    TRY(flush_samples(sweep));
    for (uint32_t t = 0; t < tables; t++) {
        if (!is_due_to_start(sweep, t, done, slices)) continue;
        table_group own = count_group(sweep, t);
        TRY(group_set_cutoffs(&own));
        sweep->sweeps[t].started = true;
        sweep->sweeps[t].finished =
            highest_key(sweep, t) == KEY_EXPIRED && !expiry_is_set(&sweep->rankings[t].rule.limits);
    }
    return STATUS_OK;
}

/* ---- Sweeping ---- */

typedef enum row_fate { ROW_STAYS, ROW_SPILLS, ROW_DROPS } row_fate;

static bool has_room(double taken, double goal)
{
    return 100 * taken < MOST_OF_GOAL_PERCENT * goal;
}

/* What one group makes of a row of that size. An expired row counts as dropped. */
static row_fate fate_under(const table_cutoff *cutoff, quota *group, uint64_t key, double size)
{
    if (key >= cutoff->leave_below || !has_room(group->taken.leave, group->goal.leave))
        return ROW_STAYS;
    group->taken.leave += size;
    if (key >= cutoff->drop_below || !has_room(group->taken.drop, group->goal.drop))
        return ROW_SPILLS;
    group->taken.drop += size;
    return ROW_DROPS;
}

/* Leaves in the scan the rows that go, and counts them. */
static void pick_victims(eviction_round *sweep, uint32_t t, quota *rows, round_tally *tally)
{
    row_scan *scan = &sweep->space.scan;
    const table_cutoff for_count = sweep->for_count[t], for_memory = sweep->for_memory[t];
    uint64_t held = shard_table_usage(sweep->shard, t).rows;
    size_t count = 0;
    for (size_t i = 0; i < scan->count; i++) {
        scanned_row row = scan->rows[i];
        row_fate by_count = fate_under(&for_count, rows, row.key, 1);
        row_fate by_memory = held - count > for_memory.min_rows
                                 ? fate_under(&for_memory, &tally->memory, row.key, row.bytes)
                                 : ROW_STAYS;
        row_fate fate = MAX(by_count, by_memory);
        if (row.key == KEY_EXPIRED) {
            tally->expired++;
        } else {
            if (fate == ROW_STAYS) continue;
            row.spills = fate == ROW_SPILLS || key_lacks_count(&sweep->rankings[t], row.key);
            ++*(row.spills ? &tally->spilled : &tally->dropped);
        }
        tally->bytes += row.bytes;
        scan->rows[count++] = row;
    }
    scan->count = count;
}

static status sweep_piece(eviction_round *sweep, uint32_t t, uint64_t first, uint64_t last)
{
    TRY(shard_scan(sweep->shard, t, &sweep->rankings[t], first, last, highest_key(sweep, t),
                   &sweep->space.scan));
    /* On copies, which only count once the rows have left. */
    quota rows = sweep->sweeps[t].rows;
    round_tally tally = sweep->tally;
    pick_victims(sweep, t, &rows, &tally);
    if (!sweep->space.scan.count) return STATUS_OK;
    /* An emergency has no room for a slab's slack. */
    TRY(shard_evict(sweep->shard, t, &sweep->space.scan, sweep->goal.kind == ROUND_EMERGENCY));
    if (sweep->goal.kind == ROUND_DISCARD)
        shard_counters(sweep->shard, t)->spilled += sweep->space.scan.count;
    sweep->sweeps[t].rows = rows;
    sweep->tally = tally;
    return STATUS_OK;
}

/* Piece by piece, so that rows leave memory as fast as the write buffers fill. */
static status sweep_table(eviction_round *sweep, uint32_t t, uint64_t up_to)
{
    table_sweep *part = &sweep->sweeps[t];
    uint32_t crowding = MAX(sweep->for_count[t].crowding, sweep->for_memory[t].crowding);
    /* Fixed up front: the part that is not yet swept stays as dense as the table is now. */
    uint64_t span = shard_scan_span(sweep->shard, t) / MAX(crowding, 1);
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
    if (!part->started || part->finished || part->swept > up_to) return (sweep_range){0};
    return (sweep_range){shard_hash_scale(sweep->shard), part->origin + part->swept,
                         up_to - part->swept, UINT64_MAX};
}

status round_advance(eviction_round *sweep, uint64_t done, uint64_t slices)
{
    uint32_t tables = shard_table_count(sweep->shard);
    TRY(start_tables(sweep, done, slices));
    for (uint32_t t = 0; t < tables; t++)
        sweep->slices[t] =
            (sweep_slice){slice_range(sweep, t, due_position(sweep, t, done, slices)),
                          sweep->rankings[t], highest_key(sweep, t)};
    TRY(shard_recall(sweep->shard, sweep->slices));
    for (uint32_t t = 0; t < tables; t++) {
        if (!sweep->slices[t].range.hash_scale) continue;
        shard_sweep_begin(sweep->shard, t);
        status result = sweep_table(sweep, t, due_position(sweep, t, done, slices));
        shard_sweep_end(sweep->shard, t);
        shard_trim(sweep->shard, t, sweep->sweeps[t].finished);
        TRY(result);
    }
    buffer_free(&sweep->space.items);
    sweep->progress = fmin((double)done / (double)slices, 1);
    return STATUS_OK;
}

status round_end(eviction_round *sweep)
{
    bool expires = false;
    for (uint32_t t = 0; t < shard_table_count(sweep->shard); t++) {
        sweep->rules[t] = sweep->rankings[t].rule;
        expires |= expiry_is_set(&sweep->rules[t].limits);
    }
    sweep->expires_on_disk = expires && shard_uses_disk(sweep->shard);
    return expires ? shard_expire_on_disk(sweep->shard, sweep->rules) : STATUS_OK;
}
