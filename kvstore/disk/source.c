#include "kvstore/disk/source.h"

#include "kvstore/disk/directory.h"

#include <stdlib.h>

/* Rows of format 1 have no addresses, but a row that exists needs one. */
enum { FORMAT1_ADDRESS = 1 };

status source_open(row_source *self, const stored_shard *stored, const tier_options *options,
                   const row_source *previous)
{
    const disk_settings *settings = &options->settings;
    *self = (row_source){.held = stored->held, .shapes = options->shapes};
    if (stored->format1_rules) {
        TRY(rules_init(&self->format1_rules, options->table_count));
        for (uint32_t t = 0; t < options->table_count; t++)
            rules_set(&self->format1_rules, t, &stored->format1_rules[t]);
        return format1_open(stored->folder, options->shapes,
                            CLAMP(settings->budget / 32, 64 * KIB, GIB), settings->direct_reads,
                            &self->format1);
    }
    blob_options files = {settings->budget / 16, settings->direct_reads, true, stored->file_count};
    TRY(run_set_create(stored->folder, options->shapes, options->table_count, settings->budget,
                       &files, &self->runs));
    TRY(blobs_start(self->runs->blobs));
    const run_set *old = previous ? previous->runs : NULL;
    if (old) blobs_inherit(self->runs->blobs, old->blobs, stored->is_same_file, stored->context);
    TRY(directory_load(self->runs, !stored->only_streamed, old));
    return old ? delta_create(old, self->runs, &self->delta) : STATUS_OK;
}

void source_close(row_source *self)
{
    delta_free(&self->delta);
    run_set_destroy(self->runs);
    format1_close(self->format1);
    rules_free(&self->format1_rules);
}

const expiry_rules *source_rules(const row_source *self)
{
    return self->runs ? &self->runs->rules : &self->format1_rules;
}

/* ---- Reading ---- */

typedef struct format1_piece {
    const row_shape *shape;
    uint64_t *addresses;
    char *rows;
} format1_piece;

static status keep_format1_row(void *context, uint64_t place, const row_record *record)
{
    const format1_piece *piece = context;
    if (piece->addresses[place] != NO_ADDRESS) return STATUS_OK;
    piece->addresses[place] = FORMAT1_ADDRESS;
    memcpy(stored_record((stored_row *)(piece->rows + place * stored_size(piece->shape, true))),
           record, record_size(piece->shape, record_weights(record)));
    return STATUS_OK;
}

status source_read(const row_source *self, uint32_t table, const uint64_t *hashes, size_t count,
                   uint64_t *addresses, char *rows)
{
    if (self->runs) return run_set_read(self->runs, table, hashes, count, addresses, rows);
    return format1_read(self->format1, table, hashes, count, keep_format1_row,
                        &(format1_piece){&self->shapes[table], addresses, rows});
}

typedef struct listing {
    buffer *items;
    size_t *count;
} listing;

static status list_format1_row(void *context, uint64_t hash, const row_record *record)
{
    (void)record;
    const listing *found = context;
    TRY(buffer_extend(found->items, (*found->count + 1) * sizeof(sort_item)));
    ((sort_item *)found->items->data)[(*found->count)++] = (sort_item){hash, 0};
    return STATUS_OK;
}

status source_list(const row_source *self, uint32_t table, hash_range *range, size_t limit,
                   buffer *items, size_t *count)
{
    if (self->held.last < range->first || self->held.first > range->last) return STATUS_OK;
    if (self->runs) return run_set_list(self->runs, table, range, limit, items, count);
    size_t before = *count;
    TRY(format1_scan(self->format1, table, *range, limit, list_format1_row,
                     &(listing){items, count}));
    if (*count - before == limit) range->last = ((sort_item *)items->data)[*count - 1].key;
    return STATUS_OK;
}

/* ---- Streaming ---- */

typedef struct stream {
    const row_source *source;
    hash_range range;
    stream_kind kind;
    stream_visitor visit;
    void *context;
    uint32_t table; /* under way, in format 1 */
    run *rows;      /* under way, in format 2 */
} stream;

static status stream_format1_row(void *context, uint64_t hash, const row_record *record)
{
    const stream *job = context;
    bool resident = record->flags & RECORD_RESIDENT;
    if ((job->kind == STREAM_RESIDENT && !resident) ||
        rules_expire(source_rules(job->source), job->table, &job->source->shapes[job->table],
                     FORMAT1_ADDRESS, record))
        return STATUS_OK;
    return job->visit(job->context, &(streamed_row){job->table, hash, FORMAT1_ADDRESS, record},
                      &resident);
}

static status stream_row(void *context, uint32_t place, const stored_row *row)
{
    const stream *job = context;
    run_set *set = job->source->runs;
    streamed_row found = {row->table, row->hash, job->rows->first_address + place,
                          stored_record(row)};
    bool wanted = row->hash >= job->range.first && row->hash <= job->range.last &&
                  !rules_expire(&set->rules, row->table, &set->shapes[row->table], found.address,
                                found.record);
    bool resident = wanted && bit_at(job->rows->resident, place);
    if (wanted) TRY(job->visit(job->context, &found, &resident));
    if (!resident && !set->readonly) row_leave_memory(set, job->rows, place, set->epoch);
    return STATUS_OK;
}

/* Oldest first, so that rows which are written anew keep their order of age. */
static status stream_runs(stream *job, sort_item *order, buffer *scratch)
{
    const run_set *set = job->source->runs;
    for (size_t i = 0; i < set->run_count; i++) order[i] = (sort_item){run_at(set, i)->age, i};
    sort_items(order, set->run_count);
    for (size_t i = 0; i < set->run_count; i++) {
        const run *rows = job->rows = run_at(set, order[i].value);
        if (job->kind == STREAM_NEW && blob_is_inherited(rows->file)) continue;
        const uint64_t *chosen = job->kind == STREAM_RESIDENT ? rows->resident : rows->live;
        for (uint32_t s = 0; chosen && s < rows->section_count; s++)
            TRY(run_scan(rows, &rows->sections[s], chosen, set->shapes, scratch, stream_row, job));
    }
    return STATUS_OK;
}

status source_stream(const row_source *self, hash_range range, stream_kind kind,
                     stream_visitor visit, void *context)
{
    stream job = {.source = self, .range = range, .kind = kind, .visit = visit, .context = context};
    for (; !self->runs && job.table < self->format1_rules.table_count; job.table++)
        TRY(format1_scan(self->format1, job.table, range, SIZE_MAX, stream_format1_row, &job));
    if (!self->runs) return STATUS_OK;
    sort_item *order;
    buffer scratch = {0};
    TRY(ALLOC(order, 2 * self->runs->run_count));
    status result = stream_runs(&job, order, &scratch);
    buffer_free(&scratch);
    free(order);
    return result;
}

uint64_t source_count_new(const row_source *self)
{
    if (!self->runs) return format1_file_bytes(self->format1) / sizeof(row_record);
    uint64_t count = 0;
    for (size_t i = 0; i < self->runs->run_count; i++)
        if (!blob_is_inherited(run_at(self->runs, i)->file)) count += run_at(self->runs, i)->rows;
    return count;
}

void source_end_loading(row_source *self)
{
    delta_free(&self->delta);
    run_set *set = self->runs;
    for (size_t i = 0; set && set->readonly && i < set->run_count; i++) {
        run *rows = run_at(set, i);
        set->run_memory -= run_memory_bytes(rows);
        free(rows->live);
        free(rows->resident);
        rows->live = rows->resident = NULL;
        set->run_memory += run_memory_bytes(rows);
    }
}

void source_measure(const row_source *self, disk_usage *usage)
{
    run_set *set = self->runs;
    if (!set) {
        usage->file_bytes += format1_file_bytes(self->format1);
        usage->live_bytes += format1_file_bytes(self->format1);
        usage->memory_bytes += format1_memory_bytes(self->format1);
        return;
    }
    blob_usage files = blobs_measure(set->blobs);
    usage->files += files.files;
    usage->file_bytes += files.file_bytes;
    usage->slow_files += files.slow_files;
    usage->shared_bytes += files.shared_bytes;
    usage->written_bytes += files.written_bytes;
    pthread_mutex_lock(&set->lock);
    usage->memory_bytes += files.memory_bytes + set->run_memory * (1 + set->cut_is_open) +
                           locators_memory_bytes(set) + index_memory_bytes(set);
    usage->live_bytes += set->live_bytes;
    usage->forgotten_rows += set->forgotten_rows;
    pthread_mutex_unlock(&set->lock);
}
