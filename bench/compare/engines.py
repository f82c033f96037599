"""ebbkv and its baselines behind one interface. All start from the same rows."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import (
    IntNBitTableBatchedEmbeddingBagsCodegen,
)
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from numpy.typing import NDArray

import ebbkv

from .data import Batch, Data, Floats

LEARNING_RATE = 0.01
EPS = 1e-8

T = TypeVar("T")


class Engine(ABC):
    dtype = "fp32"

    @abstractmethod
    def lookup(self, batch: Batch) -> list[Floats]:
        """The pooled output, in one or more blocks of columns."""


class Trainer(Engine):
    rowwise_adagrad = True  # with this optimizer, outputs match ebbkv's after training too

    @abstractmethod
    def train(self, batch: Batch) -> None: ...


class Ebbkv(Trainer):
    """The store with its default eviction settings, through its NumPy interface."""

    def __init__(self, data: Data, threads: int, dtype: str) -> None:
        self._data = data
        names = [f"t{table}" for table in range(data.workload.tables)]
        optimizer = "none" if dtype == "int8" else {"lr": LEARNING_RATE, "eps": EPS}
        self.store = ebbkv.Store(
            {"threads": threads, "optimizer": optimizer},
            tables=[{"name": name, "dim": data.workload.dim, "dtype": dtype} for name in names],
        )
        for table, name in enumerate(names):
            self.store.write(name, data.ids[table], data.first_rows(table))

    def train(self, batch: Batch) -> None:
        self.store.forward(batch.ids.ravel(), self._data.offsets).backward(self._data.gradient)
        self.store.step()

    def lookup(self, batch: Batch) -> list[Floats]:
        return [self.store.lookup(batch.ids.ravel(), self._data.offsets).output]


class Shares:
    """Divides the tables among threads, since FBGEMM's lookups on the CPU use only one."""

    def __init__(self, data: Data, threads: int) -> None:
        torch.set_num_threads(1)
        ends = np.linspace(0, data.workload.tables, threads + 1).astype(int).tolist()
        self.tables = [range(a, b) for a, b in itertools.pairwise(ends) if a < b]
        self.offsets = [
            torch.from_numpy(data.offsets[: len(tables) * data.workload.batch + 1])
            for tables in self.tables
        ]
        self._pool = ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,))

    def part(self, array: NDArray[Any], share: int) -> torch.Tensor:
        """The lines of `array`, which has one for each table, that belong to thread `share`."""
        return torch.from_numpy(array[self.tables[share].start : self.tables[share].stop])

    def run(self, work: Callable[[int], T]) -> list[T]:
        others = [self._pool.submit(work, share) for share in range(1, len(self.tables))]
        return [work(0), *(other.result() for other in others)]


class Fbgemm(Trainer):
    """A dense table, in the one setting that gets FBGEMM's tuned backward pass on the CPU."""

    rows_per_id = 1

    def __init__(self, data: Data, threads: int) -> None:
        workload = data.workload
        self._shares = Shares(data, threads)
        size = workload.rows * self.rows_per_id
        self._bags = [
            SplitTableBatchedEmbeddingBagsCodegen(
                [(size, workload.dim, EmbeddingLocation.HOST, ComputeDevice.CPU)] * len(tables),
                optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD,
                learning_rate=LEARNING_RATE,
                eps=EPS,
            )
            for tables in self._shares.tables
        ]
        self._gradients = [
            torch.tensor(data.gradient[:, tables.start * workload.dim : tables.stop * workload.dim])
            for tables in self._shares.tables
        ]
        all_weights = (each for bags in self._bags for each in bags.split_embedding_weights())
        for table, weights in enumerate(all_weights):
            rows = self._admit(torch.from_numpy(data.ids[table]))
            weights[rows] = torch.from_numpy(data.first_rows(table))

    def _admit(self, ids: torch.Tensor) -> torch.Tensor:
        """Takes all of the next table's ids, and gives their rows."""
        return torch.arange(len(ids))

    def _rows(self, batch: Batch, share: int) -> torch.Tensor:
        return self._shares.part(batch.rows, share).ravel()

    def _pool(self, batch: Batch, share: int) -> torch.Tensor:
        pooled: torch.Tensor = self._bags[share](
            self._rows(batch, share), self._shares.offsets[share]
        )
        return pooled

    def train(self, batch: Batch) -> None:
        outputs = self._shares.run(lambda share: self._pool(batch, share))
        self._shares.run(lambda s: torch.autograd.backward(outputs[s], self._gradients[s]))

    def lookup(self, batch: Batch) -> list[Floats]:
        return self._shares.run(torch.no_grad()(lambda share: self._pool(batch, share).numpy()))


class FbgemmZch(Fbgemm):
    """The dense table behind FBGEMM's zero_collision_hash, with half of its slots free.

    On the CPU that operator only finds ids, so it is spared the inserts that training adds.
    """

    rows_per_id = 2
    _MOST_PROBES = 256

    def __init__(self, data: Data, threads: int) -> None:
        self._identities: list[torch.Tensor] = []
        super().__init__(data, threads)

    def _find(self, ids: torch.Tensor, table: int) -> torch.Tensor:
        rows: torch.Tensor = torch.ops.fbgemm.zero_collision_hash(
            ids, self._identities[table], self._MOST_PROBES, circular_probe=True, readonly=True
        )[0]
        return rows

    def _admit(self, ids: torch.Tensor) -> torch.Tensor:
        slots = torch.full((len(ids) * self.rows_per_id,), -1)
        self._identities.append(slots.view(-1, 1))
        # Linear probing, from where the operator starts in an empty table.
        waiting, places = ids, self._find(ids, -1)
        while len(waiting):
            free = slots[places] == -1
            slots[places[free]] = waiting[free]
            lost = slots[places] != waiting
            waiting, places = waiting[lost], (places[lost] + 1) % len(slots)
        return self._find(ids, -1)

    def _rows(self, batch: Batch, share: int) -> torch.Tensor:
        lines = zip(self._shares.part(batch.ids, share), self._shares.tables[share], strict=True)
        return torch.cat([self._find(ids, table) for ids, table in lines])


class FbgemmInference(Engine):
    """The dense table that FBGEMM serves with."""

    def __init__(self, data: Data, threads: int) -> None:
        workload = data.workload
        self._shares = Shares(data, threads)
        self._offsets = [offsets.int() for offsets in self._shares.offsets]
        spec = ("", workload.rows, workload.dim, SparseType(self.dtype), EmbeddingLocation.HOST)
        self._bags = []
        for tables in self._shares.tables:
            bags = IntNBitTableBatchedEmbeddingBagsCodegen(
                [spec] * len(tables), device="cpu", output_dtype=SparseType.FP32
            )
            bags.initialize_weights()
            stored = bags.split_embedding_weights(split_scale_shifts=False)
            for table, (weights, _) in zip(tables, stored, strict=True):
                weights.copy_(self._bytes_of(data.first_rows(table)))
            self._bags.append(bags)

    def _bytes_of(self, rows: Floats) -> torch.Tensor:
        return torch.from_numpy(rows.astype(self.dtype.replace("fp", "float")).view(np.uint8))

    def _pool(self, batch: Batch, share: int) -> Floats:
        rows = self._shares.part(batch.short_rows, share).ravel()
        pooled: Floats = self._bags[share](rows, self._offsets[share]).numpy()
        return pooled

    def lookup(self, batch: Batch) -> list[Floats]:
        return self._shares.run(lambda share: self._pool(batch, share))


class FbgemmInferenceFp16(FbgemmInference):
    dtype = "fp16"


class FbgemmInferenceInt8(FbgemmInference):
    dtype = "int8"

    def _bytes_of(self, rows: Floats) -> torch.Tensor:
        packed = torch.ops.fbgemm.FloatToFusedNBitRowwiseQuantizedSBHalf(torch.from_numpy(rows), 8)
        # The quantizer puts the scale and the bias last, and the operator reads them first.
        return torch.roll(packed, 4, dims=1)


class PyTorch(Trainer):
    """A sparse EmbeddingBag for each table, with Adagrad. The outputs are not concatenated."""

    rowwise_adagrad = False

    def __init__(self, data: Data, threads: int) -> None:
        torch.set_num_threads(threads)
        tables = data.workload.tables
        self._bags = torch.nn.ModuleList(
            torch.nn.EmbeddingBag.from_pretrained(
                torch.tensor(data.first_rows(table)), freeze=False, mode="sum", sparse=True
            )
            for table in range(tables)
        )
        self._optimizer = torch.optim.Adagrad(self._bags.parameters(), lr=LEARNING_RATE, eps=EPS)
        self._offsets = torch.from_numpy(data.offsets[: data.workload.batch])
        self._gradients = [torch.tensor(part) for part in np.hsplit(data.gradient, tables)]

    def _pool(self, batch: Batch) -> list[torch.Tensor]:
        pairs = zip(self._bags, torch.from_numpy(batch.rows), strict=True)
        return [bag(rows, self._offsets) for bag, rows in pairs]

    def train(self, batch: Batch) -> None:
        self._optimizer.zero_grad()
        torch.autograd.backward(self._pool(batch), self._gradients)
        self._optimizer.step()

    def lookup(self, batch: Batch) -> list[Floats]:
        with torch.no_grad():
            return [output.numpy() for output in self._pool(batch)]
