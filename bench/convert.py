"""What a serving copy costs: a first conversion to int8, and repeats after 1% of the rows changed.

    python bench/convert.py build/bin/ebbkv

Each repeat is timed once. In the last, the source has pruned the checkpoint before.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import ebbkv

CHUNK = 1 << 16
MIB = 1 << 20
# A process's peak counts from its fork, so a small one starts the command.
STARTER = """
import os, sys, time
started = time.perf_counter()
_, status, usage = os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)
print(time.perf_counter() - started, usage.ru_maxrss << 10)
sys.exit(status != 0)
"""


def publish(label: str, command: str, folder: Path) -> None:
    words = [command, "convert", str(folder / "trainer"), str(folder / "served"), "--json"]
    words += ["--dtype=int8", "--optimizer=none"]
    output = subprocess.check_output([sys.executable, "-c", STARTER, *words], text=True)
    report, (seconds, peak) = json.loads(output.splitlines()[0]), output.split()[-2:]
    pushed = ebbkv.push(folder / "served", folder / "url")["bytes"]
    print(
        f"{label:<24}{float(seconds):8.3f} s{int(peak) / MIB:6.0f} MiB at the peak"
        f"{report['written']:10} written{report['removed']:7} removed{pushed / MIB:8.1f} MiB pushed"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", help="the ebbkv command")
    parser.add_argument("--rows", type=int, default=4_000_000)
    parser.add_argument("--dim", type=int, default=64)
    options = parser.parse_args()
    random, tables = np.random.default_rng(0), [{"name": "t", "dim": options.dim}]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with ebbkv.Store(path=folder / "trainer", tables=tables) as store:

            def train(ids: np.ndarray) -> None:
                for part in np.array_split(ids, len(ids) // CHUNK + 1):
                    batch = store.forward(part, np.arange(len(part) + 1))
                    batch.backward(np.ones_like(batch.output))
                    store.step()
                store.checkpoint()

            def some(share: float) -> np.ndarray:
                return random.choice(options.rows, int(share * options.rows), replace=False)

            train(np.arange(options.rows))
            size = store.stats()["memory"]["store_bytes"]
            print(f"the table takes {size / MIB:.0f} MiB in its trainer")
            publish("first", options.command, folder)
            for _ in range(3):
                train(some(0.01))
                publish("1% changed", options.command, folder)
            store.erase("t", some(0.001), purge=False)
            train(some(0.01))
            publish("and 0.1% removed", options.command, folder)
            train(some(0.005))
            train(some(0.005))
            publish("1% changed, base pruned", options.command, folder)


if __name__ == "__main__":
    main()
