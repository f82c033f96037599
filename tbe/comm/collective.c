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
    TRY(buffer_reserve(&group->sizes, 2 * ranks * sizeof(uint64_t)));
    group->send_bytes = group->sizes.data;
    group->receive_bytes = group->send_bytes + ranks;
    return STATUS_OK;
}

void collective_free(collective *group)
{
    buffer *all[] = {&group->sent, &group->received, &group->messages, &group->sums, &group->sizes};
    for (size_t i = 0; group->comm && i < COUNT_OF(all); i++) comm_free_buffer(group->comm, all[i]);
}

void collective_enter(collective *group, call_kind call)
{
    group->call = call;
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

/* With an inbox, the headers carry send_bytes. */
static status exchange_headers(collective *group, status own, uint64_t signature, uint64_t value,
                               const buffer *inbox)
{
    failure outcome = {0};
    if (own != STATUS_OK) failure_capture(&outcome, own);
    TRY(failure_raise(&group->comm->broken));
    uint32_t ranks = group->comm->ranks;
    call_header common = {group->call, own, group->comm->step, signature, value, 0, 0, 0};
    bool announcing = inbox && own == STATUS_OK;
    for (uint32_t r = 0; announcing && r < ranks; r++) {
        common.largest_part = MAX(common.largest_part, group->send_bytes[r]);
        common.room = inbox->capacity;
    }
    call_header *sent = group->sent.data;
    for (uint32_t r = 0; r < ranks; r++) {
        sent[r] = common;
        sent[r].bytes = announcing ? group->send_bytes[r] : 0;
        group->send_bytes[r] = group->receive_bytes[r] = sizeof(call_header);
    }
    TRY(collective_exchange(group, sent, group->received.data));
    return compare_headers(group, &outcome);
}

status collective_agree(collective *group, status own, uint64_t signature, uint64_t value)
{
    return exchange_headers(group, own, signature, value, NULL);
}

uint64_t collective_max(const collective *group)
{
    uint64_t most = 0;
    for (uint32_t r = 0; r < group->comm->ranks; r++) most = MAX(most, collective_value(group, r));
    return most;
}

static void restore_sizes(collective *group)
{
    for (uint32_t r = 0; r < group->comm->ranks; r++) {
        group->send_bytes[r] = ((const call_header *)group->sent.data)[r].bytes;
        group->receive_bytes[r] = ((const call_header *)group->received.data)[r].bytes;
    }
}

status collective_announce(collective *group, status own, uint64_t signature, uint64_t value,
                           buffer *inbox)
{
    TRY(exchange_headers(group, own, signature, value, inbox));
    restore_sizes(group);
    /* An allocation can fail, which takes a second round to agree on. All ranks can tell from this
     * bound whether any needs one, and mostly none does. */
    uint64_t bound = 0;
    uint64_t least_room = UINT64_MAX;
    for (uint32_t r = 0; r < group->comm->ranks; r++) {
        const call_header *received = (const call_header *)group->received.data + r;
        bound += received->largest_part;
        least_room = MIN(least_room, received->room);
    }
    if (bound <= least_room) return STATUS_OK;
    TRY(exchange_headers(group, buffer_reserve(inbox, bound), signature, value, inbox));
    restore_sizes(group);
    return STATUS_OK;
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
