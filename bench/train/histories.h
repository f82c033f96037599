/* Turns a log's rows into the examples of the retrieval task, by keeping each user's last item. */
#pragma once

#include "bench/logs/layout.h"

/* An example's ids. The previous item is that of the user's last example. */
enum { USER_FIELD, ITEM_FIELD, PREVIOUS_FIELD, RETRIEVAL_FIELDS };

typedef struct histories {
    size_t user_field, item_field; /* in the log */
    void *last_items;              /* a tree of tsearch(3) */
} histories;

/* Replaces the log's fields in `schema` with those above. Zero `seen` first. */
status histories_open(histories *seen, log_schema *schema);
void histories_close(histories *seen);

/* Replaces the row's ids with those above. */
status histories_add(histories *seen, example *row);
