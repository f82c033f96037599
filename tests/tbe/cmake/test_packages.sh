#!/bin/bash
# Runs .ci/packages on a PATH that lacks the lint tools, where apt-get and sudo only take notes.
set -euo pipefail
trap 'echo "line $LINENO failed: $BASH_COMMAND" >&2' ERR
packages=$(cd "$(dirname "$0")/../../.." && pwd)/.ci/packages
bin=$(mktemp -d)
trap 'rm -rf "$bin"' EXIT
unset PACKAGES
for tool in cat env uname; do ln -s "$(command -v $tool)" "$bin"; done

stand_in() {
    printf '#!/bin/sh\necho "%s $*" >>"%s/calls"\n%s\n' "$1" "$bin" "${2:-}" >"$bin/$1"
    chmod +x "$bin/$1"
}
run() { PATH=$bin "$packages" lint >"$bin/output" 2>&1; }

echo "Without apt-get it lists what to install, and fails"
stand_in clang-format
run && false
grep -qx '  clang-tidy' "$bin/output"
PACKAGES=no run

echo "With apt-get it installs only what is missing, says so, and uses sudo only if needed"
stand_in apt-get
stand_in sudo 'exec "$@"'
run
grep -q '^Installing what is missing.*: clang-tidy$' "$bin/output"
grep -q '^apt-get .* install -y --no-install-recommends clang-tidy$' "$bin/calls"
(($(grep -c ^sudo "$bin/calls" || true) == (EUID ? 2 : 0)))

echo "If that fails it gives the command"
stand_in apt-get 'exit 1'
run && false
grep -q 'As root, run: apt-get install clang-tidy$' "$bin/output"

echo "With nothing missing it does nothing"
stand_in clang-tidy
rm "$bin/calls"
run
[[ ! -e $bin/calls && ! -s $bin/output ]]
