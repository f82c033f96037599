/* The host's part in routing between GPUs. A forward or a lookup opens with a message to each rank:
 *
 *     | uint32 count of keys, for each table | padding | hints, from the last prefetch |
 *
 * The keys, rows and gradients themselves are libebbkv_cuda's to lay out. */
#include "tbe/batch/resident.h"
#include "tbe/cuda/host/engine.h"

static size_t count_bytes(const device_engine *self)
{
    return self->store->config.table_count * sizeof(uint32_t);
}

static size_t header_bytes(const device_engine *self)
{
    return round_up(count_bytes(self), sizeof(sort_item));
}

status device_keep_hints(device_engine *self, size_t count)
{
    self->hint_count = 0;
    if (!self->any_cold_rows) return STATUS_OK;
    TRY(buffer_reserve(&self->hints, count * sizeof(sort_item)));
    for (size_t i = 0; i < count; i++)
        ((sort_item *)self->hints.data)[i] =
            (sort_item){self->requests[i].table, self->requests[i].hash};
    self->hint_count = count;
    return STATUS_OK;
}

static status compose(device_engine *self, const uint32_t *counts)
{
    peer_group *peers = &self->store->peers;
    uint32_t ranks = peers->comm->ranks;
    const sort_item *hints = self->hints.data;
    TRY(buffer_reserve(&self->outbox,
                       ranks * header_bytes(self) + self->hint_count * sizeof *hints));
    for (uint32_t r = 0; r < ranks; r++) peers->send_bytes[r] = header_bytes(self);
    for (size_t i = 0; i < self->hint_count; i++)
        peers->send_bytes[hash_owner(hints[i].value, ranks)] += sizeof *hints;

    char *outbox = self->outbox.data;
    uint64_t *next_hint = peers->receive_bytes; /* free until the exchange */
    for (size_t r = 0, start = 0; r < ranks; start += peers->send_bytes[r++]) {
        memset(outbox + start, 0, header_bytes(self));
        memcpy(outbox + start, (const char *)counts + r * count_bytes(self), count_bytes(self));
        next_hint[r] = (start + header_bytes(self)) / sizeof *hints;
    }
    for (size_t i = 0; i < self->hint_count; i++)
        ((sort_item *)outbox)[next_hint[hash_owner(hints[i].value, ranks)]++] = hints[i];
    return STATUS_OK;
}

/* Leaves the hints at the start of the inbox. */
static void read_messages(device_engine *self, uint32_t *counts)
{
    const peer_group *peers = &self->store->peers;
    const char *message = self->inbox.data;
    self->any_cold_rows = false;
    self->hints_received = 0;
    for (uint32_t r = 0; r < peers->comm->ranks; message += peers->receive_bytes[r++]) {
        memcpy((char *)counts + r * count_bytes(self), message, count_bytes(self));
        size_t bytes = peers->receive_bytes[r] - header_bytes(self);
        memmove((sort_item *)self->inbox.data + self->hints_received, message + header_bytes(self),
                bytes);
        self->hints_received += bytes / sizeof(sort_item);
        self->any_cold_rows |= peers_value(peers, r) != 0;
    }
}

status device_agree(void *context, status mine, const uint32_t *send_counts,
                    uint32_t *receive_counts)
{
    device_engine *self = context;
    peer_group *peers = &self->store->peers;
    if (!send_counts) return peers_agree(peers, mine, self->signature, 0);
    if (mine == STATUS_OK) mine = compose(self, send_counts);
    self->hint_count = 0;
    TRY(peers_announce(peers, mine, self->signature, !tier_is_empty(self->store->shard.cold),
                       &self->inbox));
    TRY(peers_exchange(peers, self->outbox.data, self->inbox.data));
    read_messages(self, receive_counts);
    return STATUS_OK;
}

status device_stage_hints(device_engine *self)
{
    size_t total = self->hints_received;
    self->hints_received = 0;
    if (!total || tier_is_empty(self->store->shard.cold)) return STATUS_OK;
    TRY(buffer_extend(&self->inbox, 2 * total * sizeof(sort_item)));
    TRY(buffer_reserve(&self->hashes, total * sizeof(uint64_t)));
    return resident_prefetch_hints(self->store, self->inbox.data, total, self->hashes.data);
}

status device_exchange(void *context, const void *send, const uint64_t *send_bytes, void *receive,
                       const uint64_t *receive_bytes, void *const *stream)
{
    peer_group *peers = &((device_engine *)context)->store->peers;
    /* These arrays outlive an operation that is given up on. */
    memcpy(peers->send_bytes, send_bytes, peers->comm->ranks * sizeof *send_bytes);
    memcpy(peers->receive_bytes, receive_bytes, peers->comm->ranks * sizeof *receive_bytes);
    if (!stream) return peers_exchange(peers, send, receive);
    return comm_exchange_device(peers->comm, send, peers->send_bytes, receive, peers->receive_bytes,
                                *stream);
}
