/* The real library where there is no GPU to use, and libebbkv where there is no such library. */
#include "tests/support/testing.h"

#include <ebbkv.h>
#include <string.h>

static const char *const CAUSE =
    HAS_CUDA_LIBRARY ? "cuda:0 needs an NVIDIA GPU and its driver" : "a GPU needs libebbkv_cuda.so";

static ebb_status open_on(const char *device)
{
    ebb_config *config;
    ebb_store *store;
    assert_int_equal(ebb_config_create(&config), EBB_OK);
    assert_int_equal(ebb_config_add_table(config, "t", 4), EBB_OK);
    assert_int_equal(ebb_config_set(config, "device", device), EBB_OK);
    ebb_status result = ebb_open(config, NULL, &store);
    ebb_config_destroy(config);
    return result == EBB_OK ? ebb_close(store, false) : result;
}

static void a_gpu_store_is_refused_and_a_cpu_store_works(void **state)
{
    (void)state;
    assert_int_equal(open_on("cuda:0"), EBB_DEVICE_ERROR);
    assert_non_null(strstr(ebb_last_error(), CAUSE));
    assert_int_equal(open_on("cpu"), EBB_OK);
}

static void an_nccl_communicator_is_refused(void **state)
{
    (void)state;
    char id[EBB_NCCL_ID_BYTES] = {0};
    ebb_nccl_options options = {.size = sizeof options, .world_size = 1, .id = id};
    ebb_comm *comm;
    assert_int_equal(ebb_nccl_comm_create(&options, &comm), EBB_DEVICE_ERROR);
    assert_non_null(strstr(ebb_last_error(), CAUSE));
}

int main(void)
{
    setenv("CUDA_VISIBLE_DEVICES", "", 1);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_gpu_store_is_refused_and_a_cpu_store_works),
        cmocka_unit_test(an_nccl_communicator_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
