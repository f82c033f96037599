"""The checkpoints under a local path, as files."""

import contextlib
import ctypes
import dataclasses
import hashlib
import json
import os
import posixpath
import re
import shutil
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ._abi import lib
from ._calls import call, returned_text
from ._errors import CorruptError

MANIFEST, _SHARD, ATTACHED = "MANIFEST", "SHARD", "files"
_CHUNK_BYTES = 1 << 20


@dataclasses.dataclass(frozen=True)
class Content:
    """Identifies a file by its name, size and CRC, wherever it lies."""

    name: str
    size: int
    crc: int

    @property
    def is_manifest(self) -> bool:
        return self.name in (MANIFEST, _SHARD)

    @property
    def key(self) -> str:
        return f"{self.crc:08x}-{self.size}-{self.name}"


# A checkpoint's files, by their paths in its folder.
Listing = Mapping[str, Content]


def _name_of(path: str) -> str:
    """An attached file may have any name, but a backend does not take every one."""
    folder, name = posixpath.split(path)
    return hashlib.sha256(name.encode()).hexdigest()[:16] if folder == ATTACHED else name


def listing_of(files: Mapping[str, Sequence[int]]) -> Listing:
    """Makes a Listing from each file's size and CRC."""
    return {
        path: Content(_name_of(path), int(size), int(crc)) for path, (size, crc) in files.items()
    }


class Summary(NamedTuple):
    """What a checkpoint's manifests say. Formats before 3 have no lineage.

    Attributes:
        origin: alike for a checkpoint, its copies and its conversions.
        dims: by table.
    """

    step: int
    lineage: str | None
    listing: Listing
    origin: int
    dims: dict[str, int]


def summarize(folder: Path) -> Summary:
    listed = json.loads(returned_text(call, lib.ebb_checkpoint_files, os.fsencode(folder)))
    return Summary(
        listed["step"],
        listed["lineage"],
        listing_of(listed["files"]),
        listed["origin"],
        listed["tables"],
    )


def has_content(file: Path, expected: Content) -> bool:
    if not file.exists():
        return False
    if expected.is_manifest:
        data = file.read_bytes()
        crc = lib.ebb_checksum(0, data[:-4], len(data[:-4]))
        return (len(data), crc) == (expected.size, expected.crc) and data.endswith(
            struct.pack("<I", crc)
        )
    crc = size = 0
    with file.open("rb", buffering=0) as stream:
        while chunk := stream.read(_CHUNK_BYTES):
            crc, size = lib.ebb_checksum(crc, chunk, len(chunk)), size + len(chunk)
    return (size, crc) == (expected.size, expected.crc)


def is_url(name: str) -> bool:
    """One slash is enough, as pathlib drops the second."""
    return re.match(r"[^/]*:/", name) is not None


def sync(file_or_folder: Path) -> None:
    descriptor = os.open(file_or_folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def lay_out(folder: Path, listing: Listing, sources: Mapping[Content, Path]) -> None:
    """Makes a checkpoint's folder, by hard links where it can."""
    for path, content in listing.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(sources[content], folder / path)
        except OSError:
            shutil.copyfile(sources[content], folder / path)
    if summarize(folder).listing != listing:
        raise CorruptError(f"the files in {folder} are not those that its manifests name")


class LocalPath:
    """A store's `path`."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @contextlib.contextmanager
    def _opened(self, writer: bool) -> Iterator[ctypes.c_void_p]:
        handle = ctypes.c_void_p()
        try:
            call(lib.ebb_path_open, os.fsencode(self.path), writer, handle)
            yield handle
        finally:
            lib.ebb_path_close(handle)

    def folders(self) -> list[Path]:
        """The folders of the complete checkpoints."""
        return sorted(file.parent for file in self.path.glob(f"checkpoints/*-step-*/{MANIFEST}"))

    @contextlib.contextmanager
    def pinned(self, step: int | None) -> Iterator[Path]:
        """Picks a checkpoint's folder, and keeps a trainer from pruning it meanwhile."""
        wanted = None if step is None else ctypes.c_uint64(step)
        with self._opened(writer=False) as handle:
            yield Path(os.fsdecode(returned_text(call, lib.ebb_path_hold, handle, wanted)))

    @contextlib.contextmanager
    def locked(self) -> Iterator[Callable[[Path | None, int | None], None]]:
        """Makes the caller the path's one writer, and gives it ebb_path_add."""
        with self._opened(writer=True) as handle:
            yield lambda folder, keep: call(
                lib.ebb_path_add, handle, folder and os.fsencode(folder), min(keep or 0, 2**32 - 1)
            )
