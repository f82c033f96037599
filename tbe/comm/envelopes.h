/* The exchange that opens every collective call. A rank cannot know which call the others are in,
 * so the sizes of this exchange depend only on earlier calls, which all ranks have seen. Each part
 * is a header and then room, so that a call's first payload needs no exchange of its own:
 *
 *     envelope   | header | a payload, or nothing ........ |   as large as recent payloads
 *     cargo      | header | rows that an engine expects    |   for one exchange, on request
 */
#pragma once

#include "kvstore/base/comm.h"

enum { HEADER_BYTES = 64 };

/* The arrays go by rank. */
typedef struct envelope_set {
    uint64_t *bytes; /* of the payload in each envelope that the rank sends. The same on all */
    uint64_t *room;  /* the most that `bytes` may be without new buffers */
    buffer out, in;

    buffer cargo;
    bool expecting; /* the next opening exchange is the cargo's */
    uint64_t *cargo_send, *cargo_receive;
    size_t cargo_receive_start;

    uint64_t *send_bytes, *receive_bytes; /* of the latest exchange */
    buffer arrays;
} envelope_set;

/* After a failure it can still be freed. */
status envelopes_init(envelope_set *self, const communicator *comm);
void envelopes_free(envelope_set *self, const communicator *comm);

/* Returns the bytes that the buffers hold, after freeing those that it can if asked to. */
size_t envelopes_bytes(envelope_set *self, const communicator *comm, bool freeing);

/* Copies a part for each rank into this rank's envelopes. Each must fit. */
void envelopes_fill(envelope_set *self, const communicator *comm, const char *parts,
                    const uint64_t *part_bytes);

/* Sends `header` to all, and gives each rank's in `headers`. */
status envelopes_exchange(envelope_set *self, communicator *comm, const void *header,
                          char *headers);

/* In these, `needs` has each rank's largest part, and so all ranks decide alike. */
bool envelopes_fit(const envelope_set *self, uint32_t ranks, const uint64_t *needs);
bool envelopes_need_buffers(const envelope_set *self, uint32_t ranks, const uint64_t *needs);

/* New buffers come in two steps, between which the ranks agree that all have them. The second
 * leaves the old ones in `out` and `in`. */
status envelopes_allocate(const envelope_set *self, const communicator *comm, const uint64_t *needs,
                          buffer *out, buffer *in);
void envelopes_adopt(envelope_set *self, uint32_t ranks, const uint64_t *needs, buffer *out,
                     buffer *in);

/* Sets the sizes of the next exchange. */
void envelopes_follow(envelope_set *self, uint32_t ranks, const uint64_t *needs);
