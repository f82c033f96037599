"""TorchRec's DLRM on Criteo click logs, whose files the ranks share out and which may be uneven.

torchrun --nproc-per-node 2 dlrm.py [FILE...]

Without files, each rank generates a log of another length.
"""

import argparse
import gc
import itertools
import math
import random
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torchrec import EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.models.dlrm import DLRM

import ebbkv.torch

DENSE, DIM = 13, 16
KEYS = [f"cat_{index}" for index in range(26)]


class Batch(NamedTuple):
    dense: torch.Tensor
    sparse: Any
    clicks: torch.Tensor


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
    """Goes on with empty batches, since a rank out of data must still serve the rows it owns."""
    lines = iter(lines)
    while True:
        yield parse(list(itertools.islice(lines, size)))


def tables() -> list[Any]:
    return [EmbeddingBagConfig(name=key, embedding_dim=DIM, num_embeddings=1000) for key in KEYS]


def dlrm(collection: torch.nn.Module) -> Any:
    torch.manual_seed(0)
    return DLRM(collection, DENSE, dense_arch_layer_sizes=[32, DIM], over_arch_layer_sizes=[32, 1])


def summed_loss(model: torch.nn.Module, batch: Batch) -> torch.Tensor:
    logits = model(batch.dense, batch.sparse).view(-1)
    return torch.nn.functional.binary_cross_entropy_with_logits(
        logits, batch.clicks, reduction="sum"
    )


def train(collection: ebbkv.torch.EmbeddingBagCollection, data: Iterator[Batch]) -> list[float]:
    """Returns this rank's loss for each of its batches."""
    store = collection.store
    model = DistributedDataParallel(dlrm(collection))
    dense = torch.optim.Adagrad(model.parameters(), lr=0.05)
    sparse = ebbkv.torch.Optimizer(store)
    losses = []
    for batch, upcoming in itertools.pairwise(data):
        samples = int(store.all_reduce([len(batch.clicks)])[0])
        if samples == 0:
            break
        collection.prefetch(upcoming.sparse)
        dense.zero_grad()
        loss = summed_loss(model, batch)
        # DDP and the store both average over ranks, so this gives every sample the same weight.
        (loss * store.world_size / samples).backward()
        dense.step()
        if sparse.step():
            gc.collect()  # A round starts on all ranks, so they share this pause too.
        if len(batch.clicks):
            losses.append(loss.item() / len(batch.clicks))
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="logs in Criteo's format")
    parser.add_argument("--config", type=Path, help="an ebbkv config file")
    parser.add_argument("--batch-size", type=int, default=128, help="on each rank")
    args = parser.parse_args()

    dist.init_process_group("gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()
    lines = read(args.files[rank::world_size]) if args.files else generate(3000 + 900 * rank, rank)
    config = [{"optimizer": {"lr": 0.05}}, args.config or {}]
    collection = ebbkv.torch.EmbeddingBagCollection(tables(), config=config)
    with collection.store as store:
        losses = train(collection, batches(lines, args.batch_size)) or [math.nan]
        steps, recent = store.stats()["step"], losses[-10:]
        print(f"rank {rank}: {steps} steps, log loss {sum(recent) / len(recent):.3f}\n", end="")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
