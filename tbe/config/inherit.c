#include "tbe/config/inherit.h"

#include "tbe/config/draft.h"

#include <stdlib.h>

/* `merged` borrows its names from the other two. */
typedef struct inheritance {
    const ebb_config *own;
    settings asked, stored, merged;
} inheritance;

/* A table's features, which lie side by side. */
typedef struct feature_span {
    const feature_settings *first, *end;
} feature_span;

static uint32_t table_index(const settings *config, const char *name)
{
    uint32_t t = 0;
    while (t < config->table_count && strcmp(config->tables[t].name, name) != 0) t++;
    return t;
}

static feature_span features_of(const settings *config, uint32_t table)
{
    const feature_settings *first = config->features, *last = first + config->feature_count;
    while (first->table != table) first++;
    const feature_settings *end = first;
    while (end < last && end->table == table) end++;
    return (feature_span){first, end};
}

static void take_named(const scope *keys, const table_settings *asked, table_settings *table)
{
    const given *named = keys->values;
    const optimizer_settings *optimizer = &asked->optimizer;
    if (named[KEY_DIM].is_set) table->shape.dim = asked->shape.dim;
    if (named[KEY_DTYPE].is_set) table->shape.type = asked->shape.type;
    if (named[KEY_INIT].is_set) table->init = asked->init;
    if (named[KEY_OPTIMIZER_TYPE].is_set) table->optimizer.type = optimizer->type;
    if (named[KEY_LR].is_set) table->optimizer.lr = optimizer->lr;
    if (named[KEY_EPS].is_set) table->optimizer.eps = optimizer->eps;
    if (named[KEY_BETA1].is_set) table->optimizer.beta1 = optimizer->beta1;
    if (named[KEY_BETA2].is_set) table->optimizer.beta2 = optimizer->beta2;
    if (named[KEY_WEIGHT_DECAY].is_set) table->optimizer.weight_decay = optimizer->weight_decay;
    if (named[KEY_INITIAL_ACCUMULATOR].is_set)
        table->optimizer.initial_accumulator = optimizer->initial_accumulator;
    if (named[KEY_L1].is_set) table->optimizer.l1 = optimizer->l1;
    if (named[KEY_L2].is_set) table->optimizer.l2 = optimizer->l2;
    if (named[KEY_BETA].is_set) table->optimizer.beta = optimizer->beta;
}

/* That of the stored feature of this name, or else the one that all the table's features share. */
static status stored_pooling(feature_span stored, feature_settings *feature)
{
    bool all_alike = true;
    for (const feature_settings *each = stored.first; each < stored.end; each++) {
        feature->pool = each->pool;
        if (strcmp(each->name, feature->name) == 0) return STATUS_OK;
        all_alike &= each->pool == stored.first->pool;
    }
    if (all_alike) return STATUS_OK;
    return FAIL(STATUS_INCOMPATIBLE,
                "the checkpoint has no feature \"%s\", and those of its table pool in different "
                "ways: give it a `pooling`",
                feature->name);
}

static status add_features(inheritance *job, const scope *keys, feature_span asked,
                           feature_span stored)
{
    const given *list = &keys->values[KEY_FEATURES], *of_table = &keys->values[KEY_POOLING];
    const given_feature *listed = job->own->features.bytes.data;
    feature_span source = list->is_set ? asked : stored;
    for (size_t i = 0; source.first + i < source.end; i++) {
        feature_settings *feature = &job->merged.features[job->merged.feature_count++];
        *feature = source.first[i];
        feature->table = job->merged.table_count;
        if (list->is_set && listed[list->features.first + i].pool.is_set) continue;
        if (of_table->is_set)
            feature->pool = (pooling)of_table->choice;
        else if (list->is_set)
            TRY(stored_pooling(stored, feature));
    }
    return STATUS_OK;
}

static status add_table(inheritance *job, const char *name)
{
    static const scope no_keys;
    uint32_t stored = table_index(&job->stored, name), asked = table_index(&job->asked, name);
    if (stored == job->stored.table_count)
        return FAIL(STATUS_INCOMPATIBLE, "the checkpoint has no table \"%s\"", name);
    const scope *keys = layer_find_table(job->own, &job->own->merged, name);
    table_settings *table = &job->merged.tables[job->merged.table_count];
    *table = job->stored.tables[stored];
    if (keys) take_named(keys, &job->asked.tables[asked], table);
    feature_span inherited = features_of(&job->stored, stored);
    TRY(add_features(job, keys ? keys : &no_keys,
                     keys ? features_of(&job->asked, asked) : inherited, inherited));
    job->merged.table_count++;
    return STATUS_OK;
}

status settings_of_text(const char *yaml, settings *resolved)
{
    ebb_config *config;
    TRY((status)ebb_config_create(&config));
    status result = (status)ebb_config_parse(config, yaml);
    if (result == STATUS_OK) result = settings_resolve(config, resolved);
    config_free(config);
    return result;
}

static status describe_merged(inheritance *job, const char *stored, char **json)
{
    TRY(settings_resolve_policy(job->own, &job->asked));
    TRY(settings_of_text(stored, &job->stored));
    const settings *listed = config_defined_tables(job->own) ? &job->asked : &job->stored;
    TRY(ALLOC(job->merged.tables, listed->table_count));
    TRY(ALLOC(job->merged.features, job->asked.feature_count + job->stored.feature_count));
    for (uint32_t t = 0; t < listed->table_count; t++) TRY(add_table(job, listed->tables[t].name));
    return settings_describe(&job->merged, DESCRIBE_TABLES, json);
}

status config_inherit(const ebb_config *own, const char *stored, ebb_config **whole,
                      settings *resolved)
{
    inheritance job = {.own = own};
    char *json = NULL;
    status result = describe_merged(&job, stored, &json);
    if (result == STATUS_OK) result = config_copy(own, whole);
    if (result == STATUS_OK) result = (status)ebb_config_parse(*whole, json);
    if (result == STATUS_OK) result = settings_resolve(*whole, resolved);
    free(json);
    free(job.merged.tables);
    free(job.merged.features);
    settings_free(&job.asked);
    settings_free(&job.stored);
    return result;
}

#define OPEN_ANEW ", and refresh cannot change that: open a new reader"

status settings_check_serves_alike(const settings *served, const settings *next)
{
    for (uint32_t f = 0; f < MAX(served->feature_count, next->feature_count); f++) {
        if (f == next->feature_count)
            return FAIL(STATUS_INCOMPATIBLE, "the checkpoint lacks the feature \"%s\"" OPEN_ANEW,
                        served->features[f].name);
        const feature_settings *then = &served->features[f], *now = &next->features[f];
        const char *table = next->tables[now->table].name;
        if (f == served->feature_count || strcmp(then->name, now->name) != 0 ||
            strcmp(served->tables[then->table].name, table) != 0)
            return FAIL(STATUS_INCOMPATIBLE,
                        "the checkpoint adds or moves the feature \"%s\" of table \"%s\"" OPEN_ANEW,
                        now->name, table);
        if (then->pool != now->pool)
            return FAIL(STATUS_INCOMPATIBLE,
                        "the checkpoint has pooling %s for \"%s\" in place of %s" OPEN_ANEW,
                        key_rules[KEY_POOLING].choices[now->pool], now->name,
                        key_rules[KEY_POOLING].choices[then->pool]);
    }
    return STATUS_OK;
}
