#ifdef BENCH_MPI
#include <mpi.h>
#endif

#include "bench/base/ranks.h"

#include "kvstore/base/arith.h"

#include <stdlib.h>
#include <string.h>

static int self, count = 1;

/* Makes an MPI call only if there are several ranks, which a build without MPI never has. */
#ifdef BENCH_MPI
#define AMONG_RANKS(call) (count > 1 ? (void)(call) : (void)0)
#else
#define AMONG_RANKS(call) ((void)0)
#endif

void ranks_start(void)
{
#ifdef BENCH_MPI
    /* Without mpirun, MPI_Init would spend time and memory on starting a launcher. */
    static const char *const signs[] = {"OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK"};
    bool launched = false;
    for (size_t i = 0; i < COUNT_OF(signs); i++) launched |= getenv(signs[i]) != NULL;
    if (!launched) return;
    int provided;
    MPI_Init_thread(NULL, NULL, MPI_THREAD_FUNNELED, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &self);
    MPI_Comm_size(MPI_COMM_WORLD, &count);
    if (count == 1) MPI_Finalize();
#endif
}

void ranks_stop(bool abandon)
{
    (void)abandon;
    AMONG_RANKS(abandon ? MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE) : MPI_Finalize());
}

unsigned ranks_self(void)
{
    return (unsigned)self;
}

unsigned ranks_count(void)
{
    return (unsigned)count;
}

status ranks_comm_create(ebb_comm **comm)
{
    *comm = NULL;
    ebb_status result = EBB_OK;
    const char *cause = "";
    AMONG_RANKS(result = ebb_mpi_comm_create(MPI_COMM_WORLD, comm));
    AMONG_RANKS(cause = ebb_mpi_last_error());
    return result == EBB_OK ? STATUS_OK : FAIL((status)result, "%s", cause);
}

void ranks_comm_destroy(ebb_comm *comm)
{
    if (comm) AMONG_RANKS(ebb_mpi_comm_destroy(comm));
}

void ranks_gather(const void *mine, size_t bytes, void *all)
{
    memcpy((char *)all + self * bytes, mine, bytes);
    AMONG_RANKS(
        MPI_Allgather(MPI_IN_PLACE, 0, MPI_BYTE, all, (int)bytes, MPI_BYTE, MPI_COMM_WORLD));
}

void ranks_broadcast(void *data, size_t bytes)
{
    (void)data, (void)bytes;
    AMONG_RANKS(MPI_Bcast(data, (int)bytes, MPI_BYTE, 0, MPI_COMM_WORLD));
}

double ranks_sum(double value)
{
    AMONG_RANKS(MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD));
    return value;
}

uint64_t ranks_sum_counts(uint64_t value)
{
    return (uint64_t)ranks_sum((double)value);
}

double ranks_max(double value)
{
    AMONG_RANKS(MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD));
    return value;
}
