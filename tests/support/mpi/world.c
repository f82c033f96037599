#include "tests/support/mpi/world.h"

#include "tests/support/process.h"

ebb_comm *world;
int rank, ranks;

int world_start(void **state)
{
    (void)state;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    return MPI_Comm_size(MPI_COMM_WORLD, &ranks);
}

int world_end(void **state)
{
    (void)state;
    return MPI_Finalize();
}

int world_join(void **state)
{
    (void)state;
    logs_capture();
    return ebb_mpi_comm_create(MPI_COMM_WORLD, &world);
}

int world_leave(void **state)
{
    (void)state;
    MPI_Barrier(MPI_COMM_WORLD);
    ebb_mpi_comm_destroy(world);
    return 0;
}

uint64_t sum_over_ranks(uint64_t value)
{
    MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
    return value;
}

bool same_on_all_ranks(uint64_t value)
{
    uint64_t bits[] = {value, ~value};
    MPI_Allreduce(MPI_IN_PLACE, bits, 2, MPI_UINT64_T, MPI_BOR, MPI_COMM_WORLD);
    return !(bits[0] & bits[1]);
}

void take_ids_of(const ebb_store *store, int owner, uint64_t *next, uint64_t *ids, size_t count)
{
    for (size_t taken = 0; taken < count; ++*next) {
        int32_t found = -1;
        assert_ok(ebb_owner(store, next, 1, &found));
        if (found == owner) ids[taken++] = *next;
    }
}
