#include "tbe/comm/collective.h"

#include "kvstore/base/arith.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

enum { MESSAGE_BYTES = 768 };

static const struct {
    const char *name, *signature;
} calls[CALL_KINDS] = {
    [CALL_OPEN] = {"open", "configs or open options"},
    [CALL_FORWARD] = {"forward", "features or touch settings"},
    [CALL_LOOKUP] = {"lookup", "features"},
    [CALL_BACKWARD] = {"backward", "batches"},
    [CALL_EVICT] = {"evict", "arguments"},
    [CALL_CHECKPOINT] = {"checkpoint", "folders or options"},
    [CALL_REFRESH] = {"refresh", "checkpoints"},
    [CALL_CLOSE] = {"close", "arguments"},
    [CALL_ALL_REDUCE] = {"all_reduce", "counts"},
    [CALL_GRAD_NORM] = {"grad_norm", "batches"},
    [CALL_RESTORE] = {"restore", "checkpoints"},
    [CALL_SET_POLICY] = {"set_policy", "`eviction` settings"},
    [CALL_STEP] = {"step", "arguments"},
    [CALL_WAIT_CHECKPOINT] = {"wait_checkpoint", "checkpoints"},
};

status collective_init(collective *group, communicator *comm)
{
    *group = (collective){.comm = comm};
    size_t ranks = comm->ranks;
    TRY(buffer_reserve(&group->sent, ranks * sizeof(call_header)));
    TRY(buffer_reserve(&group->received, ranks * sizeof(call_header)));
    TRY(buffer_reserve(&group->messages, (ranks + 1) * MESSAGE_BYTES));
    TRY(buffer_reserve(&group->sizes, 4 * ranks * sizeof(uint64_t)));
    group->send_bytes = group->sizes.data;
    group->receive_bytes = group->send_bytes + ranks;
    return first_messages_init(&group->first, comm);
}

void collective_free(collective *group)
{
    buffer *all[] = {&group->sent, &group->received, &group->messages, &group->sums, &group->sizes};
    if (!group->comm) return;
    for (size_t i = 0; i < COUNT_OF(all); i++) comm_free_buffer(group->comm, all[i]);
    first_messages_free(&group->first, group->comm);
}

void collective_enter(collective *group, call_kind call)
{
    group->call = call;
    group->opening = true;
    group->comm->call = calls[call].name;
}

status collective_exchange(collective *group, const void *send, void *receive)
{
    return comm_exchange(group->comm, send, group->send_bytes, receive, group->receive_bytes);
}

static const char *call_name(uint32_t call)
{
    return call < CALL_KINDS ? calls[call].name : "an unknown call";
}

/* The first rank that failed tells the others why. Ranks that failed too keep their own reason. */
static status share_failure(collective *group, uint32_t culprit, const failure *own)
{
    const communicator *comm = group->comm;
    char *reason = group->messages.data;
    char *copies = reason + MESSAGE_BYTES;
    for (uint32_t r = 0; r < comm->ranks; r++) {
        group->send_bytes[r] = comm->rank == culprit ? MESSAGE_BYTES : 0;
        group->receive_bytes[r] = r == culprit ? MESSAGE_BYTES : 0;
        memcpy(copies + (size_t)r * MESSAGE_BYTES, own->message, group->send_bytes[r]);
    }
    TRY(collective_exchange(group, copies, reason));
    TRY(failure_raise(own));
    return FAIL((status)((const call_header *)group->received.data)[culprit].code,
                "%s failed on rank %u: %.*s", comm->call, culprit, MESSAGE_BYTES, reason);
}

static status compare_headers(collective *group, const failure *own)
{
    const communicator *comm = group->comm;
    const call_header *received = group->received.data;
    const call_header *mine = &received[comm->rank];
    for (uint32_t r = 0; r < comm->ranks; r++)
        if (received[r].call != mine->call || (group->lockstep && received[r].step != mine->step))
            return FAIL(STATUS_RANK_MISMATCH,
                        "the ranks made different calls: rank %u is in %s at step %" PRIu64
                        ", but rank %u is in %s at step %" PRIu64
                        ". A rank that is out of data must feed empty batches",
                        comm->rank, comm->call, mine->step, r, call_name(received[r].call),
                        received[r].step);
    for (uint32_t r = 0; r < comm->ranks; r++)
        if (received[r].code != STATUS_OK) return share_failure(group, r, own);
    for (uint32_t r = 0; r < comm->ranks; r++)
        if (received[r].signature != mine->signature)
            return FAIL(STATUS_RANK_MISMATCH,
                        "ranks %u and %u called %s with different %s at step %" PRIu64, comm->rank,
                        r, comm->call, calls[group->call].signature, mine->step);
    return STATUS_OK;
}

static status exchange_headers(collective *group, status own, call_header header)
{
    failure outcome = {0};
    if (own != STATUS_OK) failure_capture(&outcome, own);
    communicator *comm = group->comm;
    TRY(failure_raise(&comm->broken));
    header.call = group->call;
    header.code = own;
    header.step = comm->step;
    if (group->opening) {
        group->opening = false;
        group->openings++;
        TRY(first_messages_exchange(&group->first, comm, &header, group->received.data));
        return compare_headers(group, &outcome);
    }
    for (uint32_t r = 0; r < comm->ranks; r++) {
        ((call_header *)group->sent.data)[r] = header;
        group->send_bytes[r] = group->receive_bytes[r] = sizeof header;
    }
    TRY(collective_exchange(group, group->sent.data, group->received.data));
    return compare_headers(group, &outcome);
}

status collective_agree(collective *group, status own, uint64_t signature, uint64_t value)
{
    return exchange_headers(group, own, (call_header){.signature = signature, .value = value});
}

uint64_t collective_max(const collective *group)
{
    uint64_t most = 0;
    for (uint32_t r = 0; r < group->comm->ranks; r++) most = MAX(most, collective_value(group, r));
    return most;
}

/* An allocation can fail, which takes another exchange to agree on. */
static status replace_buffers(collective *group, call_header header, const uint64_t *needs)
{
    buffer out = {0}, in = {0};
    status result = first_messages_allocate(&group->first, group->comm, needs, &out, &in);
    result = exchange_headers(group, result, header);
    if (result == STATUS_OK)
        first_messages_adopt(&group->first, group->comm->ranks, needs, &out, &in);
    buffer_free(&out);
    buffer_free(&in);
    return result;
}

status collective_deliver(collective *group, status own, uint64_t signature, uint64_t value,
                          const void *outbox)
{
    communicator *comm = group->comm;
    first_messages *first = &group->first;
    uint32_t ranks = comm->ranks;
    uint64_t *parts = group->receive_bytes + ranks, *needs = parts + ranks;
    ASSERT(group->opening);
    call_header header = {.signature = signature, .value = value};
    for (uint32_t r = 0; own == STATUS_OK && r < ranks; r++) {
        parts[r] = group->send_bytes[r];
        header.largest_part = MAX(header.largest_part, parts[r]);
    }
    bool delivered = !first->expecting;
    if (own == STATUS_OK && delivered && header.largest_part <= first->bytes[comm->rank])
        first_messages_fill(first, comm, outbox, parts);
    TRY(exchange_headers(group, own, header));

    for (uint32_t r = 0; r < ranks; r++)
        needs[r] = ((const call_header *)group->received.data)[r].largest_part;
    delivered &= first_messages_fit(first, ranks, needs);
    if (first_messages_need_buffers(first, ranks, needs)) {
        TRY(replace_buffers(group, header, needs));
        delivered = false;
    }
    first_messages_follow(first, ranks, needs);
    if (!delivered) {
        first_messages_fill(first, comm, outbox, parts);
        TRY(first_messages_exchange(first, comm, &header, group->received.data));
    }
    for (size_t r = 0, at = 0; r < ranks; at += first->receive_bytes[r++])
        group->receive_bytes[r] = at + HEADER_BYTES;
    return STATUS_OK;
}

void collective_expect_gradients(collective *group, char *send, char *receive)
{
    first_messages *first = &group->first;
    memcpy(first->gradient_send, group->send_bytes, group->comm->ranks * sizeof(uint64_t));
    memcpy(first->gradient_receive, group->receive_bytes, group->comm->ranks * sizeof(uint64_t));
    first->gradients_out = send;
    first->gradients_in = receive;
    first->expecting = true;
}

status collective_sum(collective *group, status own, int64_t *values, size_t count)
{
    TRY(failure_raise(&group->comm->broken));
    size_t bytes = count * sizeof *values;
    if (own == STATUS_OK) own = buffer_reserve(&group->sums, bytes);
    TRY(collective_agree(group, own, count, 0));
    if (!count) return STATUS_OK;
    memcpy(group->sums.data, values, bytes);
    TRY(comm_start_sum(group->comm, CHANNEL_CALLS, group->sums.data, count));
    TRY(comm_wait(group->comm, CHANNEL_CALLS));
    memcpy(values, group->sums.data, bytes);
    return STATUS_OK;
}
