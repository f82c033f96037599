"""Checks that ebbkv and its baselines agree, and times them in turns on the same batches."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from . import fbgemm_simd
from .contenders import Contender, Ebbkv, Fbgemm, FbgemmZch, PyTorch
from .workloads import Batch, Data

BASELINES: dict[str, Callable[[Data], Contender]] = {
    "fbgemm": Fbgemm,
    "fbgemm-zch": FbgemmZch,
    "pytorch": PyTorch,
}
TOLERANCE = 1e-5
LEAD_IN = 2  # untimed steps at the start of a turn, to win the CPU's caches back


class UnfairError(Exception):
    """A baseline is not doing ebbkv's work, or is not at its best."""


@dataclass(frozen=True)
class Result:
    call: str
    peer: str  # the baseline, under its name in the output
    ebbkv_ids_per_second: float
    peer_ids_per_second: float
    median: float  # of ebbkv's speed over the baseline's, turn by turn
    least: float
    most: float
    output_difference: float


def _check(ours: Contender, baselines: dict[str, Contender], data: Data) -> dict[str, float]:
    """Each baseline's largest difference from ebbkv, before and after training on one batch."""
    batch = data.draw()
    differences = dict.fromkeys(baselines, 0.0)
    for step in range(3):
        expected = np.hstack(ours.lookup(batch))
        for name, baseline in baselines.items():
            if step == 0 or baseline.rowwise_adagrad:
                difference = float(np.abs(np.hstack(baseline.lookup(batch)) - expected).max())
                if not difference <= TOLERANCE:
                    raise UnfairError(
                        f"after {step} steps, {name}'s output is {difference:g} from ebbkv's"
                    )
                differences[name] = max(differences[name], difference)
            baseline.train(batch)
        ours.train(batch)
    return differences


def _time_turn(call: Callable[[Batch], object], batches: list[Batch]) -> float:
    for batch in batches[:LEAD_IN]:
        call(batch)
    start = time.perf_counter()
    for batch in batches[LEAD_IN:]:
        call(batch)
    return time.perf_counter() - start


def compare(
    data: Data, baseline_names: list[str], threads: int, turns: int, steps: int
) -> list[Result]:
    """Times `turns` turns of `steps` training steps, and then as many of lookups."""
    if not fbgemm_simd.is_on():
        raise UnfairError("FBGEMM has not found the CPU's AVX2, and would run its scalar kernels")
    torch.set_num_threads(threads)
    ours = Ebbkv(data, threads)
    results = []
    with ours.store:
        baselines = {name: BASELINES[name](data) for name in baseline_names}
        differences = _check(ours, baselines, data)
        turn_ids = steps * int(data.offsets[-1])
        for call in ("train", "lookup"):
            seconds: dict[str, list[float]] = {name: [] for name in ("ebbkv", *baselines)}
            for _ in range(turns):
                batches = [data.draw() for _ in range(LEAD_IN + steps)]
                for name, contender in {"ebbkv": ours, **baselines}.items():
                    seconds[name].append(_time_turn(getattr(contender, call), batches))
            for name in baselines:
                ratios = np.divide(seconds[name], seconds["ebbkv"]).tolist()
                speeds = (turn_ids / statistics.median(seconds[side]) for side in ("ebbkv", name))
                spread = (statistics.median(ratios), min(ratios), max(ratios))
                results.append(
                    Result(call, name, next(speeds), next(speeds), *spread, differences[name])
                )
    return results
