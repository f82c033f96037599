/* The benchmark's own ranks: MPI's under a launcher, and otherwise this process alone. */
#pragma once

#include "kvstore/base/status.h"

#include <ebbkv.h>

void ranks_start(void);

/* Collective. With `abandon`, one rank may call it alone, and the other ranks are killed. */
void ranks_stop(bool abandon);

unsigned ranks_self(void);
unsigned ranks_count(void);

/* The calls below are collective. */

/* A communicator for one store. NULL on one rank. */
status ranks_comm_create(ebb_comm **comm);
void ranks_comm_destroy(ebb_comm *comm);

/* Gives every rank the `bytes` of each, in rank order. */
void ranks_gather(const void *mine, size_t bytes, void *all);

/* Gives every rank the `data` of rank 0. */
void ranks_broadcast(void *data, size_t bytes);

/* The reductions below also act as barriers. */
uint64_t ranks_sum_counts(uint64_t value);
double ranks_sum(double value);
double ranks_max(double value);
