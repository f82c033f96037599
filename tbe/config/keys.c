#include "tbe/config/keys.h"

#include "tbe/config/settings.h"
#include "tbe/config/words.h"

#include <float.h>

#define CHOICES(...) .choices = ((const char *const[]){__VA_ARGS__, NULL})
#define RANGE(low, high) .least = (low), .most = (high)
#define ANY_FLOAT "a number", RANGE(-FLT_MAX, FLT_MAX)
#define NOT_NEGATIVE "a number, 0 or more", RANGE(0, FLT_MAX)
#define POSITIVE(words) words, RANGE(FLT_MIN, FLT_MAX)
#define DECAY_RATE "a number from 0 to below 1", RANGE(0, 1 - FLT_EPSILON)
#define SIZE(lowest) "a size with its unit, such as 512MiB, 1.5GB or 10%", RANGE(lowest, 0x1p60)
#define DURATION                                                                                   \
    "a duration above 0 with its unit, such as 90s, 30min, 12h, 7d or \"5000 steps\"",             \
        RANGE(1e-9, UINT32_MAX)

enum { SHARED = AT_TOP | IN_TABLE, MAX_STEPS = 1000000000 };

const key_rule key_rules[KEY_COUNT] = {
    [KEY_ROOT] = {KEY_ROOT, "", .kind = KIND_SECTION},
    [KEY_PATH] = {KEY_ROOT, "path", KIND_PATH, .places = AT_TOP, "a folder's path"},
    [KEY_SCRATCH] = {KEY_ROOT, "scratch", KIND_PATH, .places = AT_TOP, "a folder's path"},
    [KEY_KEEP_CHECKPOINTS] = {KEY_ROOT, "keep_checkpoints", KIND_COUNT, .places = AT_TOP,
                              RANGE(1, 1e6), "auto"},
    [KEY_SEED] = {KEY_ROOT, "seed", KIND_COUNT, .places = AT_TOP,
                  "a whole number from 0 to 2^64 - 1", RANGE(0, 0x1p64)},
    [KEY_THREADS] = {KEY_ROOT, "threads", KIND_COUNT, .places = AT_TOP, RANGE(1, MAX_THREADS),
                     "auto"},
    [KEY_DEVICE] = {KEY_ROOT, "device", KIND_DEVICE, .places = AT_TOP, "cpu or cuda:N",
                    RANGE(0, 1023)},
    [KEY_ROUTING] = {KEY_ROOT, "routing", KIND_CHOICE, .places = AT_TOP, CHOICES("auto", "caller")},
    [KEY_GRADIENT_REDUCE] = {KEY_ROOT, "gradient_reduce", KIND_CHOICE, .places = AT_TOP,
                             CHOICES("mean", "sum")},
    [KEY_TIMEOUT] = {KEY_ROOT, "timeout", KIND_TIME, .places = AT_TOP,
                     "a time above 0 with its unit, such as 500ms, 90s or 10min", RANGE(1e-9, 1e9)},
    [KEY_MEMORY] = {KEY_ROOT, "memory", KIND_SECTION, .places = AT_TOP},
    [KEY_MEMORY_LIMIT] = {KEY_MEMORY, "limit", KIND_SIZE, .places = AT_TOP, SIZE(DBL_MIN), "auto"},
    [KEY_MEMORY_DEVICE] = {KEY_MEMORY, "device", KIND_SIZE, .places = AT_TOP, SIZE(DBL_MIN)},
    [KEY_DISK] = {KEY_ROOT, "disk", KIND_SECTION, .places = AT_TOP},
    [KEY_DISK_LIMIT] = {KEY_DISK, "limit", KIND_BYTES, .places = AT_TOP,
                        "a size of at least 1MiB, such as 500GiB", RANGE(0x1p20, 0x1p62), "none"},
    [KEY_DIRECT_READS] = {KEY_DISK, "direct_reads", KIND_SWITCH, .places = AT_TOP, "true or false"},

    [KEY_NAME] = {KEY_ROOT, "name", KIND_NAME, .places = IN_TABLE | IN_FEATURE,
                  "a name of 1 to 255 bytes of UTF-8, with no control characters"},
    [KEY_DIM] = {KEY_ROOT, "dim", KIND_COUNT, .places = IN_TABLE, RANGE(1, ROW_MAX_DIM)},
    [KEY_ROWS] = {KEY_ROOT, "rows", KIND_COUNT, .places = IN_TABLE,
                  "a count above 0, such as 10M, 1e7 or 10_000_000", RANGE(1, 0x1p64), "auto"},
    [KEY_DTYPE] = {KEY_ROOT, "dtype", KIND_CHOICE, .places = IN_TABLE,
                   CHOICES("fp32", "fp16", "bf16", "int8", "int4")},
    [KEY_POOLING] = {KEY_ROOT, "pooling", KIND_CHOICE, .places = IN_TABLE | IN_FEATURE,
                     CHOICES("sum", "mean", "none")},
    [KEY_FEATURES] =
        {KEY_ROOT, "features", KIND_LIST, .places = IN_TABLE,
         "a list of one or more features, such as [cart, {name: seen, pooling: none}]"},
    [KEY_INIT] = {KEY_ROOT, "init", KIND_TYPED_SECTION, .places = IN_TABLE},
    [KEY_INIT_TYPE] = {KEY_INIT, "type", KIND_CHOICE, .places = IN_TABLE,
                       CHOICES("uniform", "normal", "zeros")},
    [KEY_INIT_LOW] = {KEY_INIT, "low", KIND_NUMBER, .places = IN_TABLE, ANY_FLOAT},
    [KEY_INIT_HIGH] = {KEY_INIT, "high", KIND_NUMBER, .places = IN_TABLE, ANY_FLOAT},
    [KEY_INIT_MEAN] = {KEY_INIT, "mean", KIND_NUMBER, .places = IN_TABLE, ANY_FLOAT},
    [KEY_INIT_STD] = {KEY_INIT, "std", KIND_NUMBER, .places = IN_TABLE, NOT_NEGATIVE},

    [KEY_OPTIMIZER] = {KEY_ROOT, "optimizer", KIND_TYPED_SECTION, .places = SHARED},
    [KEY_OPTIMIZER_TYPE] = {KEY_OPTIMIZER, "type", KIND_CHOICE, .places = SHARED,
                            CHOICES("sgd", "adagrad", "rowwise_adagrad", "adam",
                                    "partial_rowwise_adam", "none", "ftrl")},
    [KEY_LR] = {KEY_OPTIMIZER, "lr", KIND_NUMBER, .places = SHARED, NOT_NEGATIVE},
    [KEY_EPS] = {KEY_OPTIMIZER, "eps", KIND_NUMBER, .places = SHARED, POSITIVE("a number above 0")},
    [KEY_BETA1] = {KEY_OPTIMIZER, "beta1", KIND_NUMBER, .places = SHARED, DECAY_RATE},
    [KEY_BETA2] = {KEY_OPTIMIZER, "beta2", KIND_NUMBER, .places = SHARED, DECAY_RATE},
    [KEY_WEIGHT_DECAY] = {KEY_OPTIMIZER, "weight_decay", KIND_NUMBER, .places = SHARED,
                          NOT_NEGATIVE},
    [KEY_INITIAL_ACCUMULATOR] = {KEY_OPTIMIZER, "initial_accumulator", KIND_NUMBER,
                                 .places = SHARED, NOT_NEGATIVE},
    [KEY_L1] = {KEY_OPTIMIZER, "l1", KIND_NUMBER, .places = SHARED, NOT_NEGATIVE},
    [KEY_L2] = {KEY_OPTIMIZER, "l2", KIND_NUMBER, .places = SHARED, NOT_NEGATIVE},
    [KEY_BETA] = {KEY_OPTIMIZER, "beta", KIND_NUMBER, .places = SHARED, NOT_NEGATIVE},

    [KEY_EVICTION] = {KEY_ROOT, "eviction", KIND_SECTION, .places = SHARED},
    [KEY_CHECK_INTERVAL] = {KEY_EVICTION, "check_interval", KIND_COUNT, .places = AT_TOP,
                            RANGE(1, MAX_STEPS)},
    [KEY_CHECK_LAG] = {KEY_EVICTION, "check_lag", KIND_COUNT, .places = AT_TOP,
                       RANGE(0, MAX_STEPS)},
    [KEY_SPREAD] = {KEY_EVICTION, "spread", KIND_COUNT, .places = AT_TOP, RANGE(1, MAX_STEPS),
                    "auto"},
    [KEY_SYNC] = {KEY_EVICTION, "sync", KIND_CHOICE, .places = AT_TOP,
                  CHOICES("all_reduce", "local")},
    [KEY_TRIGGERS] = {KEY_EVICTION, "triggers", KIND_SECTION, .places = SHARED,
                      "a map of triggers, such as {ID_COUNT: {above: 10M}}"},
    [KEY_FREE_MEM] = {KEY_TRIGGERS, "FREE_MEM", KIND_TRIGGER, .places = AT_TOP,
                      "off, or a map such as {below: 10%, target: 15%}"},
    [KEY_FREE_MEM_BELOW] = {KEY_FREE_MEM, "below", KIND_SIZE, .places = AT_TOP, SIZE(DBL_MIN)},
    [KEY_FREE_MEM_TARGET] = {KEY_FREE_MEM, "target", KIND_SIZE, .places = AT_TOP, SIZE(DBL_MIN)},
    [KEY_MEM_UTIL] = {KEY_TRIGGERS, "MEM_UTIL", KIND_TRIGGER, .places = AT_TOP,
                      "off, or a map such as {above: 6GiB, target: 5GiB}"},
    [KEY_MEM_UTIL_ABOVE] = {KEY_MEM_UTIL, "above", KIND_SIZE, .places = AT_TOP, SIZE(DBL_MIN)},
    [KEY_MEM_UTIL_TARGET] = {KEY_MEM_UTIL, "target", KIND_SIZE, .places = AT_TOP, SIZE(0)},
    [KEY_ID_COUNT] = {KEY_TRIGGERS, "ID_COUNT", KIND_TRIGGER, .places = SHARED,
                      "off, or a map such as {above: 10M, target: 8M}"},
    [KEY_ID_COUNT_ABOVE] = {KEY_ID_COUNT, "above", KIND_COUNT, .places = SHARED,
                            "a count above 0, such as 10M, 1e7 or 10_000_000", RANGE(1, 1e18)},
    [KEY_ID_COUNT_TARGET] = {KEY_ID_COUNT, "target", KIND_COUNT, .places = SHARED,
                             "a count, such as 8M, 8e6 or 8_000_000", RANGE(0, 1e18)},
    [KEY_ITERATION] = {KEY_TRIGGERS, "ITERATION", KIND_TRIGGER, .places = AT_TOP,
                       "off, or a map such as {every: 10000}"},
    [KEY_ITERATION_EVERY] = {KEY_ITERATION, "every", KIND_COUNT, .places = AT_TOP,
                             "a count of steps above 0, such as 10000", RANGE(1, 1e18)},
    [KEY_ORDER] = {KEY_EVICTION, "order", KIND_CHOICE, .places = SHARED,
                   CHOICES("lru", "lfu", "score", "auto")},
    [KEY_ACTION] = {KEY_EVICTION, "action", KIND_CHOICE, .places = SHARED,
                    CHOICES("spill", "drop", "keep")},
    [KEY_HALF_LIFE] = {KEY_EVICTION, "half_life", KIND_DURATION, .places = SHARED, DURATION,
                       "never"},
    [KEY_EXPIRE] = {KEY_EVICTION, "expire", KIND_CONDITIONS, .places = SHARED,
                    "off, or a map such as {ttl: 7d, min_count: 2}"},
    [KEY_TTL] = {KEY_EXPIRE, "ttl", KIND_DURATION, .places = SHARED, DURATION, "never"},
    [KEY_MIN_COUNT] = {KEY_EXPIRE, "min_count", KIND_NUMBER, .places = SHARED,
                       POSITIVE("a number above 0"), "off"},
    [KEY_MIN_L2] = {KEY_EXPIRE, "min_l2", KIND_NUMBER, .places = SHARED,
                    POSITIVE("a number above 0"), "off"},
    [KEY_EXPIRE_TRIGGERS] = {KEY_EXPIRE, "triggers", KIND_CHOICES, .places = SHARED,
                             "a list of one or more of FREE_MEM, MEM_UTIL, ID_COUNT, ITERATION and "
                             "MANUAL",
                             .zero_word = "all",
                             CHOICES("FREE_MEM", "MEM_UTIL", "ID_COUNT", "ITERATION", "MANUAL")},
    /* A count is a float, and so stops growing at 2^24. */
    [KEY_ADMIT_AFTER] = {KEY_EVICTION, "admit_after", KIND_COUNT, .places = SHARED,
                         RANGE(1, 0x1p24)},
    [KEY_MIN_ROWS] = {KEY_EVICTION, "min_rows", KIND_COUNT, .places = SHARED,
                      "a count, such as 100k, 1e5 or 100_000", RANGE(0, 1e18)},
    [KEY_TABLES] = {KEY_ROOT, "tables", KIND_LIST, .places = AT_TOP,
                    "a list of tables, such as [{name: user, dim: 64}]"},
};

const char *dtype_name(dtype type)
{
    return key_rules[KEY_DTYPE].choices[type];
}

const char *optimizer_name(optimizer_type type)
{
    return key_rules[KEY_OPTIMIZER_TYPE].choices[type];
}

static bool is_key_of(config_key key, config_key section, unsigned place)
{
    return key_rules[key].parent == section && (key_rules[key].places & place);
}

static bool is_named(config_key key, const char *name)
{
    const key_rule *rule = &key_rules[key];
    return rule->kind == KIND_TRIGGER ? word_equals(name, rule->name) : !strcmp(name, rule->name);
}

config_key key_find(config_key section, unsigned place, const char *name)
{
    for (config_key key = section + 1; key < KEY_COUNT; key++)
        if (is_key_of(key, section, place) && is_named(key, name)) return key;
    return KEY_ROOT;
}

void key_append_path(text *out, const char *table, config_key key)
{
    if (key == KEY_ROOT) {
        if (table) text_append(out, *table ? "tables.%s" : "tables%s", table);
        return;
    }
    config_key parent = key_rules[key].parent;
    key_append_path(out, table, parent);
    text_append(out, "%s%s", table || parent != KEY_ROOT ? "." : "", key_rules[key].name);
}

void key_append_expected(text *out, config_key key)
{
    const key_rule *rule = &key_rules[key];
    if (rule->zero_word) text_append(out, "%s, or ", rule->zero_word);
    if (rule->expected) {
        text_append(out, "%s", rule->expected);
    } else if (rule->choices) {
        for (const char *const *choice = rule->choices; *choice; choice++) {
            if (choice != rule->choices) text_append(out, choice[1] ? ", " : " or ");
            text_append(out, "%s", *choice);
        }
    } else if (rule->kind == KIND_COUNT) {
        text_append(out, "a whole number from %.0f to %.0f", rule->least, rule->most);
    } else {
        text_append(out, "a map of keys and values");
    }
}

static void append_nearest(text *out, config_key section, unsigned place, const char *typed)
{
    nearest_name nearest = {.typed = typed};
    for (config_key key = section + 1; key < KEY_COUNT; key++)
        if (is_key_of(key, section, place)) nearest_name_offer(&nearest, key_rules[key].name);
    if (nearest.name) text_append(out, " Did you mean %s?", nearest.name);
}

/* The key named `typed` in this section at another level, or else the only key of that name. */
static config_key misplaced_key(config_key section, const char *typed)
{
    config_key found = key_find(section, AT_TOP | IN_TABLE, typed);
    if (found != KEY_ROOT) return found;
    for (config_key key = KEY_ROOT + 1; key < KEY_COUNT; key++) {
        if (!is_named(key, typed)) continue;
        if (found != KEY_ROOT) return KEY_ROOT;
        found = key;
    }
    return found;
}

void key_append_advice(text *out, config_key section, unsigned place, const char *typed)
{
    config_key meant = misplaced_key(section, typed);
    if (meant == KEY_ROOT) {
        append_nearest(out, section, place, typed);
    } else {
        text_append(out, " It belongs at ");
        key_append_path(out, key_rules[meant].places & AT_TOP ? NULL : "NAME", meant);
        text_append(out, ".");
    }
    const char *separator = " Expected one of: ";
    for (config_key key = section + 1; key < KEY_COUNT; key++) {
        if (!is_key_of(key, section, place)) continue;
        text_append(out, "%s%s", separator, key_rules[key].name);
        separator = ", ";
    }
}
