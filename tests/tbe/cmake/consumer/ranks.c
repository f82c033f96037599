/* Opens a store over MPI, and prints how many ranks it has. */
#include <mpi.h>

#include <ebbkv.h>
#include <stdio.h>

int main(void)
{
    ebb_config *config;
    ebb_comm *comm;
    ebb_store *store;
    ebb_store_stats stats = {.size = sizeof stats};
    MPI_Init(NULL, NULL);
    if (ebb_mpi_comm_create(MPI_COMM_WORLD, &comm) || ebb_config_create(&config) ||
        ebb_config_add_table(config, "user", 4))
        return 1;
    ebb_open_options options = {.size = sizeof options, .comm = comm};
    if (ebb_open(config, &options, &store) || ebb_stats(store, &stats)) return 1;
    if (stats.rank == 0) printf("%d ranks\n", stats.world_size);
    ebb_close(store, false);
    ebb_config_destroy(config);
    ebb_mpi_comm_destroy(comm);
    return MPI_Finalize();
}
