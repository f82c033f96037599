#include "bench/train/rounds.h"

#include "bench/base/ranks.h"
#include "eviction/policy.h"
#include "kvstore/row/hash.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { ROUNDS_SHOWN_AS_TEXT = 6 };

static status count_tables_that_lost_rows(round_log *rounds, ebb_store *store, uint64_t *tables)
{
    *tables = 0;
    for (size_t index = 0; index < ebb_table_count(store); index++) {
        const char *name;
        ebb_table_stats stats;
        TRY(table_stats_at(store, index, &name, &stats));
        rounds->lost_rows[index] |= stats.spilled + stats.dropped > rounds->rows_gone[index];
        rounds->rows_gone[index] = stats.spilled + stats.dropped;
        *tables += rounds->lost_rows[index];
    }
    return STATUS_OK;
}

status round_log_observe(round_log *rounds, ebb_store *store, bool round_started)
{
    if (!round_started && !rounds->active) return STATUS_OK;
    ebb_store_stats stats = {.size = sizeof stats};
    TRY_EBB(ebb_stats(store, &stats));
    if (round_started) {
        rounds->count++;
        rounds->digest = hash_combine(rounds->digest, stats.step);
        memset(rounds->lost_rows, 0, sizeof rounds->lost_rows);
    }
    rounds->active = stats.round_active && rounds->count <= MAX_LISTED_ROUNDS;
    if (rounds->count > MAX_LISTED_ROUNDS) return STATUS_OK;
    /* The previous round is read again too, since a new round can end it early. */
    for (size_t back = 1; back <= MIN(rounds->count, 2); back++) {
        ebb_round_stats *round = &rounds->listed[rounds->count - back].stats;
        round->size = sizeof *round;
        TRY_EBB(ebb_stats_round(store, stats.history_len - back, round));
    }
    return count_tables_that_lost_rows(rounds, store, &rounds->listed[rounds->count - 1].tables);
}

static status report_tables(ebb_store *store, report *results)
{
    report_table(results, "tables");
    for (size_t index = 0; index < ebb_table_count(store); index++) {
        const char *name;
        ebb_table_stats stats;
        TRY(table_stats_at(store, index, &name, &stats));
        report_row(results);
        report_string(results, "name", name);
        report_count(results, "inserts", ranks_sum_counts(stats.inserts));
        report_count(results, "rows_in_memory", ranks_sum_counts(stats.rows_in_memory));
        report_count(results, "spilled", ranks_sum_counts(stats.spilled));
        report_count(results, "dropped", ranks_sum_counts(stats.dropped));
        report_count(results, "disk_reads", ranks_sum_counts(stats.disk_reads));
        report_end(results);
    }
    report_end(results);
    return STATUS_OK;
}

static void report_round(const listed_round *round, unsigned rank, report *results)
{
    report_row(results);
    report_count(results, "rank", rank);
    report_count(results, "start_step", round->stats.start_step);
    report_count(results, "end_step", round->stats.end_step);
    report_string(results, "triggers", trigger_names(round->stats.triggers).chars);
    report_real(results, "short_rank",
                round->stats.cause_rank < 0 ? NAN : (double)round->stats.cause_rank);
    report_count(results, "tables", round->tables);
    report_count(results, "rows", round->stats.rows);
    report_bytes(results, "bytes_freed", round->stats.bytes_freed);
    report_end(results);
}

status round_log_report(const round_log *rounds, ebb_store *store, report *results)
{
    TRY(report_tables(store, results));
    round_log *all;
    TRY(ALLOC(all, ranks_count()));
    ranks_gather(rounds, sizeof *rounds, all);
    uint64_t most = 0;
    bool together = true;
    for (unsigned rank = 0; rank < ranks_count(); rank++) {
        most = MAX(most, all[rank].count);
        together &= all[rank].digest == rounds->digest;
    }
    size_t shown = MIN(most, results->json ? MAX_LISTED_ROUNDS : ROUNDS_SHOWN_AS_TEXT);
    if (most || results->json) {
        report_table(results, "first_rounds");
        for (size_t round = 0; round < shown; round++)
            for (unsigned rank = 0; rank < ranks_count(); rank++)
                if (round < all[rank].count) report_round(&all[rank].listed[round], rank, results);
        report_end(results);
        report_flag(results, "all_rounds_started_together", together);
    }
    free(all);
    return STATUS_OK;
}
