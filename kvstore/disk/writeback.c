#include "kvstore/disk/writeback.h"

#include "kvstore/base/threads.h"
#include "kvstore/disk/cut.h"
#include "kvstore/disk/spill.h"

#include <stdlib.h>

/* After this long without a put, all but a few rows are written and the memory is given back. */
static const double IDLE_SECONDS = 1;
enum { FEW_ROWS_BYTES = 64 * 1024, AHEAD = 8, WAKING_PIECES = 128 };

/* Copies on disk that have died. The thread kills them, which spares the step their cache misses.
 */
typedef struct dead_piece {
    uint32_t table;
    uint64_t hashes[PIECE_ROWS], addresses[PIECE_ROWS];
} dead_piece;

struct writeback {
    run_set *set;
    collector *upkeep;
    size_t map_bytes;

    background thread;
    record_map filling;
    record_map writing; /* changes only under the lock, and never while `attempting` */
    bool attempting;    /* the thread has been asked to write it */
    uint64_t puts, attempts;
    uint32_t epoch;                        /* the set's */
    bool filling_earlier, writing_earlier; /* the map has entries of the epoch before to write */
    uint64_t *filling_rows, *writing_rows; /* by table, those that are not resident */
    failure last_attempt;
    buffer dead; /* of dead_piece */
    size_t dead_count;
};

static void hand_over(writeback *self)
{
    if (!self->writing.count) {
        record_map empty = self->writing;
        self->writing = self->filling;
        self->filling = empty;
        uint64_t *zeros = self->writing_rows;
        self->writing_rows = self->filling_rows;
        self->filling_rows = zeros;
        self->writing_earlier = self->filling_earlier;
        self->filling_earlier = false;
    }
    self->attempting = true;
    background_notify(&self->thread);
}

static void free_empty_maps(writeback *self)
{
    if (!self->filling.count) record_map_free(&self->filling);
    if (!self->writing.count) record_map_free(&self->writing);
    if (!self->dead_count) buffer_free(&self->dead);
}

/* It drops the lock meanwhile. */
static void kill_dead_copies(writeback *self)
{
    while (self->dead_count) {
        dead_piece piece = ((dead_piece *)self->dead.data)[--self->dead_count];
        pthread_mutex_unlock(&self->thread.lock);
        run_set_release(self->set, piece.table, piece.hashes, piece.addresses, PIECE_ROWS);
        pthread_mutex_lock(&self->thread.lock);
    }
}

/* It drops the lock meanwhile. */
static bool write_epoch(writeback *self, uint32_t epoch)
{
    pthread_mutex_unlock(&self->thread.lock);
    failure outcome;
    failure_capture(&outcome, spill_map(self->set, &self->writing, epoch));
    collector_wake(self->upkeep, false);
    pthread_mutex_lock(&self->thread.lock);
    self->last_attempt = outcome;
    return outcome.code == STATUS_OK;
}

static void attempt_write(writeback *self)
{
    kill_dead_copies(self);
    if (self->writing_earlier) self->writing_earlier = !write_epoch(self, self->epoch - 1);
    if (!self->writing_earlier && write_epoch(self, self->epoch)) {
        record_map_clear(&self->writing);
        self->writing_earlier = false; /* a cut may have opened meanwhile */
        memset(self->writing_rows, 0, self->set->table_count * sizeof *self->writing_rows);
    }
    self->attempts++;
    self->attempting = false;
    background_notify(&self->thread);
}

static void *write_behind(void *argument)
{
    writeback *self = argument;
    (void)pthread_setname_np(pthread_self(), "ebbkv-writer");
    pthread_mutex_lock(&self->thread.lock);
    while (!self->thread.stopping) {
        uint64_t puts = self->puts;
        if (self->attempting) {
            attempt_write(self);
        } else if (self->dead_count) {
            kill_dead_copies(self);
        } else if (!background_wait_for(&self->thread, IDLE_SECONDS) && puts == self->puts &&
                   !self->attempting) {
            if (self->writing.count ||
                record_map_size_with(&self->filling, 0, 0) > FEW_ROWS_BYTES) {
                hand_over(self);
                attempt_write(self);
            }
            if (!self->attempting) free_empty_maps(self);
        }
    }
    pthread_mutex_unlock(&self->thread.lock);
    return NULL;
}

status writeback_create(run_set *set, collector *upkeep, size_t map_bytes, writeback **created)
{
    TRY(ALLOC(*created, 1));
    writeback *self = *created;
    *self = (writeback){.set = set, .upkeep = upkeep, .map_bytes = map_bytes};
    background_init(&self->thread);
    TRY(ALLOC(self->filling_rows, set->table_count));
    return ALLOC(self->writing_rows, set->table_count);
}

void writeback_destroy(writeback *self)
{
    if (!self) return;
    background_destroy(&self->thread);
    record_map_free(&self->filling);
    record_map_free(&self->writing);
    buffer_free(&self->dead);
    free(self->filling_rows);
    free(self->writing_rows);
    free(self);
}

void writeback_resize(writeback *self, size_t map_bytes)
{
    pthread_mutex_lock(&self->thread.lock);
    self->map_bytes = map_bytes;
    pthread_mutex_unlock(&self->thread.lock);
}

/* Only an attempt that began during this call can fail it: the cause of an older one may be gone.
 */
static status finish_writing(writeback *self)
{
    while (self->attempting) background_wait(&self->thread);
    if (!self->writing.count) return STATUS_OK;
    hand_over(self);
    while (self->attempting) background_wait(&self->thread);
    return failure_raise(&self->last_attempt);
}

static status start_writing_filled(writeback *self)
{
    TRY(finish_writing(self));
    if (self->filling.count) hand_over(self);
    return STATUS_OK;
}

/* ---- Cuts ---- */

static status write_earlier(writeback *self)
{
    /* As in finish_writing, an attempt that is under way cannot fail it. */
    uint64_t excused = self->attempts + self->attempting;
    while (self->filling_earlier || self->writing_earlier) {
        if (self->attempts > excused) TRY(failure_raise(&self->last_attempt));
        if (!self->attempting) hand_over(self);
        background_wait(&self->thread);
    }
    return STATUS_OK;
}

status writeback_write_earlier(writeback *self)
{
    pthread_mutex_lock(&self->thread.lock);
    status result = write_earlier(self);
    writeback_end(self);
    return result;
}

status writeback_open_cut(writeback *self)
{
    /* There are some only if the last cut was given up. */
    TRY(writeback_write_earlier(self));
    TRY(cut_open(self->set));
    pthread_mutex_lock(&self->thread.lock);
    self->epoch++;
    self->filling_earlier = self->filling.count != 0;
    self->writing_earlier = self->writing.count != 0;
    writeback_end(self);
    return STATUS_OK;
}

bool writeback_has_room(writeback *self, size_t record_bytes)
{
    pthread_mutex_lock(&self->thread.lock);
    bool has_room = !self->attempting ||
                    record_map_size_with(&self->filling, 0, record_bytes) <= self->map_bytes / 2;
    writeback_end(self);
    return has_room;
}

/* ---- Putting ---- */

static status make_room(writeback *self, size_t count, size_t record_bytes)
{
    TRY(background_start(&self->thread, 1, write_behind, self));
    if (record_map_size_with(&self->filling, count, record_bytes) > self->map_bytes)
        TRY(start_writing_filled(self));
    self->puts++;
    return record_map_reserve(&self->filling, count, record_bytes);
}

status writeback_begin(writeback *self, size_t count, size_t record_bytes)
{
    pthread_mutex_lock(&self->thread.lock);
    status result = make_room(self, count, record_bytes);
    if (result != STATUS_OK) writeback_end(self);
    return result;
}

void writeback_expect(const writeback *self, uint32_t table, uint64_t hash, bool earlier)
{
    record_map_prefetch(&self->filling, buffered_table(table, self->epoch - earlier), hash);
}

static bool is_only_copy(const record_map *map, const map_entry *entry)
{
    return entry->size && !(record_map_record(map, entry)->flags & RECORD_RESIDENT);
}

static row_record *put(writeback *self, uint32_t table, uint32_t epoch, uint64_t hash, size_t size,
                       bool resident)
{
    const map_entry *old = record_map_find(&self->filling, buffered_table(table, epoch), hash);
    self->filling_rows[table] -= old && is_only_copy(&self->filling, old);
    self->filling_rows[table] += size && !resident;
    return record_map_put(&self->filling, buffered_table(table, epoch), hash, size);
}

row_record *writeback_put(writeback *self, uint32_t table, uint64_t hash, size_t size,
                          bool resident)
{
    return put(self, table, self->epoch, hash, size, resident);
}

row_record *writeback_put_earlier(writeback *self, uint32_t table, uint64_t hash, size_t size)
{
    self->filling_earlier = true;
    return put(self, table, self->epoch - 1, hash, size, true);
}

void writeback_leave(writeback *self, uint32_t table, uint64_t hash)
{
    /* The row is still here if it has just been loaded. */
    uint32_t key = buffered_table(table, self->epoch);
    const map_entry *entry = record_map_find(&self->filling, key, hash);
    if (entry && entry->size) {
        self->filling_rows[table] += !is_only_copy(&self->filling, entry);
        record_map_record(&self->filling, entry)->flags &= ~(uint32_t)RECORD_RESIDENT;
    } else if (!entry) {
        record_map_put(&self->filling, key, hash, 0);
        record_map_entry(&self->filling, self->filling.count - 1)->left_memory = true;
    }
}

void writeback_end(writeback *self)
{
    pthread_mutex_unlock(&self->thread.lock);
}

void writeback_release(writeback *self, uint32_t table, const uint64_t *hashes,
                       const uint64_t *addresses, size_t count)
{
    pthread_mutex_lock(&self->thread.lock);
    size_t bytes = (self->dead_count + 1) * sizeof(dead_piece);
    bool queued = count == PIECE_ROWS && self->thread.started && bytes <= self->map_bytes / 16 &&
                  buffer_extend(&self->dead, bytes) == STATUS_OK;
    if (queued) {
        dead_piece *piece = (dead_piece *)self->dead.data + self->dead_count++;
        piece->table = table;
        memcpy(piece->hashes, hashes, sizeof piece->hashes);
        memcpy(piece->addresses, addresses, sizeof piece->addresses);
        if (self->dead_count == WAKING_PIECES) background_notify(&self->thread);
    }
    writeback_end(self);
    if (!queued) run_set_release(self->set, table, hashes, addresses, count);
}

status writeback_drain(writeback *self)
{
    pthread_mutex_lock(&self->thread.lock);
    kill_dead_copies(self);
    status result = start_writing_filled(self);
    if (result == STATUS_OK) result = finish_writing(self);
    free_empty_maps(self);
    writeback_end(self);
    return result;
}

/* ---- Reading ---- */

static const map_entry *find_version(const writeback *self, const record_map *map, bool has_earlier,
                                     uint32_t table, uint64_t hash)
{
    for (uint32_t age = 0; age <= has_earlier; age++) {
        const map_entry *entry =
            record_map_find(map, buffered_table(table, self->epoch - age), hash);
        if (entry && !entry->left_memory) return entry;
    }
    return NULL;
}

status writeback_read(writeback *self, uint32_t table, sort_item *wanted, size_t *count,
                      row_visitor visit, void *context)
{
    status result = STATUS_OK;
    size_t left = 0;
    pthread_mutex_lock(&self->thread.lock);
    uint32_t key = buffered_table(table, self->epoch);
    for (size_t i = 0; i < *count && result == STATUS_OK; i++) {
        if (i + AHEAD < *count) {
            record_map_prefetch(&self->filling, key, wanted[i + AHEAD].key);
            record_map_prefetch(&self->writing, key, wanted[i + AHEAD].key);
        }
        const record_map *map = &self->filling;
        const map_entry *entry =
            find_version(self, map, self->filling_earlier, table, wanted[i].key);
        if (!entry)
            entry = find_version(self, map = &self->writing, self->writing_earlier, table,
                                 wanted[i].key);
        if (!entry)
            wanted[left++] = wanted[i];
        else if (entry->size)
            result = visit(context, wanted[i].value, record_map_record(map, entry), TOMBSTONE);
    }
    writeback_end(self);
    *count = left;
    return result;
}

static status list_map(const record_map *map, uint32_t table, hash_range range, buffer *items,
                       size_t *count)
{
    for (size_t i = 0; i < map->count; i++) {
        const map_entry *entry = record_map_entry(map, i);
        if (table_of_entry(entry) != table || !entry->size || entry->hash < range.first ||
            entry->hash > range.last)
            continue;
        TRY(buffer_extend(items, (*count + 1) * sizeof(sort_item)));
        ((sort_item *)items->data)[(*count)++] = (sort_item){entry->hash, 0};
    }
    return STATUS_OK;
}

status writeback_list(writeback *self, uint32_t table, hash_range range, buffer *items,
                      size_t *count)
{
    pthread_mutex_lock(&self->thread.lock);
    status result = list_map(&self->filling, table, range, items, count);
    if (result == STATUS_OK) result = list_map(&self->writing, table, range, items, count);
    writeback_end(self);
    return result;
}

uint64_t writeback_count(writeback *self, uint32_t table)
{
    pthread_mutex_lock(&self->thread.lock);
    kill_dead_copies(self);
    uint64_t rows = self->filling_rows[table] + self->writing_rows[table];
    writeback_end(self);
    return rows;
}

size_t writeback_bytes(writeback *self)
{
    pthread_mutex_lock(&self->thread.lock);
    size_t bytes =
        record_map_bytes(&self->filling) + record_map_bytes(&self->writing) + self->dead.capacity;
    writeback_end(self);
    return bytes;
}
