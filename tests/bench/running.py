"""Runs the ebbkv-bench of the build in $EBBKV_BUILD."""

import json
import os
import subprocess
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("EBBKV_BUILD", ROOT / "build"))
DATA = Path(os.environ.get("EBBKV_DATA", ROOT.parent / "shared" / "data"))


def run(*arguments, ranks=1, stdin=b"", through=()):
    launcher = ["mpirun", "-n", str(ranks)] if ranks > 1 else []
    command = [*launcher, *through, BUILD / "bin" / "ebbkv-bench", *arguments]
    return subprocess.run(command, input=stdin, capture_output=True, timeout=300, check=False)


class BenchCase(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def report(self, words, *more, **how):
        done = run(*words.split(), *more, "--json", **how)
        self.assertEqual(done.returncode, 0, done.stderr.decode())
        return json.loads(done.stdout)

    def assert_refused(self, words, *more, status, message, **how):
        done = run(*words.split(), *more, **how)
        self.assertIn(message, done.stderr.decode())
        self.assertEqual((done.returncode, done.stdout), (status, b""))

    def real_log(self, name):
        if not (DATA / name).exists():
            self.skipTest(f"there is no {DATA / name}; EBBKV_DATA names the folder of real logs")
        return DATA / name
