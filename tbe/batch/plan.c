#include "tbe/batch/plan.h"

#include "kvstore/row/hash.h"

#include <inttypes.h>

#define REFUSE(...) FAIL(STATUS_INVALID_ARGUMENT, __VA_ARGS__)

status require(const void *argument, const char *name)
{
    return argument ? STATUS_OK : FAIL(STATUS_INVALID_ARGUMENT, "%s is NULL", name);
}

status require_ids(const uint64_t *ids, size_t count)
{
    if (count > MAX_IDS_PER_CALL)
        return FAIL(STATUS_INVALID_ARGUMENT, "a call takes at most %d ids, not %zu",
                    MAX_IDS_PER_CALL, count);
    return count ? require(ids, "ids") : STATUS_OK;
}

static status check_counts(const ebb_input *input, size_t features)
{
    if (!features || features > MAX_FEATURES)
        return REFUSE("a call names 1 to %d features, not %zu", MAX_FEATURES, features);
    if (input->num_ids > MAX_IDS_PER_CALL || input->num_offsets > MAX_IDS_PER_CALL)
        return REFUSE("a call takes at most %d ids and as many offsets, not %zu and %zu",
                      MAX_IDS_PER_CALL, input->num_ids, input->num_offsets);
    if (input->num_ids && !input->ids) return REFUSE("ids is NULL");
    if (!input->offsets || !input->num_offsets)
        return REFUSE("there are no offsets: %zu features of B samples need %zu*B + 1", features,
                      features);
    if ((input->num_offsets - 1) % features)
        return REFUSE("offsets has %zu entries, but %zu features of B samples need %zu*B + 1",
                      input->num_offsets, features, features);
    return STATUS_OK;
}

static status allot(call_plan *plan, size_t features, size_t config_tables)
{
    TRY(buffer_reserve(&plan->memory, features * (sizeof(plan_feature) + sizeof(plan_table)) +
                                          config_tables * sizeof(uint32_t)));
    plan->features = plan->memory.data;
    plan->tables = (plan_table *)(plan->features + features);
    plan->place_of_table = (uint32_t *)(plan->tables + features);
    memset(plan->place_of_table, 0xff, config_tables * sizeof(uint32_t));
    plan->feature_count = (uint32_t)features;
    plan->table_count = 0;
    plan->pooled_width = plan->signature = 0;
    return STATUS_OK;
}

static void link_features(call_plan *plan)
{
    for (uint32_t f = plan->feature_count; f-- > 0;) {
        plan_feature *feature = &plan->features[f];
        feature->table = plan->place_of_table[feature->table];
        feature->next = plan->tables[feature->table].first_feature;
        plan->tables[feature->table].first_feature = f;
    }
}

status plan_features(call_plan *plan, const table_catalog *catalog, const ebb_input *input)
{
    const settings *config = &catalog->config;
    size_t features = input->features ? input->num_features : config->feature_count;
    TRY(check_counts(input, features));
    TRY(allot(plan, features, config->table_count));
    plan->samples = (input->num_offsets - 1) / features;
    plan->id_count = input->num_ids;

    for (uint32_t f = 0; f < features; f++) {
        uint32_t index = f;
        if (input->features) TRY(catalog_find_feature(catalog, input->features[f], &index));
        const feature_settings *named = &config->features[index];
        uint32_t dim = config->tables[named->table].shape.dim;
        plan->features[f] = (plan_feature){.name = named->name,
                                           .table = named->table,
                                           .pool = named->pool,
                                           .column = plan->pooled_width};
        if (named->pool != POOLING_NONE) plan->pooled_width += dim;
        plan->signature = hash_combine(plan->signature, index);
        if (plan->place_of_table[named->table] != NOT_IN_PLAN) continue;
        plan->place_of_table[named->table] = plan->table_count;
        plan->tables[plan->table_count++] = (plan_table){named->table, dim, NOT_IN_PLAN, 0};
    }
    link_features(plan);
    return STATUS_OK;
}

static status explain_bad_offsets(const int64_t *offsets, size_t last, size_t id_count)
{
    if (offsets[0] != 0) return REFUSE("offsets[0] is %" PRId64 ", but must be 0", offsets[0]);
    for (size_t i = 1; i <= last; i++) {
        if (offsets[i] < 0) return REFUSE("offsets[%zu] is negative: %" PRId64, i, offsets[i]);
        if (offsets[i] < offsets[i - 1])
            return REFUSE("offsets[%zu] is %" PRId64 ", less than the %" PRId64
                          " before it: offsets must not decrease",
                          i, offsets[i], offsets[i - 1]);
        if ((size_t)offsets[i] > id_count)
            return REFUSE("offsets[%zu] is %" PRId64 ", past the end of the %zu ids", i, offsets[i],
                          id_count);
    }
    return REFUSE("offsets[%zu] is %" PRId64 ", but the last must be the number of ids, %zu", last,
                  offsets[last], id_count);
}

status plan_offsets(call_plan *plan, const int64_t *offsets)
{
    size_t last = plan->feature_count * plan->samples;
    uint64_t signs = 0;
    for (size_t i = 1; i <= last; i++)
        signs |= (uint64_t)offsets[i] | ((uint64_t)offsets[i] - (uint64_t)offsets[i - 1]);
    if (signs >> 63 || offsets[0] != 0 || (size_t)offsets[last] != plan->id_count)
        return explain_bad_offsets(offsets, last, plan->id_count);
    plan_place_features(plan, offsets, plan->samples);
    return STATUS_OK;
}

void plan_place_features(call_plan *plan, const int64_t *starts, size_t stride)
{
    for (uint32_t f = 0; f < plan->feature_count; f++) {
        plan_feature *feature = &plan->features[f];
        plan_table *table = &plan->tables[feature->table];
        feature->first_id = (size_t)starts[f * stride];
        feature->id_count = (size_t)starts[(f + 1) * stride] - feature->first_id;
        feature->first_bag = 0;
        feature->bag_count = plan->samples;
        feature->table_start = table->id_count;
        table->id_count += feature->id_count;
    }
}

size_t bags_that_fit(const int64_t *offsets, size_t count, size_t most)
{
    size_t fitting = 1;
    while (fitting < count) {
        size_t middle = (fitting + count + 1) / 2;
        if ((size_t)(offsets[middle] - offsets[0]) <= most)
            fitting = middle;
        else
            count = middle - 1;
    }
    return fitting;
}

/* Gives the feature its next ids, at most `most`. Returns false if it has more. */
static bool cut_feature(const call_plan *plan, plan_feature *feature, const int64_t *offsets,
                        size_t most, plan_cursor *cursor)
{
    size_t first = (size_t)(feature - plan->features) * plan->samples, end = first + plan->samples;
    if (cursor->bag >= end) return true;
    size_t bags = cursor->id > (size_t)offsets[cursor->bag]
                      ? 1
                      : bags_that_fit(offsets + cursor->bag, end - cursor->bag, most);
    size_t ids = (size_t)offsets[cursor->bag + bags] - cursor->id;
    feature->first_bag = cursor->bag - first;
    feature->bag_count = bags;
    feature->first_id = cursor->id;
    feature->id_count = MIN(ids, most);
    cursor->id += feature->id_count;
    if (ids <= most) cursor->bag += bags;
    return cursor->bag == end;
}

void plan_next_piece(call_plan *plan, const int64_t *offsets, size_t bytes, size_t id_bytes,
                     size_t dim_bytes, plan_cursor *cursor)
{
    for (uint32_t t = 0; t < plan->table_count; t++) plan->tables[t].id_count = 0;
    size_t left = bytes;
    cursor->is_done = true;
    for (plan_feature *feature = plan->features; feature < plan->features + plan->feature_count;
         feature++) {
        plan_table *table = &plan->tables[feature->table];
        size_t each = id_bytes + dim_bytes * table->dim;
        feature->id_count = feature->bag_count = 0;
        if (cursor->is_done)
            cursor->is_done = cut_feature(plan, feature, offsets, MAX(left / each, 1), cursor);
        left -= MIN(feature->id_count * each, left);
        feature->table_start = table->id_count;
        table->id_count += feature->id_count;
    }
}

status plan_check_arrays(const call_plan *plan, const char *what, const void *pooled,
                         size_t pooled_len, const float *const *rows)
{
    if (pooled_len != plan->samples * plan->pooled_width)
        return REFUSE("the pooled %s has %zu floats, but must have %zu x %zu", what, pooled_len,
                      plan->samples, plan->pooled_width);
    if (pooled_len && !pooled) return REFUSE("the pooled %s is NULL", what);
    for (uint32_t f = 0; f < plan->feature_count; f++) {
        const plan_feature *feature = &plan->features[f];
        if (feature->pool == POOLING_NONE && feature->id_count && !(rows && rows[f]))
            return REFUSE("feature \"%s\" has `pooling: none`, but no %s array for its rows",
                          feature->name, what);
    }
    return STATUS_OK;
}

status plan_check_scores(const call_plan *plan, const table_catalog *catalog,
                         const ebb_input *input)
{
    for (uint32_t t = 0; !input->scores && !input->no_touch && t < plan->table_count; t++) {
        const table_settings *table = &catalog->config.tables[plan->tables[t].index];
        if (table->policy.order == ORDER_SCORE && plan->tables[t].id_count)
            return REFUSE("table \"%s\" has `order: score`, so forward needs scores", table->name);
    }
    return STATUS_OK;
}

status check_finite(const cpu_kernels *kernels, status code, const char *what, const float *values,
                    size_t count)
{
    if (!values || kernels->all_finite(values, count)) return STATUS_OK;
    size_t at = 0;
    while (at + 1 < count && isfinite(values[at])) at++;
    return FAIL(code, "%s[%zu] is not finite: %g", what, at, (double)values[at]);
}
