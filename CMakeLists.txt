cmake_minimum_required(VERSION 3.20)

file(STRINGS tbe/include/ebbkv.h version_line REGEX "define EBB_VERSION ")
string(REGEX MATCH "[0-9.]+" version "${version_line}")
project(ebbkv VERSION ${version} LANGUAGES C)

option(EBBKV_TESTS "Build the tests, if cmocka is found" ON)
option(EBBKV_MPI "Build libebbkv_mpi and ebbkv-bench, if MPI is found" ON)
option(EBBKV_WERROR "Treat warnings as errors" OFF)
set(EBBKV_SANITIZE "" CACHE STRING "Sanitizers to build with: address,undefined or thread")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_ARCHIVE_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

include(GNUInstallDirs)
include(tbe/cmake/dependencies.cmake)

# Contraction is off so that results do not depend on the compiler: fused operations are explicit.
set(c_options -Wall -Wextra -Wshadow -Wstrict-prototypes -Wvla -ffp-contract=off -fno-math-errno
              -fno-semantic-interposition)
if(EBBKV_WERROR)
  list(APPEND c_options -Werror)
endif()
if(EBBKV_SANITIZE)
  list(APPEND c_options -g1 -fsanitize=${EBBKV_SANITIZE} -fno-sanitize-recover=all
                        -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${EBBKV_SANITIZE})
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:C>:${c_options}>")
add_compile_definitions(_GNU_SOURCE)
include_directories(${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/tbe/include)

# The whole library with its internals visible. Each folder adds its sources.
add_library(ebbkv_core STATIC)
target_link_libraries(ebbkv_core PUBLIC ebbkv_dependencies)

add_subdirectory(kvstore)
add_subdirectory(eviction)
add_subdirectory(tbe)
include(tbe/cuda/cuda.cmake)
if(MPI_C_FOUND)
  add_subdirectory(bench)
endif()
if(SKBUILD)
  add_subdirectory(tbe/python)
else()
  include(tbe/cmake/install.cmake)
endif()
if(EBBKV_TESTS AND CMOCKA_LIBRARY)
  enable_testing()
  add_subdirectory(tests)
endif()
