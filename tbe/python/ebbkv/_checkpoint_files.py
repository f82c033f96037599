"""The checkpoints under a local path, as files. docs/storage.md has the format and the order of
writes, which this follows as the library does."""

import contextlib
import ctypes
import dataclasses
import errno
import fcntl
import os
import re
import shutil
import struct
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ._abi import lib
from ._errors import CorruptError, IncompatibleError, LockedError, NotFoundError

MANIFEST, _UNCOMMITTED, _SHARD = "MANIFEST", "MANIFEST.tmp", "SHARD"
FILE_PATTERN = r"MANIFEST|rank-\d+/\w[\w.-]*"
_NEWEST_FORMAT = 2
_FORMAT_1_RULE_BYTES = 44
_CHUNK_BYTES = 1 << 20
_DIGEST = struct.Struct("<QI")


@dataclasses.dataclass(frozen=True, order=True)
class Checkpoint:
    """The newest is the one with the highest serial, whatever its step."""

    serial: int
    step: int

    @property
    def name(self) -> str:
        return f"{self.serial:06}-step-{self.step}"

    @staticmethod
    def named(name: str) -> "Checkpoint | None":
        match = re.fullmatch(r"([0-9]+)-step-([0-9]+)", name)
        found = match and Checkpoint(int(match[1]), int(match[2]))
        return found if found and found.serial and found.name == name else None


@dataclasses.dataclass(frozen=True)
class Content:
    """What tells one file from another, wherever it lies."""

    name: str
    size: int
    crc: int

    @property
    def key(self) -> str:
        return f"{self.crc:08x}-{self.size}-{self.name}"


# A checkpoint's files, by their paths in its folder.
Listing = Mapping[str, Content]


def choose(kept: Sequence[Checkpoint], step: int | None, where: object) -> Checkpoint:
    """`kept` is oldest first."""
    for checkpoint in reversed(kept):
        if step in (None, checkpoint.step):
            return checkpoint
    if step is None:
        raise NotFoundError(f"{where} has no checkpoint")
    steps = ", ".join(str(checkpoint.step) for checkpoint in kept) or "none"
    raise NotFoundError(f"{where} has no checkpoint at step {step}; it has: {steps}")


def successor(existing: Sequence[Checkpoint], step: int) -> Checkpoint:
    return Checkpoint(1 + max((each.serial for each in existing), default=0), step)


def newest(kept: Sequence[Checkpoint], count: int) -> list[Checkpoint]:
    """The newest checkpoint of each of the newest steps."""
    by_step: dict[int, Checkpoint] = {}
    for checkpoint in reversed(kept):
        by_step.setdefault(checkpoint.step, checkpoint)
    return list(by_step.values())[:count]


# ---- Checksums and manifests ----


def _crc(data: bytes, so_far: int = 0) -> int:
    crc: int = lib.ebb_checksum(so_far, data, len(data))
    return crc


def _content_of_manifest(name: str, data: bytes) -> Content:
    """A manifest ends with its own checksum, which makes that of the whole a constant."""
    crc = _crc(data[:-4])
    return Content(name, len(data), crc if data[-4:] == struct.pack("<I", crc) else -1)


def has_content(file: Path, expected: Content) -> bool:
    if expected.name in (MANIFEST, _SHARD):
        return _content_of_manifest(expected.name, file.read_bytes()) == expected
    crc = size = 0
    with file.open("rb", buffering=0) as stream:
        while chunk := stream.read(_CHUNK_BYTES):
            crc, size = _crc(chunk, crc), size + len(chunk)
    return (size, crc) == (expected.size, expected.crc)


def _read_manifest(file: Path, name: str, magic: bytes) -> tuple[bytes, int, Content]:
    try:
        data = file.read_bytes()
    except FileNotFoundError:
        raise CorruptError(f"{file} is missing") from None
    content = _content_of_manifest(name, data)
    if content.crc < 0 or not data.startswith(magic):
        raise CorruptError(f"{file} is damaged: its checksum does not match")
    (version,) = struct.unpack_from("<I", data, len(magic))
    if version > _NEWEST_FORMAT:
        raise IncompatibleError(f"{file} has format version {version}: upgrade ebbkv")
    return data, version, content


def _files_of_shard(data: bytes, version: int) -> Iterator[Content]:
    (tables,) = struct.unpack_from("<I", data, 44)
    at = 48 + tables * (16 + _FORMAT_1_RULE_BYTES * (version == 1))
    (count,) = struct.unpack_from("<I", data, at)
    at += 4
    for _ in range(count):
        (length,) = struct.unpack_from("<I", data, at)
        name = data[at + 4 : at + 4 + length].decode()
        yield Content(name, *_DIGEST.unpack_from(data, at + 4 + length))
        at += 4 + length + _DIGEST.size


def read_listing(folder: Path, manifest: str = MANIFEST) -> Listing:
    """What a checkpoint's manifests say that it has. Only they are read."""
    data, _, content = _read_manifest(folder / manifest, MANIFEST, b"ebbkvMAN")
    listing = {MANIFEST: content}
    try:
        (ranks,) = struct.unpack_from("<I", data, 20)
        for rank, digest in enumerate(_DIGEST.iter_unpack(data[-4 - ranks * _DIGEST.size : -4])):
            file = folder / f"rank-{rank}" / _SHARD
            shard, version, content = _read_manifest(file, _SHARD, b"ebbkvSHD")
            if (content.size, content.crc) != digest:
                raise CorruptError(f"{file} is damaged: it is not the one that {MANIFEST} names")
            for each in (content, *_files_of_shard(shard, version)):
                listing[f"rank-{rank}/{each.name}"] = each
    except (struct.error, UnicodeDecodeError) as error:
        raise CorruptError(f"a manifest in {folder} is malformed: {error}") from None
    if strange := [path for path in listing if not re.fullmatch(FILE_PATTERN, path)]:
        raise CorruptError(f"a manifest in {folder} names a file {strange[0]!r}")
    return listing


# ---- A path ----


def is_url(name: str) -> bool:
    """One slash is enough, as pathlib drops the second."""
    return re.match(r"[^/]*:/", name) is not None


def sync(file_or_folder: Path) -> None:
    descriptor = os.open(file_or_folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
        sync(target)


@contextlib.contextmanager
def _hold(folder: Path, kind: int) -> Iterator[bool]:
    """Says whether it got the hold. Readers share one, and pruning needs it alone."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        taken = True
        try:
            fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
        except OSError as error:
            # Any other error is that of a file system without such locks.
            taken = error.errno != errno.EWOULDBLOCK
        yield taken
    finally:
        # A forked child may share it.
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


class _FileLock(ctypes.Structure):
    """struct flock. All zeros but the type is the whole file."""

    _fields_ = (("type", ctypes.c_short), ("rest", ctypes.c_int64 * 3))


class LocalPath:
    """A store's `path`."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def folder(self, checkpoint: Checkpoint) -> Path:
        return self.path / "checkpoints" / checkpoint.name

    def _folders(self) -> list[Checkpoint]:
        try:
            names = os.listdir(self.path / "checkpoints")
        except FileNotFoundError:
            return []
        return sorted(filter(None, map(Checkpoint.named, names)))

    def _is_committed(self, checkpoint: Checkpoint) -> bool:
        """Shards with neither manifest are a checkpoint that has lost its own."""
        try:
            names = os.listdir(self.folder(checkpoint))
        except FileNotFoundError:
            return False
        return MANIFEST in names or (_UNCOMMITTED not in names and "rank-0" in names)

    def checkpoints(self) -> list[Checkpoint]:
        """The committed ones, damaged or not, oldest first."""
        return list(filter(self._is_committed, self._folders()))

    @contextlib.contextmanager
    def held(self, step: int | None) -> Iterator[Checkpoint]:
        """Picks a checkpoint, and keeps a trainer from pruning it meanwhile."""
        while True:
            checkpoint = choose(self.checkpoints(), step, self.path)
            with contextlib.ExitStack() as stack:
                try:
                    taken = stack.enter_context(_hold(self.folder(checkpoint), fcntl.LOCK_SH))
                except FileNotFoundError:
                    continue
                if taken and self._is_committed(checkpoint):
                    yield checkpoint
                    return

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Makes the caller the path's one writer."""
        (self.path / "checkpoints").mkdir(parents=True, exist_ok=True)
        with (self.path / "LOCK").open("ab") as lock:
            try:
                fcntl.fcntl(lock, fcntl.F_OFD_SETLK, bytes(_FileLock(fcntl.F_WRLCK)))
            except (BlockingIOError, PermissionError):
                raise LockedError(
                    f"{self.path} is locked by a trainer, or by another pull"
                ) from None
            try:
                yield
            finally:
                fcntl.fcntl(lock, fcntl.F_OFD_SETLK, bytes(_FileLock(fcntl.F_UNLCK)))

    def add(self, step: int, listing: Listing, sources: Mapping[Content, Path]) -> None:
        """Makes a new checkpoint of those files, which are synced. It needs the lock."""
        folder = self.folder(successor(self._folders(), step))
        folder.mkdir()
        shutil.copyfile(sources[listing[MANIFEST]], folder / _UNCOMMITTED)
        sync(folder / _UNCOMMITTED)
        sync(folder)
        files = {folder / path: content for path, content in listing.items() if path != MANIFEST}
        shards = {file.parent for file in files}
        for shard in shards:
            shard.mkdir()
        for file, content in files.items():
            _link_or_copy(sources[content], file)
        if read_listing(folder, _UNCOMMITTED) != listing:
            raise CorruptError(f"the files of step {step} are not those that its manifests name")
        for each in (*shards, folder, folder.parent, self.path):
            sync(each)
        os.rename(folder / _UNCOMMITTED, folder / MANIFEST)
        sync(folder)

    def prune(self, keep: int) -> None:
        """Also removes what is incomplete. It needs the lock."""
        staying = newest(self.checkpoints(), keep)
        for folder in (self.folder(each) for each in self._folders() if each not in staying):
            with _hold(folder, fcntl.LOCK_EX) as taken:
                if not taken:
                    continue
                # The marker goes last, so that a kill leaves it incomplete rather than damaged.
                with contextlib.suppress(FileNotFoundError):
                    os.rename(folder / MANIFEST, folder / _UNCOMMITTED)
                    sync(folder)
                for shard in folder.glob("rank-*"):
                    shutil.rmtree(shard)
                sync(folder)
                shutil.rmtree(folder)
