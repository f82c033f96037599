#!/bin/bash
# Usage: test_bundle.sh BUILD_DIR [NCCL_HEADER]
# Makes the bundle in an empty folder, and runs all of its stages under emulation.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
python=$("$here/../python/venv.sh")/bin/python
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
"$here/bundle/make.sh" "$1" "$folder/bundle" "${2:-}"
cd "$folder"
expect() { "${@:2}" || { echo "Expected $1." && exit 1; }; }
run() { env -i PATH="$PATH" HOME="$folder" PYTHON="$python" TIME_FACTOR=10 "$@"; }

stages=$(bundle/run.sh --list | cut -d ' ' -f 1 | xargs)
expect "the stages" [ "$stages" = "smoke correct sanitize nccl torch speed profile" ]
expect "limits of under ten minutes" [ "$(bundle/run.sh --list | awk '{ s += $2 } END { print s }')" -lt 590 ]

# nvcc takes a minute, so the short series only has it check its arguments.
rebuild=(${2:+--rebuild}) dry_run=NVCC_APPEND_FLAGS=--dryrun
[ "${EBBKV_LONG_TESTS:-}" != 1 ] || dry_run=EBBKV_LONG_TESTS=1
mkdir loaded
run "$dry_run" LD_DEBUG=libs LD_DEBUG_OUTPUT="$folder/loaded/by" bundle/run.sh --emulated "${rebuild[@]}" ||
    { tar -xzOf gpu-results/logs.tar.gz | tail -n 300 && exit 1; }
for stage in $stages; do
    expect "$stage to pass" grep -q "^passed  *$stage/" gpu-results/summary.txt
    expect "a log of $stage" grep -q "^logs/$stage-" <(tar -tzf gpu-results/logs.tar.gz)
done
expect "no skips" [ "$(grep -c '^skipped' gpu-results/summary.txt)" = 0 ]
expect "each case's times" [ "$(grep -cE '^ +(all rows|[0-9]+% of touched|dense kernels) ' gpu-results/summary.txt)" = 10 ]
expect "the pipeline's order" [ "$(grep -c pipelined_median_ms gpu-results/summary.txt)" = 3 ]
expect "one page" [ "$(wc -l <gpu-results/summary.txt)" -le 72 ]

# This machine has RocksDB, MPI and the build. The loader's own record shows that none was used.
loaded=$(sed -n 's/.*calling init: //p' loaded/* | sort -u)
expect "the bundle's RocksDB" grep -q "^$folder/bundle/lib/librocksdb" <<<"$loaded"
outside=$(grep -E 'lib(rocksdb|mpi|nccl|ebbkv|cuda_emu|cmocka|jemalloc|snappy|gflags)' <<<"$loaded" |
    grep -v -e "^$folder/bundle/" -e /site-packages/ || true)
expect "no library from outside, but got $outside" [ -z "$outside" ]

# A host whose own C++ library does not do gets the bundle's.
mkdir old
echo broken >old/libstdc++.so.6
run LD_LIBRARY_PATH="$folder/old" bundle/run.sh --emulated --results old smoke

# A stage that hangs, and one that fails, leave the next one alone.
printf '#!/bin/sh\n[ "$1" = one_tiny_step ] && exec sleep 60\nexit 3\n' >bundle/emulated/test_small
sed -i 's/^    smoke 20 /    smoke 1 /' bundle/stages.sh
status=0
PYTHON=false bundle/run.sh --emulated --results broken smoke sanitize profile >/dev/null || status=$?
expect "a failure" [ $status = 1 ]
expect "a timeout" grep -q '^FAILED  *smoke/.*out of time' broken/summary.txt
expect "a failed check" grep -q '^FAILED  *sanitize/.*status 3' broken/summary.txt
expect "the last stage to pass" grep -q '^passed  *profile/' broken/summary.txt
