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
    collective *group = &self->store->group;
    uint32_t ranks = group->comm->ranks;
    const sort_item *hints = self->hints.data;
    TRY(buffer_reserve(&self->outbox,
                       ranks * header_bytes(self) + self->hint_count * sizeof *hints));
    for (uint32_t r = 0; r < ranks; r++) group->send_bytes[r] = header_bytes(self);
    for (size_t i = 0; i < self->hint_count; i++)
        group->send_bytes[hash_owner(hints[i].value, ranks)] += sizeof *hints;

    char *outbox = self->outbox.data;
    uint64_t *next_hint = group->receive_bytes; /* free until the exchange */
    for (size_t r = 0, start = 0; r < ranks; start += group->send_bytes[r++]) {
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
    const collective *group = &self->store->group;
    const char *message = self->inbox.data;
    self->any_cold_rows = false;
    self->hints_received = 0;
    for (uint32_t r = 0; r < group->comm->ranks; message += group->receive_bytes[r++]) {
        memcpy((char *)counts + r * count_bytes(self), message, count_bytes(self));
        size_t bytes = group->receive_bytes[r] - header_bytes(self);
        memmove((sort_item *)self->inbox.data + self->hints_received, message + header_bytes(self),
                bytes);
        self->hints_received += bytes / sizeof(sort_item);
        self->any_cold_rows |= collective_value(group, r) != 0;
    }
}

status device_agree(void *context, status mine, const uint32_t *send_counts,
                    uint32_t *receive_counts)
{
    device_engine *self = context;
    collective *group = &self->store->group;
    if (!send_counts) return collective_agree(group, mine, self->signature, 0);
    if (mine == STATUS_OK) mine = compose(self, send_counts);
    self->hint_count = 0;
    TRY(collective_announce(group, mine, self->signature, !tier_is_empty(self->store->shard.cold),
                            &self->inbox));
    TRY(collective_exchange(group, self->outbox.data, self->inbox.data));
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
    collective *group = &((device_engine *)context)->store->group;
    /* These arrays outlive an operation that is given up on. */
    memcpy(group->send_bytes, send_bytes, group->comm->ranks * sizeof *send_bytes);
    memcpy(group->receive_bytes, receive_bytes, group->comm->ranks * sizeof *receive_bytes);
    if (!stream) return collective_exchange(group, send, receive);
    return comm_exchange_device(group->comm, send, group->send_bytes, receive, group->receive_bytes,
                                *stream);
}
