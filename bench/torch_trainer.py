"""One rank of one side of torch_pipeline.py: a TorchRec model that trains when it is asked to."""

import collections
import gc
import logging
import multiprocessing
import os
import sys
import time
import warnings
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from compare import fbgemm_simd  # before TorchRec imports FBGEMM

# isort: split
import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, table_wise
from torchrec.distributed.types import ShardingPlan
from torchrec.models.dlrm import DenseArch, InteractionArch, OverArch
from torchrec.optim import RowWiseAdagrad
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.streamable import Pipelineable

from workloads import Workload

SLEEP_SECONDS = 0.03
DENSE_FEATURES = 13
UNTIMED_STEPS = 2  # at the start of a turn, to fill the CPU's caches and the pipeline
LOOKAHEAD = 3  # batches that a pipeline may take before it trains on them
# Only the embeddings cross between ranks: each rank keeps a dense part of its own.
UNSYNCHRONIZED = {"device": torch.device("cpu"), "init_data_parallel": False}


@dataclass(frozen=True)
class Side:
    load: Workload
    ranks: int
    threads: int
    config: Path | None
    spills: bool = False
    is_stock: bool = False
    tree: Path | None = None  # of the ebbkv to use, if not the one that Python finds


@dataclass(frozen=True)
class Turn:
    """One rank's means for a step. All but `seconds` count what went on between turns too."""

    seconds: float
    cpu_seconds: float
    disk_reads: float
    rows_in_memory: float  # as a share of all ranks' rows
    output: NDArray[np.float32]  # the first table's, in the last step


@dataclass
class Batch(Pipelineable):  # type: ignore[misc]
    sparse: Any

    def to(self, device: torch.device, non_blocking: bool) -> "Batch":
        return self

    def record_stream(self, stream: torch.Stream) -> None:
        pass


class Batches:
    """An endless stream that is the same on every side, and is drawn before the clock starts."""

    def __init__(self, load: Workload, names: list[str], rank: int) -> None:
        self._load, self._names = load, names
        self._random = np.random.default_rng([0, rank])
        self._bounds = np.cumsum(np.arange(1.0, load.rows + 1) ** -load.zipf)
        # Tables are filled in the order of the ids, which must not be that of popularity.
        self._id_at = np.random.default_rng(1).permutation(load.rows)
        self._lengths = torch.full((load.tables * load.batch,), load.bag)
        self._ready: collections.deque[Batch] = collections.deque()

    def draw(self, count: int) -> None:
        while len(self._ready) < count + LOOKAHEAD:
            draws = self._random.uniform(0, self._bounds[-1], len(self._lengths) * self._load.bag)
            ids = self._id_at[np.searchsorted(self._bounds, np.sort(draws))]  # sorted, for speed
            self._random.shuffle(ids)
            sparse = KeyedJaggedTensor(self._names, torch.from_numpy(ids), lengths=self._lengths)
            self._ready.append(Batch(sparse))

    def __iter__(self) -> "Batches":
        return self

    def __next__(self) -> Batch:
        return self._ready.popleft()


class GivenGradient(torch.autograd.Function):
    """A loss that costs nothing, and has a gradient that was made beforehand."""

    @staticmethod
    def forward(ctx: Any, pooled: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
        ctx.gradient = gradient
        return torch.zeros(())

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> tuple[torch.Tensor, None]:
        return ctx.gradient, None


class DensePart(torch.nn.Module):
    """`dlrm` has the layers of the DLRM for Criteo's Kaggle data. `sleep` stands for a GPU."""

    def __init__(self, load: Workload) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.kind = "none"
        self.bottom = DenseArch(DENSE_FEATURES, [512, 256, load.dim])
        self.interaction = InteractionArch(load.tables)
        self.top = OverArch(load.dim + (load.tables + 1) * load.tables // 2, [512, 256, 1])
        self.features = torch.rand(load.batch, DENSE_FEATURES)
        self.clicks = torch.rand(load.batch, 1).round()
        # The same for all tables, whose order in the output depends on the plan.
        self.gradient = (torch.randn(load.batch, load.dim) / 100).repeat(1, load.tables)

    def forward(self, pooled: torch.Tensor) -> Any:
        if self.kind == "dlrm":
            dense = self.bottom(self.features)
            logits = self.top(self.interaction(dense, pooled.view(len(dense), -1, dense.shape[1])))
            return torch.nn.functional.binary_cross_entropy_with_logits(logits, self.clicks)
        if self.kind == "sleep":
            time.sleep(SLEEP_SECONDS)
        return GivenGradient.apply(pooled, self.gradient)


@torch.fx.wrap
def untraced(part: DensePart, pooled: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return part(pooled.values()), pooled["t0"].detach()


class Model(torch.nn.Module):
    def __init__(self, load: Workload, names: list[str]) -> None:
        super().__init__()
        # Rows start at zero, so that all sides must give the same outputs.
        tables = [
            EmbeddingBagConfig(load.rows, load.dim, name, init_fn=torch.nn.init.zeros_)
            for name in names
        ]
        self.tables = EmbeddingBagCollection(tables, device=torch.device("meta"))
        apply_optimizer_in_backward(RowWiseAdagrad, self.tables.parameters(), {"lr": 0.01})
        self.dense = DensePart(load)

    def forward(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        return untraced(self.dense, self.tables(batch.sparse))


def shard_as_stock(model: Model, names: list[str], ranks: int) -> Any:
    if not fbgemm_simd.is_on():
        raise RuntimeError("FBGEMM does not see this CPU's AVX2, so it would be timed unfairly")
    places = {name: table_wise(rank=index % ranks) for index, name in enumerate(names)}
    plan = construct_module_sharding_plan(
        model.tables, places, local_size=ranks, world_size=ranks, device_type="cpu"
    )
    return DistributedModelParallel(model, plan=ShardingPlan({"tables": plan}), **UNSYNCHRONIZED)


def shard_with_ebbkv(model: Model, side: Side) -> tuple[Any, Any]:
    """Returns the sharded model, and its store with all rows in it."""
    if side.tree:
        sys.path.insert(0, str(side.tree / "tbe/python"))
        os.environ["EBBKV_LIBRARY"] = str(side.tree / "build/lib/libebbkv.so")
    import ebbkv.torch

    load = side.load
    config: list[Any] = [side.config or {}, {"threads": side.threads, "path": None}]
    if side.spills:
        above = load.memory_share * load.tables * load.rows * load.dim * 4 / side.ranks
        config.append({"eviction": {"triggers": {"MEM_UTIL": {"above": f"{int(above)}B"}}}})
    sharders = ebbkv.torch.sharders(model, config=config)
    sharded = DistributedModelParallel(model, sharders=sharders, **UNSYNCHRONIZED)
    store = ebbkv.torch.store_of(sharded)
    chunk = load.batch * load.bag
    for start in range(0, load.rows, chunk):
        ids = np.array_split(np.arange(start, min(start + chunk, load.rows)), side.ranks)
        own = ids[store.rank]
        store.forward(np.tile(own, load.tables), np.arange(load.tables + 1) * len(own)).release()
        store.step()
    return sharded, store


class Trainer:
    def __init__(self, side: Side, rank: int) -> None:
        self._load, self.store = side.load, None
        names = [f"t{index}" for index in range(side.load.tables)]
        model = Model(side.load, names)
        self._dense = model.dense
        if side.is_stock:
            sharded = shard_as_stock(model, names, side.ranks)
        else:
            sharded, self.store = shard_with_ebbkv(model, side)
        dense = KeyedOptimizerWrapper(
            dict(self._dense.named_parameters()), lambda own: torch.optim.SGD(own, lr=0.01)
        )
        optimizer = CombinedOptimizer([sharded.fused_optimizer, dense])
        self._pipeline = TrainPipelineSparseDist(sharded, optimizer, torch.device("cpu"))
        self._batches = Batches(side.load, names, rank)
        self._ranks = side.ranks
        self._cpu_seconds = self._disk_reads = 0.0

    def _total(self, statistic: str, stock: float) -> float:
        if self.store is None:
            return stock
        return float(sum(table[statistic] for table in self.store.stats()["tables"].values()))

    def take_turn(self, dense: str, steps: int) -> Turn:
        self._dense.kind = dense
        drawing = time.thread_time()
        self._batches.draw(UNTIMED_STEPS + steps)
        self._cpu_seconds += time.thread_time() - drawing
        for _ in range(UNTIMED_STEPS):
            self._pipeline.progress(self._batches)
        started = time.perf_counter()
        for _ in range(steps):
            output = self._pipeline.progress(self._batches)
        seconds = time.perf_counter() - started
        before = self._cpu_seconds, self._disk_reads
        self._cpu_seconds, self._disk_reads = time.process_time(), self._total("disk_reads", 0)
        rows = self._load.tables * self._load.rows
        return Turn(
            seconds / steps,
            (self._cpu_seconds - before[0]) / (UNTIMED_STEPS + steps),
            (self._disk_reads - before[1]) / (UNTIMED_STEPS + steps),
            self._total("rows_in_memory", rows / self._ranks) / rows,
            output.numpy(),
        )


def serve(side: Side, rank: int, meeting: Path, pipe: Connection) -> None:
    """Answers each request for a dense part and a number of steps with a Turn, until a None."""
    warnings.simplefilter("ignore", FutureWarning)  # TorchRec's planner has much to say.
    for name, level in {"": "ERROR", "torch": "ERROR", "ebbkv": "WARNING"}.items():
        logging.getLogger(name).setLevel(level)
    torch.set_num_threads(side.threads)
    dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=side.ranks)
    trainer = Trainer(side, rank)
    gc.freeze()  # A pass over all of PyTorch's objects would spoil the turn that it fell in.
    parent: Any = multiprocessing.parent_process()
    while parent.sentinel not in wait([pipe, parent.sentinel]) and (request := pipe.recv()):
        pipe.send(trainer.take_turn(*request))
    if trainer.store:
        trainer.store.close()
