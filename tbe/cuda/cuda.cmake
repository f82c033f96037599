# libebbkv_cuda, where nvcc and NCCL's header are found. The tests build the same sources without them.

option(EBBKV_CUDA "Build libebbkv_cuda, if the CUDA Toolkit and nccl.h are found" ON)

# Builds the library as `name`, and all of it but its entry point as `name`_parts, for the benchmark.
function(add_cuda_library name language)
  file(GLOB parts CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/kvstore/cuda/*.cu
                                    ${PROJECT_SOURCE_DIR}/tbe/cuda/*.cu)
  set(entry ${PROJECT_SOURCE_DIR}/tbe/cuda/library.cu ${PROJECT_SOURCE_DIR}/tbe/comm/nccl.cu
            ${PROJECT_SOURCE_DIR}/tbe/comm/nccl_library.cu)
  list(REMOVE_ITEM parts ${entry})
  set_source_files_properties(${parts} ${entry} PROPERTIES LANGUAGE ${language})
  add_library(${name}_parts STATIC ${parts})
  add_library(${name} SHARED ${entry})
  target_link_libraries(${name} PRIVATE ${name}_parts ${CMAKE_DL_LIBS})
  export_public_calls(${name})
  # No program links it, so it needs no SOVERSION: libebbkv loads it and compares their versions.
  set_target_properties(${name} PROPERTIES OUTPUT_NAME ebbkv_cuda)
endfunction()

if(NOT EBBKV_CUDA OR EBBKV_SANITIZE)
  return()
endif()
include(CheckLanguage)
check_language(CUDA)
if(CMAKE_CUDA_COMPILER)
  find_package(CUDAToolkit 11.8 QUIET)
  find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS} $ENV{NCCL_ROOT}/include)
endif()
if(NOT CUDAToolkit_FOUND OR NOT NCCL_INCLUDE_DIR)
  message(STATUS "libebbkv_cuda is left out: it needs the CUDA Toolkit and nccl.h")
  return()
endif()

# Machine code for A100 and H100, and the latter's PTX for newer GPUs.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
endif()
enable_language(CUDA)

# Without contraction, new rows and counts have the CPU's bits.
set(nvcc_options -fmad=false -lineinfo -Xfatbin=-compress-all -Xptxas=-warn-spills
                 -Xcompiler=-Wall,-Wextra,-Wshadow)
if(EBBKV_WERROR)
  list(APPEND nvcc_options -Werror=all-warnings)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:${nvcc_options}>")
set(CMAKE_CUDA_STANDARD 17)

add_cuda_library(ebbkv_cuda CUDA)
target_include_directories(ebbkv_cuda SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
