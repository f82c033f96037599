"""ebbkv and its baselines behind one interface. All start from the same rows."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torchrec import JaggedTensor
from torchrec.modules.mc_modules import LFU_EvictionPolicy, MCHManagedCollisionModule

import ebbkv

from .workloads import Batch, Data, Floats, Integers

LEARNING_RATE = 0.01
EPS = 1e-8


class Contender(ABC):
    rowwise_adagrad = True  # if so, its rows stay the same as ebbkv's while it trains

    @abstractmethod
    def train(self, batch: Batch) -> None: ...

    @abstractmethod
    def lookup(self, batch: Batch) -> list[Floats]:
        """The pooled output, in one or more blocks of columns."""


class Ebbkv(Contender):
    """The store with its default eviction settings, through its NumPy interface."""

    def __init__(self, data: Data, threads: int) -> None:
        self._data = data
        names = [f"t{table}" for table in range(data.workload.tables)]
        self.store = ebbkv.Store(
            {"threads": threads, "optimizer": {"lr": LEARNING_RATE, "eps": EPS}},
            tables=[{"name": name, "dim": data.workload.dim} for name in names],
        )
        for table, name in enumerate(names):
            self.store.write(name, data.ids[table], data.first_rows(table))

    def train(self, batch: Batch) -> None:
        self.store.forward(batch.ids.ravel(), self._data.offsets).backward(self._data.gradient)
        self.store.step()

    def lookup(self, batch: Batch) -> list[Floats]:
        return [self.store.lookup(batch.ids.ravel(), self._data.offsets).output]


class Fbgemm(Contender):
    """A dense table, in the one setting that gets FBGEMM's tuned backward pass on the CPU."""

    spare_rows = 0

    def __init__(self, data: Data) -> None:
        workload = data.workload
        size = workload.rows + self.spare_rows
        self._bags = SplitTableBatchedEmbeddingBagsCodegen(
            [(size, workload.dim, EmbeddingLocation.HOST, ComputeDevice.CPU)] * workload.tables,
            optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD,
            learning_rate=LEARNING_RATE,
            eps=EPS,
        )
        self._offsets = torch.from_numpy(data.offsets)
        self._gradient = torch.from_numpy(data.gradient)
        for table, weights in enumerate(self._bags.split_embedding_weights()):
            weights[self._admit(data.ids[table])] = torch.from_numpy(data.first_rows(table))

    def _admit(self, ids: Integers) -> torch.Tensor:
        """Takes all of the next table's ids, and gives their rows."""
        return torch.arange(len(ids))

    def _rows(self, batch: Batch) -> torch.Tensor:
        return torch.from_numpy(batch.rows.ravel())

    def train(self, batch: Batch) -> None:
        self._bags(self._rows(batch), self._offsets).backward(self._gradient)

    def lookup(self, batch: Batch) -> list[Floats]:
        with torch.no_grad():
            return [self._bags(self._rows(batch), self._offsets).numpy()]


class FbgemmZch(Fbgemm):
    """The same behind the one id remapping of TorchRec's that trains on the CPU.

    Only the remapping is timed: it is spared the counting and evicting that training adds.
    """

    spare_rows = 1  # for ids that it does not know

    def __init__(self, data: Data) -> None:
        self._maps: list[Any] = []
        self._lengths = torch.full((data.workload.batch,), data.workload.bag)
        super().__init__(data)

    def _admit(self, ids: Integers) -> torch.Tensor:
        remapping = MCHManagedCollisionModule(
            len(ids) + self.spare_rows, torch.device("cpu"), LFU_EvictionPolicy(), 1
        )
        self._maps.append(remapping)
        every_id = JaggedTensor(torch.from_numpy(ids), lengths=torch.tensor([len(ids)]))
        rows: torch.Tensor = remapping({"ids": every_id})["ids"].values()
        return rows

    def _rows(self, batch: Batch) -> torch.Tensor:
        bags = (JaggedTensor(ids, lengths=self._lengths) for ids in torch.from_numpy(batch.ids))
        pairs = zip(self._maps, bags, strict=True)
        return torch.cat([zch.remap({"ids": ids})["ids"].values() for zch, ids in pairs])


class PyTorch(Contender):
    """A sparse EmbeddingBag for each table, with Adagrad. Their outputs are left apart."""

    rowwise_adagrad = False

    def __init__(self, data: Data) -> None:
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
