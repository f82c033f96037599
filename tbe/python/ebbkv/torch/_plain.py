"""Fills PyTorch's or TorchRec's own weight from a store's table, by id."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .._errors import IncompatibleError
from .._store import Store


class PlainWeight:
    """Checks on creation that every row has a place, and changes nothing until `fill`."""

    def __init__(self, key: str, weight: Any, reader: Store, table: str) -> None:
        self._reader, self._table = reader, table
        # Each is a tensor, with its first row and column.
        self._shards = [(weight, 0, 0)]
        if hasattr(weight, "local_shards"):
            self._shards = [(s.tensor, *s.metadata.shard_offsets) for s in weight.local_shards()]
        shape, dim = tuple(weight.size()), reader._tables[table].dim
        if shape[1:] != (dim,) or not all(
            type(shard) in (torch.Tensor, torch.nn.Parameter)
            and shard.is_floating_point()
            and not shard.is_meta
            for shard, _, _ in self._shards
        ):
            raise IncompatibleError(
                f"{key} cannot take the rows of table {table!r}: that needs a plain or a sharded "
                f"tensor with {dim} floats in a row, on a real device. It has the shape {shape}"
            )
        if (highest := max((ids.max() for ids, _ in self._chunks()), default=0)) >= shape[0]:
            raise IncompatibleError(
                f"table {table!r} has the id {highest}, but {key} has only {shape[0]} rows. Make "
                "it larger, or map the ids of `ebbkv export` to row numbers"
            )

    def _chunks(self) -> Iterator[tuple[NDArray[np.uint64], NDArray[np.float32]]]:
        for ids, rows, details in self._reader.items(self._table, details=True):
            if (admitted := details["admitted"]).any():
                yield ids[admitted], rows[admitted]

    @torch.no_grad()
    def fill(self) -> None:
        """An id that has no row gets zeros, which is what a lookup gives it."""
        for shard, _, _ in self._shards:
            shard.zero_()
        for ids, rows in self._chunks():
            for shard, top, left in self._shards:
                places = ids.astype(np.int64) - top
                own = (places >= 0) & (places < len(shard))
                part = torch.from_numpy(rows[own, left : left + shard.shape[1]])
                shard[torch.from_numpy(places[own]).to(shard.device)] = part.to(shard)
