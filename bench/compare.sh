#!/bin/bash
# Usage: bench/compare.sh BUILD_DIR [FLAG...]
# Installs the baselines into $EBBKV_VENV or .venv, and times that build's libebbkv beside them.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
library=$(realpath -m -- "${1:-$root/build}")/lib/libebbkv.so
if [[ ! -e $library ]]; then
    echo "Usage: bench/compare.sh BUILD_DIR [--help | FLAG...]. Run make first." >&2
    exit 2
fi
venv=$("$root/tests/tbe/python/venv.sh")
EBBKV_LIBRARY=$library PYTHONPATH=$root/bench:$root/tbe/python \
    exec "$venv/bin/python" -m compare "${@:2}"
