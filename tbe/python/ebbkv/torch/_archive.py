"""Tables in a tensor of bytes, which is what a copied or saved state_dict holds.

The bytes are an uncompressed .npz file. `about.json` has the format's number and describes the
tables. `N/ids`, `N/rows` and the other columns of `Store.items` are those of the N-th table.
"""

import contextlib
import io
import json
import zipfile
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np
import torch
from numpy.lib import format as npy

from .. import _rows
from .._errors import CorruptError, IncompatibleError, NoMemoryError, UnsupportedError
from .._store import Store
from ._update import optimizer_settings

_FORMAT, _ABOUT = 1, "about.json"
_CHUNK_FLOATS = 1 << 20
_MIB = 1 << 20


def _no_rows(table: _rows.Table) -> _rows.Columns:
    ids, rows = np.empty(0, np.uint64), np.empty((0, table.dim), np.float32)
    return {"ids": ids, "rows": rows, **_rows.empty_details(table, 0)}


def check_one_rank(store: Store) -> None:
    if store.world_size > 1:
        raise UnsupportedError(
            f"the rows are spread over {store.world_size} ranks, so one rank's state_dict cannot "
            "hold them: give the model to ebbkv.torch.save and ebbkv.torch.load, on all ranks"
        )


def _check_fit(store: Store, tables: Sequence[_rows.Table]) -> None:
    stats, needed = store.stats(), 0
    for table in tables:
        counts = stats["tables"][table.name]
        row_bytes = sum(c.itemsize * int(np.prod(c.shape[1:])) for c in _no_rows(table).values())
        needed += row_bytes * (counts["rows_in_memory"] + counts["rows_on_disk"])
    needed *= 2  # for the rows as they are read, and as they are packed
    if needed > (free := stats["memory"]["free_bytes"]):
        raise NoMemoryError(
            f"a copy of the rows of {[table.name for table in tables]} needs {needed // _MIB} MiB, "
            f"and {free // _MIB} MiB are free: give the model to ebbkv.torch.save, which streams"
        )


def _write_table(archive: zipfile.ZipFile, index: int, store: Store, table: _rows.Table) -> None:
    chunks = [_no_rows(table)]
    for ids, rows, details in store.items(table.name, details=True):
        chunks.append({"ids": ids, "rows": rows, **details})
    count = sum(len(chunk["ids"]) for chunk in chunks)
    for name, empty in _no_rows(table).items():
        header = npy.header_data_from_array_1_0(empty) | {"shape": (count, *empty.shape[1:])}
        with archive.open(zipfile.ZipInfo(f"{index}/{name}.npy"), "w", force_zip64=True) as file:
            npy.write_array_header_1_0(file, header)
            for chunk in chunks:
                file.write(chunk.pop(name).tobytes())


def pack(store: Store, names: Sequence[str], notes: dict[str, Any]) -> torch.Tensor:
    """`notes` go in `about.json`."""
    check_one_rank(store)
    tables, settings = list(map(store.tables.__getitem__, names)), optimizer_settings(store)
    _check_fit(store, tables)
    described = [
        {"name": t.name, "dim": t.dim, "optimizer": settings[t.name]["type"], "steps": t.steps}
        | {"mean": store._takes_means(t.name)}
        for t in tables
    ]
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        about = {"format": _FORMAT, "tables": described, **notes}
        archive.writestr(zipfile.ZipInfo(_ABOUT), json.dumps(about))
        for index, table in enumerate(tables):
            _write_table(archive, index, store, table)
    return torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)


def is_packed(value: torch.Tensor) -> bool:
    return value.dtype == torch.uint8 and value.dim() == 1 and len(value) > 0


class _TensorFile(io.RawIOBase):
    """io.BytesIO would copy the bytes."""

    def __init__(self, packed: torch.Tensor) -> None:
        self._bytes, self._at = memoryview(packed.cpu().contiguous().numpy().data), 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(offset + (0, self._at, len(self._bytes))[whence], 0)
        return self._at

    def readinto(self, buffer: Any) -> int:
        part = self._bytes[self._at : self._at + len(buffer)]
        buffer[: len(part)] = part
        self._at += len(part)
        return len(part)


class Archive:
    """Checks all the bytes on creation, and then reads them in chunks."""

    def __init__(self, packed: torch.Tensor) -> None:
        try:
            self._zip = zipfile.ZipFile(_TensorFile(packed))
            if damaged := self._zip.testzip():
                raise zipfile.BadZipFile(f"{damaged} fails its checksum")
            self.about: dict[str, Any] = json.loads(self._zip.read(_ABOUT))
        except Exception as error:  # zipfile has many kinds for damaged headers
            raise CorruptError(f"the state_dict's rows are damaged: {error}") from error
        if self.about["format"] > _FORMAT:
            raise IncompatibleError("the state_dict's rows were saved by a later release of ebbkv")
        self.tables: list[dict[str, Any]] = self.about["tables"]

    def checksum(self) -> int:
        return sum(member.CRC for member in self._zip.infolist())

    def _open(self, member: str, stack: contextlib.ExitStack) -> tuple[IO[bytes], Any, Any]:
        file = stack.enter_context(self._zip.open(member))
        npy.read_magic(file)
        shape, _, dtype = npy.read_array_header_1_0(file)
        return file, shape, dtype

    def chunks(self, index: int, *names: str) -> Iterator[_rows.Columns]:
        """The index-th table's columns: those that are named, or else all."""
        prefix, size = f"{index}/", _CHUNK_FLOATS // max(self.tables[index]["dim"], 16)
        members = [member for member in self._zip.namelist() if member.startswith(prefix)]
        names = names or tuple(m.removeprefix(prefix).removesuffix(".npy") for m in members)
        with contextlib.ExitStack() as stack:
            columns = {name: self._open(f"{prefix}{name}.npy", stack) for name in names}
            count = columns[names[0]][1][0]
            for start in range(0, count, size):
                chunk = {}
                for name, (file, shape, dtype) in columns.items():
                    part = (min(size, count - start), *shape[1:])
                    data = file.read(dtype.itemsize * int(np.prod(part)))
                    chunk[name] = np.frombuffer(data, dtype).reshape(part)
                yield chunk
