#include "tbe/store/progress.h"

#include "kvstore/row/hash.h"

uint64_t progress_table_steps(const training_progress *progress, uint32_t table)
{
    int64_t steps = (int64_t)progress->now.step - 1 + progress->step_offsets[table];
    return (uint64_t)CLAMP(steps, 0, (int64_t)MAX_TABLE_STEPS);
}

void progress_set_table_steps(training_progress *progress, uint32_t table, uint64_t steps)
{
    progress->step_offsets[table] = (int64_t)steps - ((int64_t)progress->now.step - 1);
}

update_rule progress_update_rule(const training_progress *progress, const table_catalog *catalog,
                                 uint32_t table)
{
    optimizer_settings optimizer = catalog->config.tables[table].optimizer;
    optimizer.lr = progress->learning_rates[table];
    return update_rule_at(&optimizer, progress_table_steps(progress, table) + 1,
                          hash_combine(catalog->table_keys[table], progress->updates));
}
