"""The ids, rows and batches that ebbkv and its baselines are given."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from workloads import Workload

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]


@dataclass(frozen=True)
class Batch:
    """The same ids in three forms, with a line for each table."""

    ids: Integers  # scattered over 64 bits
    rows: Integers  # each id's row in a dense table
    short_rows: NDArray[np.int32]  # `rows` as int32, for FBGEMM's inference operator


class Data:
    """A workload's ids, first rows and gradient, and batches that are never repeated."""

    def __init__(self, workload: Workload, seed: int) -> None:
        self.workload = workload
        self._random = np.random.default_rng(seed)
        bounds = np.iinfo(np.int64)
        self.ids: Integers = self._random.integers(
            bounds.min, bounds.max, (workload.tables, workload.rows)
        )
        self.offsets: Integers = np.arange(workload.tables * workload.batch + 1) * workload.bag
        self.gradient = self._small_values((workload.batch, workload.tables * workload.dim))
        self._first_rows = self._small_values((workload.rows + workload.tables, workload.dim))
        chances = np.cumsum(np.arange(1.0, workload.rows + 1) ** -workload.zipf)
        self._chances = chances / chances[-1]
        # Every engine is filled in the order of `ids`, which has nothing to do with popularity.
        # Rows in order of first sight would put the popular ones together, and be faster to read.
        self._row_at = self._random.permutation(workload.rows)

    def _small_values(self, shape: tuple[int, int]) -> Floats:
        return (self._random.random(shape, np.float32) - np.float32(0.5)) / np.float32(50)

    def first_rows(self, table: int) -> Floats:
        return self._first_rows[table : table + self.workload.rows]

    def draw(self) -> Batch:
        shape = (self.workload.tables, self.workload.batch * self.workload.bag)
        if self.workload.zipf:
            rows = self._row_at[np.searchsorted(self._chances, self._random.random(shape))]
        else:
            rows = self._random.integers(self.workload.rows, size=shape)
        return Batch(np.take_along_axis(self.ids, rows, axis=1), rows, rows.astype(np.int32))
