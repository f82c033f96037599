/* Ranks without a launcher: threads or forked processes, joined through shared memory. */
#pragma once

#include <ebbkv.h>

enum { MAX_RANKS = 3 };

/* Zeroed memory that forked children share. */
void *shared_create(size_t bytes);
void shared_free(void *memory, size_t bytes);

typedef struct rank_group rank_group;

rank_group *group_create(int ranks);
void group_free(rank_group *group);
ebb_comm group_comm(rank_group *group, int rank);

typedef void (*rank_body)(const ebb_comm *comm, void *context);

/* Runs `body` on a thread for each rank, and waits for all. */
void run_ranks(int ranks, rank_body body, void *context);
