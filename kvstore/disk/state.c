#include "kvstore/disk/state.h"

#include "kvstore/base/guarded.h"
#include "kvstore/base/threads.h"

#include <stdlib.h>

extern lock_role state_mutex;

/* The guarded parts are behind pointers, since the analysis does not check taking an address. */
struct disk_state {
    const disk_tables *tables;
    atomic_bool interrupted, deleting;

    pthread_mutex_t mutex;
    pthread_cond_t flush_ended;
    snapshot *rows GUARDED_BY(state_mutex);
    locator *recent GUARDED_BY(state_mutex);
    locator *frozen GUARDED_BY(state_mutex); /* on its way into the index; or NULL */
    bool flushing GUARDED_BY(state_mutex);

    bool expects_view GUARDED_BY(state_mutex);
    rule_set *view_rules GUARDED_BY(state_mutex); /* while it is expected */
    snapshot *view GUARDED_BY(state_mutex);       /* while it is open */

    uint64_t *expired GUARDED_BY(state_mutex); /* by table, less the rows that were in memory too */
    uint64_t forgotten GUARDED_BY(state_mutex);
};

static void lock(disk_state *self) ACQUIRES(state_mutex) UNCHECKED
{
    pthread_mutex_lock(&self->mutex);
}

static void unlock(disk_state *self) RELEASES(state_mutex) UNCHECKED
{
    pthread_mutex_unlock(&self->mutex);
}

static status renew_locator(disk_state *self) HOLDING(state_mutex)
{
    locator *fresh;
    TRY(locator_create(self->tables->count, self->rows->next_address, &fresh));
    self->frozen = self->recent;
    self->recent = fresh;
    return STATUS_OK;
}

status state_create(snapshot *rows, disk_state **created)
{
    disk_state *self;
    status result = ALLOC(self, 1);
    if (result != STATUS_OK) snapshot_free(rows);
    TRY(result);
    self->tables = rows->version->tables;
    brief_lock_init(&self->mutex);
    pthread_cond_init(&self->flush_ended, NULL);
    lock(self);
    self->rows = rows;
    result = ALLOC(self->expired, self->tables->count);
    if (result == STATUS_OK) result = renew_locator(self);
    unlock(self);
    if (result == STATUS_OK)
        *created = self;
    else
        state_destroy(self);
    return result;
}

void state_destroy(disk_state *self)
{
    if (!self) return;
    snapshot_free(state_take_view(self));
    lock(self);
    ASSERT(!self->flushing);
    snapshot_free(self->rows);
    locator_free(self->recent);
    locator_free(self->frozen);
    free(self->expired);
    unlock(self);
    pthread_cond_destroy(&self->flush_ended);
    pthread_mutex_destroy(&self->mutex);
    free(self);
}

void state_interrupt(disk_state *self)
{
    self->interrupted = true;
}

void state_set_deleting(disk_state *self, bool is_deleting)
{
    self->deleting = is_deleting;
}

bool state_is_deleting(const disk_state *self)
{
    return self->deleting;
}

status state_check_open(const disk_state *self)
{
    return self->interrupted ? FAIL(STATUS_INTERRUPTED, "the store is closing") : STATUS_OK;
}

version *state_version(disk_state *self)
{
    lock(self);
    version *current = version_retain(self->rows->version);
    unlock(self);
    return current;
}

static status kill_located(void *copy, uint32_t table, uint64_t hash, uint64_t address)
{
    (void)table, (void)hash;
    snapshot_kill(copy, address);
    return STATUS_OK;
}

status state_snapshot(disk_state *self, bool with_located, snapshot **copy)
{
    *copy = NULL;
    lock(self);
    const version *files = self->rows->version;
    version_edit indexing = {.new_index = files->index, .new_count = files->index_count};
    status result = snapshot_copy(self->rows, files->rules, copy);
    if (result == STATUS_OK) result = snapshot_edit(*copy, &indexing);
    if (result == STATUS_OK && !with_located)
        result = locator_visit(self->recent, kill_located, *copy);
    if (result == STATUS_OK && !with_located && self->frozen)
        result = locator_visit(self->frozen, kill_located, *copy);
    unlock(self);
    return result;
}

/* ---- Finding rows ---- */

static void locate(const disk_state *self, uint32_t table, const uint64_t *hashes, size_t count,
                   uint64_t *addresses) HOLDING(state_mutex)
{
    ASSERT(count <= PIECE_ROWS);
    for (size_t i = 0; i < count; i++) addresses[i] = NO_ADDRESS;
    locator_find(self->recent, table, hashes, count, addresses);
    if (self->frozen) locator_find(self->frozen, table, hashes, count, addresses);
}

static bool hides_copies(const disk_state *self) HOLDING(state_mutex)
{
    return self->recent->hides_copies || (self->frozen && self->frozen->hides_copies);
}

static bool is_hidden(const disk_state *self, uint32_t table, uint64_t hash, uint64_t address)
    HOLDING(state_mutex)
{
    uint64_t newest = NO_ADDRESS;
    if (hides_copies(self)) locate(self, table, &hash, 1, &newest);
    return newest != NO_ADDRESS && newest != address;
}

uint64_t state_select(disk_state *self, uint32_t table, const uint64_t *hashes, size_t count)
{
    uint64_t addresses[PIECE_ROWS];
    lock(self);
    locate(self, table, hashes, count, addresses);
    uint64_t selected = version_select(self->rows->version, table, hashes, count);
    unlock(self);
    for (size_t i = 0; i < count; i++) selected |= (uint64_t)(addresses[i] != NO_ADDRESS) << i;
    return selected;
}

static bool have_same_index(const version *one, const version *other)
{
    return one->index_count == other->index_count &&
           memcmp(one->index, other->index, one->index_count * sizeof *one->index) == 0;
}

/* It drops the mutex to read the index. A row that the collector moves meanwhile turns up in a
 * locator, or else in a new index file, and then the search starts again. */
static status find(disk_state *self, uint32_t table, const uint64_t *hashes, size_t count,
                   uint64_t *addresses) HOLDING(state_mutex)
{
    locate(self, table, hashes, count, addresses);
    for (bool stands = false; !stands;) {
        uint64_t indexed[PIECE_ROWS], unlocated = 0;
        for (size_t i = 0; i < count; i++) {
            indexed[i] = addresses[i] ? UNWRITTEN : NO_ADDRESS;
            unlocated += !addresses[i];
        }
        if (!unlocated || !self->rows->version->index_count) break;
        version *searched = version_retain(self->rows->version);
        unlock(self);
        status result = version_find(searched, table, hashes, count, indexed);
        lock(self);
        stands = have_same_index(searched, self->rows->version);
        version_release(searched);
        TRY(result);
        locate(self, table, hashes, count, addresses);
        for (size_t i = 0; stands && i < count; i++)
            if (!addresses[i]) addresses[i] = indexed[i];
    }
    snapshot_keep_live(self->rows, addresses, count);
    return STATUS_OK;
}

status state_find(disk_state *self, uint32_t table, const uint64_t *hashes, size_t count,
                  uint64_t *addresses, version **found_in)
{
    lock(self);
    status result = find(self, table, hashes, count, addresses);
    if (result == STATUS_OK) *found_in = version_retain(self->rows->version);
    unlock(self);
    return result;
}

void state_keep_live(disk_state *self, uint32_t table, const uint64_t *hashes, uint64_t *addresses,
                     size_t count)
{
    lock(self);
    snapshot_keep_live(self->rows, addresses, count);
    for (size_t i = 0; hashes && hides_copies(self) && i < count; i++)
        if (is_hidden(self, table, hashes[i], addresses[i])) addresses[i] = NO_ADDRESS;
    unlock(self);
}

static status list_locator(const locator *source, uint32_t table, hash_range *range, size_t limit,
                           buffer *items, size_t *count)
{
    size_t before = *count;
    for (hash_range leaf = {range->first, 0}; source; leaf.first = leaf.last + 1) {
        TRY(locator_scan(source, table, &leaf, items, count));
        if (*count - before >= limit) range->last = MIN(range->last, leaf.last);
        if (leaf.last >= range->last) break;
    }
    return STATUS_OK;
}

status state_list(disk_state *self, uint32_t table, hash_range *range, size_t limit, buffer *items,
                  size_t *count)
{
    lock(self);
    version *files = version_retain(self->rows->version);
    status result = list_locator(self->recent, table, range, limit, items, count);
    if (result == STATUS_OK) result = list_locator(self->frozen, table, range, limit, items, count);
    unlock(self);
    if (result == STATUS_OK) result = version_list(files, table, range, limit, items, count);
    version_release(files);
    return result;
}

/* ---- Changing files ---- */

uint64_t state_reserve(disk_state *self, uint64_t count)
{
    lock(self);
    uint64_t first = self->rows->next_address;
    self->rows->next_address += count;
    unlock(self);
    return first;
}

/* The view, if it is open and the change is one of its own. */
static snapshot *view_for(const disk_state *self, bool captured) HOLDING(state_mutex)
{
    return captured ? self->view : NULL;
}

status state_edit(disk_state *self, const version_edit *edit, bool captured)
{
    lock(self);
    /* Retained, so that what it alone holds is freed outside the mutex. */
    version *old = version_retain(self->rows->version);
    snapshot *view = view_for(self, captured);
    status result = view ? snapshot_edit(view, edit) : STATUS_OK;
    if (result == STATUS_OK) {
        result = snapshot_edit(self->rows, edit);
        /* The rows will be written again, to the same addresses, so this view cannot go on. */
        if (result != STATUS_OK && view) {
            snapshot_free(view);
            self->view = NULL;
        }
    }
    unlock(self);
    version_release(old);
    return result;
}

void state_end_filling(disk_state *self, const row_file *file, bool captured)
{
    lock(self);
    snapshot_end_filling(self->rows, file);
    if (view_for(self, captured)) snapshot_end_filling(self->view, file);
    unlock(self);
}

status state_add_rules(disk_state *self, const expiry_rule *rules)
{
    version_edit edit = {0};
    lock(self);
    const rule_set *old = self->rows->version->rules;
    status result = rules_create(self->tables->count, old ? old->rules : NULL, old ? old->count : 0,
                                 rules, self->rows->next_address, &edit.rules);
    if (result == STATUS_OK) result = snapshot_edit(self->rows, &edit);
    unlock(self);
    rules_release(edit.rules);
    return result;
}

/* ---- Changing rows ---- */

static status apply(disk_state *self, uint32_t table, row_change change, uint64_t old,
                    uint64_t address) HOLDING(state_mutex)
{
    if (change.kind == CHANGE_LEAVE) {
        snapshot_leave(self->rows, old);
        return STATUS_OK;
    }
    if (change.size) TRY(locator_put(self->recent, table, change.hash, address));
    snapshot *planes[] = {self->rows, view_for(self, change.kind == CHANGE_CAPTURE)};
    for (size_t i = 0; i < COUNT_OF(planes) && planes[i]; i++) {
        if (old) snapshot_kill(planes[i], old);
        if (change.size) snapshot_bear(planes[i], address, change.kind != CHANGE_SPILL);
    }
    return STATUS_OK;
}

status state_apply(disk_state *self, uint32_t table, const row_change *changes, size_t count,
                   uint64_t address, size_t *applied)
{
    uint64_t hashes[PIECE_ROWS] = {0}, old[PIECE_ROWS];
    for (size_t i = 0; i < count; i++) hashes[i] = changes[i].hash;
    status result = STATUS_OK;
    lock(self);
    if (changes[0].kind == CHANGE_CAPTURE) {
        locate(self, table, hashes, count, old);
        self->recent->hides_copies = true;
    } else {
        result = find(self, table, hashes, count, old);
    }
    for (*applied = 0; *applied < count && result == STATUS_OK; *applied += result == STATUS_OK)
        result = apply(self, table, changes[*applied], old[*applied], address + *applied);
    unlock(self);
    return result;
}

/* A copy that was hidden is outdated in the view as well. */
static void supersede(disk_state *self, uint64_t address) HOLDING(state_mutex)
{
    if (snapshot_kill(self->rows, address) && self->view) snapshot_kill(self->view, address);
}

static status move(disk_state *self, uint32_t table, uint64_t hash, uint64_t from, uint64_t to)
    HOLDING(state_mutex)
{
    if (is_hidden(self, table, hash, from)) supersede(self, from);
    if (!snapshot_is_live(self->rows, from)) return STATUS_OK;
    TRY(locator_put(self->recent, table, hash, to));
    snapshot_bear(self->rows, to, snapshot_is_resident(self->rows, from));
    snapshot_kill(self->rows, from);
    return STATUS_OK;
}

status state_move(disk_state *self, uint32_t table, const uint64_t *hashes, const uint64_t *from,
                  size_t count, uint64_t address)
{
    status result = STATUS_OK;
    lock(self);
    locator_prefetch(self->recent, table, hashes, count);
    for (size_t i = 0; i < count && result == STATUS_OK; i++)
        result = move(self, table, hashes[i], from[i], address + i);
    unlock(self);
    return result;
}

void state_release(disk_state *self, uint32_t table, const uint64_t *hashes,
                   const uint64_t *addresses, size_t count)
{
    uint64_t live[PIECE_ROWS];
    memcpy(live, addresses, count * sizeof *live);
    lock(self);
    locator_prefetch(self->recent, table, hashes, count);
    snapshot_keep_live(self->rows, live, count);
    for (size_t i = 0; i < count; i++) {
        if (!live[i]) continue;
        snapshot_kill(self->rows, live[i]);
        /* An entry that may hide a copy must stay for the flush. */
        if (!self->recent->hides_copies) locator_remove(self->recent, table, hashes[i], live[i]);
    }
    unlock(self);
}

void state_expire(disk_state *self, uint32_t table, uint64_t address)
{
    lock(self);
    bool resident = snapshot_is_resident(self->rows, address);
    if (!self->expects_view)
        self->expired[table] += snapshot_kill(self->rows, address) && !resident;
    unlock(self);
}

void state_supersede(disk_state *self, const uint64_t *addresses, size_t count)
{
    lock(self);
    for (size_t i = 0; i < count; i++)
        if (addresses[i]) supersede(self, addresses[i]);
    unlock(self);
}

void state_replace_marks(disk_state *self, snapshot *copy)
{
    lock(self);
    ASSERT(copy->rows.live == self->rows->rows.live && !self->recent->count);
    snapshot_free(self->rows);
    self->rows = copy;
    unlock(self);
}

void state_forget(disk_state *self, const row_file *file)
{
    enum { ROWS_PER_LOCK = 1024 };
    for (uint32_t place = 0; place < file->rows;) {
        lock(self);
        for (uint32_t end = MIN(place + ROWS_PER_LOCK, file->rows); place < end; place++)
            if (!self->expects_view &&
                !snapshot_is_resident(self->rows, file->first_address + place))
                self->forgotten += snapshot_kill(self->rows, file->first_address + place);
        unlock(self);
    }
}

/* ---- Flushing the locator ---- */

status state_begin_flush(disk_state *self, const locator **frozen, bool *is_retry)
{
    lock(self);
    while (self->flushing) pthread_cond_wait(&self->flush_ended, &self->mutex);
    *is_retry = self->frozen != NULL;
    status result = *is_retry ? STATUS_OK : renew_locator(self);
    self->flushing = result == STATUS_OK;
    *frozen = self->frozen;
    unlock(self);
    return result;
}

status state_end_flush(disk_state *self, status so_far, index_file *written)
{
    locator *done = NULL;
    lock(self);
    ASSERT(self->flushing && self->frozen);
    if (so_far == STATUS_OK && written)
        so_far = snapshot_edit(self->rows, &(version_edit){.new_index = &written, .new_count = 1});
    if (so_far == STATUS_OK) {
        done = self->frozen;
        self->frozen = NULL;
    }
    self->flushing = false;
    pthread_cond_signal(&self->flush_ended);
    unlock(self);
    bool was_large = done && done->bytes > MIB;
    locator_free(done);
    if (was_large) alloc_purge();
    return so_far;
}

/* ---- The checkpoint view ---- */

void state_expect_view(disk_state *self)
{
    lock(self);
    ASSERT(!self->expects_view && !self->view);
    self->expects_view = true;
    self->view_rules = rules_retain(self->rows->version->rules);
    unlock(self);
}

static void stop_expecting(disk_state *self) HOLDING(state_mutex)
{
    self->expects_view = false;
    rules_release(self->view_rules);
    self->view_rules = NULL;
}

status state_open_view(disk_state *self)
{
    lock(self);
    ASSERT(self->expects_view && !self->view && !hides_copies(self));
    status result = snapshot_copy(self->rows, self->view_rules, &self->view);
    if (result == STATUS_OK) stop_expecting(self);
    unlock(self);
    return result;
}

snapshot *state_take_view(disk_state *self)
{
    lock(self);
    stop_expecting(self);
    snapshot *view = self->view;
    self->view = NULL;
    unlock(self);
    return view;
}

/* ---- Measuring ---- */

state_usage state_measure(disk_state *self)
{
    lock(self);
    const snapshot *rows = self->rows;
    const version *files = rows->version;
    state_usage usage = {
        .rows = rows->rows,
        .bytes = rows->bytes,
        .files = files->file_count + files->index_count,
        .file_bytes = files->file_bytes,
        .index_file_bytes = files->index_entries * sizeof(index_entry),
        .index_memory_bytes = files->index_memory_bytes,
        .locator_bytes = self->recent->bytes + (self->frozen ? self->frozen->bytes : 0),
        .least_locator_bytes = self->tables->count * KIB,
        .marks_bytes = rows->marks_bytes + (self->view ? self->view->marks_bytes : 0),
        .forgotten_rows = self->forgotten,
        .must_flush =
            (self->frozen && !self->flushing) || locator_is_aging(self->recent, rows->next_address),
        .hides_copies = hides_copies(self),
        .has_view = self->view != NULL};
    unlock(self);
    return usage;
}

disk_rows state_count(disk_state *self, uint32_t table)
{
    lock(self);
    live_count rows = self->rows->tables[table];
    disk_rows counted = {rows.live - rows.resident, self->expired[table]};
    unlock(self);
    return counted;
}

static int compare_ages(const void *a, const void *b)
{
    uint64_t left = ((const surveyed_file *)a)->file->age,
             right = ((const surveyed_file *)b)->file->age;
    return (left > right) - (left < right);
}

status state_survey(disk_state *self, file_survey *survey)
{
    *survey = (file_survey){0};
    lock(self);
    const snapshot *rows = self->rows;
    uint32_t count = self->expects_view ? 0 : rows->version->file_count;
    status result = ALLOC(survey->files, count);
    for (const row_marks *marks = rows->marks; survey->files && marks < rows->marks + count;
         marks++)
        if (!marks->filling)
            survey->files[survey->count++] =
                (surveyed_file){row_file_retain(rows->version->files[marks - rows->marks].file),
                                marks->live_bytes, marks->resident_bytes};
    unlock(self);
    if (survey->files) qsort(survey->files, survey->count, sizeof *survey->files, compare_ages);
    return result;
}

void survey_free(file_survey *survey)
{
    while (survey->count) row_file_release(survey->files[--survey->count].file);
    free(survey->files);
}

status state_copy_live(disk_state *self, const row_file *file, uint64_t **live)
{
    TRY(ALLOC(*live, bitmap_words(file->rows)));
    lock(self);
    ptrdiff_t at = version_locate(self->rows->version, file->first_address);
    if (at != NO_FILE)
        memcpy(*live, self->rows->marks[at].live, bitmap_words(file->rows) * sizeof **live);
    unlock(self);
    return STATUS_OK;
}
