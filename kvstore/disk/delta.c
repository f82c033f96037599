#include "kvstore/disk/delta.h"

#include <stdlib.h>

typedef struct old_run {
    uint64_t first_address, end_address;
    const uint64_t *live; /* in the later checkpoint, or NULL if that lacks the run */
} old_run;

status delta_create(const run_set *previous, const run_set *next, run_delta *delta)
{
    TRY(ALLOC(delta->runs, previous->run_count));
    for (; delta->count < previous->run_count; delta->count++) {
        const run *old = run_at(previous, delta->count), *heir = run_of(next, old->first_address);
        bool is_same = heir && blob_is_inherited(heir->file) && heir->number == old->number &&
                       heir->first_address == old->first_address && heir->rows == old->rows;
        delta->runs[delta->count] = (old_run){old->first_address, old->first_address + old->rows,
                                              is_same ? heir->live : NULL};
    }
    return STATUS_OK;
}

void delta_free(run_delta *delta)
{
    free(delta->runs);
    *delta = (run_delta){0};
}

uint64_t delta_find(const run_delta *delta, uint32_t low_half)
{
    if (!delta->count) return NO_ADDRESS;
    uint64_t first = delta->runs[0].first_address, found = NO_ADDRESS;
    for (uint64_t address = first + (uint32_t)(low_half - first);
         address < delta->runs[delta->count - 1].end_address; address += UINT64_C(1) << 32) {
        const old_run *holder = delta->runs;
        for (size_t left = delta->count; left > 1; left -= left / 2)
            holder += holder[left / 2].first_address <= address ? left / 2 : 0;
        if (address >= holder->end_address) continue;
        if (found != NO_ADDRESS ||
            !bit_at(holder->live, (uint32_t)(address - holder->first_address)))
            return NO_ADDRESS;
        found = address;
    }
    return found;
}
