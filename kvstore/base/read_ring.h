/* Many small reads in flight at once, through io_uring. From a device, each then takes about half
 * of the CPU that a thread's own read does. On files in the page cache it gains nothing. One thread
 * uses a ring at a time. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Direct reads are aligned to this. */
enum { SECTOR = 4096 };

typedef struct read_ring read_ring;

/* NULL in a build without liburing, and where the system forbids io_uring. */
read_ring *ring_create(void);
void ring_destroy(read_ring *ring);

/* Returns false if the ring has no room for the read. A `direct` file was opened with O_DIRECT. */
bool ring_queue(read_ring *ring, int file, bool direct, void *out, size_t count, uint64_t at);

/* Does the queued reads, and returns whether all were whole. */
bool ring_finish(read_ring *ring);

/* Whether a read has had to wait since the last call of this. */
bool ring_take_waited(read_ring *ring);
