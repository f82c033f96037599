/* The routing protocol of `routing: auto`, for both engines. A forward or a lookup takes four
 * steps on every rank:
 *
 *     1. router_exchange: each rank sends each other one message
 *     2. collective_agree: every owner has found its rows and made room, or the call fails on all
 *     3. the engine sends the rows back, in a layout of its own
 *     4. router_read_hints: the owners start to read what the next batch will need
 *
 *     message:  | uint32 counts: each table's ids, then the hints | padding | ids | hints |
 *
 * A GPU leaves the ids out, and sends them from device to device. A backward agrees once, and its
 * summed gradients go the way that the ids went. */
#pragma once

#include "eviction/headroom.h"
#include "tbe/comm/collective.h"

typedef struct routed_id {
    uint64_t hash;
    uint32_t count; /* occurrences; in a hint, the table */
    float score;
} routed_id;

/* The ids that this rank and one other exchange for one table. */
typedef struct traffic_cell {
    uint32_t asked, served;
    uint32_t asked_row, served_row; /* the engine's: where their rows start */
    size_t message; /* where they start in the outbox, and later in the first messages */
} traffic_cell;

/* A batch's cells. Each rank has one more after its tables', for hints. */
typedef struct batch_traffic {
    buffer cells;
    uint32_t table_count;
} batch_traffic;

static inline traffic_cell *traffic_at(const batch_traffic *traffic, uint32_t rank, uint32_t table)
{
    return (traffic_cell *)traffic->cells.data + (size_t)rank * (traffic->table_count + 1) + table;
}

status traffic_reset(batch_traffic *traffic, uint32_t ranks, uint32_t table_count);

/* Set the first three fields, and zero the rest. */
typedef struct router {
    collective *group;
    row_shard *shard;
    headroom *room;
    buffer outbox;
    bool with_ids;
    buffer hints; /* routed_id: prefetched rows, which ride on the next message */
    size_t hint_count;

    /* The caller's to set. */
    bool goes_on;    /* its call has another piece */
    bool lacks_room; /* for the rows that it asks for */

    /* Over all ranks, as of the last exchange. */
    size_t least_piece_bytes;
    bool any_goes_on, any_lacks_room, any_disk_rows;
} router;

/* A piece that every rank has room for. */
size_t router_piece_bytes(const router *self);

/* Returns the bytes that its buffers hold, after freeing them if asked to. */
size_t router_bytes(router *self, bool freeing);

/* Lays the messages out, given each cell's `asked`. With ids, the caller then writes a cell's at
 * its `message` in the outbox. */
status router_compose(router *self, batch_traffic *traffic, bool with_ids);

/* Collective. `own` is this rank's result so far. Fills in each cell's `served` and `message`. */
status router_exchange(router *self, batch_traffic *traffic, status own, uint64_t signature);

static inline const routed_id *router_received(const router *self, const traffic_cell *cell)
{
    return (const routed_id *)self->group->first.in.data + cell->message;
}

/* A failure only means that the next batch reads the disk itself. */
void router_read_hints(router *self, const batch_traffic *traffic);

/* False if no row can be on disk. Any number of prefetches may describe one batch. */
bool router_may_prefetch(const router *self);
status router_prefetch(router *self, uint32_t table, const uint64_t *hashes, size_t count);
