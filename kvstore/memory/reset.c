/* Emptying a trainer's shard, so that a checkpoint can fill it anew. */
#include "kvstore/memory/table.h"

void shard_reset(row_shard *shard)
{
    if (shard->upper) shard->upper->clear(shard->upper_context);
    for (row_table *table = shard->tables; table < shard->tables + shard->table_count; table++) {
        ASSERT(!table->pinned);
        table->pending_rule = (expiry_rule){0};
        for (int set = 0; set < SETS; set++) row_set_clear(&table->sets[set]);
    }
    tier_destroy(shard->tier);
    shard->tier = NULL;
}
