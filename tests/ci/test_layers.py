"""Runs .ci/layers.py on small trees, each of which breaks one rule."""

import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

SCRIPT = Path(__file__).resolve().parents[2] / ".ci/layers.py"
PACKAGE = "tbe/python/ebbkv"


def including(*headers):
    return "".join(f'#include "{header}"\n' for header in headers)


# Makes each use that a rule allows.
CLEAN = {
    ".gitignore": "/build-*/\n",
    "build-quick/generated.c": "",
    "kvstore/CMakeLists.txt": "",
    "kvstore/base/log.h": "#include <stdio.h>\n",
    "kvstore/base/log.c": including("kvstore/base/log.h"),
    "kvstore/disk/tier.h": "",
    "kvstore/disk/rocksdb/disk.c": including("kvstore/disk/tier.h") + "#include <rocksdb/c.h>\n",
    "kvstore/memory/table.h": including("kvstore/base/log.h"),
    "kvstore/checkpoint/rows.c": including("kvstore/memory/table.h"),
    "tbe/include/ebbkv.h": "",
    "tbe/store/store.h": "#include <ebbkv.h>\n",
    "tbe/store/trainer.c": including("tbe/store/store.h"),
    "tbe/api/open.c": including("tbe/store/store.h"),
    "bench/baseline.c": "#include <rocksdb/c.h>\n",
    "tests/test_rows.c": including("kvstore/memory/table.h", "tbe/store/store.h"),
    f"{PACKAGE}/__init__.py": "from . import _store\nfrom ._store import Store\n",
    f"{PACKAGE}/_store.py": "from . import _batch\n",
    f"{PACKAGE}/_batch.py": "import torch\n",
    f"{PACKAGE}/torch/__init__.py": "from .._store import Store\n",
}


class Layers(unittest.TestCase):
    def check(self, files, *expected):
        """With these files added, the output has a line for each of `expected`, and no other."""
        with tempfile.TemporaryDirectory() as root:
            for name, text in (CLEAN | files).items():
                Path(root, name).parent.mkdir(parents=True, exist_ok=True)
                Path(root, name).write_text(text)
            command = [sys.executable, "-S", SCRIPT, root]
            done = subprocess.run(command, capture_output=True, text=True, check=False)
        lines = done.stdout.splitlines()
        self.assertEqual((done.returncode, done.stderr), (1 if expected else 0, ""), lines)
        self.assertEqual(len(lines), len(expected), lines)
        for line, pattern in zip(lines, expected, strict=True):
            self.assertRegex(line, pattern)

    def test_a_clean_tree_passes(self):
        self.check({})

    def test_an_include_may_not_point_up_however_it_is_written(self):
        self.check(
            {
                "eviction/round.c": "\n#  include <ebbkv.h>\n",
                "kvstore/base/files.c": including("../disk/tier.h"),
                "kvstore/disk/rocksdb/keys.h": including("kvstore/memory/table.h"),
                "tbe/cuda/host/engine.cu": including("tests/support.h"),
            },
            "^eviction/round.c:2: includes tbe/include/ebbkv.h, from a layer above eviction/",
            "^kvstore/base/files.c:1: includes kvstore/disk/tier.h, from a layer above",
            "^kvstore/disk/rocksdb/keys.h:1: .* above kvstore/disk/$",
            "^tbe/cuda/host/engine.cu:1: .* above tbe/cuda/$",
        )

    def test_every_source_file_is_in_a_layer(self):
        files = ["extras/a.c", "kvstore/loose.h", "tbe/loose.cu", "tbe/storage/a.c"]
        self.check(dict.fromkeys(files, ""), *(f"^{file}: is in no layer" for file in files))

    def test_only_one_folder_includes_rocksdb(self):
        files = {"kvstore/disk/tier.c": "#include <rocksdb/c.h>\n"}
        self.check(files, "^kvstore/disk/tier.c:1: .* private to kvstore/disk/rocksdb/$")

    def test_only_kvstore_includes_the_headers_of_rows(self):
        names = ("index", "row_set", "table")
        files = {"eviction/round.c": including(*(f"kvstore/memory/{name}.h" for name in names))}
        self.check(files, *(f"{name}.h, private to kvstore/$" for name in names))

    def test_only_the_store_and_the_api_include_the_whole_store(self):
        names = ("store", "trainer", "reader")
        files = {"tbe/cpu/engine.c": including(*(f"tbe/store/{name}.h" for name in names))}
        self.check(files, *(f"{name}.h, private to tbe/store/ and tbe/api/$" for name in names))

    def test_a_source_and_its_header_are_one_module(self):
        files = {
            "eviction/a.c": including("eviction/a.h", "eviction/b.h"),
            "eviction/a.h": "",
            "eviction/b.h": including("eviction/c.h"),
            "eviction/c.c": including("eviction/a.h"),
            "eviction/c.h": "",
            "tbe/cuda/x.cu": including("tbe/cuda/y.cuh"),
            "tbe/cuda/x.cuh": "",
            "tbe/cuda/y.cu": including("x.cuh"),
            "tbe/cuda/y.cuh": "",
        }
        self.check(
            files,
            "cycle .*: eviction/a -> eviction/b -> eviction/c -> eviction/a$",
            "cycle .*: tbe/cuda/x -> tbe/cuda/y -> tbe/cuda/x$",
        )

    def test_every_kind_of_python_import_counts_in_a_cycle(self):
        for text in (
            "from ._store import Store\n",
            "if TYPE_CHECKING:\n    from ._store import Store\n",
            "def later():\n    from . import _store\n",
            "import ebbkv._store\n",
            "from ebbkv import Store\n",
            "from . import torch\n",
        ):
            with self.subTest(text):
                self.check({f"{PACKAGE}/_batch.py": text}, f"cycle .*_store.py -> {PACKAGE}/_batch")


if __name__ == "__main__":
    unittest.main()
