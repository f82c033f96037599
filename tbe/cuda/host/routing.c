#include "tbe/cuda/host/routing.h"

static collective *group_of(const device_engine *self)
{
    return self->base.parts.group;
}

status routing_keep_waiting(void *context, double seconds)
{
    return comm_watch(group_of(context)->comm, seconds);
}

status routing_exchange(void *context, const void *send, const uint64_t *send_bytes, void *receive,
                        const uint64_t *receive_bytes, void *const *stream)
{
    collective *group = group_of(context);
    /* Copied, since an abandoned exchange may read the sizes after the caller has returned. */
    memcpy(group->send_bytes, send_bytes, group->comm->ranks * sizeof *send_bytes);
    memcpy(group->receive_bytes, receive_bytes, group->comm->ranks * sizeof *receive_bytes);
    if (!stream) return collective_exchange(group, send, receive);
    return comm_exchange_device(group->comm, send, group->send_bytes, receive, group->receive_bytes,
                                *stream);
}

status routing_agree(device_engine *self, status own)
{
    collective *group = group_of(self);
    return group->routed ? collective_agree(group, own, self->signature, 0) : own;
}

/* The most keys that this rank sends to one rank, or gets from one. */
static uint32_t most_keys(const batch_traffic *traffic, uint32_t ranks)
{
    uint32_t most = 0;
    for (uint32_t r = 0; r < ranks; r++) {
        uint32_t asked = 0, served = 0;
        for (uint32_t t = 0; t < traffic->table_count; t++) {
            asked += traffic_at(traffic, r, t)->asked;
            served += traffic_at(traffic, r, t)->served;
        }
        most = MAX(most, MAX(asked, served));
    }
    return most;
}

/* An allocation can fail, which takes another exchange to agree on. */
static status make_room(device_engine *self, const batch_traffic *traffic)
{
    collective *group = group_of(self);
    uint32_t most = most_keys(traffic, group->comm->ranks);
    uint32_t room = MAX(self->key_room, most + most / 4 + 64);
    self->key_room = 0; /* a failure may lose the old buffer */
    TRY(collective_agree(group, self->library->reserve_keys(self->gpu, room), self->signature,
                         room));
    for (uint32_t r = 0; r < group->comm->ranks; r++)
        room = MIN(room, (uint32_t)collective_value(group, r));
    self->key_room = room;
    return STATUS_OK;
}

status routing_announce_keys(device_engine *self, status own, const uint32_t *key_starts)
{
    router *routes = &self->base.routes;
    batch_traffic *traffic = &self->spare->base.traffic;
    uint32_t ranks = routes->group->comm->ranks, tables = shard_table_count(routes->shard);
    if (own == STATUS_OK) own = traffic_reset(traffic, ranks, tables);
    if (own == STATUS_OK)
        own = buffer_reserve(&self->key_counts, sizeof(uint32_t) * ranks * tables);
    if (own != STATUS_OK) return routing_agree(self, own);
    for (uint32_t i = 0; i < ranks * tables; i++)
        traffic_at(traffic, i / tables, i % tables)->asked = key_starts[i + 1] - key_starts[i];
    routes->lacks_room = most_keys(traffic, ranks) >= self->key_room;
    TRY(router_exchange(routes, traffic, router_compose(routes, traffic, false), self->signature));
    uint32_t *counts = self->key_counts.data;
    for (uint32_t i = 0; i < ranks * tables; i++)
        counts[i] = traffic_at(traffic, i / tables, i % tables)->served;
    return routes->any_lacks_room ? make_room(self, traffic) : STATUS_OK;
}

status routing_hint(device_engine *self, const batch_rows *keys)
{
    router *routes = &self->base.routes;
    uint32_t tables = shard_table_count(routes->shard);
    for (uint32_t i = 0; i < routes->group->comm->ranks * tables; i++)
        TRY(router_prefetch(routes, i % tables, keys->hashes + keys->starts[i],
                            keys->starts[i + 1] - keys->starts[i]));
    return STATUS_OK;
}
