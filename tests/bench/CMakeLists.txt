if(NOT TARGET ebbkv-bench)
  return()
endif()

add_c_test(test_logs)
target_link_libraries(test_logs PRIVATE bench_logs)
add_c_test(test_measures ${PROJECT_SOURCE_DIR}/bench/cuda/absent.c)
target_link_libraries(test_measures PRIVATE bench_modes)

# These drive the program, on one rank and on several.
if(NOT Python3_FOUND OR NOT MPI_C_FOUND)
  return()
endif()

function(add_bench_test case)
  add_test(NAME bench.${case} COMMAND Python3::Interpreter -B -m unittest -v ${case}
           WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
  set_tests_properties(bench.${case} PROPERTIES LABELS "bench;mpi" TIMEOUT 600
                       ENVIRONMENT "${mpi_test_environment};EBBKV_BUILD=${PROJECT_BINARY_DIR}")
endfunction()

foreach(case test_train.MadeUpLogs test_train.Retrieval test_modes.Qps test_modes.Grow
             test_modes.CommandLine test_own_tables.Tables test_own_tables.Logs
             test_own_tables.Sweep test_plots.Plots)
  add_bench_test(${case})
endforeach()
# A sanitizer's own memory would count against the limits that these set.
if(NOT EBBKV_SANITIZE)
  foreach(case test_train.RealLogs test_train.Demo test_modes.Evict test_modes.Checkpoint
               test_modes.Overfill test_own_tables.Limits)
    add_bench_test(${case})
  endforeach()
endif()
mark_slow(18 bench.test_train.Demo bench.test_modes.Evict)
mark_ci_only(bench.test_modes.Evict)
mark_slow(5 bench.test_train.MadeUpLogs bench.test_modes.Qps bench.test_train.RealLogs
          bench.test_modes.Overfill bench.test_own_tables.Limits bench.test_plots.Plots)
