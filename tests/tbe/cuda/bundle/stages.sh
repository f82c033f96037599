# The stages of run.sh. Under emulation they take the same paths, with smaller inputs.

# Names, limits in seconds, and what they do.
stages=(
    smoke 20 "one tiny step"
    correct 140 "the tests, and a million ids against the CPU engine"
    sanitize 70 "compute-sanitizer, on small inputs"
    nccl 100 "2 ranks on as many cards as there are, or both on one"
    torch 80 "the PyTorch tests, beside the host's own nn.Embedding on CUDA"
    speed 135 "three workloads, with and without prefetch, beside the dense kernels and PyTorch's"
    profile 40 "time for each kernel, and ncu where it works"
)

# with_torch NAME SCRIPT_OR_MODULE ARGUMENT... is a check that runs the host's Python.
with_torch() {
    local name=$1 launcher='
import runpy, sys
try:
    import numpy, pytest, torch
    assert sys.argv.pop(1) or torch.cuda.is_available(), "its PyTorch finds no GPU"
except (ImportError, AssertionError) as error:
    print(f"{sys.executable}: {error}")
    sys.exit(77)
del sys.argv[0]
(runpy.run_path if "/" in sys.argv[0] else runpy.run_module)(sys.argv[0], run_name="__main__")'
    command -v "$python" >/dev/null || skip "$name" "there is no $python" || return
    check "$name" env -C "$bundle/src" "LD_LIBRARY_PATH=$libraries" \
        "EBBKV_LIBRARY=$bundle/lib/libebbkv.so" "EBBKV_EMULATION_EAGER=$emulated" PYTHONUNBUFFERED=1 \
        "$python" -c "$launcher" "$emulated" "${@:2}"
}

pytest() { with_torch "$1" pytest -v -p no:cacheprovider "${@:2}"; }

# with_tool NAME TOOL ARGUMENT... -- COMMAND... is a check under one of NVIDIA's tools.
with_tool() {
    local name=$1 tool=$2 remark=
    shift 2
    if [ -n "$emulated" ]; then
        remark="without $tool"
        while [ "$1" != -- ]; do shift; done
        check "$name" "${@:2}"
    elif command -v "$tool" >/dev/null; then
        local word words=()
        for word; do [ "$word" = -- ] || words+=("$word"); done
        check "$name" "$tool" "${words[@]}"
    else
        skip "$name" "there is no $tool"
    fi
}

# Sets `bench` to a run of the cache mode.
cache_bench() {
    local threads=$(($(nproc) < 16 ? $(nproc) : 16))
    bench=("${start[@]}" "$programs/ebbkv-bench" cache --threads "$threads" "$@")
    [ -z "$emulated" ] || bench+=(--tables 2 --rows 1000 --batch 50 --steps 4)
}

stage_smoke() {
    check one_tiny_step "${start[@]}" "$programs/test_small" one_tiny_step
}

stage_correct() {
    local name
    for name in large kernels calls ahead room ${emulated:+costs}; do
        check "$name" "${start[@]}" "$programs/test_$name"
    done
    check bench "$bundle/test_bench.sh" "${start[@]}" "$programs/ebbkv-bench"
    check tiers "${start[@]}" "$programs/test_tiers"
}

stage_sanitize() {
    local tool unsupported='Device not supported'
    for tool in memcheck racecheck synccheck; do
        # Polling an event that is not ready counts as an API error.
        with_tool "$tool" compute-sanitizer --tool "$tool" --error-exitcode 1 --report-api-errors no \
            --target-processes all -- "${start[@]}" "$programs/test_small"
    done
}

stage_nccl() {
    local -x NCCL_DEBUG=${NCCL_DEBUG:-WARN}
    pytest comm tests/tbe/python/test_torch_gpu_ranks.py
    check ranks "${start[@]}" "$programs/test_ranks"
}

stage_torch() {
    pytest gpu tests/tbe/python/test_torch_gpu.py
    # These run on the CPU, and show whether the package suits the host's release of PyTorch.
    [[ -n $emulated && ${EBBKV_LONG_TESTS:-} != 1 ]] ||
        pytest host tests/tbe/python/test_torch_{modules,random_idioms}.py
}

stage_speed() {
    local workload flags=() misses=(500000 1 2 "$(nproc)")
    for workload in sequence dynamicemb hot; do
        cache_bench --workload "$workload"
        check "$workload" "${bench[@]}" && sed '0,/^cases/d' "$log" | figures "$workload:"
    done
    [ -z "$emulated" ] || misses=(8000 2) flags=(--device cpu --rows 1000 --batch 50 --steps 4)
    with_torch pytorch bench/cuda/torch_speed.py "${flags[@]}" &&
        grep '^PyTorch' "$log" | figures "PyTorch's own modules, median:"
    check misses "${start[@]}" "$bundle/bin/ebbkv-bench-misses" "${misses[@]}" &&
        figures "The host's work:" <"$log"
}

# slowest LEFT_OUT takes a profile, and prints the parts that took longest in their last calls.
slowest() {
    sed -n '/^GPU profile/,/^workload/p' | grep -vE "^(GPU profile|workload)|$1" |
        awk '{ print $NF, $0 }' | sort -rn | head -n 6 | cut -d ' ' -f 2-
}

stage_profile() {
    local heading="calls, mean us and last us" unsupported=
    cache_bench --case all --steps 20 --no-lookup
    # With all rows cached, the miss path runs only to fill the cache.
    check all_cached env EBBKV_CUDA_PROFILE=1 "${bench[@]}" &&
        slowest 'host:|miss|chosen|install' <"$log" | figures "sequence, all rows cached: $heading"
    cache_bench --case 80 --steps 20 --no-lookup
    check 80_cached env EBBKV_CUDA_PROFILE=1 "${bench[@]}" &&
        slowest '^$' <"$log" | figures "sequence, 80% cached: $heading"

    cache_bench --case 100 --steps 1 --no-lookup --rows 200000
    unsupported='ERR_NVGPUCTRPERM|Failed to initialize the profiler|not supported'
    with_tool ncu ncu --clock-control none --target-processes all --launch-count 40 \
        --kernel-name 'regex:_keys|_groups|probe_|list_|install_|write_output|sum_chunks|update' \
        -- "${bench[@]}"
}
