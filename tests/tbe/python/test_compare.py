"""The comparison with FBGEMM and PyTorch, on small tables. It checks their outputs itself."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]


def test_every_peer_agrees_and_is_timed():
    flags = "--workloads hot --rows 2000 --threads 1 2 --turns 1 --steps 1 --json"
    paths = os.pathsep.join(str(ROOT / folder) for folder in ("bench", "tbe/python"))
    done = subprocess.run(
        [sys.executable, "-m", "compare", *flags.split()],
        env={**os.environ, "PYTHONPATH": paths},
        stdout=subprocess.PIPE,
        check=True,
    )
    rows = json.loads(done.stdout)
    inference = ["fbgemm-inference", "fbgemm-inference-fp16", "fbgemm-inference-int8"]
    lookups = ["fbgemm", "fbgemm-zch", *inference, "pytorch"]
    for threads in (1, 2):
        for call, peers in ("train", ["fbgemm", "fbgemm-zch", "pytorch"]), ("lookup", lookups):
            assert [
                r["peer"] for r in rows if (r["threads"], r["call"]) == (threads, call)
            ] == peers
    assert all(row["output_difference"] <= 1e-5 and row["median"] > 0 for row in rows)
