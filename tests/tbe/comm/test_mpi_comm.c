#include <mpi.h>

#include <ebbkv.h>

#include "tests/support/testing.h"

#include <string.h>
#include <sys/mman.h>

enum { MAX_RANKS = 8, CALLS = EBB_CHANNEL_CALLS, CHECK = EBB_CHANNEL_CHECK };

static ebb_comm *comm;
static int rank, ranks;

static int create(void **state)
{
    (void)state;
    assert_int_equal(ebb_mpi_comm_create(MPI_COMM_WORLD, &comm), EBB_OK);
    return 0;
}

static int destroy(void **state)
{
    (void)state;
    ebb_mpi_comm_destroy(comm);
    return 0;
}

static int finish(int channel, int result)
{
    while (result == EBB_COMM_PENDING) result = comm->poll(comm->context, channel);
    return result;
}

static int start_sum(int channel, int64_t *values, size_t count)
{
    return comm->all_reduce(comm->context, channel, values, count);
}

static int exchange(const void *send, const uint64_t *send_bytes, void *receive,
                    const uint64_t *receive_bytes)
{
    return finish(CALLS,
                  comm->all_to_all(comm->context, CALLS, send, send_bytes, receive, receive_bytes));
}

static void assert_failed(int result, const char *cause)
{
    assert_int_equal(result, EBB_COMM_FAILED);
    const char *message = comm->error(comm->context);
    if (!strstr(message, cause)) fail_msg("\"%s\" does not say \"%s\"", message, cause);
}

static void assert_not_created(MPI_Comm mpi, const char *cause)
{
    ebb_comm *refused = &(ebb_comm){0};
    assert_int_equal(ebb_mpi_comm_create(mpi, &refused), EBB_COMM_ERROR);
    assert_null(refused);
    assert_non_null(strstr(ebb_mpi_last_error(), cause));
}

static void needs_mpi_to_be_initialized(void **state)
{
    (void)state;
    assert_not_created(MPI_COMM_WORLD, "call MPI_Init");
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    assert_in_range(ranks, 1, MAX_RANKS);
}

static void refuses_what_is_not_one_group(void **state)
{
    (void)state;
    assert_int_equal(ebb_mpi_comm_create(MPI_COMM_WORLD, NULL), EBB_INVALID_ARGUMENT);
    assert_not_created(MPI_COMM_NULL, "MPI_COMM_NULL");
    if (ranks == 1) return;
    MPI_Comm half, inter;
    MPI_Comm_split(MPI_COMM_WORLD, rank % 2, rank, &half);
    MPI_Intercomm_create(half, 0, MPI_COMM_WORLD, 1 - rank % 2, 0, &inter);
    assert_not_created(inter, "intercommunicator");
    MPI_Comm_free(&inter);
    MPI_Comm_free(&half);
}

static void leaves_the_callers_communicator_alone(void **state)
{
    (void)state;
    assert_int_equal(comm->rank, rank);
    assert_int_equal(comm->world_size, ranks);
    MPI_Errhandler handler;
    MPI_Comm_get_errhandler(MPI_COMM_WORLD, &handler);
    assert_true(handler == MPI_ERRORS_ARE_FATAL);

    int32_t theirs = -1, send[MAX_RANKS] = {0}, receive[MAX_RANKS];
    const uint64_t bytes[MAX_RANKS] = {4, 4, 4, 4, 4, 4, 4, 4};
    MPI_Request request;
    MPI_Irecv(&theirs, 4, MPI_BYTE, MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &request);
    assert_int_equal(exchange(send, bytes, receive, bytes), EBB_COMM_DONE);
    MPI_Send(&(int32_t){77}, 4, MPI_BYTE, rank, 0, MPI_COMM_WORLD);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    assert_int_equal(theirs, 77);
}

static void channels_sum_in_any_order(void **state)
{
    (void)state;
    int64_t values[2][2] = {{rank, INT64_C(1) << 50}, {-rank, 3}};
    int results[2], first = rank % 2;
    results[first] = start_sum(first, values[first], 2);
    results[!first] = start_sum(!first, values[!first], 2);
    for (int channel = CALLS; channel <= CHECK; channel++)
        assert_int_equal(finish(channel, results[channel]), EBB_COMM_DONE);
    int64_t total = ranks * (ranks - 1) / 2;
    int64_t expected[2][2] = {{total, (int64_t)ranks << 50}, {-total, INT64_C(3) * ranks}};
    assert_memory_equal(values, expected, sizeof values);
    assert_int_equal(start_sum(CALLS, NULL, 0), EBB_COMM_DONE);
}

/* A quarter of the parts are empty, and the others reach 2 MiB. */
static size_t part_words(int round, int from, int to)
{
    uint64_t seed = hash_combine(hash_combine(round, from), to);
    return random_below(&seed, 4) ? random_below(&seed, UINT64_C(1) << round % 20) : 0;
}

/* Lays out what this rank sends in a round, or what it should receive. */
static size_t fill_parts(int round, bool sending, uint32_t *words, uint64_t *bytes)
{
    size_t count = 0;
    for (int peer = 0; peer < ranks; peer++) {
        int from = sending ? rank : peer, to = sending ? peer : rank;
        size_t length = part_words(round, from, to);
        uint64_t seed = hash_combine(hash_combine(round, to), from);
        for (size_t i = 0; i < length; i++) words[count++] = (uint32_t)random_next(&seed);
        bytes[peer] = length * sizeof *words;
    }
    return count * sizeof *words;
}

static void uneven_parts_reach_their_ranks(void **state)
{
    (void)state;
    static uint32_t send[MAX_RANKS << 19], receive[MAX_RANKS << 19], expected[MAX_RANKS << 19];
    uint64_t send_bytes[MAX_RANKS] = {0}, receive_bytes[MAX_RANKS] = {0};
    assert_int_equal(exchange(NULL, send_bytes, NULL, receive_bytes), EBB_COMM_DONE);
    for (int round = 0; round < 40; round++) {
        fill_parts(round, true, send, send_bytes);
        size_t total = fill_parts(round, false, expected, receive_bytes);
        assert_int_equal(exchange(send, send_bytes, receive, receive_bytes), EBB_COMM_DONE);
        assert_int_equal(memcmp(receive, expected, total), 0);
    }
}

static void a_part_may_pass_2_gib(void **state)
{
    (void)state;
    if (ranks != 2 || !getenv("EBBKV_LONG_TESTS")) skip();
    const size_t size = 2 * GIB + 3 * MIB + 8, count = size / 8, gap = MIB / 8;
    uint64_t *words = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    assert_true(words != MAP_FAILED);
    for (size_t i = 0; rank == 0 && i < count; i += gap) words[i] = i + 1;
    uint64_t send_bytes[] = {0, rank == 0 ? size : 0}, receive_bytes[] = {rank == 1 ? size : 0, 0};
    assert_int_equal(exchange(words, send_bytes, words, receive_bytes), EBB_COMM_DONE);
    for (size_t i = 0; i < count; i += gap) assert_int_equal(words[i], i + 1);
    munmap(words, size);
}

/* Rank 1 expects 8 bytes from rank 0. */
static void send_wrong_size(uint64_t bytes, const char *cause)
{
    if (ranks == 1) skip();
    uint64_t send_bytes[MAX_RANKS] = {0, rank == 0 ? bytes : 0};
    uint64_t receive_bytes[MAX_RANKS] = {rank == 1 ? 8 : 0};
    char send[16] = {0}, receive[8];
    int result = exchange(send, send_bytes, receive, receive_bytes);
    if (rank == 1)
        assert_failed(result, cause);
    else
        assert_int_equal(result, EBB_COMM_DONE);
}

static void an_mpi_error_is_reported_and_is_not_fatal(void **state)
{
    (void)state;
    send_wrong_size(12, "truncated");
}

static void a_short_part_is_an_error(void **state)
{
    (void)state;
    send_wrong_size(4, "rank 0 sent 4 bytes, but 8 were expected");
}

/* The other ranks are at the barrier, so a callback that waited for them would hang this test. */
static void nothing_waits_for_a_rank_that_never_comes(void **state)
{
    if (ranks == 1) skip();
    if (rank == 0) {
        static int64_t value, parts[MAX_RANKS];
        const uint64_t none[MAX_RANKS] = {0}, bytes[MAX_RANKS] = {0, 8};
        assert_int_equal(start_sum(CHECK, &value, 1), EBB_COMM_PENDING);
        assert_int_equal(comm->all_to_all(comm->context, CALLS, NULL, none, parts, bytes),
                         EBB_COMM_PENDING);
        for (int i = 0; i < 10; i++)
            assert_int_equal(comm->poll(comm->context, i % 2), EBB_COMM_PENDING);
        comm->abort(comm->context);
        assert_failed(comm->poll(comm->context, CHECK), "aborted");
        destroy(state);
        comm = NULL;
    }
    MPI_Barrier(MPI_COMM_WORLD);
}

static void outlives_mpi_finalize(void **state)
{
    (void)state;
    MPI_Finalize();
    assert_failed(start_sum(CALLS, &(int64_t){1}, 1), "MPI_Finalize");
    assert_not_created(MPI_COMM_WORLD, "MPI_Finalize");
}

#define WITH_COMM(test) cmocka_unit_test_setup_teardown(test, create, destroy)

int main(void)
{
    /* The first test starts MPI, and the last one ends it. */
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(needs_mpi_to_be_initialized),
        cmocka_unit_test(refuses_what_is_not_one_group),
        WITH_COMM(leaves_the_callers_communicator_alone),
        WITH_COMM(channels_sum_in_any_order),
        WITH_COMM(uneven_parts_reach_their_ranks),
        WITH_COMM(a_part_may_pass_2_gib),
        WITH_COMM(an_mpi_error_is_reported_and_is_not_fatal),
        WITH_COMM(a_short_part_is_an_error),
        WITH_COMM(nothing_waits_for_a_rank_that_never_comes),
        WITH_COMM(outlives_mpi_finalize),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
