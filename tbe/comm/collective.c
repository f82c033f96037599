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
    [CALL_FORWARD] = {"forward", "features"},
    [CALL_LOOKUP] = {"lookup", "features"},
    [CALL_BACKWARD] = {"backward", "batches"},
    [CALL_EVICT] = {"evict", "arguments"},
    [CALL_CHECKPOINT] = {"checkpoint", "folders"},
    [CALL_REFRESH] = {"refresh", "checkpoints"},
    [CALL_CLOSE] = {"close", "arguments"},
    [CALL_ALL_REDUCE] = {"all_reduce", "counts"},
};

status peers_init(peer_group *peers, communicator *comm)
{
    *peers = (peer_group){.comm = comm};
    size_t ranks = comm->ranks;
    TRY(buffer_reserve(&peers->spoken, ranks * sizeof(greeting)));
    TRY(buffer_reserve(&peers->heard, ranks * sizeof(greeting)));
    TRY(buffer_reserve(&peers->messages, (ranks + 1) * MESSAGE_BYTES));
    TRY(buffer_reserve(&peers->sizes, 2 * ranks * sizeof(uint64_t)));
    peers->send_bytes = peers->sizes.data;
    peers->receive_bytes = peers->send_bytes + ranks;
    return STATUS_OK;
}

void peers_free(peer_group *peers)
{
    buffer *all[] = {&peers->spoken, &peers->heard, &peers->messages, &peers->sums, &peers->sizes};
    for (size_t i = 0; peers->comm && i < COUNT_OF(all); i++) comm_free_buffer(peers->comm, all[i]);
}

void peers_enter(peer_group *peers, call_kind call)
{
    peers->call = call;
    peers->comm->call = calls[call].name;
}

status peers_exchange(peer_group *peers, const void *send, void *receive)
{
    return comm_exchange(peers->comm, send, peers->send_bytes, receive, peers->receive_bytes);
}

static const char *call_name(uint32_t call)
{
    return call < CALL_KINDS ? calls[call].name : "an unknown call";
}

/* The first rank that failed tells the others why. Ranks that failed too keep their own reason. */
static status share_failure(peer_group *peers, uint32_t culprit, const failure *own)
{
    const communicator *comm = peers->comm;
    char *received = peers->messages.data;
    char *sent = received + MESSAGE_BYTES;
    for (uint32_t r = 0; r < comm->ranks; r++) {
        peers->send_bytes[r] = comm->rank == culprit ? MESSAGE_BYTES : 0;
        peers->receive_bytes[r] = r == culprit ? MESSAGE_BYTES : 0;
        memcpy(sent + (size_t)r * MESSAGE_BYTES, own->message, peers->send_bytes[r]);
    }
    TRY(peers_exchange(peers, sent, received));
    TRY(failure_raise(own));
    return FAIL((status)((const greeting *)peers->heard.data)[culprit].code,
                "%s failed on rank %u: %.*s", comm->call, culprit, MESSAGE_BYTES, received);
}

static status compare_greetings(peer_group *peers, const failure *own)
{
    const communicator *comm = peers->comm;
    const greeting *heard = peers->heard.data;
    const greeting *mine = &heard[comm->rank];
    for (uint32_t r = 0; r < comm->ranks; r++)
        if (heard[r].call != mine->call || (peers->lockstep && heard[r].step != mine->step))
            return FAIL(STATUS_RANK_MISMATCH,
                        "the ranks made different calls: rank %u is in %s at step %" PRIu64
                        ", but rank %u is in %s at step %" PRIu64
                        ". A rank that is out of data must feed empty batches",
                        comm->rank, comm->call, mine->step, r, call_name(heard[r].call),
                        heard[r].step);
    for (uint32_t r = 0; r < comm->ranks; r++)
        if (heard[r].code != STATUS_OK) return share_failure(peers, r, own);
    for (uint32_t r = 0; r < comm->ranks; r++)
        if (heard[r].signature != mine->signature)
            return FAIL(STATUS_RANK_MISMATCH,
                        "ranks %u and %u called %s with different %s at step %" PRIu64, comm->rank,
                        r, comm->call, calls[peers->call].signature, mine->step);
    return STATUS_OK;
}

/* With an inbox, the greetings carry send_bytes. */
static status greet(peer_group *peers, status own, uint64_t signature, uint64_t value,
                    const buffer *inbox)
{
    failure outcome = {0};
    if (own != STATUS_OK) failure_capture(&outcome, own);
    TRY(failure_raise(&peers->comm->broken));
    uint32_t ranks = peers->comm->ranks;
    greeting common = {peers->call, own, peers->comm->step, signature, value, 0, 0, 0};
    bool announcing = inbox && own == STATUS_OK;
    for (uint32_t r = 0; announcing && r < ranks; r++) {
        common.largest_part = MAX(common.largest_part, peers->send_bytes[r]);
        common.room = inbox->capacity;
    }
    greeting *spoken = peers->spoken.data;
    for (uint32_t r = 0; r < ranks; r++) {
        spoken[r] = common;
        spoken[r].bytes = announcing ? peers->send_bytes[r] : 0;
        peers->send_bytes[r] = peers->receive_bytes[r] = sizeof(greeting);
    }
    TRY(peers_exchange(peers, spoken, peers->heard.data));
    return compare_greetings(peers, &outcome);
}

status peers_agree(peer_group *peers, status own, uint64_t signature, uint64_t value)
{
    return greet(peers, own, signature, value, NULL);
}

static void restore_sizes(peer_group *peers)
{
    for (uint32_t r = 0; r < peers->comm->ranks; r++) {
        peers->send_bytes[r] = ((const greeting *)peers->spoken.data)[r].bytes;
        peers->receive_bytes[r] = ((const greeting *)peers->heard.data)[r].bytes;
    }
}

status peers_announce(peer_group *peers, status own, uint64_t signature, uint64_t value,
                      buffer *inbox)
{
    TRY(greet(peers, own, signature, value, inbox));
    restore_sizes(peers);
    /* An allocation can fail, which takes a second round to agree on. All ranks can tell from this
     * bound whether any needs one, and mostly none does. */
    uint64_t bound = 0;
    uint64_t least_room = UINT64_MAX;
    for (uint32_t r = 0; r < peers->comm->ranks; r++) {
        const greeting *heard = (const greeting *)peers->heard.data + r;
        bound += heard->largest_part;
        least_room = MIN(least_room, heard->room);
    }
    if (bound <= least_room) return STATUS_OK;
    TRY(greet(peers, buffer_reserve(inbox, bound), signature, value, inbox));
    restore_sizes(peers);
    return STATUS_OK;
}

status peers_sum(peer_group *peers, status own, int64_t *values, size_t count)
{
    TRY(failure_raise(&peers->comm->broken));
    size_t bytes = count * sizeof *values;
    if (own == STATUS_OK) own = buffer_reserve(&peers->sums, bytes);
    TRY(peers_agree(peers, own, count, 0));
    if (!count) return STATUS_OK;
    memcpy(peers->sums.data, values, bytes);
    TRY(comm_start_sum(peers->comm, CHANNEL_CALLS, peers->sums.data, count));
    TRY(comm_wait(peers->comm, CHANNEL_CALLS));
    memcpy(values, peers->sums.data, bytes);
    return STATUS_OK;
}
