/* The shard's part in a change of policy. */
#include "kvstore/memory/table.h"

void shard_set_usage_rules(row_shard *shard, uint32_t table, decay_rule decay, uint32_t admit_after)
{
    shard_apply_uses(shard, table);
    shard->tables[table].decay = decay;
    shard->tables[table].admit_after = admit_after;
    shard->tables[table].has_probation = false; /* until the next check */
}

void shard_set_probation(row_shard *shard, uint32_t table, bool applies)
{
    shard->tables[table].has_probation = applies;
}

void shard_resize_disk(row_shard *shard, size_t budget, uint64_t limit)
{
    disk_settings settings = {.budget = budget, .limit = limit};
    shard->buffer_bytes = write_buffer_share(&settings);
    tier_resize(shard->tier, &settings);
}
