#!/bin/sh
# Runs the kernels' tests on a CPU that qemu-user emulates. Skips when a tool is missing.
#
#   emulate.sh neon FOLDER                  cross-builds the tests in FOLDER, and runs them
#   emulate.sh CPU PROGRAM [ARGUMENT...]    runs a program on an older x86-64, such as Nehalem
set -eu

need() {
    command -v "$1" > /dev/null && return
    echo "Skipped: $1 is not installed (Debian: $2)."
    exit 77
}

if [ "$1" != neon ]; then
    need qemu-x86_64 qemu-user
    exec qemu-x86_64 -cpu "$@"
fi

need aarch64-linux-gnu-gcc "gcc-aarch64-linux-gnu and libc6-dev-arm64-cross"
need qemu-aarch64 qemu-user
root=$(cd "$(dirname "$0")/../../.." && pwd)
mkdir -p "$2"
cd "$2"

compile() {
    aarch64-linux-gnu-gcc -std=gnu11 -D_GNU_SOURCE -O1 -ffp-contract=off -fno-math-errno \
        -Wall -Wextra -Wshadow -I "$root" -I "$root/tests/tbe/kernels/cross" "$@"
}

compile -c "$root/tbe/kernels/neon.c" "$root/tbe/kernels/kernels.c" "$root/tests/tbe/kernels/fixture.c"
compile -c -O0 "$root/tbe/kernels/portable.c" # the native tests cover it
for source in "$root"/tests/tbe/kernels/test_*.c; do
    compile -static "$source" ./*.o -lm -o program
    EBBKV_KERNELS=neon qemu-aarch64 ./program neon
done
