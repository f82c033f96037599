#!/bin/bash
# Usage: make.sh BUILD_DIR BUNDLE_DIR [NCCL_HEADER]
# Gathers what run.sh needs in one folder. Without NCCL_HEADER, the build has only the emulation.
set -euo pipefail
build=$1 bundle=$2 nccl_header=${3:-}
here=$(cd "$(dirname "$0")" && pwd)
root=$(cd "$here/../../../.." && pwd)
most_mebibytes=50

rm -rf "$bundle"
mkdir -p "$bundle"/{bin,lib,libc,src,emulated/nccl}
cp "$here"/{run.sh,stages.sh,rebuild.sh,../test_bench.sh} "$bundle"

cp "$build/bin/ebbkv-bench-misses" "$bundle/bin"
cp -P "$build"/lib/libebbkv.so* "$bundle/lib"
cp "$build"/lib/emulated/lib{ebbkv_cuda,cuda_emulation}.so "$bundle/emulated"
cp "$build/lib/emulated/libnccl.so.2" "$bundle/emulated/nccl"
for variant in emulated ${nccl_header:+gpu}; do
    mkdir -p "$bundle/$variant"
    for program in "$build"/bin/*[-_]"$variant"; do
        name=${program##*/}
        [ "$name" = test_no_gpu ] || cp "$program" "$bundle/$variant/${name%[-_]"$variant"}"
    done
done
if [ -n "$nccl_header" ]; then
    cp "$build/lib/libebbkv_cuda.so" "$bundle/gpu"
    cp "$nccl_header" "$bundle/src"
else
    echo "This build has no libebbkv_cuda, so the bundle can only run with --emulated."
fi

(
    cd "$root"
    find kvstore eviction tbe bench \( -name '*.h' -o -name '*.cu' -o -name '*.cuh' \) \
        -exec cp --parents -t "$bundle/src" tbe/cmake/exports.map {} +
    find tbe/python/ebbkv tests/tbe/python bench -name '*.py' \
        -exec cp --parents -t "$bundle/src" pyproject.toml {} +
)

programs=$(find "$bundle" -type f \( -name 'test_*' -o -name 'ebbkv-*' -o -name '*.so*' \) \
    -not -path "$bundle/src/*" -not -name '*.sh')
xargs -d '\n' strip --strip-unneeded <<<"$programs"
libraries=$(xargs -d '\n' ldd <<<"$programs" | sed -nE 's|^\s(.* => )?(/.*) \(0x.*|\2|p' | sort -u)
while read -r library; do
    case ${library##*/} in
    libebbkv* | libcuda* | libnccl*) ;;
    # run.sh takes these only if the host's are too old. The host's Python needs its own.
    ld-* | libc.so* | libm.so* | libdl.so* | libpthread.so* | librt.so* | libstdc++* | libgcc_s*)
        cp -L "$library" "$bundle/libc" ;;
    *) cp -L "$library" "$bundle/lib" ;;
    esac
done <<<"$libraries"

mebibytes=$(du -s --block-size=1M "$bundle" | cut -f1)
echo "$bundle: $mebibytes MiB. Copy it to a host with a GPU, and run its run.sh."
if ((mebibytes >= most_mebibytes)); then
    echo "That is not under $most_mebibytes MiB." >&2
    exit 1
fi
