#include "kvstore/disk/prefetch.h"

#include "kvstore/base/threads.h"

#include <stdlib.h>
#include <sys/resource.h>

/* A thread takes up to THREAD_BYTES: its stack or ring in direct reads, or its heap in RocksDB's.
 */
enum {
    MOST_THREADS = 32,
    MOST_RINGS = 4,
    THREAD_BYTES = 512 * 1024,
    URGENT_BYTES = 2 * 1024 * 1024
};

typedef enum piece_state { PIECE_WAITING, PIECE_READING, PIECE_READ, PIECE_FAILED } piece_state;

/* It starts one allocation, which has its arrays too. */
typedef struct request {
    uint32_t table;
    bool urgent; /* its maker is waiting for it, and no one else takes from it */
    size_t count, stride, bytes;
    uint64_t *hashes, *addresses;
    char *rows; /* a piece's addresses and rows are its reader's, until it has been read */

    /* Guarded by the lock. */
    uint8_t *states;
    size_t next_piece; /* none before it is waiting */
    size_t taken;
    uint64_t passes;      /* takes from its table */
    uint64_t takes_until; /* after this many takes from any table, it counts as abandoned */
    unsigned users;
    bool ended; /* its last user frees it */
    struct request *next;
} request;

struct prefetcher {
    prefetch_source source;
    _Atomic size_t most_bytes;

    background thread; /* its lock guards the rest, and its condition wakes a thread for work */
    pthread_cond_t piece_done;
    request *requests; /* urgent ones, and then the others, oldest first */
    size_t bytes;
    uint64_t takes;
    unsigned busy_threads;
    bool disk_is_slow; /* the last piece slept on it, so more threads would overlap their waits */
    read_ring *idle_rings[MOST_RINGS];
    unsigned idle_ring_count, ring_count;
    bool lacks_rings; /* none can be made */
};

static size_t piece_count(const request *asked)
{
    return divide_up(asked->count, PIECE_ROWS);
}

static void free_if_done(prefetcher *self, request *asked)
{
    if (!asked->ended || asked->users) return;
    request **link = &self->requests;
    while (*link != asked) link = &(*link)->next;
    *link = asked->next;
    self->bytes -= asked->bytes;
    free(asked);
}

/* ---- Reading. These are called with the lock held, and drop it meanwhile ---- */

/* Sleeps may be for locks, and a network file system counts no blocks. So both are asked. */
static bool waited_for_device(const struct rusage *before, const struct rusage *after)
{
    long sleeps = after->ru_nvcsw - before->ru_nvcsw;
    return sleeps > (after->ru_inblock > before->ru_inblock ? 2 : PIECE_ROWS / 4);
}

static unsigned most_threads(const prefetcher *self)
{
    return (unsigned)CLAMP(self->most_bytes / THREAD_BYTES, 1, MOST_THREADS);
}

/* NULL if a ring would gain nothing, or none is to be had. */
static read_ring *borrow_ring(prefetcher *self)
{
    if (!self->disk_is_slow) return NULL;
    if (self->idle_ring_count) return self->idle_rings[--self->idle_ring_count];
    if (self->lacks_rings || self->ring_count >= MIN(MOST_RINGS, most_threads(self))) return NULL;
    read_ring *ring = ring_create();
    self->lacks_rings = !ring;
    self->ring_count += ring != NULL;
    return ring;
}

static void *read_ahead(void *argument);

static status read_piece(prefetcher *self, request *asked, size_t piece)
{
    size_t first = piece * PIECE_ROWS, count = MIN(asked->count - first, PIECE_ROWS);
    asked->states[piece] = PIECE_READING;
    /* Each thread that starts a slow piece wakes another. */
    if (self->disk_is_slow) pthread_cond_signal(&self->thread.changed);
    read_ring *ring = borrow_ring(self);
    pthread_mutex_unlock(&self->thread.lock);

    struct rusage before = {0}, after = {0};
    (void)getrusage(RUSAGE_THREAD, &before);
    failure outcome;
    failure_capture(&outcome,
                    self->source.read(self->source.context, asked->table, asked->hashes + first,
                                      count, asked->addresses + first,
                                      asked->rows + first * asked->stride, ring));
    (void)getrusage(RUSAGE_THREAD, &after);

    pthread_mutex_lock(&self->thread.lock);
    asked->states[piece] = outcome.code == STATUS_OK ? PIECE_READ : PIECE_FAILED;
    bool ring_waited = ring && ring_take_waited(ring), slept = waited_for_device(&before, &after);
    if (ring) self->idle_rings[self->idle_ring_count++] = ring;
    /* A ring sleeps once for all its reads. Those of the index and of RocksDB go one by one. */
    bool one_by_one = ring ? after.ru_nvcsw - before.ru_nvcsw > PIECE_ROWS / 4 : self->lacks_rings;
    unsigned threads = one_by_one ? MOST_THREADS : MOST_RINGS - 1;
    if (count > PIECE_ROWS / 4) self->disk_is_slow = ring_waited || slept;
    if (self->disk_is_slow && !self->thread.stopping)
        (void)background_start(&self->thread, MIN(threads, most_threads(self)), read_ahead, self);
    pthread_cond_broadcast(&self->piece_done);
    return failure_raise(&outcome);
}

/* Returns whether there was a piece to read. */
static bool read_next_piece(prefetcher *self)
{
    for (request *asked = self->requests; asked; asked = asked->next) {
        while (asked->next_piece < piece_count(asked) &&
               asked->states[asked->next_piece] != PIECE_WAITING)
            asked->next_piece++;
        if (asked->ended || asked->next_piece == piece_count(asked)) continue;
        asked->users++;
        /* After a failure the batch reads the piece itself, and reports what it meets. */
        (void)read_piece(self, asked, asked->next_piece);
        asked->users--;
        free_if_done(self, asked);
        return true;
    }
    return false;
}

static void *read_ahead(void *argument)
{
    prefetcher *self = argument;
    (void)pthread_setname_np(pthread_self(), "ebbkv-reader");
    pthread_mutex_lock(&self->thread.lock);
    while (!self->thread.stopping) {
        /* On rows in the page cache, a second thread would only take a core from the trainer. */
        bool needed = !self->busy_threads++ || self->disk_is_slow;
        bool found = needed && read_next_piece(self);
        self->busy_threads--;
        if (!found) background_wait(&self->thread);
    }
    pthread_mutex_unlock(&self->thread.lock);
    return NULL;
}

/* While another thread is on the piece, this one helps with the next. */
static status await_piece(prefetcher *self, request *asked, size_t piece)
{
    pthread_mutex_lock(&self->thread.lock);
    while (asked->states[piece] == PIECE_READING)
        if (!read_next_piece(self)) pthread_cond_wait(&self->piece_done, &self->thread.lock);
    status result = asked->states[piece] == PIECE_READ ? STATUS_OK : read_piece(self, asked, piece);
    pthread_mutex_unlock(&self->thread.lock);
    return result;
}

/* ---- Making requests ---- */

status prefetch_create(const prefetch_source *source, size_t most_bytes, prefetcher **created)
{
    TRY(ALLOC(*created, 1));
    **created = (prefetcher){.source = *source, .most_bytes = most_bytes};
    background_init(&(*created)->thread);
    pthread_cond_init(&(*created)->piece_done, NULL);
    return STATUS_OK;
}

static size_t bytes_per_row(const prefetcher *self, uint32_t table)
{
    return stored_size(&self->source.tables->shapes[table], true) + 2 * sizeof(uint64_t);
}

static status submit(prefetcher *self, uint32_t table, const sort_item *wanted, size_t count,
                     bool urgent, request **made)
{
    buffer memory = {0};
    size_t bytes = sizeof(request) + count * bytes_per_row(self, table) + count / PIECE_ROWS + 1;
    TRY(buffer_reserve(&memory, bytes));
    request *asked = *made = memory.data;
    *asked = (request){table,
                       urgent,
                       .stride = stored_size(&self->source.tables->shapes[table], true),
                       .bytes = bytes,
                       .hashes = (uint64_t *)(asked + 1),
                       .users = urgent};
    asked->addresses = asked->hashes + count;
    asked->rows = (char *)(asked->addresses + count);
    asked->states = (uint8_t *)asked->rows + count * asked->stride;
    for (size_t i = 0; i < count; i++)
        if (!i || wanted[i].key != wanted[i - 1].key) asked->hashes[asked->count++] = wanted[i].key;
    memset(asked->states, PIECE_WAITING, piece_count(asked));

    pthread_mutex_lock(&self->thread.lock);
    request **link = &self->requests;
    while (*link && !urgent) link = &(*link)->next;
    asked->next = *link;
    *link = asked;
    asked->takes_until = self->takes + 4 * self->source.tables->count + 16;
    self->bytes += bytes;
    if (!urgent || count > PIECE_ROWS) {
        /* Without a thread, the batch reads the rows itself. */
        (void)background_start(&self->thread, 1, read_ahead, self);
        pthread_cond_signal(&self->thread.changed);
    }
    pthread_mutex_unlock(&self->thread.lock);
    return STATUS_OK;
}

/* The batch before a request's own may pass over it once. */
static bool is_abandoned(const prefetcher *self, const request *asked)
{
    return !asked->urgent && (asked->passes > 1 || self->takes > asked->takes_until);
}

status wanted_list(wanted_rows *wanted, const uint64_t *hashes, size_t count)
{
    TRY(ALLOC(wanted->items, 2 * count));
    for (size_t i = 0; i < count; i++) wanted->items[i] = (sort_item){hashes[i], i};
    sort_items(wanted->items, wanted->count = count);
    return STATUS_OK;
}

status prefetch_add(prefetcher *self, uint32_t table, const uint64_t *hashes, size_t count)
{
    size_t row_bytes = bytes_per_row(self, table);
    pthread_mutex_lock(&self->thread.lock);
    for (request *asked = self->requests, *next; asked; asked = next) {
        next = asked->next;
        /* Those that many batches have passed over go even if there is room. */
        bool needs_room = self->bytes + count * row_bytes > self->most_bytes;
        asked->ended |= is_abandoned(self, asked) && (needs_room || asked->passes > 16);
        free_if_done(self, asked);
    }
    count = MIN(count, (self->most_bytes - MIN(self->bytes, self->most_bytes)) / row_bytes);
    pthread_mutex_unlock(&self->thread.lock);
    if (!count) return STATUS_OK;
    request *asked;
    wanted_rows wanted;
    TRY(wanted_list(&wanted, hashes, count));
    status result = submit(self, table, wanted.items, count, false, &asked);
    free(wanted.items);
    return result;
}

/* ---- Taking ---- */

static bool is_read(const request *asked)
{
    for (size_t piece = 0; piece < piece_count(asked); piece++)
        if (asked->states[piece] < PIECE_READ) return false;
    return true;
}

bool prefetch_list(prefetcher *self, uint32_t table, buffer *hashes, size_t *count)
{
    pthread_mutex_lock(&self->thread.lock);
    request *asked = self->requests;
    while (asked && (asked->table != table || asked->urgent || asked->ended ||
                     is_abandoned(self, asked) || 2 * asked->taken > asked->count))
        asked = asked->next;
    bool is_ready = !asked || is_read(asked);
    if (asked && is_ready && buffer_reserve(hashes, asked->count * sizeof(uint64_t)) == STATUS_OK) {
        *count = asked->count;
        memcpy(hashes->data, asked->hashes, asked->count * sizeof(uint64_t));
        asked->taken = asked->count;
    }
    pthread_mutex_unlock(&self->thread.lock);
    return is_ready;
}

/* Moves the rows that the request lacks to the front, and counts the others. */
static status take_from(prefetcher *self, request *asked, wanted_rows *call, size_t *matched)
{
    uint64_t addresses[PIECE_ROWS] = {0};
    size_t left = 0, at = 0, awaited = SIZE_MAX;
    for (size_t i = 0; i < call->count; i++) {
        sort_item item = call->items[i];
        while (at + 1 < asked->count && asked->hashes[at] < item.key) at++;
        bool matches = asked->hashes[at] == item.key;
        if (matches && at / PIECE_ROWS != awaited) {
            awaited = at / PIECE_ROWS;
            size_t rows = MIN(asked->count - awaited * PIECE_ROWS, PIECE_ROWS);
            TRY(await_piece(self, asked, awaited));
            memcpy(addresses, asked->addresses + awaited * PIECE_ROWS, rows * sizeof *addresses);
            if (!asked->urgent && self->source.keep_live)
                self->source.keep_live(self->source.context, asked->table,
                                       asked->hashes + awaited * PIECE_ROWS, addresses, rows);
        }
        *matched += matches;
        if (matches && addresses[at % PIECE_ROWS] != NO_ADDRESS)
            TRY(call->visit(call->context, item.value,
                            stored_record((stored_row *)(asked->rows + at * asked->stride)),
                            addresses[at % PIECE_ROWS]));
        else
            call->items[left++] = item;
    }
    call->count = left;
    return STATUS_OK;
}

status prefetch_take(prefetcher *self, wanted_rows *wanted)
{
    status result = STATUS_OK;
    pthread_mutex_lock(&self->thread.lock);
    self->takes++;
    for (request *asked = self->requests, *next; asked && result == STATUS_OK; asked = next) {
        if (asked->table == wanted->table && !asked->urgent && !asked->ended) {
            asked->users++;
            size_t matched = 0;
            pthread_mutex_unlock(&self->thread.lock);
            result = take_from(self, asked, wanted, &matched);
            pthread_mutex_lock(&self->thread.lock);
            asked->users--;
            asked->passes++;
            asked->taken += matched;
            /* A few are never asked for, as the write buffers have them. */
            asked->ended |= asked->taken >= asked->count - asked->count / 16;
        }
        next = asked->next;
        free_if_done(self, asked);
    }
    pthread_mutex_unlock(&self->thread.lock);
    return result;
}

status prefetch_read(prefetcher *self, const wanted_rows *wanted)
{
    size_t most =
        MAX(MIN(self->most_bytes / 4, URGENT_BYTES) / bytes_per_row(self, wanted->table), 1);
    for (size_t done = 0, matched = 0; done < wanted->count; done += most) {
        wanted_rows part = *wanted;
        part.items += done;
        part.count = MIN(wanted->count - done, most);
        request *asked;
        TRY(submit(self, part.table, part.items, part.count, true, &asked));
        status result = take_from(self, asked, &part, &matched);
        pthread_mutex_lock(&self->thread.lock);
        asked->users--;
        asked->ended = true;
        free_if_done(self, asked);
        pthread_mutex_unlock(&self->thread.lock);
        TRY(result);
    }
    return STATUS_OK;
}

void prefetch_release(prefetcher *self)
{
    pthread_mutex_lock(&self->thread.lock);
    for (request *asked = self->requests, *next; asked; asked = next) {
        next = asked->next;
        asked->ended = true;
        free_if_done(self, asked);
    }
    while (self->requests) pthread_cond_wait(&self->piece_done, &self->thread.lock);
    pthread_mutex_unlock(&self->thread.lock);
}

void prefetch_resize(prefetcher *self, size_t most_bytes)
{
    self->most_bytes = most_bytes;
}

void prefetch_destroy(prefetcher *self)
{
    if (!self) return;
    prefetch_release(self);
    background_destroy(&self->thread);
    while (self->idle_ring_count) ring_destroy(self->idle_rings[--self->idle_ring_count]);
    pthread_cond_destroy(&self->piece_done);
    free(self);
}

size_t prefetch_held_bytes(prefetcher *self)
{
    pthread_mutex_lock(&self->thread.lock);
    size_t bytes = self->bytes;
    pthread_mutex_unlock(&self->thread.lock);
    return bytes;
}
