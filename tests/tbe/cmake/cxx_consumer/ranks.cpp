// Makes a communicator of one rank.
#include <mpi.h>

#include <ebbkv.h>

int main()
{
    ebb_comm *comm;
    MPI_Init(nullptr, nullptr);
    if (ebb_mpi_comm_create(MPI_COMM_WORLD, &comm) != EBB_OK || comm->world_size != 1) return 1;
    ebb_mpi_comm_destroy(comm);
    return MPI_Finalize();
}
