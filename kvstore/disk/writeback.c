#include "kvstore/disk/writeback.h"

#include "kvstore/base/threads.h"
#include "kvstore/disk/sorted_index.h"
#include "kvstore/disk/spill.h"

#include <stdlib.h>

/* After this long without a change, all but a few rows are written and the memory is given back. */
static const double IDLE_SECONDS = 1;
enum { FEW_ROWS_BYTES = 64 * 1024, AHEAD = 8, WAKING_PIECES = 128 };

typedef struct write_buffer {
    record_map map;
    uint64_t first_address; /* UNWRITTEN until it is sealed. After that, the map never changes */
    bool has_captured;
    spill_progress progress; /* the thread's */
    struct write_buffer *older;
    uint64_t spilled_rows[]; /* by table */
} write_buffer;

/* Copies that have died. The thread kills them, which spares the step their cache misses. */
typedef struct dead_piece {
    uint32_t table, count;
    uint64_t hashes[PIECE_ROWS], addresses[PIECE_ROWS];
} dead_piece;

struct writeback {
    disk_state *state;
    file_store *files;
    const disk_tables *tables;
    collector *upkeep;

    background thread; /* its lock guards the rest */
    size_t buffer_bytes;
    write_buffer *newest, *spare; /* or NULL */
    uint64_t sealed, written;     /* buffers, since the start */
    bool wants_view;
    uint64_t view_after; /* that many buffers */

    bool working, stalled; /* stalled: the last attempt failed, and nobody has asked for another */
    uint64_t attempts;
    failure last_attempt;

    buffer dead; /* of dead_piece */
    size_t dead_count;
    uint64_t additions, spilled_bytes;
};

static void buffer_destroy(write_buffer *gone)
{
    if (!gone) return;
    record_map_free(&gone->map);
    row_file_release(gone->progress.file);
    free(gone);
}

/* The buffer that takes changes, or NULL. */
static write_buffer *filling(const writeback *self)
{
    return self->newest && self->newest->first_address == UNWRITTEN ? self->newest : NULL;
}

static bool has_work(const writeback *self)
{
    return self->written < self->sealed || self->wants_view;
}

static void seal(writeback *self)
{
    write_buffer *full = filling(self);
    if (!full || !full->map.count) return;
    /* The buffers behind the oldest share the memory of one. */
    if (full->older) record_map_trim(&full->map);
    full->first_address = full->progress.address = state_reserve(self->state, full->map.count);
    self->sealed++;
    background_notify(&self->thread);
}

static void free_unused(writeback *self)
{
    buffer_destroy(self->spare);
    self->spare = NULL;
    if (!self->dead_count) buffer_free(&self->dead);
}

/* ---- The thread. These drop the lock meanwhile ---- */

/* A copy that died after a checkpoint's instant must still be live when its view opens. */
static void kill_dead_copies(writeback *self)
{
    while (self->dead_count && !self->wants_view) {
        dead_piece piece = ((dead_piece *)self->dead.data)[--self->dead_count];
        pthread_mutex_unlock(&self->thread.lock);
        state_release(self->state, piece.table, piece.hashes, piece.addresses, piece.count);
        pthread_mutex_lock(&self->thread.lock);
    }
}

static status open_view(writeback *self)
{
    pthread_mutex_unlock(&self->thread.lock);
    /* Only a checkpoint that was given up leaves hidden copies. */
    status result = state_measure(self->state).hides_copies ? index_flush(self->state) : STATUS_OK;
    if (result == STATUS_OK) result = state_open_view(self->state);
    pthread_mutex_lock(&self->thread.lock);
    self->wants_view = result != STATUS_OK;
    return result;
}

static write_buffer **oldest_link(writeback *self)
{
    write_buffer **link = &self->newest;
    while ((*link)->older) link = &(*link)->older;
    return link;
}

static status write_oldest(writeback *self)
{
    write_buffer *oldest = *oldest_link(self);
    pthread_mutex_unlock(&self->thread.lock);
    status result = spill_buffer(self->state, self->files, &oldest->map, &oldest->progress);
    pthread_mutex_lock(&self->thread.lock);
    TRY(result);
    *oldest_link(self) = NULL;
    self->written++;
    buffer_destroy(self->spare);
    self->spare = oldest;
    return STATUS_OK;
}

static void attempt(writeback *self)
{
    self->working = true;
    kill_dead_copies(self);
    bool is_views_turn = self->wants_view && self->written == self->view_after;
    failure_capture(&self->last_attempt, is_views_turn ? open_view(self) : write_oldest(self));
    self->stalled = self->last_attempt.code != STATUS_OK;
    self->working = false;
    self->attempts++;
    background_notify(&self->thread);
    collector_wake(self->upkeep, false);
}

static void *write_behind(void *argument)
{
    writeback *self = argument;
    (void)pthread_setname_np(pthread_self(), "ebbkv-writer");
    pthread_mutex_lock(&self->thread.lock);
    while (!self->thread.stopping) {
        uint64_t additions = self->additions;
        if (has_work(self) && !self->stalled) {
            attempt(self);
        } else if (self->dead_count && !self->wants_view) {
            kill_dead_copies(self);
        } else if (!background_wait_for(&self->thread, IDLE_SECONDS) &&
                   additions == self->additions) {
            if (filling(self) && record_map_size_with(&self->newest->map, 0, 0) > FEW_ROWS_BYTES)
                seal(self);
            self->stalled = false;
            free_unused(self);
        }
    }
    pthread_mutex_unlock(&self->thread.lock);
    return NULL;
}

/* ---- Calls ---- */

status writeback_create(disk_state *state, file_store *files, const disk_tables *tables,
                        collector *upkeep, size_t buffer_bytes, writeback **created)
{
    TRY(ALLOC(*created, 1));
    **created = (writeback){state, files, tables, upkeep, .buffer_bytes = buffer_bytes};
    background_init(&(*created)->thread);
    return STATUS_OK;
}

void writeback_destroy(writeback *self)
{
    if (!self) return;
    background_destroy(&self->thread);
    for (write_buffer *each = self->newest, *older; each; each = older) {
        older = each->older;
        buffer_destroy(each);
    }
    buffer_destroy(self->spare);
    buffer_free(&self->dead);
    free(self);
}

void writeback_resize(writeback *self, size_t buffer_bytes)
{
    pthread_mutex_lock(&self->thread.lock);
    self->buffer_bytes = buffer_bytes;
    pthread_mutex_unlock(&self->thread.lock);
}

/* Waits until that many buffers have been written and, `with_view`, until no view is wanted. Only
 * an attempt that began during this call can fail it: the cause of an older one may be gone. */
static status await(writeback *self, uint64_t buffers, bool with_view)
{
    uint64_t excused = self->attempts + self->working;
    while (self->written < buffers || (with_view && self->wants_view)) {
        if (self->attempts > excused) TRY(failure_raise(&self->last_attempt));
        if (self->stalled) background_notify(&self->thread);
        self->stalled = false;
        background_wait(&self->thread);
    }
    return STATUS_OK;
}

/* Of all buffers but the one that the thread is to write next. */
static size_t bytes_waiting(const writeback *self)
{
    size_t bytes = 0;
    for (const write_buffer *each = self->newest; each; each = each->older)
        if (each->older || each == filling(self)) bytes += record_map_size_with(&each->map, 0, 0);
    return bytes;
}

static status start_buffer(writeback *self)
{
    size_t bytes = sizeof(write_buffer) + self->tables->count * sizeof(uint64_t);
    write_buffer *fresh = self->spare;
    if (!fresh) TRY(alloc_zeroed(&fresh, 1, bytes));
    record_map map = fresh->map;
    record_map_clear(&map);
    memset(fresh, 0, bytes);
    *fresh = (write_buffer){map, UNWRITTEN, .older = self->newest};
    self->newest = fresh;
    self->spare = NULL;
    return STATUS_OK;
}

static status make_room(writeback *self, size_t count, size_t record_bytes)
{
    TRY(background_start(&self->thread, 1, write_behind, self));
    size_t needed = record_map_size_with(&(record_map){0}, count, record_bytes);
    while (bytes_waiting(self) && bytes_waiting(self) + needed > self->buffer_bytes) {
        if (self->written == self->sealed)
            seal(self);
        else
            TRY(await(self, self->written + 1, false));
    }
    if (!filling(self)) TRY(start_buffer(self));
    self->additions++;
    return record_map_reserve(&self->newest->map, count, record_bytes);
}

static map_entry *put(write_buffer *into, uint32_t table, row_change change)
{
    uint32_t key = buffered_table(table, change.kind);
    map_entry *entry = record_map_find(&into->map, key, change.hash);
    into->spilled_rows[table] -= entry && entry->kind == CHANGE_SPILL;
    if (change.kind == CHANGE_LEAVE && entry && entry->size)
        change.kind = CHANGE_SPILL; /* the row has just been loaded, and its record is still here */
    else
        entry = record_map_put(&into->map, key, change.hash, change.size);
    entry->kind = change.kind;
    into->spilled_rows[table] += change.kind == CHANGE_SPILL;
    into->has_captured |= change.kind == CHANGE_CAPTURE;
    return entry;
}

status writeback_add(writeback *self, uint32_t table, const row_change *changes, size_t count,
                     record_source fill, void *context)
{
    size_t record_bytes = 0;
    for (size_t i = 0; i < count; i++) record_bytes += changes[i].size;
    pthread_mutex_lock(&self->thread.lock);
    status result = make_room(self, count, record_bytes);
    for (size_t i = 0; i < count && result == STATUS_OK; i++) {
        record_map *map = &self->newest->map;
        if (i + AHEAD < count)
            record_map_prefetch(map, buffered_table(table, changes[i + AHEAD].kind),
                                changes[i + AHEAD].hash);
        const map_entry *entry = put(self->newest, table, changes[i]);
        if (!changes[i].size) continue;
        fill(context, i, record_map_value(map, entry));
        self->spilled_bytes += sizeof(stored_row) + changes[i].size;
    }
    pthread_mutex_unlock(&self->thread.lock);
    return result;
}

bool writeback_has_room(writeback *self, size_t record_bytes)
{
    pthread_mutex_lock(&self->thread.lock);
    bool has_room = !has_work(self) || self->stalled ||
                    bytes_waiting(self) + record_bytes <= self->buffer_bytes / 2;
    pthread_mutex_unlock(&self->thread.lock);
    return has_room;
}

/* A copy that is never released only counts as a row on disk until its key is written again. */
void writeback_release(writeback *self, uint32_t table, const uint64_t *hashes,
                       const uint64_t *addresses, size_t count)
{
    pthread_mutex_lock(&self->thread.lock);
    size_t bytes = (self->dead_count + 1) * sizeof(dead_piece);
    bool must_wait = self->wants_view;
    bool gains = count == PIECE_ROWS && self->thread.started && bytes <= self->buffer_bytes / 16;
    bool queued = (must_wait || gains) && buffer_extend(&self->dead, bytes) == STATUS_OK;
    if (queued) {
        dead_piece *piece = (dead_piece *)self->dead.data + self->dead_count++;
        piece->table = table;
        piece->count = (uint32_t)count;
        memcpy(piece->hashes, hashes, count * sizeof *hashes);
        memcpy(piece->addresses, addresses, count * sizeof *addresses);
        if (self->dead_count == WAKING_PIECES) background_notify(&self->thread);
    }
    pthread_mutex_unlock(&self->thread.lock);
    if (!queued && !must_wait) state_release(self->state, table, hashes, addresses, count);
}

void writeback_seal(writeback *self)
{
    pthread_mutex_lock(&self->thread.lock);
    seal(self);
    pthread_mutex_unlock(&self->thread.lock);
}

status writeback_flush(writeback *self, bool freeing)
{
    pthread_mutex_lock(&self->thread.lock);
    seal(self);
    status result = await(self, self->sealed, true);
    if (freeing) kill_dead_copies(self);
    if (freeing) free_unused(self);
    pthread_mutex_unlock(&self->thread.lock);
    return result;
}

status writeback_request_view(writeback *self)
{
    pthread_mutex_lock(&self->thread.lock);
    status result = background_start(&self->thread, 1, write_behind, self);
    if (result == STATUS_OK) {
        seal(self);
        state_expect_view(self->state);
        self->wants_view = true;
        self->view_after = self->sealed;
        background_notify(&self->thread);
    }
    pthread_mutex_unlock(&self->thread.lock);
    return result;
}

snapshot *writeback_take_view(writeback *self)
{
    pthread_mutex_lock(&self->thread.lock);
    while (self->working && self->wants_view && self->written == self->view_after)
        background_wait(&self->thread);
    self->wants_view = false;
    snapshot *view = state_take_view(self->state);
    pthread_mutex_unlock(&self->thread.lock);
    return view;
}

/* ---- Reading ---- */

/* The newest change that says what the row is, and its buffer. */
static const map_entry *find_change(const writeback *self, uint32_t table, uint64_t hash,
                                    const write_buffer **holder)
{
    for (const write_buffer *each = *holder = self->newest; each; *holder = each = each->older) {
        const map_entry *entry = record_map_find(&each->map, table | NOT_CAPTURED, hash);
        if (entry && entry->kind == CHANGE_LEAVE) entry = NULL;
        if (!entry && each->has_captured) entry = record_map_find(&each->map, table, hash);
        if (entry) return entry;
    }
    return NULL;
}

status writeback_read(writeback *self, const rule_set *rules, wanted_rows *wanted)
{
    uint32_t table = wanted->table;
    status result = STATUS_OK;
    size_t left = 0;
    pthread_mutex_lock(&self->thread.lock);
    for (size_t i = 0; i < wanted->count && result == STATUS_OK; i++) {
        const write_buffer *holder = i + AHEAD < wanted->count ? self->newest : NULL;
        for (; holder; holder = holder->older)
            record_map_prefetch(&holder->map, table | NOT_CAPTURED, wanted->items[i + AHEAD].key);
        const map_entry *entry = find_change(self, table, wanted->items[i].key, &holder);
        if (!entry) wanted->items[left++] = wanted->items[i];
        if (!entry || !entry->size) continue;
        const row_record *record = record_map_value(&holder->map, entry);
        if (!rules_expire(rules, table, &self->tables->shapes[table], holder->first_address,
                          record))
            result = wanted->visit(wanted->context, wanted->items[i].value, record, UNWRITTEN);
    }
    pthread_mutex_unlock(&self->thread.lock);
    wanted->count = left;
    return result;
}

status writeback_list(writeback *self, uint32_t table, hash_range range, buffer *items,
                      size_t *count)
{
    status result = STATUS_OK;
    pthread_mutex_lock(&self->thread.lock);
    for (const write_buffer *each = self->newest; each; each = each->older) {
        for (size_t i = 0; i < each->map.count && result == STATUS_OK; i++) {
            const map_entry *entry = record_map_entry(&each->map, i);
            if (table_of_entry(entry) == table && entry->size && entry->hash >= range.first &&
                entry->hash <= range.last)
                result = list_hash(items, count, entry->hash);
        }
    }
    pthread_mutex_unlock(&self->thread.lock);
    return result;
}

uint64_t writeback_count(writeback *self, uint32_t table)
{
    uint64_t rows = 0;
    pthread_mutex_lock(&self->thread.lock);
    kill_dead_copies(self);
    for (const write_buffer *each = self->newest; each; each = each->older)
        rows += each->spilled_rows[table];
    pthread_mutex_unlock(&self->thread.lock);
    return rows;
}

void writeback_measure(writeback *self, disk_usage *usage)
{
    pthread_mutex_lock(&self->thread.lock);
    size_t bytes = self->dead.capacity + (self->spare ? record_map_bytes(&self->spare->map) : 0);
    for (const write_buffer *each = self->newest; each; each = each->older)
        bytes += record_map_bytes(&each->map);
    usage->memory_bytes += bytes;
    /* While spilling goes on, one buffer is always in use. */
    usage->in_flight_bytes = MIN(bytes, self->buffer_bytes);
    usage->write_buffer_bytes = self->buffer_bytes;
    usage->spilled_bytes = self->spilled_bytes;
    pthread_mutex_unlock(&self->thread.lock);
}
