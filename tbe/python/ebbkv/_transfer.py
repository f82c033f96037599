"""push and pull: moving checkpoints between a local path and a URL."""

import concurrent.futures
import contextlib
import os
import re
import shutil
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, TypedDict

from . import _arguments
from . import _checkpoint_files as files
from ._checkpoint_files import Content, Listing, LocalPath
from ._errors import CorruptError, DiskError, Error, InvalidArgumentError, NotFoundError
from ._remote import Checkpoint, Remote, choose, newest, next_checkpoint

# Few, since a backend may keep each whole file in memory.
_PARALLEL_FILES = 4


class Transfer(TypedDict):
    """The checkpoint's step, and the files and bytes that had to be moved."""

    step: int
    files: int
    bytes: int


def _open_both(
    path: _arguments.Path, url: _arguments.Path, options: Mapping[str, Any] | None
) -> tuple[LocalPath, Remote]:
    folder = os.fsdecode(_arguments.path(path, "path") or b"")
    if not folder or files.is_url(folder):
        raise InvalidArgumentError(
            f"path must be a local folder, not {path!r}: the calls are push(path, url) and "
            "pull(url, path)"
        )
    address = os.fsdecode(_arguments.path(url, "url") or b"")
    # pathlib makes s3:/bucket of a URL, which fsspec would take for a local folder.
    if not address or re.match(r"(?!file:)[^/]*:/(?!/)", address):
        raise InvalidArgumentError(f"url must be a URL in a str, or a folder, not {url!r}")
    return LocalPath(Path(folder).absolute()), Remote(address, options or {})


def _check_numbers(step: int | None, keep: int) -> None:
    _arguments.whole(0 if step is None else step, "step", 0)
    _arguments.whole(keep, "keep", 1)


@contextlib.contextmanager
def _disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if isinstance(error, Error):
            raise
        raise DiskError(str(error)) from error


@contextlib.contextmanager
def _progress(title: str, total: int) -> Iterator[Callable[[int], object]]:
    if not (total and sys.stderr and sys.stderr.isatty()):
        yield lambda _: None
        return
    from tqdm import tqdm

    with tqdm(desc=title, total=total, unit="B", unit_scale=True, unit_divisor=1024) as bar:
        yield bar.update


def _move_all(
    verb: str, step: int, contents: Collection[Content], move: Callable[[Content], None]
) -> Transfer:
    """After a failure, the files that are under way are finished, and no others are begun."""
    total = sum(content.size for content in contents)
    pool = concurrent.futures.ThreadPoolExecutor(_PARALLEL_FILES, f"ebbkv-{verb}")
    try:
        with _progress(f"{verb} step {step}", total) as advance:
            largest_first = sorted(contents, key=lambda content: (-content.size, content.key))
            sizes = {pool.submit(move, content): content.size for content in largest_first}
            for done in concurrent.futures.as_completed(sizes):
                done.result()
                advance(sizes[done])
    finally:
        pool.shutdown(cancel_futures=True)
    return {"step": step, "files": len(contents), "bytes": total}


# ---- push ----


def _prune(remote: Remote, kept: list[Checkpoint], keep: int, keys: Collection[str]) -> None:
    staying = newest(kept, keep)
    needed = {content.key for each in staying for content in remote.read_listing(each).values()}
    remote.remove_checkpoints([each for each in kept if each not in staying])
    remote.remove_files([key for key in keys if key not in needed])


def push(
    path: _arguments.Path,
    url: _arguments.Path,
    step: int | None = None,
    keep: int = 2,
    *,
    storage_options: Mapping[str, Any] | None = None,
) -> Transfer:
    """Sends a checkpoint under `path`, by default the newest, to any fsspec URL.

    It sends only the files that are not there yet, and keeps the newest `keep` checkpoints there.
    An interrupted push is ignored, and resumes when repeated. A trainer may go on meanwhile. One
    process at a time may push to a URL. `storage_options` are fsspec's.
    """
    _check_numbers(step, keep)
    local, remote = _open_both(path, url, storage_options)
    with _disk_errors(), local.pinned(step) as folder:
        step, listing = files.read_listing(folder)
        sources = {content: folder / name for name, content in listing.items()}

        def send(content: Content) -> None:
            file = sources[content]
            if not (file.exists() and files.has_content(file, content)):
                raise CorruptError(f"{file} is missing or damaged")
            remote.put(file, content)

        remote.create()
        sizes = remote.file_sizes()
        absent = [content for content in sources if sizes.get(content.key) != content.size]
        moved = _move_all("push", step, absent, send)
    kept = remote.checkpoints()
    if not kept or remote.read_listing(kept[-1]) != listing:
        kept.append(next_checkpoint(kept, step))
        remote.commit(kept[-1], listing)
    _prune(remote, kept, keep, sizes)
    return moved


# ---- pull ----


def _has_size(file: Path, content: Content) -> bool:
    try:
        return file.stat().st_size == content.size
    except FileNotFoundError:
        return False


def _whole_files(folder: Path) -> Listing:
    try:
        _, listed = files.read_listing(folder)
    except CorruptError:
        return {}
    return {name: content for name, content in listed.items() if _has_size(folder / name, content)}


def _files_at_hand(local: LocalPath) -> dict[Content, Path]:
    found: dict[Content, Path] = {}
    for folder in local.folders():
        found |= {content: folder / name for name, content in _whole_files(folder).items()}
    return found


def _is_newest(local: LocalPath, listing: Listing) -> bool:
    with contextlib.suppress(NotFoundError), local.pinned(None) as folder:
        return _whole_files(folder) == listing
    return False


def pull(
    url: _arguments.Path,
    path: _arguments.Path,
    step: int | None = None,
    keep: int = 2,
    *,
    storage_options: Mapping[str, Any] | None = None,
) -> Transfer:
    """Fetches a checkpoint that was pushed to `url`, by default the newest, into `path`.

    It fetches only the files that are not there yet, and keeps the newest `keep` checkpoints there.
    An interrupted pull is ignored, and resumes when repeated. Readonly stores may go on serving the
    path meanwhile. `storage_options` are fsspec's.
    """
    _check_numbers(step, keep)
    local, remote = _open_both(path, url, storage_options)
    checkpoint = choose(remote.checkpoints(), step, remote)
    listing = remote.read_listing(checkpoint)
    # A fetched file is renamed from KEY.partial to KEY once it is whole.
    incoming = local.path / "incoming"

    def fetch(content: Content) -> None:
        partial = incoming / f"{content.key}.partial"
        if not remote.get(content, partial):
            if checkpoint not in remote.checkpoints():
                raise NotFoundError(f"step {checkpoint.step} has been pruned from {remote}")
            raise CorruptError(f"{remote.url_of(content)} is missing: push again")
        if not files.has_content(partial, content):
            raise CorruptError(f"{remote.url_of(content)} is damaged: remove it, and push again")
        files.sync(partial)
        os.rename(partial, incoming / content.key)

    with _disk_errors(), local.locked() as add:
        at_hand = _files_at_hand(local)
        sources = {each: at_hand.get(each, incoming / each.key) for each in listing.values()}
        absent = [content for content, file in sources.items() if not _has_size(file, content)]
        incoming.mkdir(exist_ok=True)
        moved = _move_all("pull", checkpoint.step, absent, fetch)
        folder = None if _is_newest(local, listing) else incoming / "checkpoint"
        if folder:
            files.lay_out(folder, listing, sources)
        add(folder, keep)
        shutil.rmtree(incoming)
    return moved
