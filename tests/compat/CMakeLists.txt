# Programs built against one release's header run on another release's library.
#
#   test_released         the header of 0.1.0, on today's library
#   test_released_grown   the same object file, on a library whose structs have each gained a field
#   test_later            the header of that grown library, on today's

# The NCCL calls need the emulated GPU.
if(NOT emulates_gpu)
  return()
endif()

# The grown header is written while configuring, so that clang-tidy finds it without a build.
set(todays_header ${PROJECT_SOURCE_DIR}/tbe/include/ebbkv.h)
set(grown_include ${CMAKE_CURRENT_BINARY_DIR}/grown)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${todays_header})
file(READ ${todays_header} header)
string(REGEX REPLACE "({\n    size_t size;[^}]*)}" "\\1    uint64_t grown;\n}" header "${header}")
string(REGEX REPLACE "(define EBB_VERSION \"[^\"]*)" "\\1+grown" header "${header}")
file(CONFIGURE OUTPUT ${grown_include}/ebbkv.h CONTENT "@header@" @ONLY)

add_library(compat_program STATIC program.c)
target_include_directories(compat_program SYSTEM PRIVATE ${YAML_INCLUDE_DIR})
target_link_libraries(compat_program PUBLIC ${CMOCKA_LIBRARY} ${YAML_LIBRARY})

# add_program(NAME OBJECTS LIBRARIES...) links an object library, and nothing of ebbkv_core.
function(add_program name objects)
  add_executable(${name})
  target_link_libraries(${name} PRIVATE ${objects} compat_program ${ARGN})
endfunction()

function(add_program_test name)
  add_test(NAME ${name} COMMAND ${name} ${ARGN})
  set_tests_properties(${name} PROPERTIES LABELS compat TIMEOUT 600 ENVIRONMENT CMOCKA_TEST_ABORT=1)
endfunction()

add_library(released OBJECT test_released.c)
add_program(test_released released ebbkv on_emulated)
add_program_test(test_released)

add_library(later OBJECT test_later.c)
target_include_directories(later BEFORE PRIVATE ${grown_include})
add_program(test_later later ebbkv on_emulated)
add_program_test(test_later)

if(MPI_C_FOUND)
  add_library(released_mpi OBJECT test_released_mpi.c)
  target_link_libraries(released_mpi PUBLIC MPI::MPI_C)
  add_program(test_released_mpi released_mpi ebbkv ebbkv_mpi)
  add_mpirun_test(test_released_mpi 2 $<TARGET_FILE:test_released_mpi>)
endif()

if(EBBKV_SANITIZE)
  return()
endif()

if(Python3_FOUND)
  add_test(NAME test_layout COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/test_layout.py
                                    ${CMAKE_C_COMPILER})
  set_tests_properties(test_layout PROPERTIES LABELS compat TIMEOUT 600)
endif()

# ---- The grown libraries ----

# add_grown_library(NAME EXPORTS SOURCES...) builds libNAME.so in lib/grown.
function(add_grown_library name exports)
  add_library(${name}_grown SHARED ${ARGN})
  target_include_directories(${name}_grown BEFORE PRIVATE ${grown_include})
  target_compile_options(${name}_grown PRIVATE -O0 -Wno-unknown-pragmas)
  target_link_options(${name}_grown PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/${exports})
  # With a second compile command, clang-tidy would check each of these files twice.
  set_target_properties(${name}_grown PROPERTIES OUTPUT_NAME ${name} EXPORT_COMPILE_COMMANDS OFF
                        LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/grown
                        LINK_DEPENDS ${PROJECT_SOURCE_DIR}/${exports})
endfunction()

# Only tbe/ includes ebbkv.h, and its kernels do not. The linker takes the rest from ebbkv_core.
get_target_property(sources ebbkv_core SOURCES)
list(FILTER sources INCLUDE REGEX "/tbe/")
list(FILTER sources EXCLUDE REGEX "/tbe/kernels/")
add_grown_library(ebbkv tbe/cmake/exports.map ${sources})
target_link_libraries(ebbkv_grown PRIVATE ebbkv_core)
target_link_options(ebbkv_grown PRIVATE LINKER:-z,nodelete)

# No store here is on a GPU, so the engine's parts are not compiled again.
set(sources ${PROJECT_SOURCE_DIR}/tbe/cuda/library.cu ${PROJECT_SOURCE_DIR}/tbe/comm/nccl.cu
            ${PROJECT_SOURCE_DIR}/tbe/comm/nccl_library.cu)
set_source_files_properties(${sources} PROPERTIES LANGUAGE CXX)
add_grown_library(ebbkv_cuda tbe/cuda/exports.map ${sources})
# The emulated NCCL is then the one that the process already has.
target_link_libraries(ebbkv_cuda_grown PRIVATE ebbkv_cuda_emulated_parts
                      -Wl,--push-state,--no-as-needed nccl_emulation -Wl,--pop-state)

# libebbkv loads the libebbkv_cuda that lies beside it.
add_program(test_released_grown released ebbkv_grown)
add_dependencies(test_released_grown ebbkv_cuda_grown)
add_program_test(test_released_grown grown)

if(MPI_C_FOUND)
  add_grown_library(ebbkv_mpi tbe/comm/mpi.map ${PROJECT_SOURCE_DIR}/tbe/comm/mpi.c)
  target_link_libraries(ebbkv_mpi_grown PUBLIC MPI::MPI_C)
  add_program(test_released_mpi_grown released_mpi ebbkv_grown ebbkv_mpi_grown)
  add_mpirun_test(test_released_mpi_grown 2 $<TARGET_FILE:test_released_mpi_grown> grown)
endif()
