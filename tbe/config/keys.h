/* Every key of a config: where it may stand, and what it takes. */
#pragma once

#include "kvstore/base/text.h"

#include <stdbool.h>

/* A section comes before its keys. */
typedef enum config_key {
    KEY_ROOT, /* the file, an entry of `tables`, or an entry of `features` */
    KEY_PATH,
    KEY_SCRATCH,
    KEY_KEEP_CHECKPOINTS,
    KEY_SEED,
    KEY_THREADS,
    KEY_DEVICE,
    KEY_ROUTING,
    KEY_GRADIENT_REDUCE,
    KEY_TIMEOUT,
    KEY_MEMORY,
    KEY_MEMORY_LIMIT,
    KEY_MEMORY_DEVICE,
    KEY_DISK,
    KEY_DISK_LIMIT,
    KEY_DIRECT_READS,
    KEY_NAME,
    KEY_DIM,
    KEY_ROWS,
    KEY_DTYPE,
    KEY_POOLING,
    KEY_FEATURES,
    KEY_INIT,
    KEY_INIT_TYPE,
    KEY_INIT_LOW,
    KEY_INIT_HIGH,
    KEY_INIT_MEAN,
    KEY_INIT_STD,
    KEY_OPTIMIZER,
    KEY_OPTIMIZER_TYPE,
    KEY_LR,
    KEY_EPS,
    KEY_BETA1,
    KEY_BETA2,
    KEY_WEIGHT_DECAY,
    KEY_INITIAL_ACCUMULATOR,
    KEY_L1,
    KEY_L2,
    KEY_BETA,
    KEY_EVICTION,
    KEY_CHECK_INTERVAL,
    KEY_CHECK_LAG,
    KEY_SPREAD,
    KEY_SYNC,
    KEY_TRIGGERS,
    KEY_FREE_MEM,
    KEY_FREE_MEM_BELOW,
    KEY_FREE_MEM_TARGET,
    KEY_MEM_UTIL,
    KEY_MEM_UTIL_ABOVE,
    KEY_MEM_UTIL_TARGET,
    KEY_ID_COUNT,
    KEY_ID_COUNT_ABOVE,
    KEY_ID_COUNT_TARGET,
    KEY_ITERATION,
    KEY_ITERATION_EVERY,
    KEY_ORDER,
    KEY_ACTION,
    KEY_HALF_LIFE,
    KEY_EXPIRE,
    KEY_TTL,
    KEY_MIN_COUNT,
    KEY_MIN_L2,
    KEY_EXPIRE_TRIGGERS,
    KEY_ADMIT_AFTER,
    KEY_MIN_ROWS,
    KEY_TABLES,
    KEY_COUNT
} config_key;

typedef enum key_kind {
    KIND_SECTION,
    KIND_TYPED_SECTION, /* a word in its place stands for its first key, `type` */
    KIND_TRIGGER,       /* a section that can be on or off, named in any letter case */
    KIND_CONDITIONS,    /* a section that is off when empty */
    KIND_LIST,
    KIND_NAME,
    KIND_PATH,
    KIND_DEVICE,
    KIND_CHOICE,
    KIND_CHOICES, /* one choice or a list of them, kept as bits of a count */
    KIND_SWITCH,
    KIND_COUNT,
    KIND_NUMBER,
    KIND_SIZE,
    KIND_BYTES, /* a size that is no percentage */
    KIND_TIME,
    KIND_DURATION /* a time, or steps */
} key_kind;

/* The choice of `order` that follows those of eviction_order. */
enum { CHOICE_AUTO_ORDER = 3 };

enum { AT_TOP = 1, IN_TABLE = 2, IN_FEATURE = 4 };

typedef struct key_rule {
    config_key parent;
    const char *name;
    key_kind kind;
    unsigned places;
    const char *expected; /* for messages. NULL: made from the rest */
    double least, most;
    const char *zero_word;      /* stands for 0, outside the range */
    const char *const *choices; /* in the order of their enum, ending with NULL */
} key_rule;

extern const key_rule key_rules[KEY_COUNT];

static inline bool key_is_section(config_key key)
{
    return key_rules[key].kind <= KIND_CONDITIONS;
}

/* KEY_ROOT if `section` has no such key in that place. */
config_key key_find(config_key section, unsigned place, const char *name);

/* Appends the dotted name of a key, of `table` or of the top level. */
void key_append_path(text *out, const char *table, config_key key);

/* Appends what a key takes, to follow "expected ". */
void key_append_expected(text *out, config_key key);

/* Appends a guess at what was meant by `typed`, which is no key of `section`. */
void key_append_advice(text *out, config_key section, unsigned place, const char *typed);
