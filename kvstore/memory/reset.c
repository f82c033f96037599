/* Emptying a shard: for good, or so that a checkpoint can fill it anew. */
#include "kvstore/memory/probation.h"

#include <stdlib.h>

void shard_reset(row_shard *shard)
{
    shard_clear_upper_cache(shard);
    for (row_table *table = shard->tables; table < shard->tables + shard->table_count; table++) {
        ASSERT(!table->pinned);
        probation_free(shard, table);
        table->has_probation = false;
        table->early_rows = table->early_step = 0;
        table->pending_rule = (expiry_rule){0};
        for (int set = 0; set < SETS; set++) row_set_clear(&table->sets[set]);
    }
    tier_destroy(shard->tier);
    shard->tier = NULL;
}

void shard_destroy(row_shard *shard)
{
    if (!shard) return;
    for (row_table *table = shard->tables; table < shard->tables + shard->table_count; table++) {
        ASSERT(!table->pinned);
        probation_free(shard, table);
        for (int set = 0; set < SETS; set++) row_set_free(&table->sets[set]);
    }
    tier_destroy(shard->tier);
    record_map_free(&shard->fill_queue);
    pthread_mutex_destroy(&shard->fill_lock);
    free(shard->tables);
    free(shard);
}
