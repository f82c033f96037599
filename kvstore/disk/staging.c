#include "kvstore/disk/staging.h"

#include "kvstore/base/alloc.h"
#include "kvstore/base/threads.h"

#include <stdlib.h>
#include <sys/resource.h>

/* One request for the batch under way, and one for the next. */
enum { REQUESTS = 2, PIECE_ROWS = 256 };

/* A staged record's flags say so when it holds no row. */
enum { STAGED_ABSENT = 1 << 8 };

typedef enum piece_state { PIECE_WAITING, PIECE_READING, PIECE_READ, PIECE_FAILED } piece_state;

/* A run of a request's entries, all of one table. */
typedef struct piece {
    uint32_t table;
    uint32_t count;
    size_t first;
    size_t record_bytes;
    piece_state state;
} piece;

/* An entry of size 0 is stale. Readers of pieces touch only the records, and the entries' keys. */
typedef struct request {
    record_map rows;
    buffer pieces;
    size_t piece_count;
    bool submitted; /* guarded by the lock, as are the pieces' states from then on */
} request;

struct staging {
    staging_source read;
    void *source;
    size_t request_bytes;
    background thread;
    request requests[REQUESTS];
    size_t newest;

    /* Guarded by the lock. */
    unsigned busy_threads;
    bool disk_is_slow; /* the last piece slept on it, so more threads would overlap their waits */
};

static piece *piece_at(const request *asked, size_t index)
{
    return (piece *)asked->pieces.data + index;
}

typedef struct destination {
    const record_map *rows;
    size_t record_bytes;
} destination;

static status stage_record(void *context, uint64_t entry, const row_record *record)
{
    const destination *into = context;
    memcpy(record_map_record(into->rows, record_map_entry(into->rows, entry)), record,
           record_weights(record) ? into->record_bytes : sizeof *record);
    return STATUS_OK;
}

static long times_slept(void)
{
    struct rusage usage;
    return getrusage(RUSAGE_THREAD, &usage) == 0 ? usage.ru_nvcsw : 0;
}

/* Called with the lock held, which it drops meanwhile. */
static void read_piece(staging *self, request *asked, piece *part)
{
    part->state = PIECE_READING;
    pthread_mutex_unlock(&self->thread.lock);

    sort_item wanted[PIECE_ROWS];
    for (size_t i = 0; i < part->count; i++) {
        const map_entry *entry = record_map_entry(&asked->rows, part->first + i);
        wanted[i] = (sort_item){entry->hash, part->first + i};
        record_map_record(&asked->rows, entry)->flags = STAGED_ABSENT;
    }
    destination into = {&asked->rows, part->record_bytes};
    long sleeps = times_slept();
    status result = self->read(self->source, part->table, wanted, part->count, stage_record, &into);
    sleeps = times_slept() - sleeps;

    pthread_mutex_lock(&self->thread.lock);
    self->disk_is_slow = sleeps > 1 + part->count / 16;
    /* After a failure the batch reads these rows itself, and reports what it meets. */
    part->state = result == STATUS_OK ? PIECE_READ : PIECE_FAILED;
    background_notify(&self->thread);
}

static bool read_next_piece(staging *self)
{
    for (size_t age = 1; age <= REQUESTS; age++) {
        request *asked = &self->requests[(self->newest + age) % REQUESTS];
        for (size_t i = 0; asked->submitted && i < asked->piece_count; i++) {
            if (piece_at(asked, i)->state != PIECE_WAITING) continue;
            read_piece(self, asked, piece_at(asked, i));
            return true;
        }
    }
    return false;
}

/* On rows in the page cache, a second thread would only take a core from the trainer. */
static bool take_a_piece(staging *self)
{
    if (self->busy_threads && !self->disk_is_slow) return false;
    self->busy_threads++;
    bool found = read_next_piece(self);
    self->busy_threads--;
    return found;
}

static void *read_ahead(void *argument)
{
    staging *self = argument;
    pthread_mutex_lock(&self->thread.lock);
    while (!self->thread.stopping)
        if (!take_a_piece(self)) background_wait(&self->thread);
    pthread_mutex_unlock(&self->thread.lock);
    return NULL;
}

status staging_create(staging_source read, void *source, size_t request_bytes, staging **created)
{
    staging *self;
    TRY(ALLOC(self, 1));
    *self = (staging){.read = read, .source = source, .request_bytes = request_bytes};
    background_init(&self->thread);
    *created = self;
    return STATUS_OK;
}

static void withdraw(staging *self, request *asked)
{
    pthread_mutex_lock(&self->thread.lock);
    asked->submitted = false;
    for (size_t i = 0; i < asked->piece_count; i++)
        while (piece_at(asked, i)->state == PIECE_READING) background_wait(&self->thread);
    pthread_mutex_unlock(&self->thread.lock);
    asked->piece_count = 0;
    record_map_clear(&asked->rows);
}

void staging_release(staging *self)
{
    for (size_t i = 0; i < REQUESTS; i++) {
        withdraw(self, &self->requests[i]);
        record_map_free(&self->requests[i].rows);
        buffer_free(&self->requests[i].pieces);
    }
}

void staging_destroy(staging *self)
{
    if (!self) return;
    staging_release(self);
    background_destroy(&self->thread);
    free(self);
}

static request *next_request(staging *self)
{
    return &self->requests[(self->newest + 1) % REQUESTS];
}

void staging_begin(staging *self)
{
    withdraw(self, next_request(self));
}

status staging_add(staging *self, uint32_t table, size_t record_bytes, const sort_item *wanted,
                   size_t count)
{
    request *asked = next_request(self);
    for (size_t done = 0; done < count; done += PIECE_ROWS) {
        size_t rows = MIN(count - done, PIECE_ROWS);
        if (record_map_size_with(&asked->rows, 0, 0) >= self->request_bytes) break;
        TRY(record_map_reserve(&asked->rows, rows, rows * record_bytes));
        TRY(buffer_extend(&asked->pieces, (asked->piece_count + 1) * sizeof(piece)));
        *piece_at(asked, asked->piece_count++) =
            (piece){table, (uint32_t)rows, asked->rows.count, record_bytes, PIECE_WAITING};
        for (size_t i = 0; i < rows; i++)
            record_map_put(&asked->rows, table, wanted[done + i].key, record_bytes);
    }
    return STATUS_OK;
}

status staging_submit(staging *self)
{
    request *asked = next_request(self);
    if (asked->piece_count) TRY(background_start(&self->thread, 1, read_ahead, self));
    pthread_mutex_lock(&self->thread.lock);
    asked->submitted = true;
    self->newest = (size_t)(asked - self->requests);
    bool wants_more = self->disk_is_slow;
    background_notify(&self->thread);
    pthread_mutex_unlock(&self->thread.lock);
    /* A piece holds about a MiB of blocks while it is read. A failure leaves the threads there are.
     */
    unsigned most = (unsigned)MIN(self->request_bytes / MIB, BACKGROUND_MAX_THREADS);
    if (wants_more) (void)background_start(&self->thread, most, read_ahead, self);
    return STATUS_OK;
}

void staging_invalidate(staging *self, uint32_t table, uint64_t hash)
{
    for (size_t i = 0; i < REQUESTS; i++) {
        map_entry *entry = record_map_find(&self->requests[i].rows, table, hash);
        if (entry) entry->size = 0;
    }
}

/* Whether the piece was read. While another thread is on it, this one helps with the next. */
static bool await_piece(staging *self, request *asked, piece *part)
{
    pthread_mutex_lock(&self->thread.lock);
    if (part->state == PIECE_WAITING) read_piece(self, asked, part);
    while (part->state == PIECE_READING)
        if (!read_next_piece(self)) background_wait(&self->thread);
    bool was_read = part->state == PIECE_READ;
    pthread_mutex_unlock(&self->thread.lock);
    return was_read;
}

static status take_from(staging *self, request *asked, uint32_t table, sort_item *wanted,
                        size_t *count, record_visitor visit, void *context)
{
    /* Both the wanted rows and a table's entries are in hash order, so pieces come in order. */
    piece *part = piece_at(asked, 0);
    const piece *awaited = NULL;
    bool usable = false;
    size_t left = 0;
    for (size_t i = 0; i < *count; i++) {
        const map_entry *entry = record_map_find(&asked->rows, table, wanted[i].key);
        if (entry && entry->size) {
            size_t index = (size_t)(entry - record_map_entry(&asked->rows, 0));
            while (index >= part->first + part->count) part++;
            if (part != awaited) usable = await_piece(self, asked, part);
            awaited = part;
        }
        if (!entry || !entry->size || !usable) {
            wanted[left++] = wanted[i];
            continue;
        }
        const row_record *record = record_map_record(&asked->rows, entry);
        if (record->flags != STAGED_ABSENT) TRY(visit(context, wanted[i].value, record));
    }
    *count = left;
    return STATUS_OK;
}

status staging_take(staging *self, uint32_t table, sort_item *wanted, size_t *count,
                    record_visitor visit, void *context)
{
    for (size_t age = 1; age <= REQUESTS; age++) {
        request *asked = &self->requests[(self->newest + age) % REQUESTS];
        if (asked->submitted && asked->piece_count)
            TRY(take_from(self, asked, table, wanted, count, visit, context));
    }
    return STATUS_OK;
}

size_t staging_bytes(const staging *self)
{
    size_t bytes = 0;
    for (size_t i = 0; i < REQUESTS; i++) bytes += record_map_bytes(&self->requests[i].rows);
    return bytes;
}
