#include "kvstore/disk/sorted_index.h"

#include <stdlib.h>

enum { MERGE_WIDTH = 4, BATCH_ENTRIES = 2048, FLUSH_CHECK_ENTRIES = 65536 };

/* Entries of one table, in order, on their way into a new index file. */
typedef struct entry_batch {
    uint32_t table;
    size_t count;
    uint64_t hashes[BATCH_ENTRIES], addresses[BATCH_ENTRIES];
    uint64_t older[BATCH_ENTRIES]; /* what an index has for the same keys */
} entry_batch;

typedef struct index_output {
    index_writer writer;
    entry_batch *batch;
    /* Sets the batch's addresses that are not to be written to NO_ADDRESS. */
    status (*sift)(void *context, entry_batch *batch);
    void *context;
} index_output;

/* Call output_end whatever the result. */
static status output_begin(index_output *out, file_store *files, uint64_t most_entries)
{
    TRY(index_writer_begin(&out->writer, files, most_entries));
    return ALLOC(out->batch, 1);
}

static status write_batch(index_output *out)
{
    entry_batch *batch = out->batch;
    TRY(out->sift(out->context, batch));
    for (size_t i = 0; i < batch->count; i++)
        if (batch->addresses[i])
            TRY(index_writer_add(
                &out->writer, (index_entry){batch->hashes[i], batch->addresses[i], batch->table}));
    batch->count = 0;
    return STATUS_OK;
}

static status output_add(index_output *out, index_entry entry)
{
    entry_batch *batch = out->batch;
    if (batch->count == BATCH_ENTRIES || (batch->count && batch->table != entry.table))
        TRY(write_batch(out));
    batch->table = entry.table;
    batch->hashes[batch->count] = entry.hash;
    batch->addresses[batch->count++] = entry.address;
    return STATUS_OK;
}

static status output_end(index_output *out, status so_far, index_file **written)
{
    if (so_far == STATUS_OK && out->batch->count) so_far = write_batch(out);
    free(out->batch);
    return index_writer_end(&out->writer, so_far, written);
}

static status find_older(const version *files, entry_batch *batch)
{
    memset(batch->older, 0, batch->count * sizeof *batch->older);
    return version_find(files, batch->table, batch->hashes, batch->count, batch->older);
}

static status drop_dead(void *state, entry_batch *batch)
{
    for (size_t first = 0; first < batch->count; first += PIECE_ROWS)
        state_keep_live(state, batch->table, NULL, batch->addresses + first,
                        MIN(batch->count - first, PIECE_ROWS));
    return state_check_open(state);
}

/* ---- Filters ---- */

/* Gives the newest file whose filter is too large, without it. Failing that, gives the newest that
 * lacks one, with it. So an old filter and its successor are never in memory together. */
static status refit_next(const version *files, size_t share, index_file **refit)
{
    double bits = filter_bits_per_key(files->index_entries, share);
    for (uint32_t i = files->index_count; i--;)
        if (!filter_fits(&files->index[i]->filter, files->index[i]->entry_count, bits))
            return index_file_refilter(files->index[i], 0, refit);
    for (uint32_t i = files->index_count; i-- && bits > 0;) {
        if (files->index[i]->filter.lines) continue;
        /* A large filter fits in none of the gaps that the freed ones have left in the heap. */
        if ((double)files->index[i]->entry_count * bits / 8 > MIB) alloc_purge();
        return index_file_refilter(files->index[i], bits, refit);
    }
    return STATUS_OK;
}

status index_fit_filters(disk_state *state, size_t share)
{
    for (;;) {
        index_file *refit = NULL;
        version_edit edit = {.old_index = &refit, &refit, .old_count = 1, .new_count = 1};
        version *files = state_version(state);
        status result = refit_next(files, share, &refit);
        version_release(files);
        if (refit && result == STATUS_OK) result = state_edit(state, &edit, false);
        index_file_release(refit);
        if (!refit || result != STATUS_OK) return result;
    }
}

/* ---- Flushing ---- */

typedef struct flush {
    disk_state *state;
    const locator *frozen;
    version *older;
} flush;

static status sift_flushed(void *context, entry_batch *batch)
{
    const flush *job = context;
    if (job->frozen->hides_copies) {
        TRY(find_older(job->older, batch));
        for (size_t i = 0; i < batch->count; i++)
            if (batch->older[i] == batch->addresses[i]) batch->older[i] = NO_ADDRESS;
        for (size_t first = 0; first < batch->count; first += PIECE_ROWS)
            state_supersede(job->state, batch->older + first,
                            MIN(batch->count - first, PIECE_ROWS));
    }
    return drop_dead(job->state, batch);
}

static status add_located(void *out, uint32_t table, uint64_t hash, uint64_t address)
{
    return output_add(out, (index_entry){hash, address, table});
}

static status flush_once(disk_state *state, bool *was_retry)
{
    flush job = {.state = state};
    TRY(state_begin_flush(state, &job.frozen, was_retry));
    job.older = state_version(state);
    index_output out = {.sift = sift_flushed, .context = &job};
    index_file *written;
    status result = output_begin(&out, job.older->store, job.frozen->count);
    if (result == STATUS_OK) result = locator_visit(job.frozen, add_located, &out);
    result = output_end(&out, result, &written);
    version_release(job.older);
    result = state_end_flush(state, result, written);
    index_file_release(written);
    return result;
}

status index_flush(disk_state *state)
{
    for (bool again = true; again;) TRY(flush_once(state, &again));
    return STATUS_OK;
}

status index_flush_if_due(disk_state *state, size_t budget, bool early)
{
    state_usage usage = state_measure(state);
    size_t share = index_share(budget), most = locator_least_share(budget);
    if (!early && !usage.has_view) most = MAX(share - MIN(usage.index_memory_bytes, share), most);
    if (!usage.must_flush && usage.locator_bytes <= most + usage.least_locator_bytes)
        return STATUS_OK;
    TRY(index_flush(state));
    return index_fit_filters(state, filter_share(budget));
}

/* ---- Merging ---- */

static uint64_t entries_from(const version *files, uint32_t first)
{
    uint64_t count = 0;
    for (uint32_t i = first; i < files->index_count; i++) count += files->index[i]->entry_count;
    return count;
}

/* The first of the newest files that should become one, or the count if none should. A file is
 * merged once those after it have as many entries, so an entry is rewritten a logarithmic number of
 * times. */
static uint32_t first_to_merge(const version *files, uint64_t live_rows)
{
    if (files->index_entries > live_rows + live_rows / 2 + 1024) return 0;
    for (uint32_t i = 0; i + MERGE_WIDTH <= files->index_count; i++)
        if (files->index[i]->entry_count <= entries_from(files, i + 1)) return i;
    return files->index_count;
}

static status merge_entries(disk_state *state, size_t budget, index_file *const *inputs,
                            uint32_t count, index_cursor *cursors, index_output *out)
{
    for (uint32_t i = 0; i < count; i++) TRY(cursor_seek(&cursors[i], inputs[i], 0, 0));
    for (uint64_t added = 1;; added++) {
        const index_entry *least = NULL;
        /* Of equal keys, the newest wins. */
        for (uint32_t i = 0; i < count; i++)
            if (cursors[i].entry && (!least || !entry_precedes(least, cursors[i].entry)))
                least = cursors[i].entry;
        if (!least) return STATUS_OK;
        index_entry entry = *least;
        for (uint32_t i = 0; i < count; i++)
            if (cursors[i].entry && entries_match(cursors[i].entry, &entry))
                TRY(cursor_next(&cursors[i]));
        TRY(output_add(out, entry));
        /* The locator must not outgrow its share while a long merge goes on. */
        if (added % FLUSH_CHECK_ENTRIES == 0) TRY(index_flush_if_due(state, budget, false));
    }
}

static status merge(disk_state *state, size_t budget, const version *files, uint32_t first)
{
    index_file *written;
    version_edit edit = {.old_index = files->index + first,
                         .old_count = files->index_count - first,
                         .new_index = &written};
    index_output out = {.sift = drop_dead, .context = state};
    index_cursor *cursors = NULL;
    status result = output_begin(&out, files->store, entries_from(files, first));
    if (result == STATUS_OK) result = ALLOC(cursors, edit.old_count);
    if (result == STATUS_OK)
        result = merge_entries(state, budget, edit.old_index, edit.old_count, cursors, &out);
    free(cursors);
    TRY(output_end(&out, result, &written));
    edit.new_count = written != NULL;
    result = state_edit(state, &edit, false);
    index_file_release(written);
    return result;
}

status index_merge(disk_state *state, size_t budget, bool purging, bool *merged)
{
    version *files = state_version(state);
    uint32_t first = purging ? 0 : first_to_merge(files, state_measure(state).rows.live);
    *merged = first < files->index_count;
    status result = *merged ? merge(state, budget, files, first) : STATUS_OK;
    version_release(files);
    TRY(result);
    return *merged ? index_fit_filters(state, filter_share(budget)) : STATUS_OK;
}

/* ---- Indexing rows from their files ---- */

typedef struct indexing {
    snapshot *rows;
    const row_file *file; /* under way */
    buffer entries;
    size_t count, most;
} indexing;

static status sift_added(void *rows, entry_batch *batch)
{
    TRY(find_older(((snapshot *)rows)->version, batch));
    snapshot_keep_live(rows, batch->older, batch->count);
    for (size_t i = 0; i < batch->count; i++) {
        uint64_t other = batch->older[i], *own = &batch->addresses[i];
        if (other && other != *own) snapshot_kill(rows, MIN(other, *own));
        if (other >= *own) *own = NO_ADDRESS;
    }
    return STATUS_OK;
}

static int compare_entries(const void *a, const void *b)
{
    const index_entry *left = a, *right = b;
    if (entries_match(left, right)) return left->address < right->address ? -1 : 1;
    return entry_precedes(left, right) ? -1 : 1;
}

static status write_entries(indexing *job)
{
    index_entry *entries = job->entries.data;
    qsort(entries, job->count, sizeof *entries, compare_entries);
    index_output out = {.sift = sift_added, .context = job->rows};
    status result = output_begin(&out, job->rows->version->store, job->count);
    for (size_t i = 0; i < job->count && result == STATUS_OK; i++) {
        if (i + 1 < job->count && entries_match(&entries[i], &entries[i + 1]))
            snapshot_kill(job->rows, entries[i].address);
        else
            result = output_add(&out, entries[i]);
    }
    index_file *written, *filtered = NULL;
    TRY(output_end(&out, result, &written));
    if (!written) return STATUS_OK;
    /* Each later chunk looks its keys up in this one. */
    result = index_file_refilter(written, job->count == job->most ? MOST_BITS_PER_KEY / 2.0 : 0,
                                 &filtered);
    if (result == STATUS_OK)
        result = snapshot_edit(job->rows, &(version_edit){.new_index = &filtered, .new_count = 1});
    index_file_release(written);
    index_file_release(filtered);
    return result;
}

static status note_row(void *context, const row_section *section, uint32_t place,
                       const stored_row *row)
{
    indexing *job = context;
    if (!row) return STATUS_CORRUPT;
    if (job->count == job->most) {
        TRY(write_entries(job));
        job->count = 0;
    }
    TRY(buffer_extend(&job->entries, (job->count + 1) * sizeof(index_entry)));
    ((index_entry *)job->entries.data)[job->count++] =
        (index_entry){row->hash, job->file->first_address + place, section->table};
    return STATUS_OK;
}

static status note_file(indexing *job, uint32_t index, const snapshot *indexed)
{
    const row_file *file = job->file = job->rows->version->files[index].file;
    ptrdiff_t twin = indexed ? version_locate(indexed->version, file->first_address) : NO_FILE;
    uint64_t *chosen;
    TRY(ALLOC(chosen, bitmap_words(file->rows)));
    for (size_t i = 0; i < bitmap_words(file->rows); i++)
        chosen[i] =
            job->rows->marks[index].live[i] & ~(twin == NO_FILE ? 0 : indexed->marks[twin].live[i]);
    status result =
        row_file_scan(file, NULL, chosen, job->rows->version->tables->shapes, note_row, job);
    free(chosen);
    return result;
}

status index_add_rows(snapshot *rows, const snapshot *indexed, size_t budget)
{
    indexing job = {rows,
                    .most = MAX(indexing_share(budget) / (4 * sizeof(index_entry)), BATCH_ENTRIES)};
    status result = STATUS_OK;
    for (uint32_t i = 0; i < rows->version->file_count && result == STATUS_OK; i++)
        result = note_file(&job, i, indexed);
    if (result == STATUS_OK && job.count) result = write_entries(&job);
    buffer_free(&job.entries);
    return result;
}

static status rebuild(disk_state *state, snapshot *rows, size_t budget)
{
    version *damaged = version_retain(rows->version);
    version_edit edit = {.old_index = damaged->index, .old_count = damaged->index_count};
    status result = snapshot_edit(rows, &edit);
    if (result == STATUS_OK) result = index_add_rows(rows, NULL, budget);
    edit.new_index = rows->version->index;
    edit.new_count = rows->version->index_count;
    if (result == STATUS_OK) result = state_edit(state, &edit, false);
    version_release(damaged);
    return result;
}

status index_repair(disk_state *state, size_t budget)
{
    version *files = state_version(state);
    bool damaged = false;
    for (uint32_t i = 0; i < files->index_count; i++) damaged |= files->index[i]->data->damaged;
    version_release(files);
    if (!damaged) return STATUS_OK;
    snapshot *rows;
    status result = state_snapshot(state, false, &rows);
    if (result == STATUS_OK) result = rebuild(state, rows, budget);
    snapshot_free(rows);
    return result;
}
