"""Fills a table from a distributed checkpoint of PyTorch's or TorchRec's own weights."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from .._calls import logger
from .._errors import CorruptError, IncompatibleError
from .._rows import Columns
from . import _loading
from ._entry import Source
from ._saved import Saved
from ._update import optimizer_settings

# The parts of a row's state, each with the names that FBGEMM and PyTorch give it.
_FIRST, _SECOND = ("momentum1", "exp_avg"), ("momentum2", "exp_avg_sq")
_STATE = {
    "sgd": (),
    "adagrad": (("momentum1", "sum"),),
    "rowwise_adagrad": (("momentum1", "sum"),),
    "adam": (_FIRST, _SECOND),
    "partial_rowwise_adam": (_FIRST, _SECOND),
    "ftrl": (),  # neither has it, so its state starts anew
    "none": (),
}


class _StoredTensor:
    """Reads a range of rows. dcp.load would hold a whole shard in memory for each range."""

    def __init__(self, saved: Saved, key: str) -> None:
        from torch.distributed.checkpoint.metadata import MetadataIndex
        from torch.distributed.checkpoint.utils import _create_file_view

        entry = saved.entries[key]
        self.shape, self._dtype = tuple(entry.size), entry.properties.dtype
        self._shards = []
        for chunk in entry.chunks:
            info = saved.metadata.storage_data[MetadataIndex(key, chunk.offsets)]
            file = saved.folder / info.relative_path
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

    def __init__(
        self, source: Source, table: str, saved: Saved, key: str, state: str | None
    ) -> None:
        """`state` is the start of the keys of the table's optimizer state, if that is known."""
        store, entries = source.store, saved.entries
        self._source, self._table = source, store.tables[table]
        if f"{key}_id" in entries:
            raise IncompatibleError(
                f"{key} is of a virtual table, whose rows have FBGEMM's own layout: write its "
                "ids and rows with store.write"
            )
        self._weight = _StoredTensor(saved, key)
        _loading.check_dim(store, table, self._weight.shape, f"{key} in {saved.folder}")
        if table in source.weighted_means and any(c.offsets[0] for c in entries[key].chunks):
            raise IncompatibleError(
                f"{key} was sharded by rows, where TorchRec divides a weighted mean by the sum of "
                "the weights. Here it is divided by the bag's length: make the pooling SUM, and "
                "divide each bag's weights by their sum"
            )
        self._ranks = saved.ranks

        kind = optimizer_settings(store)[table]["type"]
        state = (state or _state_by_name(entries, key)) if _STATE[kind] else None
        keys = [_field(entries, state, key, names) for names in _STATE[kind]]
        self._state = [_StoredTensor(saved, key) for key in keys if key]
        widths = sum(self._width(part) for part in self._state)
        if widths != self._table.state_dim or not all(map(self._width, self._state)):
            logger.info("%s has no %s state for %s, which starts anew", saved.folder, kind, key)
            self._state = []
        # FBGEMM saves no count of steps, and starts again from 0 itself.
        steps = _field(entries, state, key, ("step",)) if self._state else None
        self._steps = int(saved.read(steps)) if steps else 0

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

    def _chunks(self) -> Iterator[Columns]:
        for ids in _loading.blocks(self._weight.shape[0], self._table.dim):
            chunk: Columns = {"ids": np.arange(ids.start, ids.stop)}
            chunk["rows"] = self._weight.rows(ids).numpy()
            if parts := [self._state_of(part, ids) for part in self._state]:
                chunk["state"] = torch.cat(parts, dim=1).numpy()
            yield chunk

    def run(self) -> None:
        """Replaces this rank's rows of the table. Row numbers become ids."""
        store, name = self._source.store, self._table.name
        _loading.replace_rows(store, name, self._chunks(), _loading.none_stay)
        _loading.set_steps(store, name, self._steps)
        if self._source.order:
            self._source.order.note_stock_load(self._ranks)


def _field(entries: Any, state: str | None, weight: str, names: tuple[str, ...]) -> str | None:
    """FBGEMM puts the table's name before a field's."""
    table = weight.split(".")[-2]
    keys = (key for name in names for key in (f"{state}.{name}", f"{state}.{table}.{name}"))
    return next((key for key in keys if state and key in entries), None)


def _state_by_name(entries: Any, weight: str) -> str | None:
    """Finds OPTIMIZER.state.PARAMETER, where the weight's key is MODEL.PARAMETER.

    Of the saved weights whose keys end in PARAMETER, those with the shortest keys are meant.
    """
    parts = weight.split(".")
    for start in range(len(parts)):
        parameter = ".".join(parts[start:])
        marker = f".state.{parameter}."
        found = {f".{key}".partition(marker)[0] for key in entries if marker in f".{key}"}
        if not found:
            continue
        depths = (key.count(".") for key in entries if f".{key}".endswith(f".{parameter}"))
        if min(depths) < weight.count("."):
            return None
        if len(found) > 1:
            raise IncompatibleError(
                f"the optimizers {sorted(name[1:] for name in found)} each have a state for "
                f"{parameter}: put the one that is for {weight} in the state, beside the model"
            )
        return f"{found.pop()}{marker}"[1:-1]
    return None
