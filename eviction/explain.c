#include "eviction/explain.h"

#include "kvstore/base/log.h"
#include "kvstore/base/text.h"

#include <inttypes.h>

/* A memory round names the tables that have at least 1 / GROWERS_SHARE of the fastest's growth. */
enum { CALM_STEPS = 2000, MOST_GROWERS = 3, GROWERS_SHARE = 4 };

#define ADD_TO_CAUSE(self, ...)                                                                    \
    (void)snprintf((self)->cause + strlen((self)->cause),                                          \
                   sizeof(self)->cause - strlen((self)->cause), __VA_ARGS__)

/* The fastest table that comes after `last`, by growth and then by place. UINT32_MAX if none grows.
 */
static uint32_t next_grower(const check_records *records, uint32_t last)
{
    int64_t limit = last == UINT32_MAX ? INT64_MAX : records->tables[last].growth_bytes, most = 0;
    uint32_t found = UINT32_MAX;
    for (uint32_t t = 0; t < records->table_count; t++) {
        int64_t growth = records->tables[t].growth_bytes;
        if (growth <= most || growth > limit || (growth == limit && t <= last)) continue;
        most = growth;
        found = t;
    }
    return found;
}

static void explain_thresholds(explainer *self, const rank_record *rank, uint32_t triggers)
{
    const eviction_policy *policy = self->monitor->policy;
    if (triggers & TRIGGER_FREE_MEM)
        ADD_TO_CAUSE(self, "; `below` is %s",
                     size_label(free_mem_levels(policy, rank->total).threshold).chars);
    if (triggers & TRIGGER_MEM_UTIL)
        ADD_TO_CAUSE(self, "; `above` is %s",
                     size_label(mem_util_levels(policy, rank->share).threshold).chars);
}

static void explain_memory(explainer *self, const rank_record *rank, const check_records *records,
                           const double *keep_shares)
{
    round_history *history = self->history;
    ADD_TO_CAUSE(self, " on rank %d (%s free of %s", history_latest(history)->cause_rank,
                 size_label(MIN(rank->shared_free, rank->limit_free)).chars,
                 size_label(rank->total).chars);
    if (rank->peak_bytes > rank->total / 100)
        ADD_TO_CAUSE(self, ", of which the trainer's peak takes %s",
                     size_label(rank->peak_bytes).chars);
    explain_thresholds(self, rank, history_latest(history)->triggers);
    ADD_TO_CAUSE(self, "; the store holds %s and grows by %s a step",
                 size_label(rank->store_bytes).chars, size_label(rank->growth_bytes).chars);
    double all = 0;
    for (uint32_t t = 0; t < records->table_count; t++)
        all += (double)records->tables[t].growth_bytes;
    uint32_t fastest = next_grower(records, UINT32_MAX), t = fastest;
    for (int named = 0; named < MOST_GROWERS && t != UINT32_MAX; named++) {
        int64_t growth = records->tables[t].growth_bytes;
        if (growth * GROWERS_SHARE < records->tables[fastest].growth_bytes) break;
        ADD_TO_CAUSE(self, ", %.0f%% in table %.64s", 100 * (double)growth / all,
                     self->monitor->table_names[t]);
        if (keep_shares[t] == 1) history_blame(history, t);
        t = next_grower(records, t);
    }
    ADD_TO_CAUSE(self, ")");
}

static void explain_counts(explainer *self, const check_records *records, const double *keep_shares)
{
    uint32_t over = 0;
    for (uint32_t t = 0; t < records->table_count; t++) {
        if (keep_shares[t] == 1) continue;
        history_blame(self->history, t);
        uint64_t above = self->monitor->tables[t].rows_above;
        if ((uint64_t)records->tables[t].rows > above && !over++)
            ADD_TO_CAUSE(self, " (table %.64s has %" PRId64 " rows in memory, above %" PRIu64,
                         self->monitor->table_names[t], records->tables[t].rows, above);
    }
    if (over > 1) ADD_TO_CAUSE(self, ", and %u more tables are over their counts", over - 1);
    if (over) ADD_TO_CAUSE(self, ")");
}

void explain_start(explainer *self, const decision *made, const check_records *records,
                   const double *keep_shares)
{
    self->cause[0] = '\0';
    if (made->cause_rank >= 0)
        explain_memory(self, &records->ranks[made->cause_rank], records, keep_shares);
    explain_counts(self, records, keep_shares);
}

static uint64_t take_expired_on_disk(explainer *self)
{
    const row_shard *shard = self->monitor->shard;
    uint64_t expired = 0, told = self->expired_on_disk;
    for (uint32_t t = 0; t < shard_table_count(shard); t++)
        expired += shard_disk_rows(shard, t).expired;
    self->expired_on_disk = expired;
    return expired - MIN(told, expired);
}

void explain_end(explainer *self, const eviction_round *ended)
{
    const round_history *history = self->history;
    const round_report *report = history_latest(history);
    const round_tally *tally = &ended->tally;
    char where[96] = "";
    uint64_t on_disk = ended->expires_on_disk ? take_expired_on_disk(self) : 0;
    if (on_disk)
        (void)snprintf(where, sizeof where, ", %" PRIu64 " of them on disk", on_disk);
    else if (ended->expires_on_disk && ended->goal.kind == ROUND_PACED)
        (void)snprintf(where, sizeof where,
                       " in memory; any on disk are counted as they are found");
    log_line(LOG_INFO,
             "round %" PRIu64 ", steps %" PRIu64 "-%" PRIu64 ": %s%s; rank %u freed %s: %" PRIu64
             " rows spilled, %" PRIu64 " dropped, %" PRIu64 " expired%s",
             history->rounds, report->start_step, report->end_step,
             trigger_names(report->triggers).chars, self->cause, self->rank,
             size_label((int64_t)tally->bytes).chars, tally->spilled, tally->dropped,
             tally->expired + on_disk, where);
}

void explain_expiry_on_disk(explainer *self)
{
    uint64_t on_disk = take_expired_on_disk(self);
    if (on_disk)
        log_line(LOG_INFO, "rank %u, step %u: %" PRIu64 " expired rows were found on disk",
                 self->rank, self->monitor->now->step - 1, on_disk);
}

void explain_shortfall(explainer *self, const rank_record *own, const bytes_to_free *to_free,
                       int64_t loaded)
{
    int64_t wanted = MAX(to_free->for_free_mem, to_free->for_mem_util);
    int64_t unexplained = to_free->for_free_mem - to_free->tolerance - loaded;
    bool unreachable = wanted > own->evictable_bytes + to_free->tolerance;
    bool foreign = unexplained > (own->growth_bytes ? 2 * to_free->own_shortfall : 0);
    if (!unreachable && !foreign) return;
    /* Pressure that comes and goes is one spell, or each return would warn afresh. */
    uint64_t step = self->monitor->now->step - 1;
    uint64_t calm_steps = step - self->step_of_shortfall;
    if (calm_steps > CALM_STEPS + (uint64_t)self->monitor->policy->check_interval)
        self->shortfalls = 0;
    self->step_of_shortfall = step;
    if (!log_is_due(&self->shortfalls)) return;

    bool for_free_mem = to_free->for_free_mem > to_free->for_mem_util;
    int64_t free_bytes = MIN(own->shared_free, own->limit_free);
    int64_t others = own->total - free_bytes - own->store_bytes + own->peak_bytes;
    int64_t fixed = own->store_bytes - own->evictable_bytes;
    char blame[256];
    if (for_free_mem && (others > fixed || !unreachable))
        (void)snprintf(blame, sizeof blame,
                       "Other memory use, outside the store, takes %s, with %s at the trainer's "
                       "peak alone; rows that leave for its sake are spilled, not dropped",
                       size_label(others).chars, size_label(own->peak_bytes).chars);
    else
        (void)snprintf(blame, sizeof blame,
                       "Tables with `action: keep` or `min_rows`, and the store's own buffers and "
                       "indexes, take %s",
                       size_label(fixed).chars);
    log_line(LOG_WARNING,
             "rank %u, step %" PRIu64 ": %s %s: it must free %s, and %s of rows can leave. %s",
             self->rank, step, for_free_mem ? "FREE_MEM" : "MEM_UTIL",
             unreachable ? "cannot reach its target" : "is short for a reason other than growth",
             size_label(wanted).chars, size_label(own->evictable_bytes).chars, blame);
}
