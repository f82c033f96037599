"""Usage: python bench/check_cost.py [--workload NAME] [--steps N] [--rows N]

Trains on two ranks over Gloo, and prints the share of the time that is spent in `step`. With no
round to run, that is all that the default checks cost. `ebbkv-bench qps` gives it under MPI.
"""

import argparse
import os
import tempfile
import time

import numpy as np
import torch.distributed as dist
from torch.multiprocessing.spawn import spawn

import ebbkv
import ebbkv.torch
from workloads import WORKLOADS

RANKS = 2
BATCHES = 16
WARM_UP = 3 * BATCHES


def train(rank: int, options: argparse.Namespace, folder: str) -> None:
    dist.init_process_group("gloo", f"file://{folder}/ranks", rank=rank, world_size=RANKS)
    load = WORKLOADS[options.workload]
    bags, rows = load.tables * load.batch, options.rows or load.rows
    weights = np.arange(1, rows + 1) ** -load.zipf
    batches = np.random.default_rng(rank).choice(
        rows, (BATCHES, bags * load.bag), p=weights / weights.sum()
    )
    offsets = np.arange(bags + 1) * load.bag
    gradient = np.full((load.batch, load.tables * load.dim), 1e-3, np.float32)
    tables = [{"name": f"t{t}", "dim": load.dim} for t in range(load.tables)]
    times = np.zeros((WARM_UP + options.steps, 3))
    with ebbkv.Store({"threads": 1}, tables=tables, comm=ebbkv.torch.Comm()) as store:
        for step, marks in enumerate(times):
            marks[0] = time.perf_counter()
            store.forward(batches[step % BATCHES], offsets).backward(gradient)
            marks[1] = time.perf_counter()
            store.step()
            marks[2] = time.perf_counter()
        eviction = store.stats()["eviction"]
    started, trained, ended = times[WARM_UP:].sum(axis=0)
    print(
        f"rank {rank}: {1e3 * (ended - started) / options.steps:.2f} ms a step, "
        f"check_percent {100 * (ended - trained) / (ended - started):.3f}, "
        f"{eviction['checks']} checks, {eviction['rounds']} rounds"
    )


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    names = [name for name, load in WORKLOADS.items() if load.pooled and not load.evicts]
    parser.add_argument("--workload", choices=names, default="hot")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--rows", type=int, help="in each table")
    options = parser.parse_args()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        spawn(train, (options, folder), RANKS)


if __name__ == "__main__":
    main()
