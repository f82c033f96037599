#!/bin/bash
# Usage: bench/figures.sh [WORD]
# Runs the commands of docs/performance.md, or those that contain WORD, and prints their results.
set -euo pipefail
cd "$(dirname "$0")/.."
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1

mapfile -t commands < <(sed -n '/^```sh$/,/^```$/{/^```/d;p}' docs/performance.md | grep -F -- "${1:-}")
if ((${#commands[@]} == 0)); then
    echo "No command in docs/performance.md contains '${1:-}'." >&2
    exit 2
fi
for command in "${commands[@]}"; do
    printf '\n$ %s\n' "$command"
    bash -c "$command"
done
