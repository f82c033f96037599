#include "kvstore/disk/sorted_index.h"

#include "kvstore/disk/supersede.h"

#include <stdlib.h>

enum { MERGE_WIDTH = 4, FLUSH_CHECK_PIECES = 1024 };
static const double MOST_BITS_PER_KEY = 12, LEAST_BITS_PER_KEY = 2;

/* Entries on their way into a new segment. */
typedef struct index_output {
    run_set *set;
    segment_list *list; /* retained */
    uint32_t older;     /* how many of its segments the new one will follow */
    uint32_t epoch;
    superseding *replaced; /* or NULL */
    segment_writer writer;
    index_entry pending[PIECE_ROWS];
    size_t pending_count;
} index_output;

static bool older_may_hold(const index_output *out, const index_entry *entry)
{
    uint64_t key = filter_key(entry->table, entry->hash);
    for (uint32_t i = 0; i < out->older; i++)
        if (filter_may_hold(&out->list->items[i]->filter, key)) return true;
    return false;
}

/* A dead entry is needed only as a tombstone for an older one. */
static status write_pending(index_output *out)
{
    size_t kept = 0;
    if (out->replaced) TRY(supersede(out->replaced, out->pending, out->pending_count));
    pthread_mutex_lock(&out->set->lock);
    for (size_t i = 0; i < out->pending_count; i++) {
        index_entry entry = out->pending[i];
        if (!address_is_needed(out->set, entry.address)) entry.address = TOMBSTONE;
        if (entry.address != TOMBSTONE || older_may_hold(out, &entry)) out->pending[kept++] = entry;
    }
    pthread_mutex_unlock(&out->set->lock);
    out->pending_count = 0;
    for (size_t i = 0; i < kept; i++) TRY(segment_add(&out->writer, out->pending[i]));
    return out->set->closing ? FAIL(STATUS_INTERRUPTED, "the store is closing") : STATUS_OK;
}

static status output_add(index_output *out, index_entry entry)
{
    out->pending[out->pending_count++] = entry;
    return out->pending_count == PIECE_ROWS ? write_pending(out) : STATUS_OK;
}

static status output_end(index_output *out, status so_far, segment **written)
{
    if (so_far == STATUS_OK) so_far = write_pending(out);
    pthread_mutex_lock(&out->set->lock);
    index_release(out->list);
    pthread_mutex_unlock(&out->set->lock);
    TRY(segment_end(&out->writer, so_far, written));
    if (*written) (*written)->epoch = out->epoch;
    return STATUS_OK;
}

/* ---- Filters ---- */

static uint64_t entries_in(const segment_list *list, uint32_t first)
{
    uint64_t count = 0;
    for (uint32_t i = first; i < list->count; i++) count += list->items[i]->entry_count;
    return count;
}

static status refit_filter(run_set *set, segment *part, double bits)
{
    key_filter filter = {0};
    pthread_mutex_lock(&set->lock);
    double has = (double)(part->filter.lines - !!part->filter.lines) * 8 * FILTER_LINE_BYTES;
    bool fits = part->filter.lines && has <= 1.2 * bits * (double)part->entry_count;
    if (!fits) {
        slab_free(&part->filter.memory);
        part->filter = filter;
    }
    pthread_mutex_unlock(&set->lock);
    if (fits || bits < LEAST_BITS_PER_KEY) return STATUS_OK;

    status result = segment_build_filter(part, bits, &filter);
    pthread_mutex_lock(&set->lock);
    bool used = result == STATUS_OK && !part->filter.lines;
    if (used) part->filter = filter;
    pthread_mutex_unlock(&set->lock);
    if (!used) slab_free(&filter.memory);
    return result;
}

status index_fit_filters(run_set *set)
{
    pthread_mutex_lock(&set->lock);
    segment_list *list = index_retain(set);
    pthread_mutex_unlock(&set->lock);
    size_t share = set->readonly ? set->budget / 16 : index_share(set->budget) / 5 * 4;
    double bits = fmin(8 * (double)share / ((double)entries_in(list, 0) + 1), MOST_BITS_PER_KEY);
    status result = STATUS_OK;
    for (uint32_t i = list->count; i-- && result == STATUS_OK;)
        result = refit_filter(set, list->items[i], bits);
    pthread_mutex_lock(&set->lock);
    index_release(list);
    pthread_mutex_unlock(&set->lock);
    return result;
}

/* ---- Flushing ---- */

static status add_frozen_table(index_output *out, const locator *frozen, uint32_t table,
                               buffer *leaf)
{
    for (hash_range range = {0, 0}; range.last != UINT64_MAX; range.first = range.last + 1) {
        size_t count = 0;
        TRY(locator_scan(frozen, table, &range, leaf, &count));
        sort_item *items = leaf->data;
        sort_items(items, count);
        for (size_t i = 0; i < count; i++)
            TRY(output_add(out, (index_entry){items[i].key, items[i].value, table}));
    }
    return STATUS_OK;
}

static status write_locator(run_set *set, locator *frozen, uint32_t epoch)
{
    if (!frozen->tables) return STATUS_OK;
    pthread_mutex_lock(&set->lock);
    index_output out = {
        .set = set, .list = index_retain(set), .older = set->index->count, .epoch = epoch};
    pthread_mutex_unlock(&set->lock);
    buffer leaf = {0};
    superseding replaced = {.set = set, .older = out.list, .epoch = epoch};
    if (frozen->hides_live_copies) out.replaced = &replaced;
    status result = segment_begin(&out.writer, set->blobs, frozen->count);
    if (result == STATUS_OK && out.replaced) result = supersede_begin(&replaced, frozen->count);
    for (uint32_t t = 0; t < frozen->table_count && result == STATUS_OK; t++)
        result = add_frozen_table(&out, frozen, t, &leaf);
    buffer_free(&leaf);
    if (result == STATUS_OK) result = write_pending(&out);
    supersede_end(&replaced);
    out.replaced = NULL;
    segment *written;
    TRY(output_end(&out, result, &written));

    locator done = {0};
    pthread_mutex_lock(&set->lock);
    result = index_replace(set, set->index->count, 0, written);
    if (result == STATUS_OK) {
        done = *frozen;
        *frozen = (locator){0};
    }
    pthread_mutex_unlock(&set->lock);
    bool was_large = done.bytes > MIB;
    locator_free(&done);
    if (was_large) alloc_purge();
    return result;
}

static status write_frozen(run_set *set)
{
    TRY(write_locator(set, &set->frozen_earlier, set->frozen_epoch - 1));
    return write_locator(set, &set->frozen_recent, set->frozen_epoch);
}

/* Both in one instant. Otherwise a key's earlier address could come to hide its later one. */
static status freeze(run_set *set, bool only_earlier)
{
    locator earlier = {0}, recent = {0};
    if (set->cut_is_open) TRY(locator_init(&earlier, set->table_count, set->next_address));
    status result =
        only_earlier ? STATUS_OK : locator_init(&recent, set->table_count, set->next_address);
    if (result != STATUS_OK) locator_free(&earlier);
    TRY(result);
    set->frozen_epoch = set->epoch;
    set->frozen_earlier = set->earlier;
    set->earlier = earlier;
    if (only_earlier) return STATUS_OK;
    set->frozen_recent = set->recent;
    set->recent = recent;
    return STATUS_OK;
}

status index_flush(run_set *set, bool only_earlier)
{
    TRY(write_frozen(set));
    pthread_mutex_lock(&set->lock);
    status result = freeze(set, only_earlier);
    pthread_mutex_unlock(&set->lock);
    TRY(result);
    TRY(write_frozen(set));
    return index_fit_filters(set);
}

status index_flush_now(run_set *set, bool only_earlier)
{
    pthread_mutex_lock(&set->flushing);
    status result = index_flush(set, only_earlier);
    pthread_mutex_unlock(&set->flushing);
    return result;
}

static bool flush_is_due(run_set *set, bool early)
{
    pthread_mutex_lock(&set->lock);
    size_t share = index_share(set->budget), most = locator_least_share(set->budget);
    if (!early && !set->cut_is_open) most = MAX(share - MIN(index_memory_bytes(set), share), most);
    /* An empty leaf for each table must not be enough. */
    bool due = set->frozen_recent.tables || set->frozen_earlier.tables ||
               locators_memory_bytes(set) > most + set->table_count * KIB ||
               locator_is_aging(&set->recent, set->next_address) ||
               (set->earlier.tables && locator_is_aging(&set->earlier, set->next_address));
    pthread_mutex_unlock(&set->lock);
    return due;
}

status index_flush_if_due(run_set *set, bool early)
{
    if (!flush_is_due(set, early)) return STATUS_OK;
    pthread_mutex_lock(&set->flushing);
    status result = flush_is_due(set, early) ? index_flush(set, false) : STATUS_OK;
    pthread_mutex_unlock(&set->flushing);
    return result;
}

/* ---- Merging ---- */

/* The first of the newest segments that should become one, or the count if none should. A segment
 * is merged once those after it have as many entries, so an entry is rewritten a logarithmic number
 * of times. */
static uint32_t first_to_merge(const run_set *set, bool purging)
{
    const segment_list *list = set->index;
    if (set->cut_is_open) return list->count;
    if (entries_in(list, 0) > set->live_rows + (purging ? 0 : set->live_rows / 2 + 1024)) return 0;
    for (uint32_t i = 0; i + MERGE_WIDTH <= list->count; i++)
        if (list->items[i]->entry_count <= entries_in(list, i + 1)) return i;
    return list->count;
}

static status merge_entries(index_output *out, segment_cursor *cursors, uint32_t count)
{
    for (uint32_t i = 0; i < count; i++)
        TRY(cursor_seek(&cursors[i], out->list->items[out->older + i], 0, 0));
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
        if (added % (FLUSH_CHECK_PIECES * PIECE_ROWS) == 0)
            TRY(index_flush_if_due(out->set, false));
    }
}

status index_merge(run_set *set, bool purging, bool *merged)
{
    pthread_mutex_lock(&set->lock);
    uint32_t first = first_to_merge(set, purging), count = set->index->count - first;
    index_output out = {
        .set = set, .list = count ? index_retain(set) : NULL, .older = first, .epoch = set->epoch};
    pthread_mutex_unlock(&set->lock);
    *merged = count != 0;
    if (!count) return STATUS_OK;

    segment_cursor *cursors = NULL;
    status result = segment_begin(&out.writer, set->blobs, entries_in(out.list, first));
    if (result == STATUS_OK) result = ALLOC(cursors, count);
    if (result == STATUS_OK) result = merge_entries(&out, cursors, count);
    free(cursors);
    segment *written;
    TRY(output_end(&out, result, &written));

    /* Flushes only append, so the inputs are where they were. */
    pthread_mutex_lock(&set->changing);
    pthread_mutex_lock(&set->lock);
    result = index_replace(set, first, count, written);
    pthread_mutex_unlock(&set->lock);
    pthread_mutex_unlock(&set->changing);
    TRY(result);
    /* Only now, so that the old filters and the new one are never in memory together. */
    return index_fit_filters(set);
}
