"""Times a training step on `hot` through the PyTorch modules and through the bare C calls.

The sides take turns on the same batches, each beside the C calls on its own store.
A ratio of 1 means no overhead.
"""

import argparse
import ctypes
import json
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel

import ebbkv
import ebbkv.torch
from ebbkv import _abi
from workloads import WORKLOADS

HOT = WORKLOADS["hot"]
TABLES, DIM, SAMPLES, BAG = HOT.tables, HOT.dim, HOT.batch, HOT.bag
NAMES = [f"t{index}" for index in range(TABLES)]
BATCHES = 64  # too many to stay in the CPU's caches

Step = Callable[[int], None]


def scattered(ranks: NDArray[np.int64]) -> NDArray[np.int64]:
    return ranks * -0x61C8864680B583EB


def draw_batches(rows: int) -> list[torch.Tensor]:
    bounds = np.cumsum(np.arange(1, rows + 1) ** -HOT.zipf)
    draws = np.random.default_rng(0).uniform(0, bounds[-1], (BATCHES, TABLES * SAMPLES * BAG))
    return list(torch.from_numpy(scattered(np.searchsorted(bounds, draws))))


def fill(store: ebbkv.Store, rows: int) -> None:
    for name in store.features:
        for start in range(0, rows, 1 << 16):
            ids = scattered(np.arange(start, min(start + (1 << 16), rows)))
            store.forward(ids, [0, len(ids)], features=[name]).release()


def c_step(store: ebbkv.Store, batches: list[torch.Tensor], grad: torch.Tensor) -> Step:
    """What a C trainer does: three calls, on structs and an output that were made beforehand."""
    offsets, pooled = torch.arange(TABLES * SAMPLES + 1) * BAG, torch.empty_like(grad)
    bounds = {"offsets": offsets.data_ptr(), "num_offsets": len(offsets)}
    inputs = [_abi.Input(ids=ids.data_ptr(), num_ids=len(ids), **bounds) for ids in batches]
    output = _abi.Output(pooled=pooled.data_ptr(), pooled_len=pooled.numel())
    gradient = _abi.Gradient(pooled=grad.data_ptr(), pooled_len=grad.numel())
    lib, handle, ticket = _abi.lib, store._handle._pointer, ctypes.c_uint64()

    def step(index: int, _kept_alive: object = (offsets, pooled)) -> None:
        failed = lib.ebb_forward(handle, inputs[index], output, ticket)
        gradient.batch = ticket
        if failed or lib.ebb_backward(handle, gradient, 1, 1) or lib.ebb_step(handle, None, None):
            raise RuntimeError(lib.ebb_last_error().decode())

    return step


def collection_step(
    collection: Any, optimizer: Any, batches: list[torch.Tensor], grad: torch.Tensor
) -> Step:
    offsets = torch.arange(TABLES * SAMPLES + 1) * BAG

    def step(index: int) -> None:
        optimizer.zero_grad()
        features = KeyedJaggedTensor(NAMES, batches[index], offsets=offsets)
        collection(features).values().backward(grad)
        optimizer.step()

    return step


def bags_step(store: ebbkv.Store, batches: list[torch.Tensor], grad: torch.Tensor) -> Step:
    bags = [ebbkv.torch.EmbeddingBag(store, name) for name in NAMES]
    inputs = [list(ids.view(TABLES, SAMPLES, BAG)) for ids in batches]
    grads = [part.contiguous() for part in grad.split(DIM, dim=1)]
    optimizer = ebbkv.torch.Optimizer(store)

    def step(index: int) -> None:
        optimizer.zero_grad()
        outputs = [bag(ids) for bag, ids in zip(bags, inputs[index], strict=True)]
        torch.autograd.backward(outputs, grads)
        optimizer.step()

    return step


def time_in_turns(sides: dict[str, Step], turns: int, steps: int) -> dict[str, list[float]]:
    """Each side's seconds a step, in each turn. One more turn comes first, to warm up."""
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for turn in range(turns + 1):
        for name, step in sides.items():
            start = time.perf_counter()
            for index in range(turn * steps, (turn + 1) * steps):
                step(index % BATCHES)
            seconds[name].append((time.perf_counter() - start) / steps)
    return {name: times[1:] for name, times in seconds.items()}


def time_modules(args: Any, tables: list[Any], *data: Any) -> dict[str, list[float]]:
    collection = ebbkv.torch.EmbeddingBagCollection(tables, config={"threads": args.threads})
    with collection.store as store:
        fill(store, args.rows)
        optimizer = ebbkv.torch.Optimizer(store)
        sides = {
            "C": c_step(store, *data),
            "EmbeddingBagCollection": collection_step(collection, optimizer, *data),
            "EmbeddingBag for each table": bags_step(store, *data),
        }
        return time_in_turns(sides, args.turns, args.steps)


def time_sharders(args: Any, tables: list[Any], *data: Any) -> dict[str, list[float]]:
    dist.init_process_group(
        "gloo", store=torch._C._distributed_c10d.HashStore(), rank=0, world_size=1
    )
    stock = EmbeddingBagCollection(tables, device=torch.device("meta"))
    config = {"threads": args.threads, "optimizer": "rowwise_adagrad"}
    model = DistributedModelParallel(stock, sharders=ebbkv.torch.sharders(stock, config=config))
    with ebbkv.torch.store_of(model) as store:
        fill(store, args.rows)
        sides = {
            "C": c_step(store, *data),
            "sharders": collection_step(model, model.fused_optimizer, *data),
        }
        seconds = time_in_turns(sides, args.turns, args.steps)
    dist.destroy_process_group()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=HOT.rows, help="in each table")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--turns", type=int, default=25)
    parser.add_argument("--steps", type=int, default=32, help="in a turn")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if min(args.rows, args.threads, args.turns, args.steps) < 1:
        parser.error("every count must be at least 1")

    torch.set_num_threads(args.threads)
    tables = [EmbeddingBagConfig(args.rows, DIM, name) for name in NAMES]
    data = draw_batches(args.rows), torch.randn(SAMPLES, TABLES * DIM)
    results: dict[str, dict[str, float]] = {}
    for seconds in (time_sharders(args, tables, *data), time_modules(args, tables, *data)):
        for name, times in seconds.items():
            ratios = [base / own for base, own in zip(seconds["C"], times, strict=True)]
            results[name] = {
                "ms_per_step": statistics.median(times) * 1e3,
                "speed_over_c": statistics.median(ratios),
                "least": min(ratios),
                "most": max(ratios),
            }
    if args.json:
        print(json.dumps(results, indent=2))
        return
    line = "{:28}{ms_per_step:7.2f} ms a step {speed_over_c:6.2f} of C ({least:.2f} to {most:.2f})"
    for name, result in results.items():
        print(line.format(name, **result))


if __name__ == "__main__":
    main()
