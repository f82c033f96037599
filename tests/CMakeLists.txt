# Each folder here with a CMakeLists.txt is one group of tests, and gives them its name as a label.

set(test_seconds 600)
if("$ENV{EBBKV_LONG_TESTS}" STREQUAL 1)
  set(test_seconds 14400)
endif()

find_package(Python3 3.10 COMPONENTS Interpreter)

# The CUDA sources also run on the CPU, as C++. ThreadSanitizer cannot follow that code's fibers.
if(NOT EBBKV_SANITIZE MATCHES thread)
  set(emulates_gpu ON)
  enable_language(CXX)
  set(CMAKE_CXX_STANDARD 17)
endif()

file(GLOB support_sources CONFIGURE_DEPENDS support/*.c)
add_library(test_support STATIC ${support_sources})
target_link_libraries(test_support PUBLIC ebbkv_core ${CMOCKA_LIBRARY})
set_property(SOURCE support/process.c PROPERTY COMPILE_DEFINITIONS SOURCE_DIR="${PROJECT_SOURCE_DIR}")

# Builds NAME.c and any further sources into a test. Exit status 77 skips it.
function(add_c_test name)
  get_filename_component(group ${CMAKE_CURRENT_SOURCE_DIR} NAME)
  add_executable(${name} ${name}.c ${ARGN})
  target_link_libraries(${name} PRIVATE test_support)
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES LABELS ${group} SKIP_RETURN_CODE 77 TIMEOUT ${test_seconds})
endfunction()

# mark_slow(SECONDS TESTS...) leaves this folder's tests out of `make quick`. CTest starts the slowest
# first, so that none runs on alone at the end. A test that this build lacks is passed over.
function(mark_slow seconds)
  foreach(name ${ARGN})
    if(TEST ${name})
      set_property(TEST ${name} APPEND PROPERTY LABELS slow)
      set_property(TEST ${name} PROPERTY COST ${seconds})
    endif()
  endforeach()
endfunction()

# mark_ci_only(TESTS...) leaves this folder's tests out of `make test`, but not `make test-all`.
function(mark_ci_only)
  foreach(name ${ARGN})
    if(TEST ${name})
      set_property(TEST ${name} APPEND PROPERTY LABELS ci_only)
    endif()
  endforeach()
endfunction()

if(MPI_C_FOUND)
  add_library(mpi_world STATIC support/mpi/world.c)
  target_link_libraries(mpi_world PUBLIC test_support ebbkv_mpi)
endif()

# Lets mpirun work as any user and on few cores, and keeps its traffic on this host.
set(mpi_test_environment
  OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
  OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
  OMPI_MCA_hwloc_base_binding_policy=none OMPI_MCA_mpi_yield_when_idle=1
  OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader OMPI_MCA_osc=^ucx OMPI_MCA_oob_tcp_if_include=lo
  CMOCKA_TEST_ABORT=1           # a failure ends the job, and leaves no rank waiting
  ASAN_OPTIONS=detect_leaks=0)  # Open MPI leaks from modules that it has unloaded by then

# Adds a test that runs a command on that many ranks.
function(add_mpirun_test name ranks)
  get_filename_component(group ${CMAKE_CURRENT_SOURCE_DIR} NAME)
  add_test(NAME ${name} COMMAND ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} ${ranks} ${ARGN})
  set_tests_properties(${name} PROPERTIES LABELS "${group};mpi" SKIP_RETURN_CODE 77 TIMEOUT ${test_seconds}
                       ENVIRONMENT "${mpi_test_environment}")
endfunction()

# add_mpi_test(NAME RANKS... [SOURCES FILES...]) builds NAME.c, if MPI is found, and adds the test
# NAME_on_R for each number of ranks R.
function(add_mpi_test name)
  if(NOT MPI_C_FOUND)
    return()
  endif()
  cmake_parse_arguments(test "" "" SOURCES ${ARGN})
  add_executable(${name} ${name}.c ${test_SOURCES})
  target_link_libraries(${name} PRIVATE mpi_world)
  set(counts ${test_UNPARSED_ARGUMENTS})
  # A sanitizer sees one process, so further ranks cost time and show it nothing new.
  if(EBBKV_SANITIZE)
    list(REMOVE_ITEM counts 1)
    list(GET counts 0 counts)
  endif()
  foreach(ranks ${counts})
    add_mpirun_test(${name}_on_${ranks} ${ranks} $<TARGET_FILE:${name}>)
  endforeach()
endfunction()

file(GLOB groups CONFIGURE_DEPENDS */CMakeLists.txt */*/CMakeLists.txt)
foreach(group ${groups})
  get_filename_component(folder ${group} DIRECTORY)
  add_subdirectory(${folder})
endforeach()
