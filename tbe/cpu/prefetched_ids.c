#include "tbe/cpu/prefetched_ids.h"

#include <stdlib.h>

status prefetched_ids_next(prefetched_ids *self, uint32_t table_count, uint32_t table, id_set **set)
{
    if (!self->tables) TRY(ALLOC(self->tables, table_count));
    self->table_count = table_count;
    prefetched_table *kept = &self->tables[table];
    /* A set that has been taken is reused first, so that one is enough if batches do not overlap.
     */
    for (unsigned i = PREFETCHED_BATCHES; i--;)
        if (!kept->sets[i].total) kept->next = i;
    *set = &kept->sets[kept->next];
    (*set)->total = 0;
    kept->next = (kept->next + 1) % PREFETCHED_BATCHES;
    return STATUS_OK;
}

static bool has_ids_of(const id_set *set, const call_plan *plan, uint32_t t, const uint64_t *ids)
{
    if (!set->total || set->total != plan->tables[t].id_count) return false;
    FOR_FEATURES_OF (feature, plan, t)
        if (!id_set_has_ids(set, feature->table_start, ids + feature->first_id, feature->id_count))
            return false;
    return true;
}

bool prefetched_ids_take(prefetched_ids *self, const call_plan *plan, uint32_t t,
                         const uint64_t *ids, id_set *set)
{
    for (unsigned i = 0; self->tables && i < PREFETCHED_BATCHES; i++) {
        id_set *kept = &self->tables[plan->tables[t].index].sets[i], found = *kept;
        if (!has_ids_of(kept, plan, t, ids)) continue;
        *kept = (id_set){.memory = set->memory};
        *set = found;
        return true;
    }
    return false;
}

size_t prefetched_ids_bytes(prefetched_ids *self, bool freeing)
{
    size_t bytes = 0;
    for (uint32_t t = 0; t < self->table_count; t++)
        for (unsigned i = 0; i < PREFETCHED_BATCHES; i++)
            bytes += buffers_bytes((buffer *[]){&self->tables[t].sets[i].memory}, 1, freeing);
    if (!freeing) return bytes;
    free(self->tables);
    *self = (prefetched_ids){0};
    return 0;
}
