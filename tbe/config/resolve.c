/* Fills in defaults and overrides, and makes the checks that involve more than one key. */
#include "kvstore/base/budget.h"
#include "tbe/config/draft.h"
#include "tbe/config/words.h"

#include <inttypes.h>
#include <stdlib.h>

/* The limit on names keeps what settings_describe writes small enough to be read back. */
enum { MAX_TOTAL_NAME_BYTES = 4 << 20 };

/* A table's keys over the top level's. For the top level itself, both are the same. */
typedef struct view {
    const ebb_config *config;
    const scope *own;
    const scope *top;
} view;

/* A table that has its own `expire` or ID_COUNT inherits no part of it: conditions and targets make
 * sense only together. */
static const scope *scope_of(const view *keys, config_key key)
{
    config_key section = key_rules[key].parent;
    bool as_a_whole = section == KEY_EXPIRE || section == KEY_ID_COUNT;
    return keys->own->values[as_a_whole ? section : key].is_set ? keys->own : keys->top;
}

static const given *find(const view *keys, config_key key)
{
    return &scope_of(keys, key)->values[key];
}

#define VALUE_OR(keys, key, field, fallback)                                                       \
    (find(keys, key)->is_set ? find(keys, key)->field : (fallback))
#define REFUSE_KEY(keys, key, ...)                                                                 \
    REFUSE((keys)->config, find(keys, key)->from, scope_name((keys)->config, scope_of(keys, key)), \
           key, __VA_ARGS__)

static status resolve_init(const view *keys, initializer *init)
{
    const given *type = find(keys, KEY_INIT_TYPE);
    *init = (initializer){.type = VALUE_OR(keys, KEY_INIT_TYPE, choice, INIT_UNIFORM)};
    for (config_key key = KEY_INIT_LOW; key <= KEY_INIT_STD; key++) {
        init_type owner = key <= KEY_INIT_HIGH ? INIT_UNIFORM : INIT_NORMAL;
        const given *value = find(keys, key);
        /* A later layer may change the type, and leave an earlier one's values behind. */
        if (owner != init->type && value->is_set && value->from.source >= type->from.source)
            return REFUSE_KEY(keys, key, "expected only with type: %s",
                              key_rules[KEY_INIT_TYPE].choices[owner]);
    }
    if (init->type == INIT_NORMAL) {
        init->mean = (float)VALUE_OR(keys, KEY_INIT_MEAN, number, 0);
        init->std = (float)VALUE_OR(keys, KEY_INIT_STD, number, 0.01);
    } else if (init->type == INIT_UNIFORM) {
        init->low = (float)VALUE_OR(keys, KEY_INIT_LOW, number, -0.01);
        init->high = (float)VALUE_OR(keys, KEY_INIT_HIGH, number, 0.01);
    }
    if (init->low <= init->high) return STATUS_OK;
    return REFUSE_KEY(keys, KEY_INIT, "expected low (%s) to be at most high (%s)",
                      print_float(init->low).chars, print_float(init->high).chars);
}

static optimizer_settings resolve_optimizer(const view *keys)
{
    return (optimizer_settings){
        .type = VALUE_OR(keys, KEY_OPTIMIZER_TYPE, choice, OPTIMIZER_ROWWISE_ADAGRAD),
        .lr = VALUE_OR(keys, KEY_LR, number, 0.01),
        .eps = VALUE_OR(keys, KEY_EPS, number, 1e-8),
        .beta1 = VALUE_OR(keys, KEY_BETA1, number, 0.9),
        .beta2 = VALUE_OR(keys, KEY_BETA2, number, 0.999),
        .weight_decay = VALUE_OR(keys, KEY_WEIGHT_DECAY, number, 0),
        .initial_accumulator = VALUE_OR(keys, KEY_INITIAL_ACCUMULATOR, number, 0),
        .l1 = VALUE_OR(keys, KEY_L1, number, 0),
        .l2 = VALUE_OR(keys, KEY_L2, number, 0),
        .beta = VALUE_OR(keys, KEY_BETA, number, 0)};
}

static status resolve_id_count(const view *keys, table_policy *policy)
{
    if (!VALUE_OR(keys, KEY_ID_COUNT, on, false)) return STATUS_OK;
    if (!find(keys, KEY_ID_COUNT_ABOVE)->is_set)
        return REFUSE_KEY(keys, KEY_ID_COUNT, "expected an `above`, as in {above: 10M}");
    policy->rows_above = find(keys, KEY_ID_COUNT_ABOVE)->count;
    policy->rows_target = VALUE_OR(keys, KEY_ID_COUNT_TARGET, count, policy->rows_above * 4 / 5);
    if (policy->rows_target <= policy->rows_above) return STATUS_OK;
    return REFUSE_KEY(keys, KEY_ID_COUNT_TARGET,
                      "expected at most `above` (%" PRIu64 "), but got %" PRIu64,
                      policy->rows_above, policy->rows_target);
}

/* `expire.triggers` lists the rounds that may forget. With no condition beside it, in a `drop`
 * table that has an ID_COUNT, forgetting means dropping down to the count's target. */
static void resolve_rounds(table_policy *policy)
{
    uint32_t listed = policy->expire_triggers;
    bool drops = policy->action == ACTION_DROP;
    bool only_to_target = listed && drops && policy->rows_above && !expiry_is_set(&policy->expire);
    policy->expires_in = listed ? listed : TRIGGER_ANY;
    policy->counts_in =
        TRIGGER_MANUAL | (only_to_target ? listed & ~(uint32_t)TRIGGER_ID_COUNT : 0);
    policy->drops_in = only_to_target ? listed : drops ? TRIGGER_ANY : 0;
    policy->drops_for_memory = drops && !only_to_target;
}

static status resolve_policy(const view *keys, table_policy *policy)
{
    duration half_life = find(keys, KEY_HALF_LIFE)->span, ttl = find(keys, KEY_TTL)->span;
    if (half_life.length > 0 && ttl.length > 0 && half_life.unit != ttl.unit)
        return REFUSE_KEY(keys, scope_of(keys, KEY_TTL) == keys->own ? KEY_TTL : KEY_HALF_LIFE,
                          "expected a table's durations all in steps or all in time, but "
                          "half_life is %s and ttl is %s",
                          print_duration(half_life).chars, print_duration(ttl).chars);
    int order = VALUE_OR(keys, KEY_ORDER, choice, CHOICE_AUTO_ORDER);
    *policy = (table_policy){
        .order = order == CHOICE_AUTO_ORDER ? ORDER_LRU : (eviction_order)order,
        .order_is_auto = order == CHOICE_AUTO_ORDER,
        .action = VALUE_OR(keys, KEY_ACTION, choice, ACTION_SPILL),
        .decay = {ttl.length > 0 ? ttl.unit : half_life.unit, half_life.length},
        .expire = {ttl.length, find(keys, KEY_MIN_COUNT)->number, find(keys, KEY_MIN_L2)->number},
        .expire_triggers = (uint32_t)find(keys, KEY_EXPIRE_TRIGGERS)->count,
        .admit_after = (uint32_t)VALUE_OR(keys, KEY_ADMIT_AFTER, count, 1),
        .min_rows = find(keys, KEY_MIN_ROWS)->count};
    TRY(resolve_id_count(keys, policy));
    resolve_rounds(policy);
    return STATUS_OK;
}

static status resolve_table(const view *keys, table_settings *table)
{
    table->optimizer = resolve_optimizer(keys);
    table->names_lr = find(keys, KEY_LR)->is_set;
    table->shape.dim = (uint32_t)find(keys, KEY_DIM)->count;
    table->expected_rows = find(keys, KEY_ROWS)->count;
    table->shape.type = VALUE_OR(keys, KEY_DTYPE, choice, DTYPE_FP32);
    table->shape.state_floats = optimizer_state_floats(table->optimizer.type, table->shape.dim);
    TRY(resolve_init(keys, &table->init));
    return resolve_policy(keys, &table->policy);
}

static uint32_t feature_count(const scope *table)
{
    return MAX(table->values[KEY_FEATURES].features.count, 1);
}

static given_feature feature_at(const ebb_config *config, const scope *table, uint32_t index)
{
    const given *list = &table->values[KEY_FEATURES];
    if (!list->is_set) return (given_feature){.name = table->values[KEY_NAME]};
    return ((const given_feature *)config->features.bytes.data)[list->features.first + index];
}

typedef struct named_feature {
    const char *name;
    const char *table;
    origin from;
    uint32_t index;
} named_feature;

static int compare_features(const void *left, const void *right)
{
    const named_feature *a = left, *b = right;
    int order = strcmp(a->name, b->name);
    return order ? order : (a->index > b->index) - (a->index < b->index);
}

static status check_unique(const ebb_config *config, named_feature *features, uint32_t count)
{
    qsort(features, count, sizeof *features, compare_features);
    for (uint32_t i = 1; i < count; i++)
        if (strcmp(features[i].name, features[i - 1].name) == 0)
            return REFUSE(config, features[i].from, features[i].table, KEY_FEATURES,
                          "expected a feature name of its own, but table %s already has \"%s\"",
                          features[i - 1].table, features[i].name);
    return STATUS_OK;
}

static status resolve_features(const view *keys, uint32_t table, settings *resolved,
                               named_feature *named)
{
    for (uint32_t i = 0; i < feature_count(keys->own); i++) {
        given_feature from = feature_at(keys->config, keys->own, i);
        uint32_t index = resolved->feature_count++;
        feature_settings *feature = &resolved->features[index];
        TRY(alloc_string(&feature->name, draft_string(keys->config, from.name.string)));
        feature->table = table;
        feature->pool =
            from.pool.is_set ? from.pool.choice : VALUE_OR(keys, KEY_POOLING, choice, POOLING_SUM);
        feature->names_pooling = from.pool.is_set || find(keys, KEY_POOLING)->is_set;
        named[index] =
            (named_feature){feature->name, resolved->tables[table].name, from.name.from, index};
    }
    return STATUS_OK;
}

static status refuse_missing_dim(const ebb_config *config, const scope *table)
{
    nearest_name nearest = {.typed = scope_name(config, table)};
    for (uint32_t i = 0; i < layer_table_count(&config->merged); i++) {
        const scope *other = layer_table(&config->merged, i);
        if (other->values[KEY_DIM].is_set) nearest_name_offer(&nearest, scope_name(config, other));
    }
    origin from = table->values[KEY_NAME].from;
    if (!nearest.name) return REFUSE(config, from, nearest.typed, KEY_ROOT, "a table needs a dim");
    return REFUSE(config, from, nearest.typed, KEY_ROOT, "a table needs a dim. Did you mean %s?",
                  nearest.name);
}

/* Puts the tables in order, and counts their features. */
static status survey_tables(const ebb_config *config, const scope **ordered, uint32_t *features)
{
    size_t name_bytes = 0;
    uint32_t next_without_dim = config->tables_with_dims;
    for (uint32_t i = 0; i < layer_table_count(&config->merged); i++) {
        const scope *table = layer_table(&config->merged, i);
        ordered[table->values[KEY_DIM].is_set ? table->position : next_without_dim++] = table;
        *features += feature_count(table);
        for (uint32_t f = 0; f < feature_count(table); f++)
            name_bytes += strlen(draft_string(config, feature_at(config, table, f).name.string));
        if (*features > MAX_FEATURES || name_bytes > MAX_TOTAL_NAME_BYTES)
            return REFUSE(config, table->values[KEY_NAME].from, NULL, KEY_TABLES,
                          "too many features: the limit is %d, with %d MiB of names", MAX_FEATURES,
                          MAX_TOTAL_NAME_BYTES >> 20);
    }
    return STATUS_OK;
}

static status fill_tables(const ebb_config *config, const scope **ordered, named_feature **named,
                          settings *resolved)
{
    uint32_t tables = layer_table_count(&config->merged), features = 0;
    TRY(survey_tables(config, ordered, &features));
    TRY(ALLOC(resolved->tables, tables));
    TRY(ALLOC(resolved->features, features));
    TRY(ALLOC(*named, features));
    for (uint32_t i = 0; i < tables; i++) {
        view keys = {config, ordered[i], &config->merged.top};
        table_settings *table = &resolved->tables[resolved->table_count++];
        TRY(alloc_string(&table->name, scope_name(config, keys.own)));
        TRY(resolve_table(&keys, table));
        TRY(resolve_features(&keys, i, resolved, *named));
    }
    return check_unique(config, *named, features);
}

static status resolve_tables(const ebb_config *config, settings *resolved)
{
    const scope **ordered;
    named_feature *named = NULL;
    TRY(ALLOC(ordered, layer_table_count(&config->merged)));
    status result = fill_tables(config, ordered, &named, resolved);
    free(named);
    free(ordered);
    return result;
}

/* size * factor, rounded to print as people would write it, but never rounded past `size`. */
static amount scale_amount(amount size, double factor)
{
    double scaled = size.value * factor;
    scaled = size.is_fraction ? round(scaled * 1e12) / 1e12 : round(scaled);
    scaled = factor > 1 ? MAX(scaled, size.value) : MIN(scaled, size.value);
    double most = size.is_fraction ? 1 : key_rules[KEY_FREE_MEM_TARGET].most;
    return (amount){MIN(scaled, most), size.is_fraction};
}

/* The trigger's threshold is key + 1, and its target is key + 2. */
static status resolve_memory_trigger(const view *keys, config_key key, memory_trigger *trigger)
{
    bool of_free = key == KEY_FREE_MEM;
    config_key threshold = key + 1, target = key + 2;
    trigger->on = VALUE_OR(keys, key, on, of_free);
    if (!trigger->on && !of_free) return STATUS_OK;
    if (!of_free && !find(keys, threshold)->is_set)
        return REFUSE_KEY(keys, key, "expected an `above`, as in {above: 6GiB}");
    trigger->threshold =
        VALUE_OR(keys, threshold, size, ((amount){DEFAULT_BELOW_PERCENT / 100.0, true}));
    trigger->target =
        VALUE_OR(keys, target, size, scale_amount(trigger->threshold, of_free ? 1.5 : 0.8));
    double excess = trigger->target.value - trigger->threshold.value;
    /* A size and a percentage can be compared only on the machine. */
    if (trigger->target.is_fraction != trigger->threshold.is_fraction) return STATUS_OK;
    if (of_free ? excess >= 0 : excess <= 0) return STATUS_OK;
    return REFUSE_KEY(keys, target, "expected at %s `%s` (%s), but got %s",
                      of_free ? "least" : "most", key_rules[threshold].name,
                      print_size(trigger->threshold).chars, print_size(trigger->target).chars);
}

static bool needs_iteration(const table_policy *policy)
{
    return (expiry_is_set(&policy->expire) ? policy->expires_in : policy->counts_in) &
           TRIGGER_ITERATION;
}

static bool anything_expires(const settings *resolved)
{
    for (uint32_t i = 0; i < resolved->table_count; i++)
        if (needs_iteration(&resolved->tables[i].policy)) return true;
    return !resolved->table_count && needs_iteration(&resolved->defaults.policy);
}

static status resolve_eviction(const view *keys, bool expires, eviction_policy *policy)
{
    uint32_t interval = (uint32_t)VALUE_OR(keys, KEY_CHECK_INTERVAL, count, DEFAULT_CHECK_INTERVAL);
    policy->check_interval = interval;
    policy->check_lag = (uint32_t)VALUE_OR(keys, KEY_CHECK_LAG, count, MIN(1, interval - 1));
    if (policy->check_lag >= interval)
        return REFUSE_KEY(keys, KEY_CHECK_LAG,
                          "expected at most check_interval - 1 (%u), but got %u", interval - 1,
                          policy->check_lag);
    policy->spread = (uint32_t)find(keys, KEY_SPREAD)->count;
    policy->local = find(keys, KEY_SYNC)->choice != 0;
    if (VALUE_OR(keys, KEY_ITERATION, on, expires))
        policy->iteration_every = VALUE_OR(keys, KEY_ITERATION_EVERY, count,
                                           round_up(DEFAULT_ITERATION_STEPS, MAX(interval, 1)));
    if (policy->iteration_every % MAX(interval, 1) != 0)
        return REFUSE_KEY(keys, KEY_ITERATION_EVERY,
                          "expected a multiple of check_interval (%u), but got %" PRIu64, interval,
                          policy->iteration_every);
    TRY(resolve_memory_trigger(keys, KEY_FREE_MEM, &policy->free_mem));
    TRY(resolve_memory_trigger(keys, KEY_MEM_UTIL, &policy->mem_util));
    /* As in FBGEMM, a FREE_MEM that is listed as forgetting fires only at multiples of N. */
    policy->checks_in_cold_start = (policy->free_mem.on || policy->mem_util.on) &&
                                   !(find(keys, KEY_EXPIRE_TRIGGERS)->count & TRIGGER_FREE_MEM);
    return STATUS_OK;
}

static status resolve_path(const view *keys, config_key key, char **path)
{
    uint32_t string = find(keys, key)->string;
    return string ? alloc_string(path, draft_string(keys->config, string)) : STATUS_OK;
}

static status resolve_all(const ebb_config *config, settings *resolved)
{
    const view *keys = &(view){config, &config->merged.top, &config->merged.top};
    *resolved = (settings){.keep_checkpoints = (uint32_t)find(keys, KEY_KEEP_CHECKPOINTS)->count,
                           .seed = find(keys, KEY_SEED)->count,
                           .threads = (uint32_t)find(keys, KEY_THREADS)->count,
                           .cuda_device = VALUE_OR(keys, KEY_DEVICE, choice, -1),
                           .caller_routes = find(keys, KEY_ROUTING)->choice != 0,
                           .mean_gradients = find(keys, KEY_GRADIENT_REDUCE)->choice == 0,
                           .timeout_seconds = VALUE_OR(keys, KEY_TIMEOUT, span.length, 600),
                           .memory_limit = find(keys, KEY_MEMORY_LIMIT)->size,
                           .disk_limit = find(keys, KEY_DISK_LIMIT)->size,
                           .direct_reads = find(keys, KEY_DIRECT_READS)->on,
                           .device_memory =
                               VALUE_OR(keys, KEY_MEMORY_DEVICE, size, ((amount){0.25, true}))};
    TRY(resolve_path(keys, KEY_PATH, &resolved->path));
    TRY(resolve_path(keys, KEY_SCRATCH, &resolved->scratch));
    TRY(resolve_table(keys, &resolved->defaults));
    TRY(resolve_tables(config, resolved));
    return resolve_eviction(keys, anything_expires(resolved), &resolved->eviction);
}

status settings_resolve_policy(const ebb_config *config, settings *resolved)
{
    status result = resolve_all(config, resolved);
    if (result != STATUS_OK) settings_free(resolved);
    return result;
}

static status check_quantized(const view *keys)
{
    dtype type = VALUE_OR(keys, KEY_DTYPE, choice, DTYPE_FP32);
    if (!dtype_is_quantized(type) || resolve_optimizer(keys).type == OPTIMIZER_NONE)
        return STATUS_OK;
    return REFUSE_KEY(keys, KEY_DTYPE,
                      "%s rows cannot be trained, so their table needs `optimizer: none`",
                      dtype_name(type));
}

status settings_resolve(const ebb_config *config, settings *resolved)
{
    *resolved = (settings){0};
    for (uint32_t i = 0; i < layer_table_count(&config->merged); i++) {
        const scope *table = layer_table(&config->merged, i);
        if (!table->values[KEY_DIM].is_set) return refuse_missing_dim(config, table);
        TRY(check_quantized(&(view){config, table, &config->merged.top}));
    }
    return settings_resolve_policy(config, resolved);
}

void settings_free(settings *resolved)
{
    for (uint32_t i = 0; i < resolved->table_count; i++) free(resolved->tables[i].name);
    for (uint32_t i = 0; i < resolved->feature_count; i++) free(resolved->features[i].name);
    free(resolved->tables);
    free(resolved->features);
    free(resolved->path);
    free(resolved->scratch);
    *resolved = (settings){0};
}
