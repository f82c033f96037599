"""The files at a URL: all that push and pull ask of fsspec.

It uses only calls that take one literal path, since fsspec's `rm` and `mv` expand globs, and its
bulk deletes drop their errors.
"""

import contextlib
import os
import posixpath
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from ._checkpoint_files import sync
from ._errors import DiskError, InvalidArgumentError
from ._secrets import Secrets, shown

_Result = TypeVar("_Result")

DRAFT = ".partial"
# These have no folders, and show a file only once it is whole. Their `makedirs` creates buckets.
_OBJECT_STORES = {"s3", "gs", "abfs", "oss"}


class Bucket:
    """Paths are relative to the URL. No error has a secret, nor a backend's error as its cause."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        try:
            import fsspec
        except ImportError as error:
            raise ImportError("push and pull need fsspec: pip install 'ebbkv[remote]'") from error
        self._shown, self._secrets = shown(url).rstrip("/"), Secrets(url, options)
        self._fs, root = self._connect(lambda: fsspec.core.url_to_fs(url, **options))
        self._root: str = root.rstrip("/")
        backend = self._fs
        while isinstance(getattr(backend, "fs", None), fsspec.AbstractFileSystem):
            backend = backend.fs  # under a cache
        protocols = {backend.protocol} if isinstance(backend.protocol, str) else {*backend.protocol}
        self._has_folders = not protocols & _OBJECT_STORES
        self._renames = self._has_folders and type(self._fs).mv is not fsspec.AbstractFileSystem.mv
        self._is_local = backend is self._fs and "file" in protocols
        # gcsfs checks an upload only when asked.
        is_unchecked = "gs" in protocols and "consistency" not in options
        self._upload_options = {"consistency": "md5"} if is_unchecked else {}

    def __str__(self) -> str:
        return self._shown

    def _connect(self, connect: Callable[[], _Result]) -> _Result:
        kind: type[Exception]
        try:
            return connect()
        except Exception as error:
            kind = InvalidArgumentError if isinstance(error, ValueError | TypeError) else DiskError
            kind = ImportError if isinstance(error, ImportError) else kind
            cause = self._secrets.describe(error)
        raise kind(f"fsspec cannot open {self}: {cause}")

    def _do(self, verb: str, path: str, work: Callable[[str], _Result]) -> _Result:
        try:
            return work(f"{self._root}/{path}")
        except Exception as error:
            cause = self._secrets.describe(error)
        # Raised outside the handler, which would chain the backend's error.
        raise DiskError(f"cannot {verb} {self}/{path}: {cause}")

    def _find(self, verb: str, path: str, work: Callable[[str], _Result]) -> _Result | None:
        """As _do, but None if there is no such file."""

        def if_present(full: str) -> _Result | None:
            with contextlib.suppress(FileNotFoundError):
                return work(full)
            return None

        return self._do(verb, path, if_present)

    # ---- Reading ----

    def sizes(self, folder: str) -> dict[str, int]:
        """The size of each file in a folder, by name."""
        # fsspec shares one file system within a process, and it remembers listings.
        self._fs.invalidate_cache()
        entries = self._find("list", folder, lambda full: self._fs.ls(full, detail=True)) or []
        files = (each for each in entries if each["type"] != "directory")
        return {posixpath.basename(each["name"]): each["size"] for each in files}

    def read(self, path: str) -> bytes | None:
        return self._find("read", path, self._fs.cat_file)

    def download(self, path: str, file: Path) -> bool:
        """False if the URL lacks the file."""
        return bool(self._find("fetch", path, lambda full: [self._fs.get_file(full, str(file))]))

    # ---- Changing ----

    def create_folder(self, folder: str) -> None:
        def create(full: str) -> None:
            missing = [new for new in (Path(full), *Path(full).parents) if not new.exists()]
            self._fs.makedirs(full, exist_ok=True)
            for new in missing:
                sync(new.parent)

        if self._is_local:
            self._do("create", folder, create)
        elif self._has_folders:
            self._do("create", folder, lambda full: self._fs.makedirs(full, exist_ok=True))

    def _store(self, path: str, write: Callable[[str], object], draft: str) -> None:
        """Gives the file its name only once it is whole, and on a local disk synced."""

        def store(full: str) -> None:
            target = f"{self._root}/{draft}" if self._renames else full
            write(target)
            if self._is_local:
                sync(Path(target))
                os.rename(target, full)
                sync(Path(full).parent)
            elif self._renames:
                self._fs.mv(target, full)

        self._do("write", path, store)

    def write(self, path: str, data: bytes, draft: str) -> None:
        """`draft` is a path that no other process writes."""
        options = self._upload_options
        self._store(path, lambda full: self._fs.pipe_file(full, data, **options), draft)

    def upload(self, file: Path, path: str) -> None:
        options = self._upload_options
        try:
            self._store(
                path, lambda full: self._fs.put_file(str(file), full, **options), path + DRAFT
            )
        except DiskError:
            # A file that has failed the backend's check may be there, with the right size.
            with contextlib.suppress(DiskError):
                self.remove(path)
            raise

    def remove(self, path: str) -> None:
        self._find("remove", path, self._fs.rm_file)

    def settle(self, folder: str) -> None:
        """Makes the removals in a folder last through a power cut."""
        if self._is_local:
            self._do("sync", folder, lambda full: sync(Path(full)))
