/* Rows by id. */
#include "kvstore/base/clock.h"
#include "tbe/api/call.h"
#include "tbe/batch/read.h"
#include "tbe/batch/write.h"

ebb_status ebb_read(ebb_store *store, const char *table, const uint64_t *ids, size_t count,
                    const ebb_rows *rows)
{
    uint32_t index;
    ebb_rows out;
    API_TRY(api_enter(store, "read", ACCESS_EXCLUSIVE));
    status result = catalog_find_table(&store->catalog, table, &index);
    if (result == STATUS_OK) result = IMPORT(&out, rows, "rows");
    if (result == STATUS_OK) result = require_ids(ids, count);
    if (result == STATUS_OK) result = read_rows(&store->parts, index, ids, count, &out);
    return api_leave(store, result);
}

ebb_status ebb_write(ebb_store *store, const char *table, const uint64_t *ids, size_t count,
                     const ebb_rows *rows)
{
    uint32_t index;
    ebb_rows in;
    API_TRY(api_enter(store, "write", ACCESS_WRITER));
    status result = catalog_find_table(&store->catalog, table, &index);
    if (result == STATUS_OK) result = IMPORT(&in, rows, "rows");
    if (result == STATUS_OK) result = require_ids(ids, count);
    if (result == STATUS_OK) {
        table_usage before = monitor_begin_load(&store->monitor, index);
        result = write_rows(&store->parts, &store->progress, index, ids, count, &in);
        monitor_end_load(&store->monitor, index, before);
    }
    store->trainer->changed |= result == STATUS_OK && count;
    return api_leave(store, result);
}

ebb_status ebb_erase_with(ebb_store *store, const char *table, const uint64_t *ids, size_t count,
                          const ebb_erase_options *options, uint64_t *found)
{
    uint32_t index;
    ebb_erase_options wanted;
    API_TRY(api_enter(store, "erase", ACCESS_WRITER));
    status result = catalog_find_table(&store->catalog, table, &index);
    if (result == STATUS_OK) result = IMPORT(&wanted, options, "options");
    if (result == STATUS_OK) result = require_ids(ids, count);
    if (result == STATUS_OK && count && !wanted.no_purge)
        store->progress.purged_at = wall_seconds();
    if (result == STATUS_OK)
        result = erase_rows(&store->parts, index, ids, count, !wanted.no_purge, found);
    store->trainer->changed |= result == STATUS_OK && count;
    return api_leave(store, result);
}

ebb_status ebb_erase(ebb_store *store, const char *table, const uint64_t *ids, size_t count)
{
    return ebb_erase_with(store, table, ids, count,
                          &(ebb_erase_options){.size = sizeof(ebb_erase_options)}, NULL);
}

ebb_status ebb_items(ebb_store *store, const char *table, ebb_cursor *cursor, size_t capacity,
                     uint64_t *ids, const ebb_rows *rows, size_t *count)
{
    uint32_t index;
    ebb_rows out;
    API_TRY(require(cursor, "cursor"));
    API_TRY(require(ids, "ids"));
    API_TRY(require(count, "count"));
    if (!capacity) return (ebb_status)FAIL(STATUS_INVALID_ARGUMENT, "capacity is 0");
    API_TRY(api_enter(store, "items", ACCESS_EXCLUSIVE));
    *count = 0;
    status result = catalog_find_table(&store->catalog, table, &index);
    if (result == STATUS_OK) result = IMPORT(&out, rows, "rows");
    if (result == STATUS_OK)
        result = read_items(&store->parts, index, cursor, capacity, ids, &out, count);
    return api_leave(store, result);
}

ebb_status ebb_owner(const ebb_store *store, const uint64_t *ids, size_t count, int32_t *ranks)
{
    API_TRY(require(store, "the store"));
    API_TRY(require_ids(ids, count));
    if (count) API_TRY(require(ranks, "ranks"));
    for (size_t i = 0; i < count; i++)
        ranks[i] = (int32_t)hash_owner(hash_of_id(ids[i]), store->comm.ranks);
    return EBB_OK;
}
