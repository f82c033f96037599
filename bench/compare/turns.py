"""Checks that ebbkv and its baselines agree, and times them in turns on the same batches."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from . import fbgemm_simd
from .data import Batch, Data
from .engines import (
    Ebbkv,
    Engine,
    Fbgemm,
    FbgemmInference,
    FbgemmInferenceFp16,
    FbgemmInferenceInt8,
    FbgemmZch,
    PyTorch,
    Trainer,
)

BASELINES: dict[str, Callable[[Data, int], Engine]] = {
    "fbgemm": Fbgemm,
    "fbgemm-zch": FbgemmZch,
    "fbgemm-inference": FbgemmInference,
    "fbgemm-inference-fp16": FbgemmInferenceFp16,
    "fbgemm-inference-int8": FbgemmInferenceInt8,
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


def _check(ours: Trainer, baseline: Engine, name: str, data: Data) -> float:
    """The baseline's largest difference from ebbkv, before and after training on one batch."""
    batch = data.draw()
    largest = 0.0
    for step in range(3):
        gaps = np.hstack(baseline.lookup(batch)) - np.hstack(ours.lookup(batch))
        difference = float(np.abs(gaps).max())
        if not difference <= TOLERANCE:
            raise UnfairError(f"after {step} steps, {name}'s output is {difference:g} from ebbkv's")
        largest = max(largest, difference)
        if not (isinstance(baseline, Trainer) and baseline.rowwise_adagrad):
            break
        baseline.train(batch)
        ours.train(batch)
    return largest


def _time_turn(call: Callable[[Batch], object], batches: list[Batch]) -> float:
    for batch in batches[:LEAD_IN]:
        call(batch)
    start = time.perf_counter()
    for batch in batches[LEAD_IN:]:
        call(batch)
    return time.perf_counter() - start


def compare(data: Data, name: str, threads: int, turns: int, steps: int) -> list[Result]:
    """Times `turns` turns of `steps` training steps, and then as many of lookups."""
    if not fbgemm_simd.is_on():
        raise UnfairError("FBGEMM has not found the CPU's AVX2, and would run its scalar kernels")
    baseline = BASELINES[name](data, threads)
    ours = Ebbkv(data, threads, baseline.dtype)
    results = []
    with ours.store:
        difference = _check(ours, baseline, name, data)
        turn_ids = steps * int(data.offsets[-1])
        for call in ("train", "lookup") if isinstance(baseline, Trainer) else ("lookup",):
            seconds: tuple[list[float], list[float]] = ([], [])
            for _ in range(turns):
                batches = [data.draw() for _ in range(LEAD_IN + steps)]
                for taken, engine in zip(seconds, (ours, baseline), strict=True):
                    taken.append(_time_turn(getattr(engine, call), batches))
            ratios = np.divide(seconds[1], seconds[0]).tolist()
            speeds = (turn_ids / statistics.median(taken) for taken in seconds)
            spread = (statistics.median(ratios), min(ratios), max(ratios))
            results.append(Result(call, name, next(speeds), next(speeds), *spread, difference))
    return results
