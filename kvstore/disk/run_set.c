#include "kvstore/disk/run_set.h"

#include "kvstore/base/cache_line.h"
#include "kvstore/base/threads.h"

#include <stdlib.h>

/* A row's candidates are a bit for each segment. Those past the last bit share it. */
enum { LAST_SEGMENT_BIT = 63 };

status run_set_create(const char *folder, const row_shape *shapes, uint32_t table_count,
                      size_t budget, const blob_options *options, run_set **created)
{
    TRY(ALLOC(*created, 1));
    run_set *set = *created;
    *set = (run_set){shapes, table_count, budget, options->readonly, .next_address = 1};
    pthread_mutex_init(&set->flushing, NULL);
    pthread_mutex_init(&set->changing, NULL);
    brief_lock_init(&set->lock);
    TRY(ALLOC(set->tables, table_count));
    TRY(ALLOC(set->index, 1));
    set->index->references = 1;
    TRY(rules_init(&set->rules, table_count));
    TRY(locator_init(&set->recent, table_count, set->next_address));
    return blobs_create(folder, options, &set->blobs);
}

void run_set_destroy(run_set *set)
{
    if (!set) return;
    for (size_t i = 0; i < set->run_count; i++) run_free(run_at(set, i));
    buffer_free(&set->runs);
    if (set->index) index_release(set->index);
    blobs_close(set->blobs);
    locator_free(&set->recent);
    locator_free(&set->earlier);
    locator_free(&set->frozen_recent);
    locator_free(&set->frozen_earlier);
    rules_free(&set->cut_rules);
    rules_free(&set->rules);
    free(set->tables);
    pthread_mutex_destroy(&set->lock);
    pthread_mutex_destroy(&set->changing);
    pthread_mutex_destroy(&set->flushing);
    free(set);
}

/* ---- Runs and their rows ---- */

/* How many runs start at or before the address. */
static size_t runs_up_to(const run_set *set, uint64_t address)
{
    const listed_run *runs = set->runs.data;
    size_t count = 0;
    for (size_t left = set->run_count; left; left /= 2)
        count += runs[count + (left - 1) / 2].first_address <= address ? (left + 1) / 2 : 0;
    return count;
}

run *run_of(const run_set *set, uint64_t address)
{
    size_t count = runs_up_to(set, address);
    run *found = count ? run_at(set, count - 1) : NULL;
    return found && address - found->first_address < found->rows ? found : NULL;
}

static run *live_run_of(const run_set *set, uint64_t address)
{
    run *found = run_of(set, address);
    bool live = found && (set->readonly || bit_at(found->live, address - found->first_address));
    return live ? found : NULL;
}

bool address_is_needed(const run_set *set, uint64_t address)
{
    const run *found = run_of(set, address);
    uint32_t place = found ? (uint32_t)(address - found->first_address) : 0;
    return found && (bit_at(found->live, place) || bit_at(found->was_live, place));
}

void locators_find(const run_set *set, uint32_t table, const uint64_t *hashes, size_t count,
                   uint64_t *addresses)
{
    locator_find(&set->recent, table, hashes, count, addresses);
    locator_find(&set->earlier, table, hashes, count, addresses);
    locator_find(&set->frozen_recent, table, hashes, count, addresses);
    locator_find(&set->frozen_earlier, table, hashes, count, addresses);
}

bool address_is_outdated(const run_set *set, uint32_t table, uint64_t hash, uint64_t address)
{
    if (!set->earlier.hides_live_copies && !set->frozen_earlier.hides_live_copies) return false;
    uint64_t newest = NO_ADDRESS;
    locators_find(set, table, &hash, 1, &newest);
    return newest != NO_ADDRESS && newest != address;
}

static void count_rows(run_set *set, run *rows, const run_section *section, int64_t live,
                       int64_t resident)
{
    set->tables[section->table].live += (uint64_t)live;
    set->tables[section->table].resident += (uint64_t)resident;
    set->live_rows += (uint64_t)live;
    set->live_bytes += (uint64_t)live * section->row_bytes;
    rows->live_bytes += (uint64_t)live * section->row_bytes;
    rows->resident_bytes += (uint64_t)resident * section->row_bytes;
}

status run_set_add(run_set *set, run *added)
{
    if (is_before_cut(set, added->epoch)) TRY(run_watch(added));
    TRY(buffer_extend(&set->runs, (set->run_count + 1) * sizeof(listed_run)));
    size_t place = runs_up_to(set, added->first_address);
    listed_run *at = (listed_run *)set->runs.data + place;
    memmove(at + 1, at, (set->run_count++ - place) * sizeof *at);
    *at = (listed_run){added->first_address, added};
    set->run_bytes += run_bytes(added);
    set->run_memory += run_memory_bytes(added);
    for (const run_section *section = added->sections;
         section < added->sections + added->section_count; section++)
        count_rows(set, added, section, section_count_bits(section, added->live),
                   section_count_bits(section, added->resident));
    return STATUS_OK;
}

void run_set_remove(run_set *set, run *gone)
{
    ASSERT(gone->sealed && !gone->live_bytes && !set->cut_is_open);
    size_t next = runs_up_to(set, gone->first_address);
    listed_run *at = (listed_run *)set->runs.data + next;
    memmove(at - 1, at, (set->run_count-- - next) * sizeof *at);
    set->run_bytes -= run_bytes(gone);
    set->run_memory -= run_memory_bytes(gone);
    blob_discard(gone->file);
    run_free(gone);
}

void row_make_live(run_set *set, run *rows, uint32_t place, bool resident)
{
    ASSERT(!rows->sealed && !bit_at(rows->live, place));
    bit_flip(rows->live, place);
    if (resident) bit_flip(rows->resident, place);
    count_rows(set, rows, run_section_at(rows, place), 1, resident);
}

/* Call it before a change of that epoch clears a bit of `now`. */
static void note_for_cut(const run_set *set, uint32_t epoch, const uint64_t *now, uint64_t *then,
                         uint32_t place)
{
    if (is_before_cut(set, epoch))
        bit_put(then, place, false);
    else if (bit_at(now, place))
        bit_put(then, place, true);
}

void row_leave_memory(run_set *set, run *rows, uint32_t place, uint32_t epoch)
{
    note_for_cut(set, epoch, rows->resident, rows->was_resident, place);
    if (!bit_at(rows->resident, place)) return;
    bit_flip(rows->resident, place);
    count_rows(set, rows, run_section_at(rows, place), 0, -1);
}

bool row_kill(run_set *set, run *rows, uint32_t place, uint32_t epoch)
{
    row_leave_memory(set, rows, place, epoch);
    note_for_cut(set, epoch, rows->live, rows->was_live, place);
    if (!bit_at(rows->live, place)) return false;
    bit_flip(rows->live, place);
    count_rows(set, rows, run_section_at(rows, place), -1, 0);
    return true;
}

/* Gives each address's run, or NULL, and starts to load its bit. */
static void find_runs(const run_set *set, const uint64_t *addresses, size_t count, run **runs)
{
    ASSERT(count <= PIECE_ROWS);
    for (size_t i = 0; i < count; i++) {
        runs[i] = run_of(set, addresses[i]);
        if (runs[i]) prefetch_line(&runs[i]->live[(addresses[i] - runs[i]->first_address) / 64]);
    }
}

void run_set_keep_live(run_set *set, uint32_t table, const uint64_t *hashes, uint64_t *addresses,
                       size_t count)
{
    run *runs[PIECE_ROWS];
    pthread_mutex_lock(&set->lock);
    find_runs(set, addresses, count, runs);
    for (size_t i = 0; i < count; i++)
        if (!runs[i] || !bit_at(runs[i]->live, addresses[i] - runs[i]->first_address) ||
            address_is_outdated(set, table, hashes[i], addresses[i]))
            addresses[i] = NO_ADDRESS;
    pthread_mutex_unlock(&set->lock);
}

/* Removing a locator's entry may uncover a dead one in the index. That does no harm, since a dirty
 * row is written or deleted before the next checkpoint. */
void run_set_release(run_set *set, uint32_t table, const uint64_t *hashes,
                     const uint64_t *addresses, size_t count)
{
    run *runs[PIECE_ROWS];
    pthread_mutex_lock(&set->lock);
    find_runs(set, addresses, count, runs);
    locator_prefetch(&set->recent, table, hashes, count);
    for (size_t i = 0; i < count; i++)
        if (runs[i] &&
            row_kill(set, runs[i], (uint32_t)(addresses[i] - runs[i]->first_address), set->epoch))
            locator_remove(&set->recent, table, hashes[i], addresses[i]);
    pthread_mutex_unlock(&set->lock);
}

/* ---- The list of segments ---- */

segment_list *index_retain(run_set *set)
{
    set->index->references++;
    return set->index;
}

void index_release(segment_list *list)
{
    if (--list->references) return;
    for (uint32_t i = 0; i < list->count; i++) {
        if (--list->items[i]->references) continue;
        blob_release(list->items[i]->file);
        segment_free(list->items[i]);
    }
    free(list);
}

status index_replace(run_set *set, size_t first, size_t removed, segment *added)
{
    segment_list *old = set->index, *list;
    status result = alloc_zeroed(&list, 1, sizeof *list + (old->count + 1) * sizeof(segment *));
    if (result != STATUS_OK && added) blob_discard(added->file);
    if (result != STATUS_OK) segment_free(added);
    TRY(result);
    for (size_t i = 0; i <= old->count; i++) {
        if (i == first && added) list->items[list->count++] = added;
        if (i >= first && i < first + removed)
            blob_discard(old->items[i]->file);
        else if (i < old->count)
            list->items[list->count++] = old->items[i];
    }
    for (uint32_t i = 0; i < list->count; i++) list->items[i]->references++;
    if (added) blob_retain(added->file);
    list->references = 1;
    set->index = list;
    index_release(old);
    return STATUS_OK;
}

uint64_t index_memory_bytes(const run_set *set)
{
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < set->index->count; i++)
        bytes += segment_memory_bytes(set->index->items[i]);
    return bytes;
}

uint64_t locators_memory_bytes(const run_set *set)
{
    return set->recent.bytes + set->earlier.bytes + set->frozen_recent.bytes +
           set->frozen_earlier.bytes;
}

/* ---- Finding ---- */

/* Asks the locators, and for the rest the filters. Returns whether any key has a candidate. */
static bool find_in_memory(const run_set *set, uint32_t table, const uint64_t *hashes, size_t count,
                           uint64_t *addresses, uint64_t *candidates)
{
    ASSERT(count <= PIECE_ROWS);
    uint64_t keys[PIECE_ROWS], any = 0;
    for (size_t i = 0; i < count; i++) {
        addresses[i] = NO_ADDRESS;
        candidates[i] = 0;
        keys[i] = filter_key(table, hashes[i]);
    }
    locators_find(set, table, hashes, count, addresses);
    for (uint32_t s = 0; s < set->index->count; s++) {
        const key_filter *filter = &set->index->items[s]->filter;
        for (size_t i = 0; i < count; i++)
            if (addresses[i] == NO_ADDRESS) filter_prefetch(filter, keys[i]);
        for (size_t i = 0; i < count; i++)
            if (addresses[i] == NO_ADDRESS && filter_may_hold(filter, keys[i]))
                any = candidates[i] |= UINT64_C(1) << MIN(s, LAST_SEGMENT_BIT);
    }
    return any;
}

uint64_t run_set_select(run_set *set, uint32_t table, const uint64_t *hashes, size_t count)
{
    uint64_t addresses[PIECE_ROWS], candidates[PIECE_ROWS], selected = 0;
    pthread_mutex_lock(&set->lock);
    find_in_memory(set, table, hashes, count, addresses, candidates);
    pthread_mutex_unlock(&set->lock);
    for (size_t i = 0; i < count; i++)
        if (candidates[i] || (addresses[i] != NO_ADDRESS && addresses[i] != TOMBSTONE))
            selected |= UINT64_C(1) << i;
    return selected;
}

static status find(run_set *set, uint32_t table, const uint64_t *hashes, size_t count,
                   uint64_t *addresses, uint64_t *moves)
{
    uint64_t candidates[PIECE_ROWS];
    pthread_mutex_lock(&set->lock);
    *moves = set->moves;
    bool any = find_in_memory(set, table, hashes, count, addresses, candidates);
    segment_list *list = any ? index_retain(set) : NULL;
    pthread_mutex_unlock(&set->lock);
    if (!list) return STATUS_OK;

    status result = STATUS_OK;
    for (size_t i = 0; i < count; i++)
        for (uint32_t s = list->count; s-- && addresses[i] == NO_ADDRESS && result == STATUS_OK;)
            if (candidates[i] >> MIN(s, LAST_SEGMENT_BIT) & 1)
                result = segment_find(list->items[s], table, hashes[i], &addresses[i]);
    pthread_mutex_lock(&set->lock);
    index_release(list);
    pthread_mutex_unlock(&set->lock);
    return result;
}

status run_set_find(run_set *set, uint32_t table, const uint64_t *hashes, size_t count,
                    uint64_t *addresses)
{
    uint64_t moves;
    return find(set, table, hashes, count, addresses, &moves);
}

/* ---- Reading ---- */

/* All that a read needs once the lock is gone. */
typedef struct row_place {
    blob *file; /* retained; or NULL */
    run_section section;
    uint32_t place;
} row_place;

static status read_row(const run_set *set, const row_place *at, uint32_t table, uint64_t hash,
                       stored_row *row)
{
    if (at->section.table == table) {
        TRY(section_read(at->file, &at->section, set->shapes, at->place, row));
        if (row->hash == hash) return STATUS_OK;
    }
    return blob_damaged(at->file, "the index leads to another key's row");
}

/* Sets *moved if the collector may have moved a row from under the search. */
static status read_once(run_set *set, uint32_t table, const uint64_t *hashes, size_t count,
                        uint64_t *addresses, char *rows, bool *moved)
{
    uint64_t found[PIECE_ROWS], moves;
    row_place places[PIECE_ROWS];
    TRY(find(set, table, hashes, count, found, &moves));
    pthread_mutex_lock(&set->lock);
    for (size_t i = 0; i < count; i++) {
        bool wanted = addresses[i] == NO_ADDRESS && found[i] != NO_ADDRESS && found[i] != TOMBSTONE;
        const run *holder = wanted ? live_run_of(set, found[i]) : NULL;
        *moved |= wanted && !holder && moves != set->moves;
        places[i].file = NULL;
        if (!holder) continue;
        uint32_t place = (uint32_t)(found[i] - holder->first_address);
        places[i] = (row_place){holder->file, *run_section_at(holder, place), place};
        blob_retain(holder->file);
    }
    pthread_mutex_unlock(&set->lock);

    size_t stride = stored_size(&set->shapes[table], true);
    status result = STATUS_OK;
    for (size_t i = 0; i < count; i++) {
        if (!places[i].file) continue;
        if (result == STATUS_OK)
            result = read_row(set, &places[i], table, hashes[i], (stored_row *)(rows + i * stride));
        blob_release(places[i].file);
        addresses[i] = found[i];
    }
    return result;
}

status run_set_read(run_set *set, uint32_t table, const uint64_t *hashes, size_t count,
                    uint64_t *addresses, char *rows)
{
    bool moved = false;
    TRY(read_once(set, table, hashes, count, addresses, rows, &moved));
    if (!moved) return STATUS_OK;
    pthread_mutex_lock(&set->changing);
    status result = read_once(set, table, hashes, count, addresses, rows, &moved);
    pthread_mutex_unlock(&set->changing);
    return result;
}

/* ---- Listing ---- */

static status list_locator(const locator *source, uint32_t table, hash_range *range, size_t limit,
                           buffer *items, size_t *count)
{
    size_t before = *count;
    for (hash_range leaf = {range->first, 0};; leaf.first = leaf.last + 1) {
        TRY(locator_scan(source, table, &leaf, items, count));
        if (*count - before >= limit) range->last = MIN(range->last, leaf.last);
        if (leaf.last >= range->last) return STATUS_OK;
    }
}

static status list_segment(const segment *source, uint32_t table, hash_range *range, size_t limit,
                           buffer *items, size_t *count)
{
    segment_cursor cursor;
    TRY(cursor_seek(&cursor, source, table, range->first));
    while (cursor.entry && cursor.entry->table == table && cursor.entry->hash <= range->last) {
        if (cursor.entry->address != TOMBSTONE) {
            TRY(buffer_extend(items, (*count + 1) * sizeof(sort_item)));
            ((sort_item *)items->data)[(*count)++] = (sort_item){cursor.entry->hash, 0};
            if (!--limit) range->last = cursor.entry->hash;
        }
        TRY(cursor_next(&cursor));
    }
    return STATUS_OK;
}

status run_set_list(run_set *set, uint32_t table, hash_range *range, size_t limit, buffer *items,
                    size_t *count)
{
    pthread_mutex_lock(&set->lock);
    segment_list *list = index_retain(set);
    const locator *all[] = {&set->recent, &set->earlier, &set->frozen_recent, &set->frozen_earlier};
    status result = STATUS_OK;
    for (size_t i = 0; i < COUNT_OF(all) && result == STATUS_OK; i++)
        result = list_locator(all[i], table, range, limit, items, count);
    pthread_mutex_unlock(&set->lock);
    for (uint32_t i = 0; i < list->count && result == STATUS_OK; i++)
        result = list_segment(list->items[i], table, range, limit, items, count);
    pthread_mutex_lock(&set->lock);
    index_release(list);
    pthread_mutex_unlock(&set->lock);
    return result;
}
