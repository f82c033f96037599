/* Limits that give a round about every `period` steps, for any workload. They come from one run
 * with no limit, from an empty store. A trigger's target is that store's size after one period, so
 * a round leaves the ids of the last period. Its threshold is the size after two periods, which is
 * reached one period after the round, even if evicted ids come back. */
#pragma once

#include "bench/speed/store_engine.h"
#include "eviction/policy.h"

#define TRIGGERS "FREE_MEM|MEM_UTIL|ID_COUNT|ITERATION|all"
#define ACTIONS "spill|drop"
#define SYNC_NAMES "all_reduce|local"

enum { FREE_MEM, MEM_UTIL, ID_COUNT, ITERATION, ALL_TRIGGERS };
enum { ALL_REDUCE, LOCAL, SYNCS };

/* A table's rows, over all ranks. */
typedef struct table_growth {
    double one_period, nearly_two, two_periods;
} table_growth;

/* Set `load`, `period` and `action`, and zero the rest. Bytes are those of the largest rank. */
typedef struct limits {
    const workload *load;
    uint64_t period;
    unsigned action;
    double resident, store_bytes; /* after two periods */
    double period_bytes;          /* of the rows that the second period adds */
    table_growth *tables;
} limits;

/* Collective. Free `sizes` even if this fails. */
status limits_measure(limits *sizes, const common_options *common);
void limits_free(limits *sizes);

/* Refuses a workload that grows too little in a period for `trigger`, which may be ALL_TRIGGERS. */
status limits_check(const limits *sizes, unsigned trigger);

/* Steps before the timed ones. */
uint64_t limits_warmup(const limits *sizes, unsigned trigger);

text limits_policy(const limits *sizes, unsigned trigger, unsigned sync);
