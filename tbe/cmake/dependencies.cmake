# Finds the libraries that ebbkv uses. A missing one is named with its package.

function(require_library prefix header library debian_package conda_package)
  find_path(${prefix}_INCLUDE_DIR ${header})
  find_library(${prefix}_LIBRARY ${library})
  if(NOT ${prefix}_INCLUDE_DIR OR NOT ${prefix}_LIBRARY)
    message(FATAL_ERROR "ebbkv needs lib${library} and its header ${header}. Install "
                        "${debian_package} (Debian, Ubuntu) or ${conda_package} (conda-forge).")
  endif()
  target_include_directories(ebbkv_dependencies SYSTEM INTERFACE ${${prefix}_INCLUDE_DIR})
  target_link_libraries(ebbkv_dependencies INTERFACE ${${prefix}_LIBRARY})
endfunction()

add_library(ebbkv_dependencies INTERFACE)
require_library(ROCKSDB rocksdb/c.h rocksdb librocksdb-dev rocksdb)
file(STRINGS ${ROCKSDB_INCLUDE_DIR}/rocksdb/version.h rocksdb_version
     REGEX "^#define ROCKSDB_(MAJOR|MINOR|PATCH) ")
string(REGEX MATCHALL "[0-9]+" rocksdb_version "${rocksdb_version}")
list(JOIN rocksdb_version . rocksdb_version)
# By its release notes, those two delete unknown table files when a read-only database closes.
if(rocksdb_version VERSION_LESS 7.8 OR rocksdb_version MATCHES "^11[.]1[.][01]$")
  unset(ROCKSDB_INCLUDE_DIR CACHE)
  unset(ROCKSDB_LIBRARY CACHE)
  message(FATAL_ERROR "ebbkv needs RocksDB 7.8 or newer, but not 11.1.0 or 11.1.1, which can delete "
                      "a checkpoint's files. It found ${rocksdb_version}. Debian 12, "
                      "Ubuntu 24.04 and conda-forge have one; CMAKE_PREFIX_PATH says where to look.")
endif()
require_library(YAML yaml.h yaml libyaml-dev yaml)
find_package(Threads REQUIRED)
target_link_libraries(ebbkv_dependencies INTERFACE Threads::Threads m ${CMAKE_DL_LIBS})

# Without it, threads do the reads from a device.
find_path(URING_INCLUDE_DIR liburing.h)
find_library(URING_LIBRARY uring)
set(optional_libraries)
if(URING_INCLUDE_DIR AND URING_LIBRARY)
  set(optional_libraries ${URING_LIBRARY})
  target_include_directories(ebbkv_dependencies SYSTEM INTERFACE ${URING_INCLUDE_DIR})
  target_link_libraries(ebbkv_dependencies INTERFACE ${URING_LIBRARY})
  target_compile_definitions(ebbkv_dependencies INTERFACE EBBKV_HAS_LIBURING)
endif()

if(EBBKV_MPI)
  find_package(MPI COMPONENTS C)
endif()
find_library(CMOCKA_LIBRARY cmocka)

# For executables only. A sanitizer brings its own allocator.
add_library(ebbkv_allocator INTERFACE)
find_library(JEMALLOC_LIBRARY jemalloc)
if(JEMALLOC_LIBRARY AND NOT EBBKV_SANITIZE AND NOT SKBUILD)
  target_link_libraries(ebbkv_allocator INTERFACE
    -Wl,--push-state,--no-as-needed ${JEMALLOC_LIBRARY} -Wl,--pop-state)
endif()
