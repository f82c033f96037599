# A user's project, built by test_install.sh outside the tree.
cmake_minimum_required(VERSION 3.20)
project(consumer C)

find_package(ebbkv ${RELEASE} REQUIRED OPTIONAL_COMPONENTS mpi)

add_executable(shared trainer.c)
target_link_libraries(shared ebbkv::ebbkv)

add_executable(static trainer.c)
target_link_libraries(static ebbkv::ebbkv_static)

if(ebbkv_mpi_FOUND)
  add_executable(ranks ranks.c)
  target_link_libraries(ranks ebbkv::ebbkv_mpi)
endif()
