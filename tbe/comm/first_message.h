/* The first message, whose exchange opens every collective call. A rank cannot know which call the
 * others are in, so the sizes of this exchange depend only on earlier calls, which all ranks have
 * seen. Each part is a header and then room, so that a call's first payload needs no exchange of
 * its own:
 *
 *     usually           | header | a payload, or nothing ...... |  as large as recent payloads
 *     gradients         | header | a batch's gradients ........ |  for one exchange, on request
 */
#pragma once

#include "kvstore/base/comm.h"

enum { HEADER_BYTES = 64 };

/* The arrays go by rank. */
typedef struct first_messages {
    uint64_t *bytes; /* of the payload in each first message from the rank. The same on all */
    uint64_t *room;  /* the most that `bytes` may be without new buffers */
    buffer out, in;

    bool expecting; /* the next first message goes from gradients_out to gradients_in */
    char *gradients_out, *gradients_in;
    uint64_t *gradient_send, *gradient_receive;

    uint64_t *send_bytes, *receive_bytes; /* of the latest exchange */
    buffer arrays;
} first_messages;

/* After a failure it can still be freed. */
status first_messages_init(first_messages *self, const communicator *comm);
void first_messages_free(first_messages *self, const communicator *comm);

size_t first_messages_bytes(const first_messages *self);

/* Copies each rank's part into the first message to that rank. Each part must fit. */
void first_messages_fill(first_messages *self, const communicator *comm, const char *parts,
                         const uint64_t *part_bytes);

/* Sends `header` to all ranks, and gives each rank's header in `headers`. */
status first_messages_exchange(first_messages *self, communicator *comm, const void *header,
                               char *headers);

/* In the calls below, `needs` has each rank's largest part, and so all ranks decide alike. */
bool first_messages_fit(const first_messages *self, uint32_t ranks, const uint64_t *needs);
bool first_messages_need_buffers(const first_messages *self, uint32_t ranks, const uint64_t *needs);

/* To replace the buffers, call first_messages_allocate, agree that it succeeded on all ranks, and
 * call first_messages_adopt, which leaves the old buffers in `out` and `in`. */
status first_messages_allocate(const first_messages *self, const communicator *comm,
                               const uint64_t *needs, buffer *out, buffer *in);
void first_messages_adopt(first_messages *self, uint32_t ranks, const uint64_t *needs, buffer *out,
                          buffer *in);

/* Sets the sizes of the next exchange. */
void first_messages_follow(first_messages *self, uint32_t ranks, const uint64_t *needs);
