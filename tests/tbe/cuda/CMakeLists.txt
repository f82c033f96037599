# Each test is built twice: NAME_emulated runs the CUDA sources on the CPU, and NAME_gpu runs the
# real library, or is skipped without a GPU.

if(NOT emulates_gpu)
  return()
endif()
list(REMOVE_ITEM c_options -Wstrict-prototypes)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${c_options};-O1;-Wno-unknown-pragmas>")

add_library(cuda_emulation SHARED emulation/memory.cpp emulation/streams.cpp emulation/threads.cpp)
target_include_directories(cuda_emulation PUBLIC emulation)
# With a version of their own, its symbols are not taken for those of PyTorch's CUDA runtime.
target_link_options(cuda_emulation PRIVATE LINKER:--default-symver)

# libebbkv takes the libebbkv_cuda that a process has already loaded, and that takes its NCCL.
add_library(nccl_emulation SHARED emulation/nccl.cpp)
target_link_libraries(nccl_emulation PUBLIC cuda_emulation)
set_target_properties(nccl_emulation PROPERTIES OUTPUT_NAME nccl SOVERSION 2)
add_cuda_library(ebbkv_cuda_emulated CXX)
target_link_libraries(ebbkv_cuda_emulated_parts PUBLIC cuda_emulation)
set_target_properties(cuda_emulation nccl_emulation ebbkv_cuda_emulated PROPERTIES
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/emulated)

add_library(on_emulated INTERFACE)
target_link_libraries(on_emulated INTERFACE cuda_emulation
  -Wl,--push-state,--no-as-needed ebbkv_cuda_emulated nccl_emulation -Wl,--pop-state)
set(variants emulated)
if(TARGET ebbkv_cuda)
  add_library(on_gpu INTERFACE)
  target_link_libraries(on_gpu INTERFACE CUDA::cudart_static)
  target_link_options(on_gpu INTERFACE LINKER:-rpath,${PROJECT_BINARY_DIR}/lib)
  add_dependencies(on_gpu ebbkv_cuda)
  list(APPEND variants gpu)
endif()

function(add_cuda_test name)
  add_test(NAME ${name} COMMAND ${ARGN})
  set_tests_properties(${name} PROPERTIES LABELS cuda SKIP_RETURN_CODE 77 TIMEOUT 600)
endfunction()

set(topics_gpu small kernels tiers ahead room calls large ranks)
set(topics_emulated ${topics_gpu} costs)
foreach(variant ${variants})
  add_library(trainer_${variant} STATIC trainer.c)
  # The shared library comes first, so that the bundle has one copy of the kernels.
  target_link_libraries(trainer_${variant} PUBLIC ebbkv test_support on_${variant})
  foreach(topic ${topics_${variant}})
    set(name test_${topic}_${variant})
    add_executable(${name} test_${topic}.c)
    target_link_libraries(${name} PRIVATE trainer_${variant})
    add_cuda_test(${name} ${name})
    list(APPEND bundled ${name})
  endforeach()
endforeach()
mark_slow(15 test_tiers_emulated)
mark_slow(10 test_ranks_emulated)

add_executable(test_no_gpu test_no_gpu.c)
target_link_libraries(test_no_gpu PRIVATE ebbkv test_support)
target_compile_definitions(test_no_gpu PRIVATE HAS_CUDA_LIBRARY=$<TARGET_EXISTS:ebbkv_cuda>)
add_cuda_test(test_no_gpu test_no_gpu)

if(NOT TARGET ebbkv-bench)
  return()
endif()

# The benchmark for each variant. Its own ranks.c is built without MPI, which the bundle thus lacks.
set(bench ${PROJECT_SOURCE_DIR}/bench)
set(bench_main ${bench}/main.c ${bench}/base/ranks.c)
set(bench_kernels ${bench}/cuda/dense.cu ${bench}/cuda/device.cu)
set_source_files_properties(${bench_kernels} PROPERTIES LANGUAGE CXX)
add_executable(ebbkv-bench-emulated ${bench_main} ${bench_kernels})
target_link_libraries(ebbkv-bench-emulated PRIVATE ebbkv_cuda_emulated_parts bench_modes on_emulated)
if(TARGET ebbkv_cuda)
  add_executable(ebbkv-bench-gpu ${bench_main})
  target_link_libraries(ebbkv-bench-gpu PRIVATE bench_cuda bench_modes on_gpu)
  set(nccl_header ${NCCL_INCLUDE_DIR}/nccl.h)
endif()
foreach(variant ${variants})
  target_link_options(ebbkv-bench-${variant} PRIVATE LINKER:--as-needed)
  add_cuda_test(test_bench_${variant} ${CMAKE_CURRENT_SOURCE_DIR}/test_bench.sh
                $<TARGET_FILE:ebbkv-bench-${variant}>)
  list(APPEND bundled ebbkv-bench-${variant})
endforeach()

add_custom_target(gpu-bundle COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/bundle/make.sh ${PROJECT_BINARY_DIR}
                                     ${PROJECT_BINARY_DIR}/gpu-bundle ${nccl_header})
add_dependencies(gpu-bundle ebbkv ebbkv-bench-misses ${bundled})
if(EBBKV_SANITIZE)
  return()
endif()
add_cuda_test(test_bundle ${CMAKE_CURRENT_SOURCE_DIR}/test_bundle.sh ${PROJECT_BINARY_DIR}
              ${nccl_header})
mark_slow(50 test_bundle)
mark_ci_only(test_bundle)
# test_bundle runs these too, so `make test-all` leaves them out.
foreach(topic ${topics_emulated} bench)
  set_property(TEST test_${topic}_emulated APPEND PROPERTY LABELS in_bundle)
endforeach()
