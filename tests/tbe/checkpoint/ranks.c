#include "tests/tbe/checkpoint/ranks.h"

#include "tests/support/testing.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>

enum { CHANNELS = 2, LETTER_BYTES = 4 << 20 };

typedef struct letter {
    uint64_t sizes[MAX_RANKS];
    int64_t words[LETTER_BYTES / sizeof(int64_t)];
} letter;

/* Two letters are enough, as a rank is never more than one operation ahead of another. */
typedef struct outbox {
    _Atomic uint64_t posted;
    void *result;
    size_t summed; /* words, or 0 in an all-to-all */
    letter letters[2];
} outbox;

typedef struct member {
    rank_group *group;
    outbox outboxes[CHANNELS];
} member;

struct rank_group {
    int ranks;
    member members[MAX_RANKS];
};

void *shared_create(size_t bytes)
{
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    assert_true(memory != MAP_FAILED);
    return memory;
}

void shared_free(void *memory, size_t bytes)
{
    assert_int_equal(munmap(memory, bytes), 0);
}

rank_group *group_create(int ranks)
{
    rank_group *group = shared_create(sizeof *group);
    group->ranks = ranks;
    for (int rank = 0; rank < ranks; rank++) group->members[rank].group = group;
    return group;
}

void group_free(rank_group *group)
{
    shared_free(group, sizeof *group);
}

static int post(outbox *box, const void *bytes, size_t count, void *result, size_t summed)
{
    assert_true(count <= LETTER_BYTES);
    if (count) memcpy(box->letters[(box->posted + 1) % 2].words, bytes, count);
    box->result = result;
    box->summed = summed;
    box->posted++;
    return EBB_COMM_PENDING;
}

static int start_sum(void *context, int channel, int64_t *values, size_t count)
{
    member *self = context;
    return post(&self->outboxes[channel], values, count * sizeof *values, values, count);
}

static int start_exchange(void *context, int channel, const void *send, const uint64_t *send_bytes,
                          void *receive, const uint64_t *receive_bytes)
{
    (void)receive_bytes;
    member *self = context;
    outbox *box = &self->outboxes[channel];
    size_t total = 0;
    for (int rank = 0; rank < self->group->ranks; rank++)
        total += box->letters[(box->posted + 1) % 2].sizes[rank] = send_bytes[rank];
    return post(box, send, total, receive, 0);
}

static int poll_letters(void *context, int channel)
{
    member *self = context;
    const rank_group *group = self->group;
    const outbox *box = &self->outboxes[channel];
    for (int rank = 0; rank < group->ranks; rank++) {
        if (group->members[rank].outboxes[channel].posted >= box->posted) continue;
        sched_yield();
        return EBB_COMM_PENDING;
    }
    uint64_t *sums = box->result;
    char *received = box->result;
    ptrdiff_t own = self - group->members;
    for (int rank = 0; rank < group->ranks; rank++) {
        const letter *sent = &group->members[rank].outboxes[channel].letters[box->posted % 2];
        for (size_t i = 0; i < box->summed; i++)
            sums[i] = (rank ? sums[i] : 0) + (uint64_t)sent->words[i];
        if (box->summed || !sent->sizes[own]) continue;
        size_t offset = 0;
        for (ptrdiff_t before = 0; before < own; before++) offset += sent->sizes[before];
        received = mempcpy(received, (const char *)sent->words + offset, sent->sizes[own]);
    }
    return EBB_COMM_DONE;
}

ebb_comm group_comm(rank_group *group, int rank)
{
    return (ebb_comm){.size = sizeof(ebb_comm),
                      .context = &group->members[rank],
                      .rank = rank,
                      .world_size = group->ranks,
                      .all_reduce = start_sum,
                      .all_to_all = start_exchange,
                      .poll = poll_letters};
}

typedef struct rank_thread {
    pthread_t thread;
    ebb_comm comm;
    rank_body body;
    void *context;
} rank_thread;

static void *run_body(void *argument)
{
    rank_thread *self = argument;
    self->body(&self->comm, self->context);
    return NULL;
}

void run_ranks(int ranks, rank_body body, void *context)
{
    rank_group *group = group_create(ranks);
    rank_thread threads[MAX_RANKS];
    for (int rank = 0; rank < ranks; rank++) {
        rank_thread *self = &threads[rank];
        *self = (rank_thread){.comm = group_comm(group, rank), .body = body, .context = context};
        assert_int_equal(pthread_create(&self->thread, NULL, run_body, self), 0);
    }
    for (int rank = 0; rank < ranks; rank++) pthread_join(threads[rank].thread, NULL);
    group_free(group);
}
