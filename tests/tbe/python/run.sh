#!/bin/bash
# Usage: tests/tbe/python/run.sh [BUILD_DIR [PYTEST_ARGUMENT...]]
# Runs the Python tests over that build's libebbkv, and first installs what they need.
set -euo pipefail
root=$(cd "$(dirname "$0")/../../.." && pwd)
library=$(realpath -m "${1:-$root/build}")/lib/libebbkv.so
if [[ ! -e $library ]]; then
    echo "There is no $library: run make first." >&2
    exit 1
fi
venv=$("$root/tests/tbe/python/venv.sh")
cd "$root"
# Without cached bytecode, each of the many imports of PyTorch would compile it anew.
unset PYTHONDONTWRITEBYTECODE
EBBKV_LIBRARY=$library PATH=$venv/bin:$PATH exec python -m pytest "${@:2}"
