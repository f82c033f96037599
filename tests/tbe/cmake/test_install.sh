#!/bin/bash
# Usage: test_install.sh BUILD_DIR LIBDIR
# Installs a build, moves the prefix, and uses it from outside the tree in each documented way.
set -euo pipefail
trap 'echo "line $LINENO failed: $BASH_COMMAND" >&2' ERR
here=$(cd "$(dirname "$0")" && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

# With a component, the manifest of a real installation is left alone.
cmake --install "$1" --prefix first --component Unspecified >/dev/null
mv first prefix
lib=$work/prefix/$2
export PKG_CONFIG_PATH=$lib/pkgconfig
cp "$here"/consumer/* "$here/../../../docs/examples/trainer.c" .

echo "The libraries export what the header declares, and nothing else"
declared() { $CC -E -P "$@" prefix/include/ebbkv.h | grep -oE '\bebb_[a-z_]+\(' | tr -d '(' | sort -u; }
exported() { nm --defined-only "$@" | awk 'NF == 3 { print $3 }' | sort; }
diff <(declared) <(exported -D "$lib/libebbkv.so")
diff <(declared) <(exported -g "$lib/libebbkv.a")
minor=$(pkg-config --modversion ebbkv | cut -d . -f 1,2)
[[ $(readelf -d "$lib/libebbkv.so") == *"soname: [libebbkv.so.$minor]"* ]]
[[ $(readelf -d "$lib/libebbkv.so") != *@(jemalloc|libmpi|libcuda)* ]]

echo "The trainer builds by pkg-config, learns, and reads rows back from disk"
(($(wc -l <trainer.c) < 100))
read -ra flags <<<"$(pkg-config --cflags --libs ebbkv)"
$CC -std=c11 -pedantic -Wall -Wextra -Werror trainer.c "${flags[@]}" -o trainer
LD_LIBRARY_PATH=$lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} ./trainer | tee expected
grep -qE '^step 0: loss (0\.9|1\.0)' expected
grep -qE '^step 2000: loss 0\.0' expected
grep -qE 'read back: [1-9]' expected
losses_match() { diff <(grep loss expected) <("$@" | grep loss); }

echo "It gives the same with the static library"
read -ra flags <<<"$(pkg-config --cflags --libs --static ebbkv)"
$CC trainer.c "${flags[@]/#-lebbkv/-l:libebbkv.a}" -o trainer_static
losses_match ./trainer_static

echo "And by the CMake package"
cmake -S . -B build -DCMAKE_PREFIX_PATH="$work/prefix" -DRELEASE="$minor" >/dev/null
cmake --build build >/dev/null
losses_match build/shared
losses_match build/static
[[ $(readelf -d build/static) != *libebbkv* ]]
[[ $(cmake build -DRELEASE=0.2 2>&1 | tr -s ' \n' ' ') == *'compatible with requested version "0.2"'* ]]

echo "The commands run from the prefix"
[[ $(prefix/bin/ebbkv --version) == "ebbkv $(pkg-config --modversion ebbkv)" ]]

if [[ -e $lib/libebbkv_mpi.so ]]; then
    echo "The MPI library links both ways"
    diff <(declared -DMPI_VERSION | grep ^ebb_mpi_) <(exported -D "$lib/libebbkv_mpi.so")
    [[ $(readelf -d "$lib/libebbkv_mpi.so") == *"soname: [libebbkv_mpi.so.$minor]"* ]]
    [[ $(mpirun -n 2 build/ranks) == "2 ranks" ]]
    read -ra flags <<<"$(pkg-config --cflags --libs ebbkv-mpi)"
    mpicc ranks.c "${flags[@]}" -o ranks
    prefix/bin/ebbkv-bench --help >/dev/null

    echo "A project with only C++ finds the MPI library, and is told of a wrong component"
    cp -r "$here/cxx_consumer" .
    cmake -S cxx_consumer -B cxx -DCMAKE_PREFIX_PATH="$work/prefix" -DCOMPONENT=mpi >/dev/null
    cmake --build cxx >/dev/null
    cxx/ranks
    [[ $(cmake cxx -DCOMPONENT=mip 2>&1 | tr -s ' \n' ' ') == *"mip is not available. The only component is mpi, which needs"* ]]
fi
