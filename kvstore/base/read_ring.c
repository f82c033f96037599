#include "kvstore/base/read_ring.h"

#ifdef EBBKV_HAS_LIBURING

#include "kvstore/base/alloc.h"
#include "kvstore/base/arith.h"
#include "kvstore/base/descriptors.h"

#include <liburing.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_READS = 128, SECTOR_BYTES = 96 * SECTOR };

typedef struct queued_read {
    void *out;
    const char *in_sectors; /* NULL unless it is direct */
    size_t count, least;    /* the bytes wanted, and those that the read must give */
} queued_read;

struct read_ring {
    struct io_uring queue;
    queued_read reads[MOST_READS];
    unsigned count;
    char *sectors; /* for direct reads, from the first on */
    size_t sectors_used;
    bool has_waited, is_broken;
};

read_ring *ring_create(void)
{
    read_ring *ring;
    if (descriptors_spare() <= 0 || ALLOC(ring, 1) != STATUS_OK) return NULL;
    if (io_uring_queue_init(MOST_READS, &ring->queue, 0) != 0) {
        free(ring);
        return NULL;
    }
    descriptors_reserve(1);
    return ring;
}

void ring_destroy(read_ring *ring)
{
    if (!ring) return;
    io_uring_queue_exit(&ring->queue);
    descriptors_reserve(-1);
    free(ring->sectors);
    free(ring);
}

bool ring_queue(read_ring *ring, int file, bool direct, void *out, size_t count, uint64_t at)
{
    if (ring->is_broken || ring->count == MOST_READS) return false;
    size_t lead = direct ? at % SECTOR : 0, bytes = direct ? round_up(lead + count, SECTOR) : count;
    char *into = out;
    if (direct) {
        if (!ring->sectors) ring->sectors = aligned_alloc(SECTOR, SECTOR_BYTES);
        if (!ring->sectors || ring->sectors_used + bytes > SECTOR_BYTES) return false;
        into = ring->sectors + ring->sectors_used;
        ring->sectors_used += bytes;
    }
    struct io_uring_sqe *entry = io_uring_get_sqe(&ring->queue);
    io_uring_prep_read(entry, file, into, (unsigned)bytes, at - lead);
    ring->reads[ring->count] = (queued_read){out, direct ? into + lead : NULL, count, lead + count};
    io_uring_sqe_set_data(entry, &ring->reads[ring->count++]);
    return true;
}

static bool take_completion(read_ring *ring, unsigned pending)
{
    struct io_uring_cqe *done;
    /* The kernel may still write to the buffers, so not even a signal may end the wait. */
    while (io_uring_peek_cqe(&ring->queue, &done) != 0) {
        ring->has_waited = true;
        (void)io_uring_wait_cqe_nr(&ring->queue, &done, pending);
    }
    const queued_read *read = io_uring_cqe_get_data(done);
    bool is_whole = done->res >= 0 && (size_t)done->res >= read->least;
    if (is_whole && read->in_sectors) memcpy(read->out, read->in_sectors, read->count);
    io_uring_cqe_seen(&ring->queue, done);
    return is_whole;
}

bool ring_finish(read_ring *ring)
{
    if (!ring->count) return true;
    int submitted = io_uring_submit(&ring->queue);
    /* The reads that it still holds must never start, as their buffers are about to go. */
    ring->is_broken = submitted != (int)ring->count;
    bool are_whole = !ring->is_broken;
    for (int pending = submitted; pending > 0; pending--)
        are_whole &= take_completion(ring, (unsigned)pending);
    ring->count = 0;
    ring->sectors_used = 0;
    return are_whole;
}

bool ring_take_waited(read_ring *ring)
{
    bool has_waited = ring->has_waited;
    ring->has_waited = false;
    return has_waited;
}

#else

/* With no ring, the other calls are never made. */
/* clang-format off */
read_ring *ring_create(void) { return NULL; }
void ring_destroy(read_ring *ring) { (void)ring; }
bool ring_finish(read_ring *ring) { return !ring; }
bool ring_take_waited(read_ring *ring) { return ring; }
/* clang-format on */

bool ring_queue(read_ring *ring, int file, bool direct, void *out, size_t count, uint64_t at)
{
    (void)ring, (void)file, (void)direct, (void)out, (void)count, (void)at;
    return false;
}

#endif
