#include "tbe/comm/first_message.h"

#include "kvstore/base/arith.h"

#include <string.h>

enum { ARRAYS = 6, ALIGNMENT = 16, LEAST_SLACK = 256, SMALL_ROOM = 16 * 1024 };

status first_messages_init(first_messages *self, const communicator *comm)
{
    size_t ranks = comm->ranks, bytes = ARRAYS * ranks * sizeof(uint64_t);
    *self = (first_messages){0};
    TRY(buffer_reserve(&self->arrays, bytes));
    uint64_t **arrays[ARRAYS] = {&self->bytes,         &self->room,
                                 &self->gradient_send, &self->gradient_receive,
                                 &self->send_bytes,    &self->receive_bytes};
    memset(self->arrays.data, 0, bytes);
    for (size_t i = 0; i < ARRAYS; i++) *arrays[i] = (uint64_t *)self->arrays.data + i * ranks;
    TRY(buffer_reserve(&self->out, ranks * HEADER_BYTES));
    return buffer_reserve(&self->in, ranks * HEADER_BYTES);
}

void first_messages_free(first_messages *self, const communicator *comm)
{
    buffer *all[] = {&self->out, &self->in, &self->arrays};
    for (size_t i = 0; i < COUNT_OF(all); i++) comm_free_buffer(comm, all[i]);
}

size_t first_messages_bytes(const first_messages *self)
{
    return self->out.capacity + self->in.capacity;
}

/* ---- Exchanging ---- */

void first_messages_fill(first_messages *self, const communicator *comm, const char *parts,
                         const uint64_t *part_bytes)
{
    size_t stride = HEADER_BYTES + self->bytes[comm->rank];
    for (uint32_t r = 0; r < comm->ranks; parts += part_bytes[r++]) {
        ASSERT(part_bytes[r] <= self->bytes[comm->rank]);
        memcpy((char *)self->out.data + r * stride + HEADER_BYTES, parts, part_bytes[r]);
    }
}

status first_messages_exchange(first_messages *self, communicator *comm, const void *header,
                               char *headers)
{
    bool gradients = self->expecting;
    self->expecting = false;
    char *send = gradients ? self->gradients_out : self->out.data;
    char *receive = gradients ? self->gradients_in : self->in.data;
    for (size_t r = 0, at = 0; r < comm->ranks; at += self->send_bytes[r++]) {
        self->send_bytes[r] =
            gradients ? self->gradient_send[r] : HEADER_BYTES + self->bytes[comm->rank];
        self->receive_bytes[r] =
            gradients ? self->gradient_receive[r] : HEADER_BYTES + self->bytes[r];
        if (self->send_bytes[r]) memcpy(send + at, header, HEADER_BYTES);
    }
    TRY(comm_exchange(comm, send, self->send_bytes, receive, self->receive_bytes));
    for (size_t r = 0, at = 0; r < comm->ranks; at += self->receive_bytes[r++])
        memcpy(headers + r * HEADER_BYTES, r == comm->rank ? header : receive + at, HEADER_BYTES);
    return STATUS_OK;
}

/* ---- Sizing. Padding costs bandwidth, and a part that does not fit costs an exchange ---- */

static uint64_t with_slack(uint64_t bytes)
{
    return round_up(bytes + bytes / 8 + LEAST_SLACK, ALIGNMENT);
}

static uint64_t room_for(uint64_t need)
{
    return with_slack(with_slack(need));
}

/* A message shrinks slowly, so that large and small calls may alternate. */
static uint64_t next_bytes(const first_messages *self, uint32_t rank, uint64_t need)
{
    return MAX(with_slack(need), round_up(self->bytes[rank] - self->bytes[rank] / 16, ALIGNMENT));
}

bool first_messages_fit(const first_messages *self, uint32_t ranks, const uint64_t *needs)
{
    bool fit = true;
    for (uint32_t r = 0; r < ranks; r++) fit &= needs[r] <= self->bytes[r];
    return fit;
}

bool first_messages_need_buffers(const first_messages *self, uint32_t ranks, const uint64_t *needs)
{
    uint64_t room = 0, used = 0;
    for (uint32_t r = 0; r < ranks; r++) {
        if (needs[r] > self->room[r]) return true;
        room += self->room[r];
        used += next_bytes(self, r, needs[r]) + SMALL_ROOM;
    }
    return room > 4 * used;
}

static uint64_t next_room(const first_messages *self, uint32_t rank, uint64_t need)
{
    return MAX(room_for(need), with_slack(self->bytes[rank]));
}

status first_messages_allocate(const first_messages *self, const communicator *comm,
                               const uint64_t *needs, buffer *out, buffer *in)
{
    uint64_t own = next_room(self, comm->rank, needs[comm->rank]), all = 0;
    for (uint32_t r = 0; r < comm->ranks; r++) all += HEADER_BYTES + next_room(self, r, needs[r]);
    TRY(buffer_reserve(out, comm->ranks * (HEADER_BYTES + own)));
    /* Padding is sent too, and must not show the other ranks what the heap held. */
    memset(out->data, 0, comm->ranks * (HEADER_BYTES + own));
    return buffer_reserve(in, all);
}

static void swap_buffers(buffer *a, buffer *b)
{
    buffer was_a = *a;
    *a = *b;
    *b = was_a;
}

void first_messages_adopt(first_messages *self, uint32_t ranks, const uint64_t *needs, buffer *out,
                          buffer *in)
{
    for (uint32_t r = 0; r < ranks; r++) self->room[r] = next_room(self, r, needs[r]);
    swap_buffers(&self->out, out);
    swap_buffers(&self->in, in);
}

void first_messages_follow(first_messages *self, uint32_t ranks, const uint64_t *needs)
{
    for (uint32_t r = 0; r < ranks; r++)
        self->bytes[r] = MIN(next_bytes(self, r, needs[r]), self->room[r]);
}
