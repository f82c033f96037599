#include "tbe/store/progress.h"

#include "kvstore/row/hash.h"

status progress_end_step(training_progress *progress, double seconds)
{
    double origin = progress->clock_started ? progress->clock_origin : seconds;
    if (!isfinite(seconds) || seconds - origin >= UINT32_MAX)
        return FAIL(STATUS_INVALID_ARGUMENT,
                    "now is %g, but must be in seconds, and within 136 years of the first step's",
                    seconds);
    if (progress->now.step == UINT32_MAX - 1)
        return FAIL(STATUS_BAD_STATE, "a store takes at most %u steps", UINT32_MAX - 2);
    progress->clock_started = true;
    progress->clock_origin = origin;
    if (seconds - origin > progress->now.second)
        progress->now.second = (uint32_t)(seconds - origin);
    progress->now.step++;
    return STATUS_OK;
}

update_rule progress_update_rule(const training_progress *progress, const table_catalog *catalog,
                                 uint32_t table)
{
    optimizer_settings optimizer = catalog->config.tables[table].optimizer;
    optimizer.lr = progress->learning_rates[table];
    return update_rule_at(&optimizer, progress->now.step,
                          hash_combine(catalog->table_keys[table], progress->updates));
}
