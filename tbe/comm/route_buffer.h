/* The array through which a CPU's rows reach the ranks that asked for them, and their gradients go
 * back. It has two parts for each other rank: the rows asked of it, and those served to it.
 *
 *     | asked, by rank | own | served, by rank | asked of a neighbour | served to it | ... |
 *     |<--------------- private -------------->|<---------------- shared ----------------->|
 *
 * The communicator carries the private parts. Each starts with room for a header, so that gradients
 * can ride on the exchange that opens a backward.
 *
 * A neighbour is a rank that shares memory with this one. What one asks and what the other serves
 * are then the same pages, and only the headers travel, to say that the pages are ready. So every
 * wait is still the communicator's, with its timeout. The two take turns:
 *
 *     the owner writes rows         once a forward has been agreed on
 *     the asker reads them          after the exchange, in that call
 *     the asker writes gradients    once a backward has been agreed on, or next after that forward
 *     the owner reads them          after the exchange, in that call                            */
#pragma once

#include "eviction/headroom.h"
#include "tbe/comm/collective.h"

/* All in bytes, and without headers. This rank's own entry has the one part for both. */
typedef struct route_peer {
    size_t asked, served;       /* the caller's to set, for the call at hand */
    size_t asked_at, served_at; /* where route_buffer_lay_out has put them */
    size_t room;                /* the most that the rank may ask of any one other */
    bool is_neighbour;
    int file; /* the rank's, while the array is being replaced */
} route_peer;

typedef struct route_buffer {
    collective *group;
    char *base; /* or NULL */
    size_t bytes, private_bytes, own_room;
    size_t grain;      /* in bytes. Rows start at its multiples, and are numbered by it */
    route_peer *peers; /* by rank */
    buffer offers;
    uint64_t times_unshared;
} route_buffer;

/* After a failure it can still be freed. */
status route_buffer_init(route_buffer *self, collective *group, size_t grain);
void route_buffer_free(route_buffer *self);

/* Returns the array's bytes. With `freeing`, first drops it, unless it is about to be sent. */
size_t route_buffer_bytes(route_buffer *self, bool freeing);

/* Whether each `asked` fits. If that holds on all ranks, then so does each `served`. */
bool route_buffer_fits(const route_buffer *self);

/* Collective, within a call: makes each `asked` fit, on all ranks. The contents are lost. */
status route_buffer_replace(route_buffer *self, headroom *room);

void route_buffer_lay_out(route_buffer *self);

/* An exchange of the private parts. Its sizes are in the group. */
typedef struct route_transfer {
    char *send, *receive;
} route_transfer;

typedef enum route_direction { ROWS_TO_ASKERS, GRADIENTS_TO_OWNERS } route_direction;

route_transfer route_buffer_transfer(const route_buffer *self, route_direction direction);
