find_package(ZLIB)
if(NOT ZLIB_FOUND)
  message(FATAL_ERROR "ebbkv-bench needs zlib. Install zlib1g-dev (Debian, Ubuntu) or zlib "
                      "(conda-forge).")
endif()

# The log readers stand alone, for their tests and their fuzzer.
file(GLOB log_sources CONFIGURE_DEPENDS logs/*.c)
add_library(bench_logs STATIC ${log_sources})
target_link_libraries(bench_logs PUBLIC ebbkv_core ZLIB::ZLIB)

# Each gnuplot script becomes a C string, such as style_gp, so that the program needs no other file.
foreach(script base/style evict/rounds sweep/sweep)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${script}.gp)
  file(READ ${script}.gp bytes HEX)
  string(REGEX REPLACE "(..)" "\\\\x\\1" bytes ${bytes})
  cmake_path(GET script FILENAME name)
  string(APPEND scripts "const char ${name}_gp[] = \"${bytes}\";\n")
endforeach()
file(GENERATE OUTPUT plot_scripts.c CONTENT "${scripts}")

# The store is driven through the shared library, which is linked first. ebbkv_core gives only
# helpers and the baselines' kernels.
file(GLOB sources CONFIGURE_DEPENDS checkpoint.c filling.c overfill.c serve.c base/*.c
                                    baselines/*.c evict/*.c speed/*.c sweep/*.c train/*.c)
add_library(bench_modes STATIC ${sources} ${CMAKE_CURRENT_BINARY_DIR}/plot_scripts.c)
target_link_libraries(bench_modes PUBLIC ebbkv bench_logs)
if(MPI_C_FOUND)
  target_compile_definitions(bench_modes PRIVATE BENCH_MPI)
  target_link_libraries(bench_modes PRIVATE ebbkv_mpi)
endif()

add_executable(ebbkv-bench-misses cuda/misses.c base/measure.c)
target_link_libraries(ebbkv-bench-misses PRIVATE ebbkv_core)

add_executable(ebbkv-bench main.c)
if(TARGET ebbkv_cuda)
  add_library(bench_cuda OBJECT cuda/dense.cu cuda/device.cu)
  target_link_libraries(bench_cuda PUBLIC ebbkv_cuda_parts)
  target_link_libraries(ebbkv-bench PRIVATE bench_cuda)
  add_dependencies(ebbkv-bench ebbkv_cuda)
else()
  target_sources(ebbkv-bench PRIVATE cuda/absent.c)
endif()
target_link_libraries(ebbkv-bench PRIVATE ebbkv_allocator bench_modes)
