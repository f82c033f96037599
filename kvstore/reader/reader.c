#include "kvstore/reader/reader.h"

#include "kvstore/base/clock.h"
#include "kvstore/disk/directory.h"
#include "kvstore/disk/prefetch.h"
#include "kvstore/reader/format1.h"

#include <stdlib.h>

/* Rows of format 1 have no addresses, but a row that exists needs one. */
enum { FORMAT1_ADDRESS = 1 };

/* A row file of the previous reader's. A row is the same if its file is, and it is still live. */
typedef struct old_file {
    uint64_t first_address, end_address;
    const uint64_t *live; /* in this reader, or NULL if that lacks the file */
} old_file;

typedef struct reader_shard {
    hash_range hashes;
    rule_set *rules;
    format1_db *format1; /* or the next two */
    file_store *files;
    snapshot *rows;

    /* Until loading ends. */
    old_file *old_files; /* by address */
    size_t old_count;
} reader_shard;

struct disk_reader {
    reader_options options;
    disk_tables tables;
    reader_shard *shards;
    uint32_t count;
    prefetcher *ahead;
    _Atomic uint64_t wait_nanoseconds;
};

/* Ranks that routed their own ids may each have a row. */
static bool shards_overlap(const disk_reader *self)
{
    return self->count > 1 && self->shards[0].hashes.last >= self->shards[1].hashes.first;
}

/* ---- Reading ---- */

typedef struct piece {
    const row_shape *shape;
    uint64_t *addresses;
    char *rows;
} piece;

static row_record *record_at(const piece *into, size_t place)
{
    return stored_record((stored_row *)(into->rows + place * stored_size(into->shape, true)));
}

static status keep_format1_row(void *context, uint64_t place, const row_record *record)
{
    const piece *into = context;
    if (into->addresses[place] != NO_ADDRESS) return STATUS_OK;
    into->addresses[place] = FORMAT1_ADDRESS;
    memcpy(record_at(into, place), record, record_size(into->shape, record_weights(record)));
    return STATUS_OK;
}

/* Reads the rows whose addresses are NO_ADDRESS, and sets those of the ones that exist. */
static status read_shard(const reader_shard *shard, uint32_t table, const uint64_t *hashes,
                         size_t count, piece into, read_ring *ring)
{
    uint64_t found[PIECE_ROWS];
    for (size_t i = 0; i < count; i++) found[i] = into.addresses[i] ? UNWRITTEN : NO_ADDRESS;
    if (shard->format1) {
        TRY(format1_read(shard->format1, table, hashes, count, keep_format1_row,
                         &(piece){into.shape, found, into.rows}));
    } else {
        TRY(version_find(shard->rows->version, table, hashes, count, found));
        snapshot_keep_live(shard->rows, found, count);
        TRY(version_read(shard->rows->version, table, hashes, count, found, into.rows, ring));
    }
    for (size_t i = 0; i < count; i++)
        if (found[i] && !into.addresses[i] &&
            !rules_expire(shard->rules, table, into.shape, found[i], record_at(&into, i)))
            into.addresses[i] = found[i];
    return STATUS_OK;
}

static status read_stored(void *context, uint32_t table, const uint64_t *hashes, size_t count,
                          uint64_t *addresses, char *rows, read_ring *ring)
{
    const disk_reader *self = context;
    const row_shape *shape = &self->tables.shapes[table];
    for (size_t i = 0; i < count; i++) addresses[i] = NO_ADDRESS;
    for (const reader_shard *shard = self->shards; shard < self->shards + self->count; shard++) {
        size_t first = 0, end;
        while (first < count && hashes[first] < shard->hashes.first) first++;
        for (end = first; end < count && hashes[end] <= shard->hashes.last;) end++;
        if (end > first)
            TRY(read_shard(
                shard, table, hashes + first, end - first,
                (piece){shape, addresses + first, rows + first * stored_size(shape, true)}, ring));
    }
    return STATUS_OK;
}

status reader_fetch(disk_reader *self, uint32_t table, const uint64_t *hashes, size_t count,
                    row_visitor visit, void *context)
{
    if (!count) return STATUS_OK;
    wanted_rows wanted = {table, .visit = visit, .context = context};
    TRY(wanted_list(&wanted, hashes, count));
    double started = monotonic_seconds();
    status result = prefetch_take(self->ahead, &wanted);
    if (result == STATUS_OK) result = prefetch_read(self->ahead, &wanted);
    self->wait_nanoseconds += (uint64_t)((monotonic_seconds() - started) * 1e9);
    free(wanted.items);
    return result;
}

status reader_prefetch(disk_reader *self, uint32_t table, const uint64_t *hashes, size_t count)
{
    return count ? prefetch_add(self->ahead, table, hashes, count) : STATUS_OK;
}

void reader_drain(disk_reader *self)
{
    prefetch_release(self->ahead);
}

typedef struct listing {
    buffer *items;
    size_t *count;
} listing;

static status list_format1_row(void *context, uint64_t hash, const row_record *record)
{
    (void)record;
    return list_hash(((listing *)context)->items, ((listing *)context)->count, hash);
}

status reader_list(disk_reader *self, uint32_t table, hash_range *range, size_t limit,
                   buffer *items, size_t *count)
{
    for (const reader_shard *shard = self->shards; shard < self->shards + self->count; shard++) {
        size_t before = *count;
        if (shard->hashes.last < range->first || shard->hashes.first > range->last) continue;
        if (shard->rows) TRY(version_list(shard->rows->version, table, range, limit, items, count));
        if (shard->rows) continue;
        TRY(format1_scan(shard->format1, table, *range, limit, list_format1_row,
                         &(listing){items, count}));
        if (*count - before == limit) range->last = ((sort_item *)items->data)[*count - 1].key;
    }
    return STATUS_OK;
}

disk_usage reader_measure(disk_reader *self)
{
    disk_usage usage = {.memory_bytes = prefetch_held_bytes(self->ahead),
                        .write_buffer_bytes = write_buffer_share(&self->options.settings),
                        .wait_seconds = (double)self->wait_nanoseconds * 1e-9};
    for (const reader_shard *shard = self->shards; shard < self->shards + self->count; shard++) {
        if (shard->format1) {
            usage.file_bytes += format1_file_bytes(shard->format1);
            usage.live_bytes += format1_file_bytes(shard->format1);
            usage.memory_bytes += format1_memory_bytes(shard->format1);
            continue;
        }
        const version *files = shard->rows->version;
        files_measure(shard->files, &usage);
        usage.files += files->file_count + files->index_count;
        usage.file_bytes += files->file_bytes;
        usage.live_bytes += shard->rows->bytes.live;
        usage.memory_bytes += files->index_memory_bytes + shard->rows->marks_bytes;
    }
    return usage;
}

disk_rows reader_count(const disk_reader *self, uint32_t table)
{
    disk_rows rows = {0};
    for (const reader_shard *shard = self->shards; shard < self->shards + self->count; shard++)
        rows.only_on_disk += shard->rows ? shard->rows->tables[table].live : 0;
    return rows;
}

/* ---- Opening ---- */

status reader_create(const reader_options *options, disk_reader **created)
{
    TRY(ALLOC(*created, 1));
    disk_reader *self = *created;
    row_shape *shapes;
    self->options = *options;
    TRY(ALLOC(shapes, options->tables->count));
    memcpy(shapes, options->tables->shapes, options->tables->count * sizeof *shapes);
    self->tables = (disk_tables){options->tables->count, .shapes = shapes};
    TRY(ALLOC(self->shards, options->shard_count));
    prefetch_source source = {read_stored, NULL, self, &self->tables};
    return prefetch_create(&source, prefetch_share(options->settings.budget), &self->ahead);
}

static status compare_files(reader_shard *shard, const version *old)
{
    TRY(ALLOC(shard->old_files, old->file_count));
    for (; shard->old_count < old->file_count; shard->old_count++) {
        const row_file *was = old->files[shard->old_count].file;
        shard->old_files[shard->old_count] = (old_file){
            was->first_address, was->first_address + was->rows, snapshot_live_in(shard->rows, was)};
    }
    return STATUS_OK;
}

/* The snapshot that `other`, which may be NULL, has of the same hashes; or NULL. */
static const snapshot *counterpart(const disk_reader *other, const reader_shard *shard)
{
    for (uint32_t i = 0; other && !shards_overlap(other) && i < other->count; i++)
        if (memcmp(&other->shards[i].hashes, &shard->hashes, sizeof(hash_range)) == 0)
            return other->shards[i].rows;
    return NULL;
}

/* A file that was copied from the previous reader may have its filter already. */
static status add_filters(snapshot *rows, size_t share)
{
    for (uint32_t i = 0; i < rows->version->index_count; i++) {
        const index_file *file = rows->version->index[i];
        double bits = filter_bits_per_key(rows->version->index_entries, share);
        if (filter_fits(&file->filter, file->entry_count, bits) &&
            (file->filter.lines || bits == 0))
            continue;
        index_file *refit;
        status result = index_file_refilter(file, bits, &refit);
        if (result == STATUS_OK)
            result = snapshot_edit(
                rows, &(version_edit){.old_index = &refit, &refit, .old_count = 1, .new_count = 1});
        index_file_release(refit);
        TRY(result);
    }
    return STATUS_OK;
}

status reader_add_shard(disk_reader *self, const stored_shard *stored)
{
    reader_shard *shard = &self->shards[self->count++];
    disk_settings settings = self->options.settings;
    settings.budget /= self->options.shard_count;
    shard->hashes = stored->hashes;
    if (stored->format == 1) {
        TRY(rules_create(self->tables.count, NULL, 0, stored->format1_rules, UNWRITTEN,
                         &shard->rules));
        return format1_open(stored->folder, self->tables.shapes, api_cache_share(settings.budget),
                            settings.direct_reads, &shard->format1);
    }
    const snapshot *previous = counterpart(self->options.previous, shard);
    const version *known = previous ? previous->version : NULL;
    TRY(files_create(stored->folder, &settings, true, &shard->files));
    TRY(directory_load(shard->files, stored, &self->tables, !self->options.only_streamed, known,
                       &shard->rows));
    shard->rules = rules_retain(shard->rows->version->rules);
    TRY(files_sweep(shard->files));
    TRY(add_filters(shard->rows, reader_filter_share(settings.budget)));
    return known ? compare_files(shard, known) : STATUS_OK;
}

bool reader_has_files_open(const disk_reader *self)
{
    for (const reader_shard *shard = self->shards; shard < self->shards + self->count; shard++)
        if (shard->files && !files_are_open(shard->files)) return false;
    return true;
}

void reader_close(disk_reader *self)
{
    if (!self) return;
    prefetch_destroy(self->ahead);
    reader_end_loading(self);
    for (reader_shard *shard = self->shards; shard < self->shards + self->count; shard++) {
        rules_release(shard->rules);
        format1_close(shard->format1);
        snapshot_free(shard->rows);
        files_close(shard->files);
    }
    free(self->shards);
    free((row_shape *)self->tables.shapes);
    free(self);
}

/* ---- Streaming ---- */

typedef struct streaming {
    const disk_reader *reader;
    const reader_shard *shard;
    const row_stream *stream;
    stream_position *position;
    uint32_t table; /* under way, in format 1 */
} streaming;

static status pass_if_first(void *context, const streamed_row *row, bool *resident)
{
    const streaming *job = context;
    const disk_reader *self = job->reader;
    uint64_t address = NO_ADDRESS;
    _Alignas(stored_row) char bytes[sizeof(stored_row) + MAX_RECORD_BYTES];
    for (const reader_shard *each = self->shards;
         shards_overlap(self) && each < job->shard && !address; each++) {
        status result =
            read_shard(each, row->table, &row->hash, 1,
                       (piece){&self->tables.shapes[row->table], &address, bytes}, NULL);
        /* The earlier shard's row is the one that counts, even if it is lost. */
        if (result == STATUS_CORRUPT && job->stream->damaged) return STATUS_OK;
        TRY(result);
    }
    return address ? STATUS_OK : job->stream->visit(job->stream->context, row, resident);
}

static status stream_format1_row(void *context, uint64_t hash, const row_record *record)
{
    const streaming *job = context;
    bool resident = record->flags & RECORD_RESIDENT;
    job->position->next = hash;
    if ((job->stream->only_resident && !resident) ||
        rules_expire(job->shard->rules, job->table, &job->reader->tables.shapes[job->table],
                     FORMAT1_ADDRESS, record))
        return STATUS_OK;
    return pass_if_first(context, &(streamed_row){job->table, hash, FORMAT1_ADDRESS, record},
                         &resident);
}

static status stream_shard(streaming *job, const disk_reader *base)
{
    const reader_shard *shard = job->shard;
    row_stream own = *job->stream;
    own.visit = pass_if_first;
    own.context = job;
    if (shard->rows) return snapshot_stream(shard->rows, &own, counterpart(base, shard));
    own.range.first = MAX(own.range.first, job->position->next);
    for (; job->table < job->reader->tables.count; job->table++)
        if (!own.only_table || *own.only_table == job->table)
            TRY(format1_scan(shard->format1, job->table, own.range, SIZE_MAX, stream_format1_row,
                             job));
    return STATUS_OK;
}

status reader_stream(disk_reader *self, const row_stream *stream, const disk_reader *base)
{
    stream_position start = {0}, *at = stream->position ? stream->position : &start;
    for (; at->shard < self->count; *at = (stream_position){at->shard + 1, 0})
        TRY(stream_shard(&(streaming){self, &self->shards[at->shard], stream, at, 0},
                         shards_overlap(self) ? NULL : base));
    return STATUS_OK;
}

uint64_t reader_count_new(const disk_reader *self, const disk_reader *base)
{
    uint64_t count = 0;
    for (const reader_shard *shard = self->shards; shard < self->shards + self->count; shard++) {
        if (shard->format1) count += format1_file_bytes(shard->format1) / sizeof(row_record);
        const snapshot *old = counterpart(base, shard);
        for (uint32_t i = 0; shard->rows && i < shard->rows->version->file_count; i++) {
            const row_file *file = shard->rows->version->files[i].file;
            if (!snapshot_live_in(old, file)) count += file->rows;
        }
    }
    return count;
}

/* ---- Refreshing a cache ---- */

/* The address of a row that this reader has unchanged, or NO_ADDRESS if there is a doubt. */
static uint64_t find_unchanged(const reader_shard *shard, uint32_t address_low)
{
    if (!shard->old_count) return NO_ADDRESS;
    uint64_t first = shard->old_files[0].first_address, found = NO_ADDRESS;
    for (uint64_t address = first + (uint32_t)(address_low - first);
         address < shard->old_files[shard->old_count - 1].end_address;
         address += UINT64_C(1) << 32) {
        const old_file *holder = shard->old_files;
        for (size_t left = shard->old_count; left > 1; left -= left / 2)
            holder += holder[left / 2].first_address <= address ? left / 2 : 0;
        if (address >= holder->end_address) continue;
        if (found != NO_ADDRESS ||
            !bit_at(holder->live, (uint32_t)(address - holder->first_address)))
            return NO_ADDRESS;
        found = address;
    }
    return found;
}

row_verdict reader_compare(const disk_reader *self, uint32_t table, const known_row *row)
{
    const reader_shard *shard = self->shards;
    for (size_t left = self->count; left > 1; left -= left / 2)
        shard += shard[left / 2].hashes.first <= row->hash ? left / 2 : 0;
    if (shards_overlap(self) || row->hash < shard->hashes.first || row->hash > shard->hashes.last)
        return ROW_MAY_DIFFER;
    uint64_t address = find_unchanged(shard, row->address_low);
    if (address == NO_ADDRESS) return ROW_MAY_DIFFER;
    bool expired = rules_expire_row(shard->rules, table, &self->tables.shapes[table], address,
                                    &row->usage, row->weights);
    return expired ? ROW_EXPIRED : ROW_SAME;
}

void reader_end_loading(disk_reader *self)
{
    self->options.previous = NULL;
    for (reader_shard *shard = self->shards; shard < self->shards + self->count; shard++) {
        free(shard->old_files);
        shard->old_files = NULL;
        shard->old_count = 0;
    }
}
