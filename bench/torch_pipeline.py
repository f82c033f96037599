"""Times training steps through TorchRec's pipeline.

`spilling` sets the `tiered` workload beside the same rows in memory, with a dense part.
`stock` sets the sharders beside stock TorchRec's table-wise plan, on `hot` and several Gloo ranks.
Each side is a job with processes of its own. The sides take turns on the same batches.

Of the dense parts, `sleep` waits for 30 ms, as a host does for its GPU. `dlrm` trains the layers of
the DLRM for Criteo's Kaggle data: 13-512-256-64 below the interaction, and 512-256-1 above. Ranks
do not average them. `rows_in_memory` is a share of all rows, at the ends of the turns, and
`output_difference` the largest between two sides' last outputs of the first table.
"""

import argparse
import contextlib
import dataclasses
import json
import multiprocessing
import os
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from workloads import WORKLOADS

if TYPE_CHECKING:
    from torch_trainer import Side, Turn

LINE = (
    "{dense:7}{side:20}{ms_per_step:8.1f}{cpu_ms_per_step:8.1f}{rows_in_memory:11.1%}"
    "{disk_reads_per_step:12.0f}"
)
HEADING = f"{'dense':7}{'side':20}{'ms':>8}{'CPU ms':>8}{'in memory':>11}{'disk reads':>12}"


class Job:
    """The ranks of one side, which are idle between their turns."""

    def __init__(self, side: "Side", meeting: Path) -> None:
        from torch_trainer import serve

        context = multiprocessing.get_context("fork")  # PyTorch is then imported only once.
        self.ranks, self._pipes = [], []
        for rank in range(side.ranks):
            pipe, theirs = context.Pipe()
            self.ranks.append(context.Process(target=serve, args=(side, rank, meeting, theirs)))
            self.ranks[-1].start()
            self._pipes.append(pipe)
            theirs.close()

    def ask(self, request: tuple[str, int] | None) -> None:
        for pipe in self._pipes:
            pipe.send(request)

    def answers(self) -> list["Turn"]:
        return [pipe.recv() for pipe in self._pipes]


@contextlib.contextmanager
def running(sides: dict[str, "Side"]) -> Iterator[dict[str, Job]]:
    with tempfile.TemporaryDirectory() as folder:
        jobs = {name: Job(sides[name], Path(folder, str(n))) for n, name in enumerate(sides)}
        try:
            yield jobs
            for job in jobs.values():
                job.ask(None)
            for job in jobs.values():
                for rank in job.ranks:
                    rank.join()
        finally:
            for job in jobs.values():
                for rank in job.ranks:
                    rank.kill()


def take_turns(jobs: dict[str, Job], dense: str, turns: int, steps: int) -> dict[str, list[Any]]:
    """For each side and turn, what each rank has measured."""
    taken: dict[str, list[Any]] = {name: [] for name in jobs}
    for _ in range(turns):
        for name, job in jobs.items():
            job.ask((dense, steps))
            taken[name].append(job.answers())
    return taken


def summary(turns: list[list["Turn"]]) -> dict[str, float]:
    def mean(field: str) -> float:
        return statistics.fmean(sum(getattr(rank, field) for rank in turn) for turn in turns)

    return {
        "ms_per_step": 1e3 * statistics.fmean(turn[0].seconds for turn in turns),
        "cpu_ms_per_step": 1e3 * mean("cpu_seconds"),
        "rows_in_memory": mean("rows_in_memory"),
        "disk_reads_per_step": mean("disk_reads"),
    }


def comparison(turns: list[list["Turn"]], base: list[list["Turn"]]) -> dict[str, float]:
    ratios = [other[0].seconds / own[0].seconds for own, other in zip(turns, base, strict=True)]
    difference = np.abs(turns[-1][0].output - base[-1][0].output).max()
    return {
        "speed": statistics.median(ratios),
        "least": min(ratios),
        "most": max(ratios),
        "output_difference": float(difference),
    }


def plan(options: argparse.Namespace) -> tuple[dict[str, "Side"], list[tuple[str, str]]]:
    """The sides by name, and the pairs of them to compare."""
    from torch_trainer import Side

    load = WORKLOADS["tiered" if options.mode == "spilling" else "hot"]
    load = dataclasses.replace(load, rows=options.rows or load.rows)
    ours = Side(load, options.ranks, options.threads, options.config)
    if options.mode == "spilling":
        sides = {"spilling": dataclasses.replace(ours, spills=True), "in memory": ours}
    else:
        sides = {"sharders": ours, "stock": dataclasses.replace(ours, is_stock=True)}
    own, base = sides
    pairs = [(own, base)]
    if options.against:
        for name in [name for name, side in sides.items() if not side.is_stock]:
            sides[f"other {name}"] = dataclasses.replace(sides[name], tree=options.against)
        other_base = base if sides[base].is_stock else f"other {base}"
        pairs += [(f"other {own}", other_base), (own, f"other {own}")]
    return sides, pairs


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["spilling", "stock"])
    parser.add_argument("--dense", nargs="+", choices=["sleep", "dlrm", "none"])
    parser.add_argument("--ranks", type=int, help="by default 1 for spilling, and 2 for stock")
    parser.add_argument("--rows", type=int, help="in each table")
    parser.add_argument("--threads", type=int, default=1, help="of the store and of PyTorch")
    parser.add_argument("--config", type=Path, help="more settings for the stores")
    parser.add_argument("--against", type=Path, help="another release's tree, built in its build/")
    parser.add_argument("--warmup", type=int, help="steps; by default the workload's")
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--steps", type=int, default=12, help="in a turn")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    counts = ("ranks", "rows", "threads", "warmup", "turns", "steps")
    if any(count is not None and count < 1 for count in map(vars(options).get, counts)):
        parser.error("every count must be at least 1")
    if options.against and not (options.against / "build/lib/libebbkv.so").exists():
        parser.error(f"{options.against} has no build/lib/libebbkv.so: run make there")
    spilling = options.mode == "spilling"
    options.ranks = options.ranks or (1 if spilling else 2)
    options.dense = options.dense or (["sleep", "dlrm"] if spilling else ["none"])
    options.warmup = options.warmup or WORKLOADS["tiered" if spilling else "hot"].warmup
    return options


def main() -> None:
    options = parse()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if options.mode == "stock":
        # Huge pages, as ebbkv's tables have. PyTorch reads this once, so it is imported late.
        os.environ["THP_MEM_ALLOC_ENABLE"] = "1"
    sides, pairs = plan(options)
    results: dict[str, list[dict[str, Any]]] = {"sides": [], "ratios": []}
    with running(sides) as jobs:
        for job in jobs.values():
            job.ask(("none", options.warmup))
        for job in jobs.values():
            job.answers()
        for dense in options.dense:
            turns = take_turns(jobs, dense, options.turns, options.steps)
            results["sides"] += [{"dense": dense, "side": n, **summary(turns[n])} for n in turns]
            results["ratios"] += [
                {"dense": dense, "side": own, "over": base, **comparison(turns[own], turns[base])}
                for own, base in pairs
            ]
    if options.json:
        print(json.dumps(results, indent=2))
        return
    print(HEADING, *(LINE.format(**side) for side in results["sides"]), "", sep="\n")
    for ratio in results["ratios"]:
        print(
            "{dense:7}{side} over {over}: {speed:.2f} ({least:.2f} to {most:.2f}), "
            "outputs differ by {output_difference:.1g}".format(**ratio)
        )


if __name__ == "__main__":
    main()
