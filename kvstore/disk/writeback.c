#include "kvstore/disk/writeback.h"

#include "kvstore/base/alloc.h"
#include "kvstore/base/threads.h"

#include <stdlib.h>

/* After this long without a put, all but a few rows are written and the memory is given back. */
static const double IDLE_SECONDS = 1;
enum { FEW_ROWS_BYTES = 64 * 1024 };

struct writeback {
    disk_db *db;
    reclaimer *space;
    size_t map_bytes;

    background thread;
    record_map filling;
    record_map writing; /* changes only under the lock, and never while `attempting` */
    bool attempting;    /* the thread has been asked to write it */
    uint64_t puts;
    failure last_attempt;
};

static void hand_over(writeback *self)
{
    if (!self->writing.count) {
        record_map empty = self->writing;
        self->writing = self->filling;
        self->filling = empty;
    }
    self->attempting = true;
    background_notify(&self->thread);
}

static void free_empty_maps(writeback *self)
{
    if (!self->filling.count) record_map_free(&self->filling);
    if (!self->writing.count) record_map_free(&self->writing);
}

static void attempt_write(writeback *self)
{
    pthread_mutex_unlock(&self->thread.lock);
    status result = disk_write(self->db, &self->writing);
    if (result == STATUS_OK) reclaimer_note_written(self->space, &self->writing);
    pthread_mutex_lock(&self->thread.lock);

    failure_capture(&self->last_attempt, result);
    if (result == STATUS_OK) record_map_clear(&self->writing);
    self->attempting = false;
    background_notify(&self->thread);
}

static void *write_behind(void *argument)
{
    writeback *self = argument;
    pthread_mutex_lock(&self->thread.lock);
    while (!self->thread.stopping) {
        uint64_t puts = self->puts;
        if (self->attempting) {
            attempt_write(self);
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

status writeback_create(disk_db *db, reclaimer *space, size_t map_bytes, writeback **created)
{
    writeback *self;
    TRY(ALLOC(self, 1));
    *self = (writeback){.db = db, .space = space, .map_bytes = map_bytes};
    background_init(&self->thread);
    *created = self;
    return STATUS_OK;
}

void writeback_destroy(writeback *self)
{
    if (!self) return;
    background_destroy(&self->thread);
    record_map_free(&self->filling);
    record_map_free(&self->writing);
    free(self);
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

static status make_room(writeback *self, size_t count, size_t record_bytes)
{
    TRY(background_start(&self->thread, 1, write_behind, self));
    if (record_map_size_with(&self->filling, count, record_bytes) > self->map_bytes)
        TRY(start_writing_filled(self));
    self->puts++;
    return record_map_reserve(&self->filling, count, record_bytes);
}

status writeback_begin(writeback *self, size_t count, size_t record_bytes, record_map **map)
{
    pthread_mutex_lock(&self->thread.lock);
    status result = make_room(self, count, record_bytes);
    *map = &self->filling;
    if (result != STATUS_OK) writeback_end(self);
    return result;
}

void writeback_end(writeback *self)
{
    pthread_mutex_unlock(&self->thread.lock);
}

status writeback_drain(writeback *self)
{
    pthread_mutex_lock(&self->thread.lock);
    status result = start_writing_filled(self);
    if (result == STATUS_OK) result = finish_writing(self);
    free_empty_maps(self);
    writeback_end(self);
    return result;
}

void writeback_inspect(writeback *self, const record_map *maps[2])
{
    pthread_mutex_lock(&self->thread.lock);
    maps[0] = &self->filling;
    maps[1] = &self->writing;
}

size_t writeback_bytes(writeback *self)
{
    pthread_mutex_lock(&self->thread.lock);
    size_t bytes = record_map_bytes(&self->filling) + record_map_bytes(&self->writing);
    writeback_end(self);
    return bytes;
}
