"""Checks that ebbkv and its peers agree, and times them in turns on the same batches."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from . import fbgemm_simd
from .contenders import Contender, Ebbkv, Fbgemm, FbgemmZch, PyTorch
from .workloads import Batch, Data

PEERS: dict[str, Callable[[Data], Contender]] = {
    "fbgemm": Fbgemm,
    "fbgemm-zch": FbgemmZch,
    "pytorch": PyTorch,
}
TOLERANCE = 1e-5
LEAD_IN = 2  # untimed steps at the start of a turn, to win the CPU's caches back


class UnfairError(Exception):
    """A peer is not doing ebbkv's work, or is not at its best."""


@dataclass(frozen=True)
class Result:
    call: str
    peer: str
    ebbkv_ids_per_second: float
    peer_ids_per_second: float
    median: float  # of ebbkv's speed over the peer's, turn by turn
    least: float
    most: float
    output_difference: float


def _check(ours: Contender, peers: dict[str, Contender], data: Data) -> dict[str, float]:
    """Each peer's largest difference from ebbkv, before and after training steps on one batch."""
    batch = data.draw()
    differences = dict.fromkeys(peers, 0.0)
    for step in range(3):
        expected = np.hstack(ours.lookup(batch))
        for name, peer in peers.items():
            if step == 0 or peer.rowwise_adagrad:
                difference = float(np.abs(np.hstack(peer.lookup(batch)) - expected).max())
                if not difference <= TOLERANCE:
                    raise UnfairError(
                        f"after {step} steps, {name}'s output is {difference:g} from ebbkv's"
                    )
                differences[name] = max(differences[name], difference)
            peer.train(batch)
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
    data: Data, peer_names: list[str], threads: int, turns: int, steps: int
) -> list[Result]:
    """Times `turns` turns of `steps` training steps, and then as many of lookups."""
    if not fbgemm_simd.is_on():
        raise UnfairError("FBGEMM has not found the CPU's AVX2, and would run its scalar kernels")
    torch.set_num_threads(threads)
    ours = Ebbkv(data, threads)
    results = []
    with ours.store:
        peers = {name: PEERS[name](data) for name in peer_names}
        differences = _check(ours, peers, data)
        turn_ids = steps * int(data.offsets[-1])
        for call in ("train", "lookup"):
            seconds: dict[str, list[float]] = {name: [] for name in ("ebbkv", *peers)}
            for _ in range(turns):
                batches = [data.draw() for _ in range(LEAD_IN + steps)]
                for name, contender in {"ebbkv": ours, **peers}.items():
                    seconds[name].append(_time_turn(getattr(contender, call), batches))
            for name in peers:
                ratios = np.divide(seconds[name], seconds["ebbkv"]).tolist()
                speeds = (turn_ids / statistics.median(seconds[side]) for side in ("ebbkv", name))
                spread = (statistics.median(ratios), min(ratios), max(ratios))
                results.append(
                    Result(call, name, next(speeds), next(speeds), *spread, differences[name])
                )
    return results
