/* The MPI job that a test runs in. */
#pragma once

#include <mpi.h>

#include "tests/support/stores.h"

/* Each test gets a new communicator. */
extern ebb_comm *world;
extern int rank, ranks;

#define ON_ALL_RANKS(test) cmocka_unit_test_setup_teardown(test, world_join, world_leave)
#define run_in_world(tests) cmocka_run_group_tests(tests, world_start, world_end)
#define open_together(...) open_store_with(&(ebb_open_options){.comm = world}, __VA_ARGS__)

int world_start(void **state);
int world_end(void **state);
int world_join(void **state);
int world_leave(void **state);

/* These go through MPI itself, not through the store. */
uint64_t sum_over_ranks(uint64_t value);
bool same_on_all_ranks(uint64_t value);

/* Fills `ids` with the next ones from *next on that `owner` owns. */
void take_ids_of(const ebb_store *store, int owner, uint64_t *next, uint64_t *ids, size_t count);
