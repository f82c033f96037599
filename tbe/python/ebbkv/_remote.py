"""Checkpoints at an fsspec URL. Object stores have no links, so files are named by their content:

URL/files/CRC-SIZE-NAME                  each file once, however many checkpoints have it
URL/checkpoints/000007-step-1200.json    a checkpoint's files. It is written last
"""

import contextlib
import dataclasses
import json
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ._checkpoint_files import MANIFEST, Content, Listing, listing_of
from ._errors import (
    CorruptError,
    DiskError,
    Error,
    IncompatibleError,
    InvalidArgumentError,
    NotFoundError,
)

_VERSION = 1
_FILE_PATTERN = r"MANIFEST|rank-\d+/\w[\w.-]*"
_KEY_PATTERN = r"[0-9a-f]{8}-[0-9]+-\w[\w.-]*"
_UNFINISHED = "unfinished"


@dataclasses.dataclass(frozen=True, order=True)
class Checkpoint:
    """A checkpoint at a URL. The newest has the highest serial, whatever its step."""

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


def choose(kept: Sequence[Checkpoint], step: int | None, where: object) -> Checkpoint:
    """`kept` is oldest first."""
    for checkpoint in reversed(kept):
        if step in (None, checkpoint.step):
            return checkpoint
    if step is None:
        raise NotFoundError(f"{where} has no checkpoint")
    steps = ", ".join(str(checkpoint.step) for checkpoint in kept) or "none"
    raise NotFoundError(f"{where} has no checkpoint at step {step}; it has: {steps}")


def next_checkpoint(existing: Sequence[Checkpoint], step: int) -> Checkpoint:
    return Checkpoint(1 + max((each.serial for each in existing), default=0), step)


def newest(kept: Sequence[Checkpoint], count: int) -> list[Checkpoint]:
    """The newest checkpoint of each of the newest steps."""
    by_step: dict[int, Checkpoint] = {}
    for checkpoint in reversed(kept):
        by_step.setdefault(checkpoint.step, checkpoint)
    return list(by_step.values())[:count]


class Remote:
    def __init__(self, url: str, storage_options: Mapping[str, Any]) -> None:
        try:
            import fsspec
        except ImportError as error:
            raise ImportError("push and pull need fsspec: pip install 'ebbkv[remote]'") from error
        try:
            self._fs, root = fsspec.core.url_to_fs(url, **storage_options)
        except (ValueError, TypeError) as error:
            raise InvalidArgumentError(f"fsspec cannot open that URL: {error}") from error
        self._root: str = root.rstrip("/")

    def __str__(self) -> str:
        """The URL, without any password that it had."""
        return str(self._fs.unstrip_protocol(self._root))

    @contextlib.contextmanager
    def _at(self, verb: str, path: str) -> Iterator[str]:
        """Gives the full path. Each of fsspec's backends has errors of its own."""
        try:
            yield f"{self._root}/{path}"
        except Error:
            raise
        except Exception as error:
            raise DiskError(f"cannot {verb} {self}/{path}: {error!r}") from error

    def _sizes_in(self, folder: str) -> dict[str, int]:
        with self._at("list", folder) as path:
            # fsspec shares one file system within a process, and it remembers listings.
            self._fs.invalidate_cache()
            try:
                entries = self._fs.ls(path, detail=True)
            except FileNotFoundError:
                return {}
        return {posixpath.basename(each["name"]): each["size"] for each in entries}

    def _remove(self, folder: str, names: list[str]) -> None:
        with self._at("prune", folder) as path:
            if names:
                self._fs.rm([f"{path}/{name}" for name in names])

    def create(self) -> None:
        for folder in ("files", "checkpoints"):
            with self._at("create", folder) as path:
                self._fs.makedirs(path, exist_ok=True)

    # ---- Files ----

    def file_sizes(self) -> dict[str, int]:
        """Each file's size, by key. A backend that writes in place may have left a file short."""
        sizes = self._sizes_in("files")
        return {key: size for key, size in sizes.items() if re.fullmatch(_KEY_PATTERN, key)}

    def url_of(self, content: Content) -> str:
        return f"{self}/files/{content.key}"

    def put(self, file: Path, content: Content) -> None:
        with self._at("write", f"files/{content.key}") as path:
            self._fs.put_file(str(file), path)

    def get(self, content: Content, file: Path) -> bool:
        """Fetches a file. Returns False if the URL lacks it."""
        with self._at("fetch", f"files/{content.key}") as path:
            try:
                self._fs.get_file(path, str(file))
            except FileNotFoundError:
                return False
        return True

    def remove_files(self, keys: list[str]) -> None:
        self._remove("files", keys)

    # ---- Checkpoints ----

    def checkpoints(self) -> list[Checkpoint]:
        """Oldest first."""
        names = (name[:-5] for name in self._sizes_in("checkpoints") if name.endswith(".json"))
        return sorted(filter(None, map(Checkpoint.named, names)))

    def read_listing(self, checkpoint: Checkpoint) -> Listing:
        name = f"checkpoints/{checkpoint.name}.json"
        with self._at("read", name) as path:
            text = self._fs.cat_file(path)
        try:
            index = json.loads(text)
            if index["version"] > _VERSION:
                raise IncompatibleError(f"{self}/{name} is of a later release: upgrade ebbkv")
            listing = listing_of(index["files"])
            if MANIFEST not in listing or not all(re.fullmatch(_FILE_PATTERN, p) for p in listing):
                raise ValueError("it does not list a checkpoint's files")
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise CorruptError(f"{self}/{name} is damaged: {error!r}. Remove it") from None
        return listing

    def commit(self, checkpoint: Checkpoint, listing: Listing) -> None:
        files = {path: (content.size, content.crc) for path, content in listing.items()}
        with self._at("write", f"checkpoints/{checkpoint.name}.json") as path:
            # Not every backend writes a file whole or not at all.
            unfinished = f"{posixpath.dirname(path)}/{_UNFINISHED}"
            self._fs.pipe_file(
                unfinished, json.dumps({"version": _VERSION, "files": files}).encode()
            )
            self._fs.mv(unfinished, path)

    def remove_checkpoints(self, checkpoints: list[Checkpoint]) -> None:
        self._remove("checkpoints", [f"{each.name}.json" for each in checkpoints])
