#include "tbe/checkpoint/convert_shard.h"

#include "kvstore/checkpoint/database.h"
#include "kvstore/checkpoint/reader.h"
#include "kvstore/reader/removed.h"

#include <stdlib.h>

/* The disk tier fills about a tenth of its budget here. A larger budget only gives larger files. */
enum { LEAST_BUDGET = 32 * MIB, SHARD_BYTES_PER_BUDGET = 8 };
enum { BATCH_ROWS = 1024, BATCH_BYTES = 2 * MAX_RECORD_BYTES };

/* Converted rows of one table. */
typedef struct row_queue {
    uint32_t table;
    size_t count, bytes;
    uint64_t hashes[BATCH_ROWS];
    row_change changes[BATCH_ROWS];
    uint32_t offsets[BATCH_ROWS];
    bool is_same[BATCH_ROWS]; /* in the earlier conversion */
    _Alignas(row_record) char records[BATCH_BYTES];
} row_queue;

typedef struct shard_job {
    const shard_conversion *shared;
    uint32_t rank;
    ebb_converted *counts;
    file_path folder;
    disk_settings disk;
    shard_manifest source, written;
    shard_ancestor earlier;
    checkpoint_reader newer, older;
    disk_tier *tier;
    uint64_t *damaged; /* by the source's table */
    uint64_t met;      /* rows of the source that the earlier conversion has a version of */
    row_queue queue;
} shard_job;

/* ---- Rows that were written ---- */

static status compare_row(void *context, uint64_t place, const row_record *record, uint64_t address)
{
    (void)address;
    shard_job *job = context;
    row_queue *queue = &job->queue;
    const row_record *converted = (const row_record *)(queue->records + queue->offsets[place]);
    job->met++;
    queue->is_same[place] = record->flags == converted->flags &&
                            memcmp(record, converted, queue->changes[place].size) == 0;
    return STATUS_OK;
}

static void copy_record(void *context, size_t index, row_record *record)
{
    const row_queue *queue = context;
    memcpy(record, queue->records + queue->offsets[index], queue->changes[index].size);
}

/* A row that the source has only moved, as its collector does, is not written again. */
static status write_queue(shard_job *job)
{
    row_queue *queue = &job->queue;
    size_t differing = 0;
    if (job->shared->earlier)
        TRY(tier_fetch(job->tier, queue->table, queue->hashes, queue->count, compare_row, job));
    for (size_t i = 0; i < queue->count; i++) {
        if (queue->is_same[i]) continue;
        queue->changes[differing] = queue->changes[i];
        queue->offsets[differing++] = queue->offsets[i];
    }
    queue->count = queue->bytes = 0;
    job->counts->written += differing;
    if (!differing) return STATUS_OK;
    TRY(tier_write(job->tier, queue->table, queue->changes, differing, copy_record, queue));
    return tier_bound_memory(job->tier);
}

static status queue_row(void *context, const streamed_row *stored, bool *resident)
{
    shard_job *job = context;
    row_queue *queue = &job->queue;
    streamed_row row = *stored;
    TRY(conversion_apply(job->shared->plan, &row));
    if (row.table == NO_TABLE) return STATUS_OK;
    size_t size = record_size(&job->shared->tables->shapes[row.table], record_weights(row.record));
    if (row.table != queue->table || queue->count == BATCH_ROWS ||
        queue->bytes + size > BATCH_BYTES)
        TRY(write_queue(job));
    size_t place = queue->count++;
    queue->table = row.table;
    queue->hashes[place] = row.hash;
    queue->changes[place] =
        (row_change){row.hash, (uint32_t)size, *resident ? CHANGE_LOAD : CHANGE_SPILL};
    queue->offsets[place] = (uint32_t)queue->bytes;
    queue->is_same[place] = false;
    memcpy(queue->records + queue->bytes, row.record, size);
    queue->bytes += size;
    return STATUS_OK;
}

static status open_reader(shard_job *job, const chosen_checkpoint *chosen, bool with_index,
                          checkpoint_reader *reader)
{
    return checkpoint_reader_open_unverified(chosen, job->rank, job->rank, &job->disk, with_index,
                                             reader);
}

static status write_rows(shard_job *job)
{
    const shard_conversion *shared = job->shared;
    const manifest *stored = &shared->source->stored;
    if (shared->skips_damaged) TRY(ALLOC(job->damaged, stored->table_count));
    TRY(open_reader(job, shared->source, false, &job->newer));
    if (shared->base) TRY(open_reader(job, shared->base, false, &job->older));
    row_stream stream = {ALL_HASHES, .visit = queue_row, .context = job, .damaged = job->damaged};
    TRY(reader_stream(job->newer.rows, &stream, job->older.rows));
    for (uint32_t number = 0; job->damaged && number < stored->table_count; number++)
        if (shared->plan->targets[number] != NO_TABLE) job->counts->damaged += job->damaged[number];
    return write_queue(job);
}

/* ---- Rows that were removed ---- */

static status remove_from(shard_job *job, uint32_t t)
{
    const conversion *plan = job->shared->plan;
    row_queue *queue = &job->queue;
    removal_search search = {job->older.rows, job->newer.rows,
                             job->shared->base ? plan->sources[t] : plan->numbers[t],
                             plan->sources[t], .range = ALL_HASHES};
    for (;;) {
        size_t count;
        TRY(removals_next(&search, BATCH_ROWS, queue->hashes, &count));
        if (!count) return STATUS_OK;
        for (size_t i = 0; i < count; i++)
            queue->changes[i] = (row_change){queue->hashes[i], 0, CHANGE_DELETE};
        TRY(tier_write(job->tier, plan->numbers[t], queue->changes, count, NULL, NULL));
        job->counts->removed += count;
    }
}

static status count_row(void *count, const streamed_row *row, bool *resident)
{
    (void)row;
    *resident = false;
    ++*(uint64_t *)count;
    return STATUS_OK;
}

static status remove_rows(shard_job *job)
{
    const shard_conversion *shared = job->shared;
    const conversion *plan = shared->plan;
    if (!shared->base) TRY(open_reader(job, shared->earlier, false, &job->older));
    /* If every row that may be gone has been met in a new version, no lookup is needed. */
    uint64_t doubted = 0;
    for (uint32_t t = 0; t < plan->config->table_count; t++) {
        row_stream stream = {ALL_HASHES,
                             .only_table = shared->base ? &plan->sources[t] : &plan->numbers[t],
                             .visit = count_row, .context = &doubted};
        TRY(reader_stream(job->older.rows, &stream, shared->base ? job->newer.rows : NULL));
    }
    if (doubted == job->met) return STATUS_OK;
    TRY(open_reader(job, shared->source, true, &job->newer));
    for (uint32_t t = 0; t < plan->config->table_count; t++) TRY(remove_from(job, t));
    return STATUS_OK;
}

/* ---- The shard ---- */

static status create_tier(shard_job *job)
{
    const shard_conversion *shared = job->shared;
    const chosen_checkpoint *earlier = shared->earlier;
    const char *folder = job->folder.chars;
    if (!earlier) return tier_create(folder, shared->tables, &job->disk, NULL, &job->tier);
    shard_manifest *own = &job->earlier.shard;
    job->earlier.id = earlier->id;
    TRY(checkpoint_read_shard(earlier->path, earlier->id, &earlier->stored, job->rank, own));
    TRY(checkpoint_clone_shard(earlier->path, earlier->id, job->rank, own, folder));
    stored_shard stored = checkpoint_stored_shard(&earlier->stored, job->rank, own, folder);
    return tier_create(folder, shared->tables, &job->disk, &stored, &job->tier);
}

static status describe_shard(shard_job *job)
{
    const conversion *plan = job->shared->plan;
    const shard_manifest *source = &job->source;
    shard_manifest *written = &job->written;
    *written = (shard_manifest){.step = source->step,
                                .updates = source->updates,
                                .clock_started = source->clock_started,
                                .second = source->second,
                                .clock_origin = source->clock_origin,
                                .table_count = plan->config->table_count,
                                .trainer_peak = source->trainer_peak,
                                .purged_at = source->purged_at};
    TRY(ALLOC(written->rows, written->table_count));
    TRY(ALLOC(written->resident, written->table_count));
    for (uint32_t t = 0; t < written->table_count; t++) {
        resident_counts *marked = &written->resident[plan->numbers[t]];
        *marked = source->resident[plan->sources[t]];
        if (!job->shared->earlier || !source->rows) continue;
        /* A row that was not written again has kept its mark, even if it has left memory since. */
        uint64_t rows = source->rows[plan->sources[t]],
                 others = tier_count(job->tier, plan->numbers[t]).only_on_disk + marked->unadmitted;
        marked->admitted = MAX(marked->admitted, rows - MIN(others, rows));
    }
    return STATUS_OK;
}

static status convert_rows(shard_job *job, file_digest *digest)
{
    const shard_conversion *shared = job->shared;
    const chosen_checkpoint *source = shared->source;
    TRY(checkpoint_read_shard(source->path, source->id, &source->stored, job->rank, &job->source));
    size_t budget = MAX(shard_manifest_bytes(&job->source) / SHARD_BYTES_PER_BUDGET, LEAST_BUDGET);
    job->disk.budget = MIN(budget, shared->most_budget);
    TRY(path_format(&job->folder, "%s/" SHARD_FOLDER, shared->scratch, job->rank));
    TRY(create_tier(job));
    TRY(write_rows(job));
    if (shared->earlier) TRY(remove_rows(job));
    /* What the source has purged may be among the dead rows here. A first conversion has none, but
     * its index becomes one file, which no repeat has to merge. */
    if (!shared->earlier || job->earlier.shard.purged_at != job->source.purged_at)
        TRY(tier_compact(job->tier));
    TRY(tier_drain(job->tier));
    tier_settle(job->tier);
    TRY(describe_shard(job));

    checkpoint_view *view;
    TRY(view_open(job->tier, true, &view));
    shard_target target = {shared->dest,
                           shared->id,
                           job->rank,
                           .links = true,
                           shared->earlier ? &job->earlier : NULL,
                           shared->pruned,
                           shared->pruned_count};
    return database_write(view, &target, &job->written, digest);
}

status convert_shard(const shard_conversion *shared, uint32_t rank, ebb_converted *counts,
                     file_digest *digest)
{
    shard_job *job;
    TRY(ALLOC(job, 1));
    job->shared = shared;
    job->rank = rank;
    job->counts = counts;
    failure outcome;
    failure_capture(&outcome, convert_rows(job, digest));
    tier_destroy(job->tier);
    checkpoint_reader_close(&job->newer);
    checkpoint_reader_close(&job->older);
    shard_manifest_free(&job->source);
    shard_manifest_free(&job->written);
    shard_manifest_free(&job->earlier.shard);
    free(job->damaged);
    free(job);
    return failure_raise(&outcome);
}
