/* A seeded random sequence of every training call, each checked against the reference model. On
 * several ranks, each plays all ranks' batches through its model, and checks its own part. */
#pragma once

#include "tests/support/stores.h"
#include "tests/tbe/api/reference.h"

typedef struct scenario {
    uint64_t seed;
    int calls;
    int optimizer; /* OPTIMIZERS gives each table another */
    int threads;
    const char *eviction; /* YAML; it must forget no row */
    const ebb_comm *comm;
} scenario;

/* Keeps a tenth of the rows in memory, in rounds that overlap the other calls. */
#define HEAVY_SPILLING                                                                             \
    "{check_interval: 3, spread: 4, triggers: {FREE_MEM: off, ID_COUNT: {above: 100, target: "     \
    "70}}}"

typedef struct scenario_result {
    uint64_t digest; /* of every output and row that the store gave */
    uint64_t disk_reads;
} scenario_result;

scenario_result scenario_run(const scenario *plan);
