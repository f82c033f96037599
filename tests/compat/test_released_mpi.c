/* A program of release 0.1.0, on two ranks. */
#include <mpi.h>

#include "tests/compat/0.1.0/ebbkv.h"
#include "tests/compat/program.h"

#include <string.h>

enum { IDS = 16 };

/* Both ranks train the same ids, with gradients of 1 and 3, whose mean is 2. */
static void train_over(const ebb_comm *comm)
{
    ebb_config *config;
    ebb_store *store;
    assert_ok(ebb_config_create(&config));
    assert_ok(ebb_config_parse(config, "{threads: 1, optimizer: {type: sgd, lr: 0.5}, "
                                       "tables: [{name: t, dim: 1, init: zeros}]}"));
    assert_ok(ebb_open(config, GUARDED(ebb_open_options, .comm = comm), &store));
    ebb_config_destroy(config);

    uint64_t ids[IDS];
    for (int i = 0; i < IDS; i++) ids[i] = i;
    const ebb_input *input = GUARDED(ebb_input, .ids = ids, .num_ids = IDS,
                                     .offsets = (int64_t[]){0, IDS}, .num_offsets = 2);
    float pooled, grad = comm->rank ? 3 : 1;
    const ebb_output *output = GUARDED(ebb_output, .pooled = &pooled, .pooled_len = 1);
    ebb_gradient *gradient = GUARDED(ebb_gradient, .pooled = &grad, .pooled_len = 1);
    assert_ok(ebb_forward(store, input, output, &gradient->batch));
    assert_ok(ebb_backward(store, gradient, 1, 1));
    assert_ok(ebb_step(store, NULL, NULL));
    assert_ok(ebb_lookup(store, input, output));
    assert_floats(&pooled, -IDS);

    int32_t owners[IDS];
    uint8_t found[IDS];
    assert_ok(ebb_owner(store, ids, IDS, owners));
    assert_ok(ebb_read(store, "t", ids, IDS, GUARDED(ebb_rows, .found = found)));
    int64_t rows = 0;
    for (int i = 0; i < IDS; i++) {
        assert_int_equal(found[i], owners[i] == comm->rank);
        rows += found[i];
    }
    assert_in_range(rows, 1, IDS - 1);
    assert_ok(ebb_all_reduce(store, &rows, 1));
    assert_int_equal(rows, IDS);
    assert_ok(ebb_close(store, true));
}

static void the_librarys_communicator_works_and_so_does_a_copy(void **state)
{
    (void)state;
    ebb_comm *made;
    assert_int_equal(ebb_mpi_comm_create(MPI_COMM_NULL, &made), EBB_COMM_ERROR);
    assert_non_null(strstr(ebb_mpi_last_error(), "MPI_COMM_NULL"));
    assert_int_equal(ebb_mpi_comm_create(MPI_COMM_WORLD, &made), EBB_OK);
    assert_int_equal(made->world_size, 2);
    train_over(made);
    train_over(guarded_copy(made, sizeof *made));
    ebb_mpi_comm_destroy(made);
}

static void the_programs_own_communicator_works(void **state)
{
    (void)state;
    ebb_comm *made;
    assert_int_equal(ebb_mpi_comm_create(MPI_COMM_WORLD, &made), EBB_OK);
    train_over(GUARDED(ebb_comm, .context = made->context, .rank = made->rank, .world_size = 2,
                       .all_reduce = made->all_reduce, .all_to_all = made->all_to_all,
                       .poll = made->poll));
    ebb_mpi_comm_destroy(made);
}

int main(int argc, char **argv)
{
    require_library(ebb_version(), argc, argv);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_librarys_communicator_works_and_so_does_a_copy),
        cmocka_unit_test(the_programs_own_communicator_works),
    };
    MPI_Init(&argc, &argv);
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    MPI_Finalize();
    return failures;
}
