/* The shard's part in a change of policy. */
#include "kvstore/memory/table.h"

status shard_retire_expiry(row_shard *shard)
{
    return tier_retire_rules(shard->cold);
}

void shard_set_usage_rules(row_shard *shard, uint32_t table, decay_rule decay, uint32_t admit_after)
{
    shard->tables[table].decay = decay;
    shard->tables[table].admit_after = admit_after;
}

void shard_resize_disk(row_shard *shard, size_t budget, uint64_t limit)
{
    tier_resize(shard->cold, budget, limit);
}
