#!/bin/bash
# Usage: run.sh [RESULTS_DIR]
# Runs ebbkv's GPU tests, alone and under compute-sanitizer, and then its benchmark. It needs the
# NVIDIA driver, and libnccl.so.2 where the loader finds it. The status is 77 without a GPU.
set -uo pipefail
bundle=$(cd "$(dirname "$0")" && pwd)
results=${1:-gpu-results}
mkdir -p "$results" || exit

# Only the bundle's own programs get its libraries.
libraries=$bundle/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
start=(env "LD_LIBRARY_PATH=$libraries")
if ! "${start[@]}" "$bundle/bin/ebbkv-bench" --help >/dev/null 2>&1; then
    start=("$bundle"/libc/ld-* --library-path "$bundle/libc:$libraries")
fi
sanitizer=$(PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin command -v compute-sanitizer)
passed=0 failed=0

run() {
    local name=$1
    shift
    "$@" >"$results/$name.log" 2>&1
    case $? in
    0) echo "passed   $name" && passed=$((passed + 1)) ;;
    77) echo "skipped  $name: $(tail -n 1 "$results/$name.log")" && return 1 ;;
    *) echo "FAILED   $name: see $results/$name.log" && failed=$((failed + 1)) && return 1 ;;
    esac
}

nvidia-smi >"$results/nvidia-smi.log" 2>&1
for test in "$bundle"/bin/test_*; do
    run "${test##*/}" "${start[@]}" "$test" && [ -n "$sanitizer" ] || continue
    for tool in memcheck racecheck synccheck; do
        # The tests ask for too much memory on purpose, and poll events that are not ready.
        run "${test##*/}-$tool" "$sanitizer" --tool $tool --error-exitcode 1 \
            --report-api-errors no --target-processes all "${start[@]}" "$test"
    done
done
[ -n "$sanitizer" ] || echo "skipped  compute-sanitizer: it is not installed"

if run test_bench "$bundle/test_bench.sh" "${start[@]}" "$bundle/bin/ebbkv-bench"; then
    for workload in hot uniform onehot wide sequence; do
        run "qps-$workload" "${start[@]}" "$bundle/bin/ebbkv-bench" qps --device cuda:0 \
            --workload $workload --json
    done
fi

echo "$passed passed and $failed failed. The logs are in $results."
[ $failed = 0 ] || exit 1
[ $passed != 0 ] || exit 77
