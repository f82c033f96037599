#!/bin/bash
# Usage: tests/tbe/python/venv.sh
# Makes or updates the virtual environment of the tests, $EBBKV_VENV or .venv, and prints its path.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
venv=$(realpath -m "${EBBKV_VENV:-$here/../../../.venv}")
stamp=$venv/ebbkv-requirements

wanted() { cat "$here/requirements.txt" "$here/excludes.txt"; }

# The tests and the linters may ask at once.
mkdir -p "$venv"
exec {lock}<"$venv"
flock "$lock"

if ! wanted | cmp -s - "$stamp"; then
    echo "Installing PyTorch, TorchRec, FBGEMM and the test tools (4.5 GB) into $venv"
    [[ -x $venv/bin/python ]] || python3 -m venv "$venv"
    # uv unpacks in parallel and can leave dependencies out, but does not read pip's settings.
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check 'uv>=0.10'
    index=${PIP_INDEX_URL:-$("$venv/bin/python" -m pip config get global.index-url 2>/dev/null || true)}
    "$venv/bin/uv" pip install --quiet --no-cache --python "$venv/bin/python" \
        ${index:+--default-index "$index"} \
        --requirements "$here/requirements.txt" --excludes "$here/excludes.txt"
    wanted >"$stamp"
fi >&2
echo "$venv"
