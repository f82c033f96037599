#include "bench/train/histories.h"

#include "kvstore/base/alloc.h"

#include <search.h>
#include <stdlib.h>

/* The previous item of a user's first example. Its row learns what newcomers choose. */
static const uint64_t NO_ITEM = UINT64_MAX;

typedef struct last_item {
    uint64_t user, item;
} last_item;

status histories_open(histories *seen, log_schema *schema)
{
    seen->user_field = schema_find_role(schema, ROLE_USER);
    seen->item_field = schema_find_role(schema, ROLE_ITEM);
    if (seen->user_field == MAX_FIELDS || seen->item_field == MAX_FIELDS)
        return FAIL(
            STATUS_INVALID_ARGUMENT,
            "retrieval needs a field named `user` and one named `item`; --columns names them");
    *schema = (log_schema){
        schema->format_name, schema->has_times, RETRIEVAL_FIELDS, {"user", "item", "previous"}};
    return STATUS_OK;
}

void histories_close(histories *seen)
{
    tdestroy(seen->last_items, free);
    seen->last_items = NULL;
}

static int compare_users(const void *left, const void *right)
{
    const last_item *a = left, *b = right;
    return (a->user > b->user) - (a->user < b->user);
}

status histories_add(histories *seen, example *row)
{
    uint64_t user = row->ids[seen->user_field], item = row->ids[seen->item_field];
    last_item *first;
    TRY(ALLOC(first, 1));
    *first = (last_item){user, NO_ITEM};
    last_item **last = tsearch(first, &seen->last_items, compare_users);
    if (!last || *last != first) free(first);
    if (!last) return FAIL(STATUS_NO_MEMORY, "out of memory for the users' last items");
    row->ids[USER_FIELD] = user;
    row->ids[ITEM_FIELD] = item;
    row->ids[PREVIOUS_FIELD] = (*last)->item;
    (*last)->item = item;
    return STATUS_OK;
}
