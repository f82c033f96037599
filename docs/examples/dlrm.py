"""TorchRec's DLRM on Criteo click logs, whose files the ranks share out and which may be uneven.

torchrun --nproc-per-node 2 dlrm.py [FILE...]

Only its `sharders=` differ from a stock trainer. Without files,
each rank generates a log of another length.
"""

import argparse
import contextlib
import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.models.dlrm import DLRM
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter
from torchrec.streamable import Pipelineable

import ebbkv.torch

DENSE, DIM, LR = 13, 16, 0.05
KEYS = [f"cat_{index}" for index in range(26)]


@dataclass
class Batch(Pipelineable):  # type: ignore[misc]
    dense: torch.Tensor
    sparse: Any
    clicks: torch.Tensor
    weight: torch.Tensor | float = 1.0  # of each sample's loss

    def to(self, device: torch.device, non_blocking: bool) -> "Batch":
        dense, sparse, clicks = (p.to(device, non_blocking=non_blocking) for p in self.parts())
        return Batch(dense, sparse, clicks, self.weight)

    def record_stream(self, stream: torch.Stream) -> None:
        for part in self.parts():
            part.record_stream(stream)

    def parts(self) -> list[Any]:
        return [self.dense, self.sparse, self.clicks]


def parse(lines: list[str]) -> Batch:
    """A line is a label, 13 integers and 26 hexadecimal ids. An empty cell is an empty bag."""
    rows = [line.rstrip("\r\n").split("\t") for line in lines]
    dense = [[math.log1p(max(int(cell or 0), 0)) for cell in row[1 : 1 + DENSE]] for row in rows]
    cells = [row[1 + DENSE + column] for column in range(len(KEYS)) for row in rows]
    sparse = KeyedJaggedTensor(
        keys=KEYS,
        values=torch.tensor([int(cell, 16) for cell in cells if cell], dtype=torch.int64),
        lengths=torch.tensor([cell != "" for cell in cells], dtype=torch.int64),
    )
    clicks = torch.tensor([float(row[0]) for row in rows])
    return Batch(torch.tensor(dense).view(len(rows), DENSE), sparse, clicks)


def read(files: list[Path]) -> Iterator[str]:
    for file in files:
        with file.open() as lines:
            yield from lines


def generate(count: int, seed: int) -> Iterator[str]:
    draw = random.Random(seed)
    for _ in range(count):
        ids = [draw.randrange(20), *(int(draw.paretovariate(0.3)) % 2**32 for _ in KEYS[1:])]
        click = draw.random() < (0.9 if ids[0] % 2 else 0.1)
        yield "\t".join([str(int(click)), *["1"] * DENSE, *(f"{id:x}" for id in ids)])


def batches(lines: Iterable[str], size: int) -> Iterator[Batch]:
    """A rank out of data goes on with empty batches, since it must still serve the rows it owns."""
    lines = iter(lines)
    while True:
        batch = parse(list(itertools.islice(lines, size)))
        samples = torch.tensor(len(batch.clicks))
        dist.all_reduce(samples)
        if samples == 0:
            return
        # Gradients are averaged over the ranks, so this gives every sample the same weight.
        batch.weight = dist.get_world_size() / samples
        yield batch


def tables() -> list[Any]:
    """Once a table has moved, num_embeddings only sets the range of new rows."""
    return [EmbeddingBagConfig(name=key, embedding_dim=DIM, num_embeddings=1000) for key in KEYS]


class Model(torch.nn.Module):
    def __init__(self, collection: Any) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.dlrm = DLRM(collection, DENSE, [32, DIM], over_arch_layer_sizes=[32, 1])

    def forward(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """Gives the loss to train on, and each sample's."""
        logits = self.dlrm(batch.dense, batch.sparse).view(-1)
        losses = torch.nn.functional.binary_cross_entropy_with_logits(
            logits, batch.clicks, reduction="none"
        )
        return losses.sum() * batch.weight, losses.detach()


def build(optimizer: Callable[..., Any], config: Any = None) -> tuple[Any, Any]:
    """A stock TorchRec model and its optimizer, but for the sharders."""
    collection = EmbeddingBagCollection(tables(), device=torch.device("meta"))
    apply_optimizer_in_backward(optimizer, collection.parameters(), {"lr": LR})
    model: Any = Model(collection)
    model = DistributedModelParallel(model, sharders=ebbkv.torch.sharders(model, config=config))
    dense = KeyedOptimizerWrapper(
        dict(in_backward_optimizer_filter(model.named_parameters())),
        lambda parameters: optimizer(parameters, lr=LR),
    )
    return model, CombinedOptimizer([model.fused_optimizer, dense])


def train(model: Any, optimizer: Any, data: Iterator[Batch]) -> list[torch.Tensor]:
    """Returns the losses of this rank's samples, batch by batch."""
    pipeline = TrainPipelineSparseDist(model, optimizer, torch.device("cpu"))
    losses = []
    with contextlib.suppress(StopIteration):
        while True:
            losses.append(pipeline.progress(data))
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="logs in Criteo's format")
    parser.add_argument("--config", type=Path, help="an ebbkv config file")
    parser.add_argument("--checkpoint", type=Path, help="a folder to resume from, and to save in")
    parser.add_argument("--batch-size", type=int, default=128, help="on each rank")
    args = parser.parse_args()

    dist.init_process_group("gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()
    lines = read(args.files[rank::world_size]) if args.files else generate(3000 + 900 * rank, rank)
    model, optimizer = build(torch.optim.Adagrad, args.config)
    state = {"model": model, "optimizer": optimizer}
    with ebbkv.torch.store_of(model) as store:
        if args.checkpoint:
            with contextlib.suppress(ebbkv.NotFoundError):  # on the first run
                ebbkv.torch.load(state, args.checkpoint)
        losses = train(model, optimizer, batches(lines, args.batch_size))
        if args.checkpoint:
            ebbkv.torch.save(state, args.checkpoint)
        recent = torch.cat([torch.empty(0), *losses])[-1000:].mean()
        print(f"rank {rank}: {store.stats()['step']} steps, log loss {recent:.3f}\n", end="")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
