/* Checkpoints: what has changed between a kept one and the one that a reader serves. */
#include "kvstore/reader/removed.h"
#include "tbe/api/call.h"
#include "tbe/checkpoint/choose.h"

#include <stdlib.h>
#include <unistd.h>

/* Of a reader's budget. It only sizes the filters and the buffers of a second index. */
enum { CHANGES_DIVISOR = 8 };

/* It has readers of its own, so it needs no lock on the store, and a refresh does not disturb it.
 */
struct ebb_change_list {
    pid_t process;
    checkpoint_reader older, newer;
    row_shape shape;
    removal_search removals;
    stream_position position; /* among the written rows */
    failure broken;
};

static status open_reader(const ebb_store *store, const chosen_checkpoint *chosen, bool with_index,
                          checkpoint_reader *reader)
{
    rank_span ranks = checkpoint_served_ranks(&store->group, &chosen->stored);
    disk_settings disk = {store->reader->budget / CHANGES_DIVISOR,
                          .direct_reads = store->catalog.config.direct_reads};
    return checkpoint_reader_open_unverified(chosen, ranks.first, ranks.last, &disk, with_index,
                                             reader);
}

static status choose_served(ebb_store *store, const char *table, chosen_checkpoint *chosen)
{
    uint32_t index;
    TRY(api_enter(store, "changes", ACCESS_SHARED));
    chosen->id = store->reader->served.id;
    uint64_t identity = store->reader->served.identity;
    TRY((status)api_leave(store, catalog_find_table(&store->catalog, table, &index)));
    status result = checkpoint_pin(chosen->path, chosen->id, &chosen->pin);
    if (result == STATUS_OK)
        result = checkpoint_read_manifest(chosen->path, chosen->id, &chosen->stored);
    if (result != STATUS_OK && result != STATUS_NOT_FOUND) return result;
    if (result == STATUS_OK && checkpoint_identity(chosen) == identity) return STATUS_OK;
    return FAIL(STATUS_NOT_FOUND, "the checkpoint that is served is no longer in %s: refresh first",
                chosen->path);
}

static status open_list(ebb_store *store, const ebb_changes_options *options,
                        chosen_checkpoint *older, chosen_checkpoint *newer, ebb_change_list *list)
{
    TRY(choose_served(store, options->table, newer));
    TRY(checkpoint_choose_since(options->since, older));
    TRY(open_reader(store, older, false, &list->older));
    TRY(open_reader(store, newer, true, &list->newer));
    uint32_t number = manifest_find_table(&newer->stored, options->table);
    list->shape = newer->stored.tables[number].shape;
    list->removals = (removal_search){
        list->older.rows, list->newer.rows, manifest_find_table(&older->stored, options->table),
        number,
        .range =
            store->group.routed ? owner_range(store->comm.rank, store->comm.ranks) : ALL_HASHES};
    return STATUS_OK;
}

ebb_status ebb_changes(ebb_store *store, const ebb_changes_options *options, ebb_change_list **list)
{
    ebb_changes_options wanted;
    API_TRY(require(list, "list"));
    *list = NULL;
    API_TRY(api_check(store, "changes"));
    API_TRY(IMPORT(&wanted, options, "options"));
    if (!store->reader)
        return (ebb_status)FAIL(STATUS_BAD_STATE, "changes is only for a readonly store");
    ebb_change_list *made;
    API_TRY(ALLOC(made, 1));
    made->process = store->process;
    chosen_checkpoint older = NO_CHECKPOINT(store->path), newer = NO_CHECKPOINT(store->path);
    failure outcome;
    failure_capture(&outcome, open_list(store, &wanted, &older, &newer, made));
    checkpoint_release(&older);
    checkpoint_release(&newer);
    if (outcome.code == STATUS_OK)
        *list = made;
    else
        ebb_changes_close(made);
    return (ebb_status)failure_raise(&outcome);
}

typedef struct chunk {
    const row_shape *shape;
    size_t capacity, count;
    uint64_t *hashes;
    float *values;
} chunk;

static status add_row(void *context, const streamed_row *row, bool *resident)
{
    chunk *out = context;
    *resident = false;
    if (out->count == out->capacity) return STATUS_INTERRUPTED;
    float *values = out->values + out->count * out->shape->dim;
    if (record_weights(row->record))
        widen_weights(record_weights(row->record), out->shape, values);
    else
        memset(values, 0, out->shape->dim * sizeof *values);
    out->hashes[out->count++] = row->hash;
    return STATUS_OK;
}

static status fill_chunk(ebb_change_list *list, chunk *out, bool *removed)
{
    removal_search *search = &list->removals;
    row_stream stream = {search->range, .only_table = &search->newer_table, add_row, out,
                         .position = &list->position};
    status result = reader_stream(search->newer, &stream, removals_base(search));
    if (result != STATUS_INTERRUPTED) TRY(result);
    *removed = !out->count;
    return *removed ? removals_next(search, out->capacity, out->hashes, &out->count) : STATUS_OK;
}

ebb_status ebb_changes_next(ebb_change_list *list, size_t capacity, uint64_t *ids, float *values,
                            size_t *count, bool *removed)
{
    API_TRY(require(list, "list"));
    API_TRY(require(ids, "ids"));
    API_TRY(require(values, "values"));
    API_TRY(require(count, "count"));
    API_TRY(require(removed, "removed"));
    if (!capacity) return (ebb_status)FAIL(STATUS_INVALID_ARGUMENT, "capacity is 0");
    if (list->process != getpid())
        return (ebb_status)FAIL(STATUS_BAD_STATE, "a forked child does not inherit changes");
    /* A failure loses the rows that were under way, so the list must not go on after one. */
    API_TRY(failure_raise(&list->broken));
    chunk out = {&list->shape, capacity, 0, ids, values};
    failure_capture(&list->broken, fill_chunk(list, &out, removed));
    API_TRY(failure_raise(&list->broken));
    for (*count = 0; *count < out.count; ++*count) ids[*count] = id_of_hash(ids[*count]);
    return EBB_OK;
}

void ebb_changes_close(ebb_change_list *list)
{
    if (!list || list->process != getpid()) return;
    checkpoint_reader_close(&list->older);
    checkpoint_reader_close(&list->newer);
    free(list);
}
