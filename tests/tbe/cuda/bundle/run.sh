#!/bin/bash
usage() {
    cat <<'END'
Usage: run.sh [OPTION...] [STAGE...]
Runs ebbkv's GPU tests and benchmarks: the named stages, or all of them in under ten minutes.

  --list          print the stages, with their time limits
  --results DIR   where summary.txt and logs.tar.gz go (gpu-results)
  --rebuild       first build libebbkv_cuda from src/ with this host's nvcc, and use that
  --emulated      run on the CPU, with small inputs and without NVIDIA's tools

It needs only NVIDIA's driver. What needs NCCL, PyTorch, compute-sanitizer or ncu is skipped where
the host lacks that. PYTHON names the interpreter. The status is 1 if a check failed, and 77 if none
could run.
END
}
set -uo pipefail
bundle=$(cd "$(dirname "$0")" && pwd)
source "$bundle/stages.sh"

results=gpu-results emulated= rebuild= wanted=()
while (($#)); do
    case $1 in
    --list) printf '%-9s %4s s  %s\n' "${stages[@]}" && exit ;;
    --results) results=${2:?--results needs a folder} && shift ;;
    --rebuild) rebuild=1 ;;
    --emulated) emulated=1 ;;
    --help) usage && exit ;;
    *)
        [ "$(type -t "stage_$1")" = function ] && wanted+=("$1") && shift && continue
        echo "There is no stage or option '$1'." >&2 && usage >&2 && exit 2
        ;;
    esac
    shift
done

mkdir -p "$results" && results=$(realpath "$results") && work=$(mktemp -d) || exit
logs=$work/logs
mkdir "$logs" "$work/tmp"
touch "$work/checks" "$work/figures"
export TMPDIR=$work/tmp PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin
passed=0 failed=0 skipped=0

# ---- For the stages ----

note() { printf '%-8s %-28s %s\n' "$@" | cut -c1-160 | tee -a "$work/checks"; }

# skip NAME WHY
skip() {
    note skipped "$stage/$1" "$2"
    skipped=$((skipped + 1))
    return 1
}

# check NAME COMMAND... runs it in what is left of the stage's time, and sets `log`. The check is
# skipped at status 77, or if it fails with output that matches `unsupported`.
check() {
    local name=$1 start=$SECONDS status=124 why
    log=$logs/$stage-$name.log
    : >"$log"
    if ((deadline > start)); then
        # In the background, so that a signal reaches the trap at once.
        timeout --kill-after=2 $((deadline - start)) "${@:2}" &>"$log" </dev/null &
        running=$!
        wait "$running" 2>/dev/null
        status=$? running=
    fi
    if ((status == 0)); then
        note passed "$stage/$name" "$((SECONDS - start)) s${remark:+, $remark}"
        passed=$((passed + 1))
        return
    fi
    if ((status == 77)); then
        skip "$name" "$(tail -n 1 "$log")"
        return
    elif [ -n "${unsupported:-}" ] && why=$(grep -m 1 -E "$unsupported" "$log"); then
        skip "$name" "$why"
        return
    fi
    why=$(grep -m 1 -E 'FAILED|ERROR|Error|error' "$log" || tail -n 1 "$log")
    ((SECONDS >= deadline)) && why="the stage ran out of time"
    note FAILED "$stage/$name" "status $status: $why"
    failed=$((failed + 1))
    return 1
}

# Adds a heading and its input to the summary.
figures() { { printf '\n%s\n' "$1" && cat; } >>"$work/figures"; }

# Sets `start`, which runs a program of the bundle. Only those get the bundle's libraries.
find_libraries() {
    libraries=$1:$bundle/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
    local with_nccl=$bundle/emulated/nccl:$libraries pips
    pips=$("$python" -c 'import nvidia.nccl as n; print(*n.__path__, sep="/lib:")' 2>/dev/null)
    [ -n "$emulated" ] || with_nccl=$libraries${pips:+:$pips/lib}
    start=(env "LD_LIBRARY_PATH=$with_nccl")
    "${start[@]}" "$programs/ebbkv-bench" --help &>/dev/null ||
        start=("$bundle"/libc/ld-* --library-path "$bundle/libc:$with_nccl")
}

# ---- The run ----

summarize() {
    [ -z "${running:-}" ] || { kill "$running" && note FAILED "$stage" interrupted; }
    {
        if [ -n "$emulated" ]; then
            echo "Emulated on a CPU. Nothing here ran on a GPU, and the GPU's times mean nothing."
        else
            nvidia-smi --query-gpu=name,memory.total,driver_version --format=csv,noheader 2>&1 | uniq -c
        fi
        echo "$(nproc) cores:$(grep -m 1 'model name' /proc/cpuinfo | cut -d: -f2). Linux $(uname -r)"
        echo "$passed passed, $failed failed and $skipped skipped, in $SECONDS s."
        echo
        cat "$work/checks" "$work/figures"
    } >"$results/summary.txt"
    tar -czf "$results/logs.tar.gz" -C "$work" logs
    cat "$work/figures"
    echo "$passed passed, $failed failed and $skipped skipped. See $results/summary.txt."
    rm -rf "$work"
}
trap summarize EXIT
trap 'exit 1' INT TERM

python=${PYTHON:-python3}
programs=$bundle/gpu
[ -z "$emulated" ] || programs=$bundle/emulated
cuda_library=$programs
if [ ! -d "$programs" ]; then
    echo "This bundle was built without nvcc, so it can only run with --emulated." >&2
    exit 2
fi
if [ -n "$rebuild" ]; then
    stage=rebuild deadline=$((SECONDS + 300)) architecture=native
    [ -z "$emulated" ] || architecture=sm_90
    check nvcc "$bundle/rebuild.sh" "$work/rebuilt" $architecture || exit 1
    [ -n "$emulated" ] || cuda_library=$work/rebuilt
fi
find_libraries "$cuda_library"
[ -n "$emulated" ] || timeout 10 nvidia-smi -q &>"$logs/nvidia-smi.log"
timeout 20 "${start[@]}" "$programs/test_small" no_test &>/dev/null
has_gpu=$(($? != 77))

for ((at = 0; at < ${#stages[@]}; at += 3)); do
    stage=${stages[at]} deadline=$((SECONDS + stages[at + 1] * ${TIME_FACTOR:-1}))
    [[ ${#wanted[@]} = 0 || " ${wanted[*]} " = *" $stage "* ]] || continue
    if ((has_gpu)); then "stage_$stage"; else skip all "CUDA finds no GPU. Try --emulated"; fi
done
((failed == 0)) || exit 1
((passed > 0)) || exit 77
