#!/bin/bash
# Usage: bench/demo.sh BUILD_DIR [LOG]
# Trains a click model on two ranks, one of them short of memory, on a log or a generated stream.
set -euo pipefail
bench=${1:-build}/bin/ebbkv-bench
log=${2:-}
if [[ ! -x $bench ]]; then
    echo "Usage: bench/demo.sh BUILD_DIR [LOG]. Run make first." >&2
    exit 2
fi

# Both ranks run here, whoever the user is and however few the cores.
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
export OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
export OMPI_MCA_hwloc_base_binding_policy=none OMPI_MCA_mpi_yield_when_idle=1
export OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader OMPI_MCA_osc=^ucx OMPI_MCA_oob_tcp_if_include=lo

limit_mib=256
flags=(--dim 128 --samples 700k)
if [[ -n $log ]]; then
    # A log with few ids gets wide rows, so that it does not fit either.
    ids=$("$bench" train --json --dim 1 --samples 1M -- "$log" |
        awk '/"inserts"/ { ids += $2 } END { print ids }')
    dim=$((2 * limit_mib * 1024 * 1024 * 5 / 4 / 8 / ids))
    flags=(--dim $((dim < 16 ? 16 : dim > 2048 ? 2048 : dim)))
fi
[[ -t 2 ]] && flags+=(--progress)

command=(mpirun -n 2 "$bench" train --memory-limit "auto,${limit_mib}MiB" "${flags[@]}" ${log:+-- "$log"})
cat <<END
Two ranks train a click model on ${log:-a generated stream of drifting ids}. Rank 1 has only $limit_mib MiB.
There are no eviction settings: when rank 1 runs short, both ranks start a FREE_MEM round at the
same step. Rank 1 moves the coldest rows of every table to disk, and rank 0 has room to spare.

\$ ${command[*]}

END
exec "${command[@]}"
