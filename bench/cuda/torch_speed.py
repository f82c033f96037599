"""Times PyTorch's own embedding modules on the shapes of `sequence` and `hot`.

One table holds all the features' rows, so that PyTorch makes its fewest launches. It takes sparse
gradients and SGD, since it has no row-wise Adagrad.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from workloads import WORKLOADS


def draw_ids(tables: int, rows: int, count: int, zipf: float) -> torch.Tensor:
    """Popular rows are scattered over each table."""
    shares = torch.arange(1, rows + 1, dtype=torch.float64).pow(-zipf).cumsum(0)
    ranks = torch.searchsorted(shares, torch.rand(tables, count, dtype=torch.float64) * shares[-1])
    return (ranks * 2654435761 % rows + torch.arange(tables)[:, None] * rows).flatten()


def median_ms(work: Callable[[torch.Tensor], object], batches: list[torch.Tensor]) -> float:
    wait = torch.get_device_module(batches[0].device).synchronize
    times = []
    for ids in batches * 2:
        wait()
        start = time.perf_counter()
        work(ids)
        wait()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[len(batches) :])


def measure(name: str, rows: int | None, samples: int | None, steps: int) -> None:
    workload = WORKLOADS[name]
    tables, rows, dim, bag = workload.tables, rows or workload.rows, workload.dim, workload.bag
    count = (samples or workload.batch) * bag
    batches = [draw_ids(tables, rows, count, workload.zipf) for _ in range(steps)]
    module: torch.nn.Module
    if workload.pooled:
        module = torch.nn.EmbeddingBag(tables * rows, dim, mode="sum", sparse=True)
        batches = [ids.view(-1, bag) for ids in batches]
    else:
        module = torch.nn.Embedding(tables * rows, dim, sparse=True)
    optimizer = torch.optim.SGD(module.parameters(), lr=0.01)
    gradient = torch.randn(len(batches[0]), dim) / 100

    def train(ids: torch.Tensor) -> None:
        module(ids).backward(gradient)
        optimizer.step()
        optimizer.zero_grad()

    step = median_ms(train, batches)
    with torch.no_grad():
        lookup = median_ms(module, batches)
    print(f"PyTorch {torch.__version__}, {name}: step {step:.3f} ms, lookup {lookup:.3f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--rows", type=int, help="of each table, in place of the workload's")
    parser.add_argument("--batch", type=int, help="samples, in place of the workload's")
    parser.add_argument("--steps", type=int, default=50)
    options = parser.parse_args()
    torch.manual_seed(0)
    for name in ("sequence", "hot"):
        with torch.device(options.device):
            measure(name, options.rows, options.batch, options.steps)


if __name__ == "__main__":
    main()
