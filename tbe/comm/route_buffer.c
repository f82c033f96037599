#include "tbe/comm/route_buffer.h"

#include "kvstore/base/cache_line.h"
#include "kvstore/base/log.h"
#include "tbe/comm/shared_file.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { LEAST_SLACK = 1024 };

/* What each rank tells the others when the array is replaced. */
typedef struct route_offer {
    int64_t host;
    uint64_t need;      /* its largest `asked` */
    uint32_t has_array; /* if any rank has dropped its own, the rooms start anew */
    uint32_t accepts;   /* in the second exchange: it has opened the receiver's file */
    shared_file file;   /* a part for each rank, of which only neighbours' take memory */
} route_offer;

status route_buffer_init(route_buffer *self, collective *group, size_t grain)
{
    *self = (route_buffer){.group = group, .grain = grain};
    TRY(ALLOC(self->peers, group->comm->ranks));
    return buffer_reserve(&self->offers, 2 * sizeof(route_offer) * group->comm->ranks);
}

static void unmap(route_buffer *self)
{
    /* An operation that was given up on may still write to the private parts. */
    size_t kept = comm_is_broken(self->group->comm) ? self->private_bytes : 0;
    if (self->bytes > kept) munmap(self->base + kept, self->bytes - kept);
    self->base = NULL;
    self->bytes = self->private_bytes = 0;
}

void route_buffer_free(route_buffer *self)
{
    unmap(self);
    comm_free_buffer(self->group->comm, &self->offers);
    free(self->peers);
}

size_t route_buffer_bytes(route_buffer *self, bool freeing)
{
    if (freeing && !self->group->first.expecting) unmap(self);
    return self->bytes;
}

/* ---- Sizes and places ---- */

static size_t largest_asked(const route_buffer *self)
{
    const communicator *comm = self->group->comm;
    size_t largest = 0;
    for (uint32_t r = 0; r < comm->ranks; r++)
        if (r != comm->rank) largest = MAX(largest, self->peers[r].asked);
    return largest;
}

bool route_buffer_fits(const route_buffer *self)
{
    const route_peer *own = &self->peers[self->group->comm->rank];
    return self->base && own->asked <= self->own_room && largest_asked(self) <= own->room;
}

static size_t grown(size_t room, size_t need)
{
    return MAX(room, round_up(need + need / 8 + LEAST_SLACK, CACHE_LINE));
}

static size_t in_pages(size_t bytes)
{
    return round_up(bytes, (size_t)getpagesize());
}

/* Gives the array's bytes, and those of its private parts. */
static size_t measure(const route_buffer *self, size_t *private_bytes)
{
    const communicator *comm = self->group->comm;
    size_t own = self->peers[comm->rank].room, shared = 0, carried = self->own_room;
    for (uint32_t r = 0; r < comm->ranks; r++) {
        const route_peer *peer = &self->peers[r];
        if (r == comm->rank) continue;
        carried += 2 * HEADER_BYTES + (peer->is_neighbour ? 0 : own + peer->room);
        shared += peer->is_neighbour ? in_pages(own) + in_pages(peer->room) : 0;
    }
    *private_bytes = in_pages(carried);
    return *private_bytes + shared;
}

static size_t carried_bytes(const route_buffer *self, uint32_t rank, bool served)
{
    const route_peer *peer = &self->peers[rank];
    if (rank == self->group->comm->rank) return 0;
    return HEADER_BYTES + (peer->is_neighbour ? 0 : served ? peer->served : peer->asked);
}

/* Places the private parts that are asked, or served, from `at`. Returns their end. */
static size_t lay_out_carried(route_buffer *self, bool served, size_t at)
{
    const communicator *comm = self->group->comm;
    for (uint32_t r = 0; r < comm->ranks; at += carried_bytes(self, r++, served)) {
        route_peer *peer = &self->peers[r];
        ASSERT(r == comm->rank || peer->served <= peer->room);
        if (r != comm->rank && !peer->is_neighbour)
            *(served ? &peer->served_at : &peer->asked_at) = at + HEADER_BYTES;
    }
    return at;
}

void route_buffer_lay_out(route_buffer *self)
{
    ASSERT(route_buffer_fits(self));
    route_peer *own = &self->peers[self->group->comm->rank];
    own->asked_at = own->served_at = lay_out_carried(self, false, 0);
    (void)lay_out_carried(self, true, own->asked_at + own->asked);
}

route_transfer route_buffer_transfer(const route_buffer *self, route_direction direction)
{
    collective *group = self->group;
    bool serves = direction == ROWS_TO_ASKERS;
    for (uint32_t r = 0; r < group->comm->ranks; r++) {
        group->send_bytes[r] = carried_bytes(self, r, serves);
        group->receive_bytes[r] = carried_bytes(self, r, !serves);
    }
    const route_peer *own = &self->peers[group->comm->rank];
    char *asked = self->base, *served = self->base + own->asked_at + own->asked;
    return serves ? (route_transfer){served, asked} : (route_transfer){asked, served};
}

/* ---- Replacing. Files never grow or shrink, so no rank can pull pages from under another ---- */

static route_offer *received_offers(const route_buffer *self)
{
    return (route_offer *)self->offers.data + self->group->comm->ranks;
}

static status exchange_offers(route_buffer *self, route_offer offer)
{
    collective *group = self->group;
    for (uint32_t r = 0; r < group->comm->ranks; r++) {
        offer.accepts = self->peers[r].is_neighbour;
        ((route_offer *)self->offers.data)[r] = offer;
        group->send_bytes[r] = group->receive_bytes[r] = sizeof offer;
    }
    return collective_exchange(group, self->offers.data, received_offers(self));
}

/* Sets the rooms, alike on all ranks, and takes the ranks of this host for neighbours. */
static void read_offers(route_buffer *self)
{
    const communicator *comm = self->group->comm;
    const route_offer *offers = received_offers(self), *own = &offers[comm->rank];
    bool keeps_rooms = true;
    for (uint32_t r = 0; r < comm->ranks; r++) keeps_rooms &= offers[r].has_array;
    self->own_room = grown(keeps_rooms ? self->own_room : 0, self->peers[comm->rank].asked);
    for (uint32_t r = 0; r < comm->ranks; r++) {
        route_peer *peer = &self->peers[r];
        peer->room = grown(keeps_rooms ? peer->room : 0, offers[r].need);
        peer->is_neighbour = r != comm->rank && offers[r].host == own->host;
    }
}

static status take_room(const route_buffer *self, headroom *room)
{
    size_t private_bytes, bytes = measure(self, &private_bytes);
    if (bytes / self->grain > UINT32_MAX)
        return FAIL(STATUS_INVALID_ARGUMENT,
                    "a call needs room to route %zu floats through one rank; at most %zu can be",
                    bytes / sizeof(float), UINT32_MAX * (self->grain / sizeof(float)));
    return headroom_take(room, bytes);
}

/* Two ranks stay neighbours if each can open the other's file. */
static status meet_neighbours(route_buffer *self, route_offer own, bool has_room)
{
    const communicator *comm = self->group->comm;
    const route_offer *offers = received_offers(self);
    uint32_t on_host = 0, sharing = 0;
    for (uint32_t r = 0; r < comm->ranks; r++) {
        route_peer *peer = &self->peers[r];
        size_t part = in_pages(peer->room);
        if (peer->is_neighbour && has_room && own.file.descriptor != NO_DESCRIPTOR)
            peer->file = shared_file_open(&offers[r].file, comm->rank * part, part);
        on_host += peer->is_neighbour;
        peer->is_neighbour = peer->file != NO_DESCRIPTOR;
    }
    TRY(exchange_offers(self, own));
    for (uint32_t r = 0; r < comm->ranks; r++)
        sharing += self->peers[r].is_neighbour &= offers[r].accepts;
    if (has_room && sharing < on_host && log_is_due(&self->times_unshared))
        log_line(LOG_INFO,
                 "rank %u cannot share memory with %u of the ranks on its host, so the "
                 "communicator carries their rows",
                 comm->rank, on_host - sharing);
    return STATUS_OK;
}

static status cannot_map(size_t bytes)
{
    return FAIL(STATUS_NO_MEMORY, "out of memory: cannot map %zu bytes for routing: %s", bytes,
                strerror(errno));
}

/* Maps the file's part for `rank` at *at, and moves *at past it. */
static status map_part(route_buffer *self, int file, uint32_t rank, size_t room, size_t *at)
{
    size_t bytes = in_pages(room);
    if (mmap(self->base + *at, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED | MAP_POPULATE,
             file, (off_t)(rank * bytes)) == MAP_FAILED)
        return cannot_map(bytes);
    *at += bytes;
    return STATUS_OK;
}

/* All pages are touched, so that the next memory reading counts them. */
static status map(route_buffer *self, int own_file)
{
    const communicator *comm = self->group->comm;
    size_t at, bytes = measure(self, &at);
    char *base = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (base == MAP_FAILED) return cannot_map(bytes);
    self->base = base;
    self->bytes = bytes;
    self->private_bytes = at;
    for (uint32_t r = 0; r < comm->ranks; r++) {
        route_peer *peer = &self->peers[r];
        if (!peer->is_neighbour) continue;
        peer->asked_at = at;
        TRY(map_part(self, own_file, r, self->peers[comm->rank].room, &at));
        peer->served_at = at;
        TRY(map_part(self, peer->file, comm->rank, peer->room, &at));
    }
    madvise(base, bytes, MADV_DONTFORK);
    madvise(base, self->private_bytes, MADV_HUGEPAGE);
    memset(base, 0, self->private_bytes);
    return STATUS_OK;
}

static status replace_with(route_buffer *self, headroom *room, route_offer own)
{
    TRY(exchange_offers(self, own));
    read_offers(self);
    failure outcome;
    failure_capture(&outcome, take_room(self, room));
    TRY(meet_neighbours(self, own, outcome.code == STATUS_OK));
    status result = failure_raise(&outcome);
    if (result == STATUS_OK) result = map(self, own.file.descriptor);
    return collective_agree(self->group, result, 0, 0);
}

status route_buffer_replace(route_buffer *self, headroom *room)
{
    const communicator *comm = self->group->comm;
    size_t need = largest_asked(self), most = grown(self->peers[comm->rank].room, need);
    route_offer own = {meminfo_host(room->monitor->source), need, self->base != NULL,
                       .file = shared_file_create(comm->ranks * in_pages(most))};
    unmap(self);
    for (uint32_t r = 0; r < comm->ranks; r++) self->peers[r].file = NO_DESCRIPTOR;
    status result = replace_with(self, room, own);
    if (result != STATUS_OK) unmap(self);
    self->peers[comm->rank].file = own.file.descriptor;
    for (uint32_t r = 0; r < comm->ranks; r++)
        if (self->peers[r].file != NO_DESCRIPTOR) close(self->peers[r].file);
    return result;
}
