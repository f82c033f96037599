# A user's project that does not enable C, built by test_install.sh outside the tree.
cmake_minimum_required(VERSION 3.20)
project(cxx_consumer CXX)

find_package(ebbkv REQUIRED COMPONENTS ${COMPONENT})

add_executable(ranks ranks.cpp)
target_link_libraries(ranks ebbkv::ebbkv_mpi)
