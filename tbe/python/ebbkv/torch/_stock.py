"""Fills a table from a distributed checkpoint of PyTorch's or TorchRec's own weights."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .._calls import logger
from .._errors import CorruptError, IncompatibleError
from .._store import Store

_BLOCK_FLOATS = 1 << 22

# The parts of a row's state, each with the names that FBGEMM and PyTorch give it.
_FIRST, _SECOND = ("momentum1", "exp_avg"), ("momentum2", "exp_avg_sq")
_STATE = {
    "sgd": (),
    "adagrad": (("momentum1", "sum"),),
    "rowwise_adagrad": (("momentum1", "sum"),),
    "adam": (_FIRST, _SECOND),
    "partial_rowwise_adam": (_FIRST, _SECOND),
}


def blocks(rows: int, dim: int) -> Iterator[range]:
    size = _BLOCK_FLOATS // max(dim, 16)
    return (range(start, min(start + size, rows)) for start in range(0, rows, size))


class _StoredTensor:
    """Reads a range of rows. dcp.load would hold a whole shard in memory for each range."""

    def __init__(self, folder: Path, metadata: Any, key: str) -> None:
        from torch.distributed.checkpoint.metadata import MetadataIndex
        from torch.distributed.checkpoint.utils import _create_file_view

        entry = metadata.state_dict_metadata[key]
        self.shape, self._dtype = tuple(entry.size), entry.properties.dtype
        self._shards = []
        for chunk in entry.chunks:
            info = metadata.storage_data[MetadataIndex(key, chunk.offsets)]
            file = folder / info.relative_path
            try:
                with file.open("rb") as stream:
                    view: Any = _create_file_view(stream, info.offset, info.length)
                    shard = torch.load(view, map_location="meta", weights_only=True)
                    view.seek(0)
                    archive: Any = torch._C.PyTorchFileReader(view)
                    start = archive.get_record_offset("data/0")
            except Exception as error:
                raise CorruptError(
                    f"cannot read {key} from {file}, which must be whole and in dcp.save's "
                    f"default format: {error}"
                ) from error
            first = info.offset + start + shard.storage_offset() * self._dtype.itemsize
            self._shards.append((file, first, tuple(chunk.offsets), shard))

    def rows(self, wanted: range) -> torch.Tensor:
        result = torch.zeros(len(wanted), *self.shape[1:], dtype=torch.float32, device="cpu")
        for file, first, corner, shard in self._shards:
            low, high = max(wanted.start, corner[0]), min(wanted.stop, corner[0] + len(shard))
            if low >= high or not shard.numel():
                continue
            size, strides = (high - low, *shard.shape[1:]), shard.stride()
            span = 1 + sum((n - 1) * stride for n, stride in zip(size, strides, strict=True))
            data = bytearray(span * self._dtype.itemsize)
            with file.open("rb") as stream:
                stream.seek(first + (low - corner[0]) * strides[0] * self._dtype.itemsize)
                stream.readinto(data)
            part = result[low - wanted.start : high - wanted.start]
            part = part if len(size) == 1 else part[:, corner[1] : corner[1] + size[1]]
            part.copy_(torch.frombuffer(data, dtype=self._dtype).as_strided(size, strides))
        return result


class WarmStart:
    """Checks a stock table on creation, and changes nothing until `run`."""

    def __init__(self, store: Store, table: str, folder: Path, metadata: Any, key: str) -> None:
        self._store, self._table = store, store.tables[table]
        if f"{key}_id" in metadata.state_dict_metadata:
            raise IncompatibleError(
                f"{key} is of a virtual table, whose rows have FBGEMM's own layout: write its "
                "ids and rows with store.write"
            )
        self._weight = _StoredTensor(folder, metadata, key)
        if self._weight.shape[1:] != (self._table.dim,):
            raise IncompatibleError(
                f"{key} has shape {self._weight.shape} in {os.fspath(folder)}, but table "
                f"{table!r} has dim {self._table.dim}"
            )
        kind = next(t for t in store.config["tables"] if t["name"] == table)["optimizer"]["type"]
        keys = [_state_key(metadata, key, table, names) for names in _STATE[kind]]
        self._state = [_StoredTensor(folder, metadata, key) for key in keys if key]
        widths = sum(self._width(part) for part in self._state)
        if widths != self._table.state_dim or not all(map(self._width, self._state)):
            logger.warning("%s has no %s state for %s, which starts afresh", folder, kind, key)
            self._state = []

    def _width(self, part: _StoredTensor) -> int:
        """Floats in a row. A row-wise state of column-wise shards has each shard's, end to end."""
        rows = self._weight.shape[0]
        if len(part.shape) == 2:
            return int(part.shape[1]) if part.shape[0] == rows else 0
        return int(len(part.shape) == 1 and rows > 0 and part.shape[0] % rows == 0)

    def _state_of(self, part: _StoredTensor, ids: range) -> torch.Tensor:
        if len(part.shape) == 2:
            return part.rows(ids)
        starts = range(0, part.shape[0], self._weight.shape[0])
        by_shard = [part.rows(range(start + ids.start, start + ids.stop)) for start in starts]
        return torch.stack(by_shard, dim=1).mean(dim=1, keepdim=True)

    def run(self) -> None:
        """Replaces this rank's rows of the table. Row numbers become ids."""
        store, name = self._store, self._table.name
        for old_ids, _ in store.items(name):
            store.erase(name, old_ids)
        for ids in blocks(self._weight.shape[0], self._table.dim):
            numbers = np.arange(ids.start, ids.stop)
            mine = store.owner(numbers) == store.rank
            parts = [self._state_of(part, ids) for part in self._state]
            state = torch.cat(parts, dim=1).numpy()[mine] if parts else None
            store.write(name, numbers[mine], self._weight.rows(ids).numpy()[mine], state=state)


def _state_key(metadata: Any, weight_key: str, table: str, names: tuple[str, ...]) -> str | None:
    """An optimizer's keys end in `state.PARAMETER.NAME`. FBGEMM's have the table before NAME."""
    for key in metadata.state_dict_metadata:
        rest, _, name = key.rpartition(".")
        if name in names and "state." in rest:
            parameter = rest.removesuffix(f".{table}").partition("state.")[2]
            if f".{weight_key}".endswith(f".{parameter}"):
                return str(key)
    return None
