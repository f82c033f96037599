#include "tbe/batch/router.h"

#include "kvstore/base/budget.h"
#include "kvstore/base/sort.h"

#include <stdlib.h>

/* The value in an exchange's header: the rank's piece in bytes, and then these flags. */
enum { HAS_DISK_ROWS = 1, GOES_ON = 2, LACKS_ROOM = 4, FLAG_BITS = 3 };

status traffic_reset(batch_traffic *traffic, uint32_t ranks, uint32_t table_count)
{
    size_t bytes = (size_t)ranks * (table_count + 1) * sizeof(traffic_cell);
    TRY(buffer_reserve(&traffic->cells, bytes));
    memset(traffic->cells.data, 0, bytes);
    traffic->table_count = table_count;
    return STATUS_OK;
}

size_t router_piece_bytes(const router *self)
{
    return MAX(self->least_piece_bytes, LEAST_PIECE_BYTES);
}

size_t router_bytes(router *self, bool freeing)
{
    if (freeing) {
        buffer_free(&self->outbox);
        buffer_free(&self->hints);
        self->hint_count = 0;
    }
    return self->outbox.capacity + self->hints.capacity + first_messages_bytes(&self->group->first);
}

/* ---- Messages. Lengths count routed_ids ---- */

static size_t header_length(const batch_traffic *traffic)
{
    return divide_up((traffic->table_count + 1) * sizeof(uint32_t), sizeof(routed_id));
}

static size_t part_length(const router *self, const batch_traffic *traffic, uint32_t t,
                          uint32_t count)
{
    return self->with_ids || t == traffic->table_count ? count : 0;
}

status router_compose(router *self, batch_traffic *traffic, bool with_ids)
{
    uint32_t ranks = self->group->comm->ranks, tables = traffic->table_count;
    const routed_id *hints = self->hints.data;
    self->with_ids = with_ids;
    for (size_t i = 0; i < self->hint_count; i++)
        traffic_at(traffic, hash_owner(hints[i].hash, ranks), tables)->asked++;
    size_t length = 0;
    for (uint32_t r = 0; r < ranks; r++) {
        size_t start = length;
        length += header_length(traffic);
        for (uint32_t t = 0; t <= tables; t++) {
            traffic_at(traffic, r, t)->message = length;
            length += part_length(self, traffic, t, traffic_at(traffic, r, t)->asked);
        }
        self->group->send_bytes[r] = (length - start) * sizeof(routed_id);
    }
    TRY(buffer_reserve(&self->outbox, length * sizeof(routed_id)));
    routed_id *outbox = self->outbox.data;
    for (uint32_t r = 0; r < ranks; r++) {
        uint32_t *counts =
            memset(outbox + traffic_at(traffic, r, 0)->message - header_length(traffic), 0,
                   header_length(traffic) * sizeof(routed_id));
        for (uint32_t t = 0; t <= tables; t++) counts[t] = traffic_at(traffic, r, t)->asked;
    }
    for (size_t i = 0; i < self->hint_count; i++)
        outbox[traffic_at(traffic, hash_owner(hints[i].hash, ranks), tables)->message++] = hints[i];
    return STATUS_OK;
}

status router_exchange(router *self, batch_traffic *traffic, status own, uint64_t signature)
{
    collective *group = self->group;
    self->hint_count = 0;
    size_t piece_bytes = headroom_piece_bytes(self->room);
    uint64_t value = piece_bytes << FLAG_BITS | (self->goes_on ? GOES_ON : 0) |
                     (self->lacks_room ? LACKS_ROOM : 0) |
                     (shard_uses_disk(self->shard) ? HAS_DISK_ROWS : 0);
    TRY(collective_deliver(group, own, signature, value, self->outbox.data));
    self->any_disk_rows = self->any_goes_on = self->any_lacks_room = false;
    self->least_piece_bytes = piece_bytes;
    for (uint32_t r = 0; r < group->comm->ranks; r++) {
        value = collective_value(group, r);
        self->any_disk_rows |= (value & HAS_DISK_ROWS) != 0;
        self->any_goes_on |= (value & GOES_ON) != 0;
        self->any_lacks_room |= (value & LACKS_ROOM) != 0;
        self->least_piece_bytes = MIN(self->least_piece_bytes, value >> FLAG_BITS);
        size_t at = group->receive_bytes[r] / sizeof(routed_id);
        const uint32_t *counts = (const uint32_t *)((const routed_id *)group->first.in.data + at);
        at += header_length(traffic);
        for (uint32_t t = 0; t <= traffic->table_count; t++) {
            traffic_at(traffic, r, t)->served = counts[t];
            traffic_at(traffic, r, t)->message = at;
            at += part_length(self, traffic, t, counts[t]);
        }
    }
    return STATUS_OK;
}

/* ---- Prefetching ---- */

/* The items' keys are tables, and their values hashes. The room for sorting them then holds one
 * table's hashes at a time. */
static status prefetch_items(row_shard *shard, sort_item *items, size_t total)
{
    sort_items(items, total);
    uint64_t *hashes = (uint64_t *)(items + total);
    for (size_t i = 0, count = 0; i < total; i++) {
        hashes[count++] = items[i].value;
        if (i + 1 < total && items[i + 1].key == items[i].key) continue;
        TRY(shard_prefetch(shard, (uint32_t)items[i].key, hashes, count));
        count = 0;
    }
    return STATUS_OK;
}

void router_read_hints(router *self, const batch_traffic *traffic)
{
    uint32_t ranks = self->group->comm->ranks;
    size_t total = 0;
    for (uint32_t r = 0; r < ranks; r++)
        total += traffic_at(traffic, r, traffic->table_count)->served;
    sort_item *items;
    if (!total || !shard_uses_disk(self->shard) || !headroom_fits_prefetch(self->room, total) ||
        ALLOC(items, 2 * total) != STATUS_OK)
        return;
    for (size_t r = 0, at = 0; r < ranks; r++) {
        const traffic_cell *cell = traffic_at(traffic, (uint32_t)r, traffic->table_count);
        const routed_id *hints = router_received(self, cell);
        for (size_t i = 0; i < cell->served; i++)
            items[at++] = (sort_item){hints[i].count, hints[i].hash};
    }
    (void)prefetch_items(self->shard, items, total);
    free(items);
}

bool router_may_prefetch(const router *self)
{
    return self->group->routed ? self->any_disk_rows : shard_uses_disk(self->shard);
}

status router_prefetch(router *self, uint32_t table, const uint64_t *hashes, size_t count)
{
    if (!self->group->routed) return shard_prefetch(self->shard, table, hashes, count);
    /* The rest of a large prefetch is left out.
     */
    size_t most = PREFETCH_PIECES * router_piece_bytes(self) / CALL_BYTES_PER_ID;
    count = MIN(count, most - MIN(self->hint_count, most));
    TRY(buffer_extend(&self->hints, (self->hint_count + count) * sizeof(routed_id)));
    for (size_t i = 0; i < count; i++)
        ((routed_id *)self->hints.data)[self->hint_count++] = (routed_id){hashes[i], table, 0};
    return STATUS_OK;
}
