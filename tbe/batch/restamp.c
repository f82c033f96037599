#include "tbe/batch/restamp.h"

#include "tbe/batch/resident.h"

#include <stdlib.h>

enum { PIECE = 1024 };

static status list_recent(const row_parts *parts, clock_guard *guard, uint32_t table,
                          row_scan *scan)
{
    row_ranking ranking = {.order = ORDER_LRU, .last_step = guard->pending.step - 1};
    uint64_t span = shard_scan_span(parts->shard, table);
    for (uint64_t first = 0, last = 0; last != UINT64_MAX; first = last + 1) {
        last = first + MIN(span, UINT64_MAX - first);
        TRY(shard_scan(parts->shard, table, &ranking, first, last, KEY_STAYS, scan));
        for (size_t i = 0; i < scan->count; i++)
            if (scan->rows[i].key == KEY_STAYS)
                clock_list_uses(guard, table, &scan->rows[i].hash, 1, &(row_uses){0});
    }
    return STATUS_OK;
}

static status list_cached(const row_parts *parts, clock_guard *guard)
{
    TRY(shard_flush(parts->shard, NULL, true));
    row_scan scan = {0};
    status result = STATUS_OK;
    for (uint32_t t = 0; t < shard_table_count(parts->shard) && result == STATUS_OK; t++) {
        shard_sweep_begin(parts->shard, t);
        result = list_recent(parts, guard, t, &scan);
        shard_sweep_end(parts->shard, t);
    }
    row_scan_free(&scan);
    return result;
}

static int compare_hashes(const void *left, const void *right)
{
    uint64_t a = ((const late_use *)left)->hash, b = ((const late_use *)right)->hash;
    return (a > b) - (a < b);
}

static size_t add_up_repeats(late_use *uses, size_t count)
{
    qsort(uses, count, sizeof *uses, compare_hashes);
    size_t distinct = 0;
    for (size_t i = 0; i < count; i++) {
        if (distinct && uses[distinct - 1].hash == uses[i].hash) {
            uses[distinct - 1].count += uses[i].count;
            uses[distinct - 1].score += uses[i].score;
        } else {
            uses[distinct++] = uses[i];
        }
    }
    return distinct;
}

/* What the row had before this step decays over the jump, and what the step added does not. */
static row_usage restamped(row_usage usage, const late_use *use, const decay_rule *decay,
                           moment pending)
{
    if (!isnan(use->count)) {
        float factor = usage_decay(&usage, decay, pending);
        float count = usage_count(&usage);
        usage.count = copysignf(fmaxf(count - use->count, 0) * factor + fminf(use->count, count),
                                usage.count);
        usage.score = (usage.score - use->score) * factor + use->score;
    }
    usage.last = pending;
    return usage;
}

/* As a write does, since a row may have left memory meanwhile. */
static status restamp_piece(const row_parts *parts, const clock_guard *guard, uint32_t table,
                            const late_use *uses, size_t count, row_batch *batch)
{
    uint64_t hashes[PIECE] = {0};
    row_usage usages[PIECE];
    uint8_t admitted[PIECE];
    row_contents row;
    size_t due = 0;
    for (size_t i = 0; i < count; i++) hashes[i] = uses[i].hash;
    TRY(shard_fetch_newest(parts->shard, table, hashes, count, true, batch));
    for (size_t i = 0; i < count; i++) {
        if (!shard_get(batch, i, &row) || row.usage.last.step != guard->pending.step ||
            row.usage.last.second < guard->second_before ||
            row.usage.last.second >= guard->pending.second)
            continue;
        usages[due] =
            restamped(row.usage, &uses[i], &parts->catalog->policies[table].decay, guard->pending);
        admitted[due] = row.weights != NULL;
        hashes[due++] = uses[i].hash;
    }
    TRY(shard_fetch_newest(parts->shard, table, hashes, due, true, batch));
    TRY(resident_reserve(parts->room, batch, 0, 1, true));
    shard_commit(batch, &(row_uses){.now = parts->progress->now, .admitted = admitted});
    for (size_t i = 0; i < due; i++) {
        shard_get(batch, i, &row);
        row.usage = usages[i];
        shard_put(batch, i, &row);
    }
    shard_unpin(batch);
    return STATUS_OK;
}

status restamp_rows(const row_parts *parts, clock_guard *guard, bool on_gpu)
{
    if (on_gpu) TRY(list_cached(parts, guard));
    row_batch batch = {0};
    status result = STATUS_OK;
    for (uint32_t t = 0; t < shard_table_count(parts->shard); t++) {
        late_table *late = &guard->tables[t];
        late_use *uses = late->uses.data;
        if (late->count) late->count = add_up_repeats(uses, late->count);
        for (size_t done = 0; done < late->count && result == STATUS_OK; done += PIECE)
            result =
                restamp_piece(parts, guard, t, uses + done, MIN(late->count - done, PIECE), &batch);
    }
    row_batch_free(&batch);
    return result;
}
