#include "kvstore/reader/removed.h"

/* The hashes whose rows have died in the newer checkpoint. Most have only been written again. */
typedef struct candidates {
    uint64_t hashes[PIECE_ROWS * PIECE_ROWS];
    bool exists[PIECE_ROWS * PIECE_ROWS];
    size_t count, capacity;
} candidates;

static status add_candidate(void *context, const streamed_row *row, bool *resident)
{
    candidates *found = context;
    *resident = false;
    if (found->count == found->capacity) return STATUS_INTERRUPTED;
    found->exists[found->count] = false;
    found->hashes[found->count++] = row->hash;
    return STATUS_OK;
}

static status note_existing(void *found, uint64_t place, const row_record *record, uint64_t address)
{
    (void)record;
    (void)address;
    ((candidates *)found)->exists[place] = true;
    return STATUS_OK;
}

status removals_next(removal_search *self, size_t capacity, uint64_t *hashes, size_t *count)
{
    candidates found;
    row_stream stream = {self->range, .only_table = &self->older_table, add_candidate, &found,
                         .position = &self->position};
    const disk_reader *base = removals_base(self) ? self->newer : NULL;
    *count = 0;
    for (bool has_more = true; has_more && *count < capacity;) {
        found.count = 0;
        found.capacity = MIN(capacity - *count, COUNT_OF(found.hashes));
        status result = reader_stream(self->older, &stream, base);
        has_more = result == STATUS_INTERRUPTED;
        if (!has_more) TRY(result);
        TRY(reader_fetch(self->newer, self->newer_table, found.hashes, found.count, note_existing,
                         &found));
        for (size_t i = 0; i < found.count; i++)
            if (!found.exists[i]) hashes[(*count)++] = found.hashes[i];
        has_more &= *count <= capacity / 2;
    }
    return STATUS_OK;
}
