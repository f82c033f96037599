#!/bin/bash
# Usage: rebuild.sh OUTPUT_DIR ARCHITECTURE
# Builds libebbkv_cuda.so from the bundle's sources, with the flags of tbe/cuda/cuda.cmake.
set -euo pipefail
mkdir -p "$1"
output=$(realpath "$1")
cd "$(dirname "$0")/src"
nvcc=(nvcc -std=c++17 -O3 -fmad=false -lineinfo -arch="$2" -Xcompiler=-fPIC -I. -Itbe/include)

sources=({kvstore/cuda,tbe/cuda,tbe/comm}/*.cu)
mkdir -p "$output"/{kvstore/cuda,tbe/cuda,tbe/comm}
printf '%s\n' "${sources[@]}" | xargs -P "$(nproc)" -I {} "${nvcc[@]}" -c {} -o "$output/{}.o"
objects=("${sources[@]/#/$output/}")
"${nvcc[@]}" -shared "${objects[@]/%/.o}" -Xlinker=--version-script=tbe/cmake/exports.map -ldl \
    -o "$output/libebbkv_cuda.so"
