#include "tbe/store/progress.h"

#include "kvstore/row/hash.h"

update_rule progress_update_rule(const training_progress *progress, const table_catalog *catalog,
                                 uint32_t table)
{
    optimizer_settings optimizer = catalog->config.tables[table].optimizer;
    optimizer.lr = progress->learning_rates[table];
    return update_rule_at(&optimizer, progress->now.step,
                          hash_combine(catalog->table_keys[table], progress->updates));
}
