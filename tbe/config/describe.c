/* Settings as JSON that reads back to the same settings. Checkpoints store this text, and ranks
 * compare it line by line, so its bytes must stay as they are. */
#include "kvstore/base/json.h"
#include "tbe/config/keys.h"
#include "tbe/config/settings.h"
#include "tbe/config/units.h"

#include <stdio.h>

#define NAME(key) (key_rules[key].name)

static void put_choice(json_writer *json, config_key key, unsigned choice)
{
    json_string(json, NAME(key), key_rules[key].choices[choice]);
}

static bool put_zero_word(json_writer *json, config_key key, bool is_zero)
{
    if (!is_zero || !key_rules[key].zero_word) return false;
    json_string(json, NAME(key), key_rules[key].zero_word);
    return true;
}

static void put_count(json_writer *json, config_key key, uint64_t count)
{
    if (!put_zero_word(json, key, count == 0)) json_count(json, NAME(key), count);
}

static void put_number(json_writer *json, config_key key, double number)
{
    json_literal(json, NAME(key), print_number(number).chars);
}

static void put_size(json_writer *json, config_key key, amount size)
{
    if (put_zero_word(json, key, size.value == 0)) return;
    json_string(json, NAME(key), print_size(size).chars);
}

static void put_duration(json_writer *json, config_key key, double length, time_unit unit)
{
    if (put_zero_word(json, key, length == 0)) return;
    json_string(json, NAME(key), print_duration((duration){length, unit}).chars);
}

static void put_optimizer(json_writer *json, const optimizer_settings *optimizer)
{
    json_open(json, NAME(KEY_OPTIMIZER), JSON_OBJECT);
    put_choice(json, KEY_OPTIMIZER_TYPE, optimizer->type);
    put_number(json, KEY_LR, optimizer->lr);
    put_number(json, KEY_EPS, optimizer->eps);
    put_number(json, KEY_BETA1, optimizer->beta1);
    put_number(json, KEY_BETA2, optimizer->beta2);
    put_number(json, KEY_WEIGHT_DECAY, optimizer->weight_decay);
    put_number(json, KEY_INITIAL_ACCUMULATOR, optimizer->initial_accumulator);
    put_number(json, KEY_L1, optimizer->l1);
    put_number(json, KEY_L2, optimizer->l2);
    put_number(json, KEY_BETA, optimizer->beta);
    json_close(json);
}

/* True if the trigger is on, and so has a map to fill and close. */
static bool open_trigger(json_writer *json, config_key key, bool on)
{
    if (on)
        json_open(json, NAME(key), JSON_OBJECT);
    else
        json_string(json, NAME(key), "off");
    return on;
}

static void put_memory_trigger(json_writer *json, config_key key, const memory_trigger *trigger)
{
    if (!open_trigger(json, key, trigger->on)) return;
    put_size(json, key + 1, trigger->threshold);
    put_size(json, key + 2, trigger->target);
    json_close(json);
}

static void put_triggers(json_writer *json, const eviction_policy *shared,
                         const table_policy *policy)
{
    json_open(json, NAME(KEY_TRIGGERS), JSON_OBJECT);
    if (shared) {
        put_memory_trigger(json, KEY_FREE_MEM, &shared->free_mem);
        put_memory_trigger(json, KEY_MEM_UTIL, &shared->mem_util);
    }
    if (open_trigger(json, KEY_ID_COUNT, policy->rows_above > 0)) {
        put_count(json, KEY_ID_COUNT_ABOVE, policy->rows_above);
        put_count(json, KEY_ID_COUNT_TARGET, policy->rows_target);
        json_close(json);
    }
    if (shared && open_trigger(json, KEY_ITERATION, shared->iteration_every > 0)) {
        put_count(json, KEY_ITERATION_EVERY, shared->iteration_every);
        json_close(json);
    }
    json_close(json);
}

/* `shared` is NULL inside a table. */
static void put_eviction(json_writer *json, const eviction_policy *shared,
                         const table_policy *policy)
{
    json_open(json, NAME(KEY_EVICTION), JSON_OBJECT);
    if (shared) {
        put_count(json, KEY_CHECK_INTERVAL, shared->check_interval);
        put_count(json, KEY_CHECK_LAG, shared->check_lag);
        put_count(json, KEY_SPREAD, shared->spread);
        put_choice(json, KEY_SYNC, shared->local);
    }
    put_triggers(json, shared, policy);
    put_choice(json, KEY_ORDER, policy->order_is_auto ? CHOICE_AUTO_ORDER : (int)policy->order);
    put_choice(json, KEY_ACTION, policy->action);
    put_duration(json, KEY_HALF_LIFE, policy->decay.half_life, policy->decay.unit);
    const expiry *expire = &policy->expire;
    json_open(json, NAME(KEY_EXPIRE), JSON_OBJECT);
    if (expire->ttl > 0) put_duration(json, KEY_TTL, expire->ttl, policy->decay.unit);
    if (expire->min_count > 0) put_number(json, KEY_MIN_COUNT, expire->min_count);
    if (expire->min_l2 > 0) put_number(json, KEY_MIN_L2, expire->min_l2);
    if (policy->expire_triggers) {
        json_open(json, NAME(KEY_EXPIRE_TRIGGERS), JSON_ARRAY);
        for (int bit = 0; bit < TRIGGER_KINDS; bit++)
            if (policy->expire_triggers >> bit & 1) json_string(json, NULL, trigger_name(bit));
        json_close(json);
    }
    json_close(json);
    put_count(json, KEY_ADMIT_AFTER, policy->admit_after);
    put_count(json, KEY_MIN_ROWS, policy->min_rows);
    json_close(json);
}

static void put_init(json_writer *json, const initializer *init)
{
    json_open(json, NAME(KEY_INIT), JSON_OBJECT);
    put_choice(json, KEY_INIT_TYPE, init->type);
    if (init->type == INIT_UNIFORM) {
        json_literal(json, NAME(KEY_INIT_LOW), print_float(init->low).chars);
        json_literal(json, NAME(KEY_INIT_HIGH), print_float(init->high).chars);
    } else if (init->type == INIT_NORMAL) {
        json_literal(json, NAME(KEY_INIT_MEAN), print_float(init->mean).chars);
        json_literal(json, NAME(KEY_INIT_STD), print_float(init->std).chars);
    }
    json_close(json);
}

static void put_tables(json_writer *json, const settings *resolved, describe_scope scope)
{
    json_open(json, NAME(KEY_TABLES), JSON_ARRAY | (resolved->table_count ? JSON_LINES : 0));
    for (uint32_t i = 0, f = 0; i < resolved->table_count; i++) {
        const table_settings *table = &resolved->tables[i];
        json_open(json, NULL, JSON_OBJECT);
        json_string(json, NAME(KEY_NAME), table->name);
        if (table->shape.dim) put_count(json, KEY_DIM, table->shape.dim);
        if (scope == DESCRIBE_ALL && table->expected_rows)
            put_count(json, KEY_ROWS, table->expected_rows);
        put_choice(json, KEY_DTYPE, table->shape.type);
        json_open(json, NAME(KEY_FEATURES), JSON_ARRAY);
        for (; f < resolved->feature_count && resolved->features[f].table == i; f++) {
            json_open(json, NULL, JSON_OBJECT);
            json_string(json, NAME(KEY_NAME), resolved->features[f].name);
            put_choice(json, KEY_POOLING, resolved->features[f].pool);
            json_close(json);
        }
        json_close(json);
        put_init(json, &table->init);
        put_optimizer(json, &table->optimizer);
        if (scope != DESCRIBE_TABLES) put_eviction(json, NULL, &table->policy);
        json_close(json);
    }
    json_close(json);
}

static void put_local(json_writer *json, const settings *resolved)
{
    json_string(json, NAME(KEY_PATH), resolved->path);
    json_string(json, NAME(KEY_SCRATCH), resolved->scratch);
    put_count(json, KEY_THREADS, resolved->threads);
    char device[24] = "cpu";
    if (resolved->cuda_device >= 0)
        (void)snprintf(device, sizeof device, "cuda:%d", resolved->cuda_device);
    json_string(json, NAME(KEY_DEVICE), device);
    json_open(json, NAME(KEY_MEMORY), JSON_OBJECT);
    put_size(json, KEY_MEMORY_LIMIT, resolved->memory_limit);
    put_size(json, KEY_MEMORY_DEVICE, resolved->device_memory);
    json_close(json);
    json_open(json, NAME(KEY_DISK), JSON_OBJECT);
    put_size(json, KEY_DISK_LIMIT, resolved->disk_limit);
    json_literal(json, NAME(KEY_DIRECT_READS), resolved->direct_reads ? "true" : "false");
    json_close(json);
}

static void put_shared(json_writer *json, const settings *resolved)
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
    json_writer to = {0};
    json_open(&to, NULL, JSON_OBJECT | JSON_LINES);
    if (scope == DESCRIBE_ALL) put_local(&to, resolved);
    if (scope != DESCRIBE_TABLES) put_shared(&to, resolved);
    put_tables(&to, resolved, scope);
    json_close(&to);
    text_append(&to.out, "\n");
    return text_finish(&to.out, json);
}
