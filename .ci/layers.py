"""Usage: python3 .ci/layers.py [ROOT]

Checks the structure of a checkout: its layers, its private headers, and that no modules form a
cycle. Prints each violation, and fails if there is one.
"""

import ast
import graphlib
import posixpath
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

# Lowest first. A file includes only from its own layer and from those before it.
LAYERS = [
    *(
        f"kvstore/{name}/"
        for name in ("base", "row", "disk", "reader", "memory", "checkpoint", "cuda")
    ),
    "eviction/",
    *(f"tbe/{name}/" for name in ("include", "cmake", "kernels", "config", "comm", "store")),
    *(f"tbe/{name}/" for name in ("batch", "cpu", "cuda", "checkpoint", "api", "cli", "python")),
    "bench/",
    "tests/",
    "docs/",
]
LIBRARY = ("kvstore/", "eviction/", "tbe/")

# Headers, and the only folders of the library that may include them.
PRIVATE = {
    r"rocksdb/.*": ("kvstore/disk/rocksdb/",),
    r"kvstore/memory/(bucket|index|row_set|table)\.h": ("kvstore/",),
    r"tbe/store/(store|trainer|reader)\.h": ("tbe/store/", "tbe/api/"),
}

C_SUFFIXES = (".c", ".h", ".cu", ".cuh", ".cpp")
INCLUDE = re.compile(r'\s*#\s*include\s*([<"])([^>"]+)[>"]')
INCLUDE_PATH = ("", "tbe/include")
PYTHON_PATH = ("tbe/python", "bench")

Sources = Mapping[str, str]  # each file's text, by its path from the root
Graph = dict[str, set[str]]


def read_sources(root: Path) -> Sources:
    """Leaves out the top-level folders that are hidden, or that .gitignore names."""
    gitignore = root / ".gitignore"
    ignored = gitignore.read_text().replace("/", "").split() if gitignore.exists() else []
    return {
        file.relative_to(root).as_posix(): file.read_text()
        for top in sorted(root.iterdir())
        if not any(top.match(pattern) for pattern in [".*", *ignored])
        for file in [top, *sorted(top.rglob("*"))]
        if file.suffix in (*C_SUFFIXES, ".py") and file.is_file()
    }


def layer_of(file: str) -> int | None:
    return next((i for i, layer in enumerate(LAYERS) if file.startswith(layer)), None)


def includes(file: str, sources: Sources) -> Iterator[tuple[int, str]]:
    """Yields each include's line and header: a path from the root, or else as it was written."""
    for line, text in enumerate(sources[file].splitlines(), 1):
        if match := INCLUDE.match(text):
            quote, name = match.groups()
            folders = (posixpath.dirname(file), *INCLUDE_PATH) if quote == '"' else INCLUDE_PATH
            paths = (posixpath.normpath(posixpath.join(folder, name)) for folder in folders)
            yield line, next((path for path in paths if path in sources), name)


def imports(file: str, sources: Sources) -> Iterator[str]:
    """Yields the checkout's files that a Python file imports, wherever the statement stands."""
    folder = posixpath.dirname(file)
    search_path = PYTHON_PATH if f"{folder}/__init__.py" in sources else (folder, *PYTHON_PATH)

    def find(name: str, level: int) -> list[str]:
        bases = [folder + "/.." * (level - 1)] if level else search_path
        stems = (posixpath.normpath(posixpath.join(base, *name.split("."))) for base in bases)
        paths = (stem + ending for stem in stems for ending in ("/__init__.py", ".py"))
        return [path for path in paths if path in sources][:1]

    for node in ast.walk(ast.parse(sources[file], file)):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from find(alias.name, 0)
        elif isinstance(node, ast.ImportFrom):
            module = node.module or ""
            for alias in node.names:
                yield from find(f"{module}.{alias.name}", node.level) or find(module, node.level)


def misplaced_files(sources: Sources) -> Iterator[str]:
    for file in sources:
        if layer_of(file) is None:
            yield f"{file}: is in no layer. Move it, or add its folder to LAYERS in .ci/layers.py"


def forbidden_includes(sources: Sources) -> Iterator[str]:
    for file in sources:
        own = layer_of(file)
        if own is None or not file.endswith(C_SUFFIXES):
            continue
        for line, header in includes(file, sources):
            other = layer_of(header)
            if other is not None and other > own:
                yield f"{file}:{line}: includes {header}, from a layer above {LAYERS[own]}"
            if not file.startswith(LIBRARY):
                continue
            for pattern, owners in PRIVATE.items():
                if re.fullmatch(pattern, header) and not file.startswith(owners):
                    yield f"{file}:{line}: includes {header}, private to {' and '.join(owners)}"


def module_graph(sources: Sources) -> Graph:
    """A module is a Python file, or the C and CUDA files whose paths differ only in the suffix."""

    def module_of(file: str) -> str:
        return file if file.endswith(".py") else posixpath.splitext(file)[0]

    graph: Graph = {module_of(file): set() for file in sources}
    for file in sources:
        if file.endswith(".py"):
            used = set(imports(file, sources))
        else:
            used = {header for _, header in includes(file, sources) if header in sources}
        graph[module_of(file)] |= set(map(module_of, used)) - {module_of(file)}
    return graph


def cycles(graph: Graph) -> Iterator[str]:
    """Removes an edge of each cycle that it finds, to go on to the next."""
    while True:
        try:
            graphlib.TopologicalSorter({name: sorted(graph[name]) for name in graph}).prepare()
            return
        except graphlib.CycleError as error:
            cycle = error.args[1][::-1]
            graph[cycle[0]].remove(cycle[1])
            yield f"a cycle of modules: {' -> '.join(cycle)}"


def main() -> int:
    sources = read_sources(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parents[1])
    found = [
        *misplaced_files(sources),
        *forbidden_includes(sources),
        *cycles(module_graph(sources)),
    ]
    for violation in found:
        print(violation)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
