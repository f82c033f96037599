#!/bin/bash
# Usage: make.sh BUILD_DIR PROGRAM...
# Gathers the programs, and every library that they need but CUDA's and NCCL's, in one folder.
set -euo pipefail
build=$1
shift
here=$(dirname "$0")
bundle=$build/gpu-bundle
most_megabytes=50

rm -rf "$bundle"
mkdir -p "$bundle"/{bin,lib,libc}
cp "$here/run.sh" "$here/../test_bench.sh" "$bundle"
cp "$build/lib/libebbkv_cuda.so" "$bundle/lib"
for program in "$@"; do cp "$build/bin/$program" "$bundle/bin"; done

ldd "$bundle"/bin/* "$bundle"/lib/* | grep -o '\s/[^ ]* (' | tr -d ' \t(' | sort -u |
    while read -r library; do
        case ${library##*/} in
        libcuda* | libnccl*) ;;
        # These belong with their own loader. run.sh uses them if the host's are too old.
        ld-* | libc.so* | libm.so* | libdl.so* | libpthread.so* | librt.so*)
            cp -L "$library" "$bundle/libc" ;;
        *) cp -L "$library" "$bundle/lib" ;;
        esac
    done
strip --strip-unneeded "$bundle"/bin/* "$bundle"/lib/libebbkv*

megabytes=$(du -s --block-size=1MB "$bundle" | cut -f1)
echo "$bundle: $megabytes MB. Copy it to a host with a GPU, and run its run.sh."
if [ "$megabytes" -ge $most_megabytes ]; then
    echo "That is not under $most_megabytes MB." >&2
    exit 1
fi
