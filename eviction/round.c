#include "eviction/round.h"

#include "kvstore/memory/row_batch.h"

#include <stdlib.h>

status round_init(eviction_round *sweep, row_shard *shard, const table_policy *policies,
                  const round_hooks *hooks)
{
    *sweep = (eviction_round){.shard = shard, .policies = policies, .hooks = hooks};
    TRY(ALLOC(sweep->ranges, shard->table_count));
    TRY(ALLOC(sweep->periods, shard->table_count));
    return ALLOC(sweep->sweeps, shard->table_count);
}

void round_free(eviction_round *sweep)
{
    free(sweep->sweeps);
    free(sweep->ranges);
    free(sweep->periods);
    buffer_free(&sweep->found);
    buffer_free(&sweep->chosen);
}

static uint64_t owed(const table_sweep *part, int cut)
{
    return part->finished ? 0 : part->cuts[cut].quota - part->cuts[cut].taken;
}

uint64_t round_owed_rows(const eviction_round *sweep, uint32_t table)
{
    return MIN(owed(&sweep->sweeps[table], CUT_LEAVE), table_rows(&sweep->shard->tables[table]));
}

static status announce_ranges(const eviction_round *sweep)
{
    const round_hooks *hooks = sweep->hooks;
    return hooks->sweeping ? hooks->sweeping(hooks->context, sweep->ranges) : STATUS_OK;
}

static row_ranking ranking_for(const table_policy *policy, const round_goal *goal)
{
    row_ranking ranking = {.order = goal->kind == ROUND_DISCARD ? ORDER_LRU : policy->order,
                           .rule = {.decay = policy->decay, .at = goal->at},
                           .last_step = goal->kind == ROUND_PACED ? goal->at.step : UINT32_MAX};
    if (goal->kind == ROUND_PACED || goal->kind == ROUND_AT_ONCE)
        ranking.rule.limits = policy->expire;
    return ranking;
}

static double owed_share(const eviction_round *sweep, uint32_t t)
{
    return (double)round_owed_rows(sweep, t) / (double)MAX(table_rows(&sweep->shard->tables[t]), 1);
}

/* Of the bytes of all tables that are not kept. */
static double mean_owed_share(const eviction_round *sweep)
{
    double owing = 0;
    double all = 0;
    for (uint32_t t = 0; t < sweep->shard->table_count; t++) {
        if (sweep->policies[t].action == ACTION_KEEP) continue;
        double bytes = (double)table_row_bytes(&sweep->shard->tables[t]);
        owing += owed_share(sweep, t) * bytes;
        all += bytes;
    }
    return all > 0 ? owing / all : 0;
}

static void set_demands(const eviction_round *sweep, const round_goal *goal, uint32_t t,
                        bool takes_over, demand *demands)
{
    eviction_action action = sweep->policies[t].action;
    demands[CUT_LEAVE] = demands[CUT_DROP] = (demand){0};
    if (action == ACTION_KEEP) return;
    uint64_t rows = table_rows(&sweep->shard->tables[t]);
    uint64_t excess = goal->keep_rows && rows > goal->keep_rows[t] ? rows - goal->keep_rows[t] : 0;
    for (int cut = 0; cut < CUTS; cut++)
        demands[cut].rows = MAX(excess, takes_over ? owed(&sweep->sweeps[t], cut) : 0);
    demands[CUT_LEAVE].byte_share = goal->leave_share;
    demands[CUT_DROP].byte_share = goal->drop_share;
    if (action == ACTION_SPILL)
        demands[CUT_DROP] = (demand){0};
    else if (goal->drop_is_enough)
        demands[CUT_LEAVE].byte_share = goal->drop_share;
}

/* Only where the order cannot change which rows `drop` forgets, or let a table outgrow ID_COUNT. */
static bool schedule_in_sequence(eviction_round *sweep, const round_goal *goal)
{
    if (goal->kind != ROUND_PACED) return false;
    for (uint32_t t = 0; t < sweep->shard->table_count; t++) {
        const row_table *table = &sweep->shard->tables[t];
        const table_sweep *part = &sweep->sweeps[t];
        if (part->cuts[CUT_DROP].quota || goal->keep_rows[t] != UINT64_MAX) return false;
        double rows = part->finished ? 0 : (double)table_rows(table);
        sweep->periods[t] =
            (sweep_period){.bytes = owed_share(sweep, t) * (double)table_row_bytes(table),
                           .work = sweep_work((double)round_owed_rows(sweep, t), rows)};
    }
    return schedule_tables(sweep->periods, sweep->shard->table_count);
}

status round_begin(eviction_round *sweep, const round_goal *goal, bool takes_over)
{
    row_shard *shard = sweep->shard;
    /* Turns that were cut short leave the debt with the later tables. Only the rest is shared. */
    bool debt_is_uneven = takes_over && sweep->in_sequence;
    double new_share = debt_is_uneven ? fmax(goal->leave_share - mean_owed_share(sweep), 0) : 0;
    sweep->kind = goal->kind;
    sweep->tally = (round_tally){0};

    for (uint32_t t = 0; t < shard->table_count; t++)
        sweep->ranges[t] = sample_range_of(&shard->tables[t]);
    status result = announce_ranges(sweep);
    for (uint32_t t = 0; t < shard->table_count; t++) {
        demand demands[CUTS];
        round_goal own = *goal;
        if (debt_is_uneven) own.leave_share = owed_share(sweep, t) + new_share;
        set_demands(sweep, &own, t, takes_over, demands);
        table_sweep *part = &sweep->sweeps[t];
        *part = (table_sweep){.ranking = ranking_for(&sweep->policies[t], goal),
                              .origin = takes_over ? part->origin + part->swept : 0};
        claims_pin(&shard->tables[t], true);
        if (result == STATUS_OK)
            result = cutoffs_find(&shard->tables[t], &part->ranking, demands, part->cuts, CUTS,
                                  &sweep->chosen, &sweep->found);
        claims_pin(&shard->tables[t], false);
        part->finished = !part->cuts[CUT_LEAVE].quota && !expiry_is_set(&part->ranking.rule.limits);
    }
    sweep->in_sequence = !takes_over && schedule_in_sequence(sweep, goal);
    return result;
}

/* Keeps those of the scanned rows that may go, in the order of the sweep. */
static size_t select_candidates(const table_sweep *part, const row_set *set, sort_item *rows,
                                size_t count)
{
    const row_meta *meta = row_set_meta(set);
    const row_ranking ranking = part->ranking;
    uint64_t limit = MAX(owed(part, CUT_LEAVE) ? part->cuts[CUT_LEAVE].maybe : 0, KEY_EXPIRED + 1);
    size_t selected = 0;
    /* In one burst, as in the index. A piece's metadata fits in the cache. */
    for (size_t i = 0; i < count; i++) __builtin_prefetch(&meta[rows[i].value]);
    for (size_t i = 0; i < count; i++) {
        sort_item row = rows[i];
        rows[selected] = (sort_item){row.key * set->index.hash_scale - part->origin, row.value};
        selected += eviction_key(&ranking, set, (uint32_t)row.value) < limit;
    }
    sort_items(rows, selected);
    return selected;
}

/* The rows of one piece that go: first those that spill, then those that are forgotten. */
typedef struct verdict {
    uint64_t *hashes;
    uint32_t *slots;
    size_t spilled, dropped, expired;
} verdict;

static size_t verdict_rows(const verdict *going)
{
    return going->spilled + going->dropped + going->expired;
}

static void judge(const row_ranking *ranking, cutoff *cuts, const row_set *set,
                  const sort_item *candidates, size_t count, verdict *going)
{
    bool drops_all = cuts[CUT_DROP].quota >= cuts[CUT_LEAVE].quota;
    size_t first_forgotten = count;
    for (size_t i = 0; i < count; i++) {
        uint32_t slot = (uint32_t)candidates[i].value;
        uint64_t key = eviction_key(ranking, set, slot);
        double progress = (double)candidates[i].key * 0x1p-64;
        if (key == KEY_EXPIRED) {
            going->expired++;
        } else if (!cutoff_take(&cuts[CUT_LEAVE], key, progress)) {
            continue;
        } else if (cutoff_take(&cuts[CUT_DROP], key, progress) || drops_all) {
            going->dropped++;
        } else {
            going->slots[going->spilled++] = slot;
            continue;
        }
        going->slots[--first_forgotten] = slot;
    }
    memmove(going->slots + going->spilled, going->slots + first_forgotten,
            (count - first_forgotten) * sizeof *going->slots);
    for (size_t i = 0; i < verdict_rows(going); i++)
        going->hashes[i] = row_set_meta(set)[going->slots[i]].hash;
}

static status sweep_piece(eviction_round *sweep, uint32_t t, int which, uint64_t first,
                          uint64_t last)
{
    row_table *table = &sweep->shard->tables[t];
    row_set *set = &table->sets[which];
    table_sweep *part = &sweep->sweeps[t];
    size_t count;
    TRY(index_scan(&set->index, row_set_meta(set), first, last, &sweep->found, &count));
    count = select_candidates(part, set, sweep->found.data, count);
    TRY(buffer_reserve(&sweep->chosen, count * (sizeof(uint64_t) + sizeof(uint32_t))));

    verdict going = {.hashes = sweep->chosen.data};
    going.slots = (uint32_t *)(going.hashes + count);
    cutoff cuts[CUTS] = {part->cuts[CUT_LEAVE], part->cuts[CUT_DROP]};
    judge(&part->ranking, cuts, set, sweep->found.data, count, &going);
    size_t rows = verdict_rows(&going);
    TRY(take_rows_back(sweep->hooks, t, going.hashes, rows, false));
    if (sweep->kind == ROUND_DISCARD)
        row_set_remove(set, going.slots, rows);
    else
        TRY(table_evict(table, which, sweep->shard->cold, going.slots, going.spilled, rows));

    memcpy(part->cuts, cuts, sizeof cuts);
    sweep->tally.spilled += going.spilled;
    sweep->tally.dropped += going.dropped;
    sweep->tally.expired += going.expired;
    sweep->tally.bytes += rows * row_set_row_bytes(set);
    return STATUS_OK;
}

static status sweep_table(eviction_round *sweep, uint32_t t, uint64_t up_to)
{
    row_table *table = &sweep->shard->tables[t];
    table_sweep *part = &sweep->sweeps[t];
    /* Fixed up front: the part that is not yet swept stays as dense as the table is now. */
    uint64_t span = table_piece_span(table, sweep->shard->cold);
    while (!part->finished && part->swept <= up_to) {
        uint64_t first = part->origin + part->swept;
        uint64_t length = MIN(MIN(span, up_to - part->swept), UINT64_MAX - first);
        for (int set = 0; set < SETS; set++)
            if (table->sets[set].count) TRY(sweep_piece(sweep, t, set, first, first + length));
        part->finished = part->swept + length == UINT64_MAX;
        part->swept += length + 1;
        /* Piece by piece, so that rows leave memory as fast as the write buffers fill. An emergency
         * has no room for a slab's slack. */
        for (int set = 0; set < SETS; set++)
            row_set_trim_rows(&table->sets[set], sweep->kind == ROUND_EMERGENCY);
    }
    return STATUS_OK;
}

static sweep_range slice_range(const eviction_round *sweep, uint32_t t, uint64_t up_to)
{
    const table_sweep *part = &sweep->sweeps[t];
    if (part->finished || part->swept > up_to) return (sweep_range){0};
    return (sweep_range){sweep->shard->tables[t].sets[SET_ADMITTED].index.hash_scale,
                         part->origin + part->swept, up_to - part->swept, UINT64_MAX};
}

static uint64_t due_position(const eviction_round *sweep, uint32_t t, uint64_t done,
                             uint64_t slices)
{
    if (done >= slices) return UINT64_MAX;
    if (!sweep->in_sequence) return UINT64_MAX / slices * done;
    return period_position(&sweep->periods[t], (double)done / (double)slices);
}

status round_advance(eviction_round *sweep, uint64_t done, uint64_t slices)
{
    for (uint32_t t = 0; t < sweep->shard->table_count; t++)
        sweep->ranges[t] = slice_range(sweep, t, due_position(sweep, t, done, slices));
    TRY(announce_ranges(sweep));
    for (uint32_t t = 0; t < sweep->shard->table_count; t++) {
        if (sweep->sweeps[t].finished) continue;
        row_table *table = &sweep->shard->tables[t];
        claims_pin(table, true);
        status result = sweep_table(sweep, t, due_position(sweep, t, done, slices));
        claims_pin(table, false);
        table_trim(table, false);
        TRY(result);
    }
    return STATUS_OK;
}

void round_end(eviction_round *sweep)
{
    row_shard *shard = sweep->shard;
    for (uint32_t t = 0; t < shard->table_count; t++) {
        const expiry_rule *rule = &sweep->sweeps[t].ranking.rule;
        if (expiry_is_set(&rule->limits)) tier_set_rule(shard->cold, shard->tables[t].number, rule);
        table_trim(&shard->tables[t], true);
    }
    /* Small rounds are better off sharing a file. */
    if (sweep->in_sequence && sweep->tally.bytes >= 2 * tier_file_bytes(shard->cold))
        tier_end_run(shard->cold);
}
