/* Settings as JSON that reads back to the same settings. */
#include "tbe/config/keys.h"
#include "tbe/config/settings.h"
#include "tbe/config/units.h"

#include <inttypes.h>
#include <stdio.h>

typedef struct writer {
    text out;
    int depth;
    bool is_first; /* in the innermost map */
} writer;

static void put_key(writer *json, config_key key)
{
    if (!json->is_first) text_append(&json->out, json->depth == 1 ? "," : ", ");
    text_append(&json->out, "%s\"%s\": ", json->depth == 1 ? "\n  " : "", key_rules[key].name);
    json->is_first = false;
}

/* KEY_ROOT opens a map that has no key. */
static void open_map(writer *json, config_key key)
{
    if (key != KEY_ROOT) put_key(json, key);
    text_append(&json->out, "{");
    json->depth++;
    json->is_first = true;
}

static void close_map(writer *json)
{
    text_append(&json->out, --json->depth ? "}" : "\n}\n");
    json->is_first = false;
}

static void put_string(writer *json, config_key key, const char *string)
{
    put_key(json, key);
    if (string)
        text_append_json(&json->out, string);
    else
        text_append(&json->out, "null");
}

static void put_choice(writer *json, config_key key, unsigned choice)
{
    put_string(json, key, key_rules[key].choices[choice]);
}

static bool put_zero_word(writer *json, config_key key, bool is_zero)
{
    if (!is_zero || !key_rules[key].zero_word) return false;
    put_string(json, key, key_rules[key].zero_word);
    return true;
}

static void put_count(writer *json, config_key key, uint64_t count)
{
    if (put_zero_word(json, key, count == 0)) return;
    put_key(json, key);
    text_append(&json->out, "%" PRIu64, count);
}

static void put_printed(writer *json, config_key key, printed number)
{
    put_key(json, key);
    text_append(&json->out, "%s", number.chars);
}

static void put_size(writer *json, config_key key, amount size)
{
    if (!put_zero_word(json, key, size.value == 0)) put_string(json, key, print_size(size).chars);
}

static void put_duration(writer *json, config_key key, double length, time_unit unit)
{
    if (put_zero_word(json, key, length == 0)) return;
    put_string(json, key, print_duration((duration){length, unit}).chars);
}

static void put_optimizer(writer *json, const optimizer_settings *optimizer)
{
    open_map(json, KEY_OPTIMIZER);
    put_choice(json, KEY_OPTIMIZER_TYPE, optimizer->type);
    put_printed(json, KEY_LR, print_number(optimizer->lr));
    put_printed(json, KEY_EPS, print_number(optimizer->eps));
    put_printed(json, KEY_BETA1, print_number(optimizer->beta1));
    put_printed(json, KEY_BETA2, print_number(optimizer->beta2));
    put_printed(json, KEY_WEIGHT_DECAY, print_number(optimizer->weight_decay));
    close_map(json);
}

/* True if the trigger is on, and so has a map to fill and close. */
static bool open_trigger(writer *json, config_key key, bool on)
{
    if (on)
        open_map(json, key);
    else
        put_string(json, key, "off");
    return on;
}

static void put_memory_trigger(writer *json, config_key key, const memory_trigger *trigger)
{
    if (!open_trigger(json, key, trigger->on)) return;
    put_size(json, key + 1, trigger->threshold);
    put_size(json, key + 2, trigger->target);
    close_map(json);
}

static void put_triggers(writer *json, const eviction_policy *shared, const table_policy *policy)
{
    open_map(json, KEY_TRIGGERS);
    if (shared) {
        put_memory_trigger(json, KEY_FREE_MEM, &shared->free_mem);
        put_memory_trigger(json, KEY_MEM_UTIL, &shared->mem_util);
    }
    if (open_trigger(json, KEY_ID_COUNT, policy->rows_above > 0)) {
        put_count(json, KEY_ID_COUNT_ABOVE, policy->rows_above);
        put_count(json, KEY_ID_COUNT_TARGET, policy->rows_target);
        close_map(json);
    }
    if (shared && open_trigger(json, KEY_ITERATION, shared->iteration_every > 0)) {
        put_count(json, KEY_ITERATION_EVERY, shared->iteration_every);
        close_map(json);
    }
    close_map(json);
}

/* `shared` is NULL inside a table. */
static void put_eviction(writer *json, const eviction_policy *shared, const table_policy *policy)
{
    open_map(json, KEY_EVICTION);
    if (shared) {
        put_count(json, KEY_CHECK_INTERVAL, shared->check_interval);
        put_count(json, KEY_CHECK_LAG, shared->check_lag);
        put_count(json, KEY_SPREAD, shared->spread);
        put_choice(json, KEY_SYNC, shared->local);
    }
    put_triggers(json, shared, policy);
    put_choice(json, KEY_ORDER, policy->order);
    put_choice(json, KEY_ACTION, policy->action);
    put_duration(json, KEY_HALF_LIFE, policy->decay.half_life, policy->decay.unit);
    const expiry *expire = &policy->expire;
    open_map(json, KEY_EXPIRE);
    if (expire->ttl > 0) put_duration(json, KEY_TTL, expire->ttl, policy->decay.unit);
    if (expire->min_count > 0) put_printed(json, KEY_MIN_COUNT, print_number(expire->min_count));
    if (expire->min_l2 > 0) put_printed(json, KEY_MIN_L2, print_number(expire->min_l2));
    close_map(json);
    put_count(json, KEY_ADMIT_AFTER, policy->admit_after);
    close_map(json);
}

static void put_init(writer *json, const initializer *init)
{
    open_map(json, KEY_INIT);
    put_choice(json, KEY_INIT_TYPE, init->type);
    if (init->type == INIT_UNIFORM) {
        put_printed(json, KEY_INIT_LOW, print_float(init->low));
        put_printed(json, KEY_INIT_HIGH, print_float(init->high));
    } else if (init->type == INIT_NORMAL) {
        put_printed(json, KEY_INIT_MEAN, print_float(init->mean));
        put_printed(json, KEY_INIT_STD, print_float(init->std));
    }
    close_map(json);
}

/* Moves *next past the table's features. */
static void put_features(writer *json, const settings *resolved, uint32_t table, uint32_t *next)
{
    put_key(json, KEY_FEATURES);
    for (uint32_t first = *next;
         *next < resolved->feature_count && resolved->features[*next].table == table; ++*next) {
        text_append(&json->out, *next == first ? "[" : ", ");
        open_map(json, KEY_ROOT);
        put_string(json, KEY_NAME, resolved->features[*next].name);
        put_choice(json, KEY_POOLING, resolved->features[*next].pool);
        close_map(json);
    }
    text_append(&json->out, "]");
}

static void put_tables(writer *json, const settings *resolved, bool with_policies)
{
    put_key(json, KEY_TABLES);
    text_append(&json->out, "[");
    uint32_t next_feature = 0;
    for (uint32_t i = 0; i < resolved->table_count; i++) {
        const table_settings *table = &resolved->tables[i];
        text_append(&json->out, "%s\n    ", i ? "," : "");
        open_map(json, KEY_ROOT);
        put_string(json, KEY_NAME, table->name);
        if (table->shape.dim) put_count(json, KEY_DIM, table->shape.dim);
        put_choice(json, KEY_DTYPE, table->shape.type);
        put_features(json, resolved, i, &next_feature);
        put_init(json, &table->init);
        put_optimizer(json, &table->optimizer);
        if (with_policies) put_eviction(json, NULL, &table->policy);
        close_map(json);
    }
    text_append(&json->out, resolved->table_count ? "\n  ]" : "]");
}

static void put_local(writer *json, const settings *resolved)
{
    put_string(json, KEY_PATH, resolved->path);
    put_string(json, KEY_SCRATCH, resolved->scratch);
    put_count(json, KEY_THREADS, resolved->threads);
    char device[24] = "cpu";
    if (resolved->cuda_device >= 0)
        (void)snprintf(device, sizeof device, "cuda:%d", resolved->cuda_device);
    put_string(json, KEY_DEVICE, device);
    open_map(json, KEY_MEMORY);
    put_size(json, KEY_MEMORY_LIMIT, resolved->memory_limit);
    put_size(json, KEY_MEMORY_DEVICE, resolved->device_memory);
    close_map(json);
}

static void put_shared(writer *json, const settings *resolved)
{
    put_count(json, KEY_KEEP_CHECKPOINTS, resolved->keep_checkpoints);
    put_count(json, KEY_SEED, resolved->seed);
    put_choice(json, KEY_ROUTING, resolved->caller_routes);
    put_choice(json, KEY_GRADIENT_REDUCE, !resolved->mean_gradients);
    put_duration(json, KEY_TIMEOUT, resolved->timeout_seconds, UNIT_SECONDS);
    put_optimizer(json, &resolved->defaults.optimizer);
    put_eviction(json, &resolved->eviction, &resolved->defaults.policy);
}

status settings_describe(const settings *resolved, describe_scope scope, char **json)
{
    writer to = {0};
    open_map(&to, KEY_ROOT);
    if (scope == DESCRIBE_ALL) put_local(&to, resolved);
    if (scope != DESCRIBE_TABLES) put_shared(&to, resolved);
    put_tables(&to, resolved, scope != DESCRIBE_TABLES);
    close_map(&to);
    return text_finish(&to.out, json);
}
