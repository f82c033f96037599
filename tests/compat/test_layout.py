"""Usage: test_layout.py COMPILER

Has the compiler check today's ebbkv.h against each released one: every field keeps its offset and
its type, every constant its value, and every call its prototype.
"""

import re
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
TODAY = HERE.parents[1] / "tbe/include/ebbkv.h"


def same(today, released):
    return f'_Static_assert({today} == {released}, "{today} has changed");'


def checks(header):
    """Yields C that follows today's header. The released definitions get the prefix `old_`."""
    code = re.sub(r"/\*.*?\*/|^#.*?$", "", header, flags=re.DOTALL | re.MULTILINE)
    for tag, body in re.findall(r"enum (\w*) ?{(.*?)}", code, re.DOTALL):
        yield f"typedef enum {tag} {tag};" if tag else ""
        yield f"enum {{{body.replace('EBB_', 'old_EBB_')}}};"
        yield from (same(name, f"(int)old_{name}") for name in re.findall(r"EBB_\w+", body))

    for name, body in re.findall(r"typedef struct (\w+) {(.*?)}", code, re.DOTALL):
        yield f"typedef struct {{{body}}} old_{name};"
        fields = [re.search(r"(\w+)(\)\(|$)", line)[1] for line in body.split(";")[:-1]]
        for field in fields:
            yield same(f"offsetof({name}, {field})", f"offsetof(old_{name}, {field})")
            types = (f"__typeof__((({struct} *)0)->{field})" for struct in (name, f"old_{name}"))
            yield same(f"__builtin_types_compatible_p({', '.join(types)})", 1)
        if fields[0] != "size":
            yield same(f"sizeof({name})", f"sizeof(old_{name})")

    yield from re.findall(r"^typedef \w+ \(\*[^;]*;", code, re.MULTILINE)
    for prototype, name in re.findall(r"^(\w[\w *]*?(ebb_\w+)\([^;]*;)", code, re.MULTILINE):
        yield f"extern __typeof__({name}) {name};"  # fails if today's header lacks the call
        yield prototype


def main():
    prelude = ["#define MPI_VERSION 3", "typedef struct mpi *MPI_Comm;", f'#include "{TODAY}"']
    releases = sorted(HERE.glob("*/ebbkv.h"))
    assert releases
    for header in releases:
        lines = list(checks(header.read_text()))
        names = set(re.findall(r"\b(?:ebb|EBB)_\w*[^\W_]\b", header.read_text())) - {"EBB_VERSION"}
        assert names <= set(re.findall(r"\w+", "\n".join(lines))), "a declaration was not parsed"
        command = [sys.argv[1], "-std=gnu11", "-fsyntax-only", "-xc", "-"]
        subprocess.run(command, input="\n".join(prelude + lines), text=True, check=True)
        print(f"{header.parent.name}: {len(lines)} checks pass")


if __name__ == "__main__":
    main()
