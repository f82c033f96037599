#include "kvstore/disk/supersede.h"

#include <stdlib.h>

/* Finding one key costs about as much as scanning this many blocks. */
enum { BLOCKS_PER_FIND = 2 };

status supersede_begin(superseding *self, uint64_t entry_count)
{
    TRY(alloc_zeroed(&self->cursors, self->older->count, sizeof(segment_cursor *)));
    for (uint32_t s = 0; s < self->older->count; s++) {
        if (self->older->items[s]->block_count > BLOCKS_PER_FIND * entry_count) continue;
        TRY(ALLOC(self->cursors[s], 1));
        TRY(cursor_seek(self->cursors[s], self->older->items[s], 0, 0));
    }
    return STATUS_OK;
}

void supersede_end(superseding *self)
{
    for (uint32_t s = 0; self->cursors && s < self->older->count; s++) free(self->cursors[s]);
    free(self->cursors);
}

static status scan_for(segment_cursor *cursor, const index_entry *entries, size_t count,
                       uint64_t *addresses)
{
    for (size_t i = 0; i < count; i++) {
        while (cursor->entry && entry_precedes(cursor->entry, &entries[i]))
            TRY(cursor_next(cursor));
        if (addresses[i] == NO_ADDRESS && cursor->entry &&
            entries_match(cursor->entry, &entries[i]))
            addresses[i] = cursor->entry->address;
    }
    return STATUS_OK;
}

static status find_each(run_set *set, const segment *part, const index_entry *entries, size_t count,
                        uint64_t *addresses)
{
    bool wanted[PIECE_ROWS];
    pthread_mutex_lock(&set->lock);
    for (size_t i = 0; i < count; i++)
        wanted[i] = addresses[i] == NO_ADDRESS &&
                    filter_may_hold(&part->filter, filter_key(entries[i].table, entries[i].hash));
    pthread_mutex_unlock(&set->lock);
    for (size_t i = 0; i < count; i++)
        if (wanted[i]) TRY(segment_find(part, entries[i].table, entries[i].hash, &addresses[i]));
    return STATUS_OK;
}

status supersede(superseding *self, const index_entry *entries, size_t count)
{
    run_set *set = self->set;
    uint64_t old[PIECE_ROWS] = {NO_ADDRESS};
    for (uint32_t s = self->older->count; s--;)
        TRY(self->cursors[s] ? scan_for(self->cursors[s], entries, count, old)
                             : find_each(set, self->older->items[s], entries, count, old));
    pthread_mutex_lock(&set->lock);
    for (size_t i = 0; i < count; i++) {
        run *holder = run_of(set, old[i]);
        if (holder) row_kill(set, holder, (uint32_t)(old[i] - holder->first_address), self->epoch);
    }
    pthread_mutex_unlock(&set->lock);
    return STATUS_OK;
}
