#!/bin/sh
# Usage: test_bench.sh EBBKV_BENCH_COMMAND...
# On a GPU the store and the dense limit must give the same outputs, after the same training.
set -eu

for flags in "--workload hot --bag 3" "--workload sequence" "--pooling mean --optimizer adagrad" \
    "--workload sequence --prefetch"; do
    # shellcheck disable=SC2086
    if ! report=$("$@" qps --device cuda:0 --set memory.device=1MiB --json $flags --tables 3 \
        --rows 500 --dim 20 --batch 100 --steps 2 --warmup 1 2>&1); then
        echo "$report"
        case $report in *"needs an NVIDIA GPU"*) echo "Skipped: this test needs a GPU." && exit 77 ;; esac
        exit 1
    fi
    difference=$(echo "$report" | sed -n 's/.*"output_difference": *\([-+.e0-9][-+.e0-9]*\).*/\1/p')
    echo "$flags: the outputs differ by $difference"
    awk -v difference="$difference" 'BEGIN { exit !(difference != "" && difference < 1e-6) }'
done
