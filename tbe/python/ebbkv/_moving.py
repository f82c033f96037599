"""What push and pull share: their arguments, and moving many files at once."""

import concurrent.futures
import contextlib
import os
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, TypedDict

from . import _arguments
from ._checkpoint_files import Content, LocalPath, is_url
from ._errors import DiskError, Error, InvalidArgumentError
from ._remote import Remote

# Few, since a backend may keep each whole file in memory.
PARALLEL_FILES = 4


class Transfer(TypedDict):
    """The checkpoint's step, and the files and bytes that had to be moved."""

    step: int
    files: int
    bytes: int


def open_both(
    path: _arguments.Path, url: _arguments.Path, options: Mapping[str, Any] | None
) -> tuple[LocalPath, Remote]:
    """No message repeats an argument, as any of them may hold a password."""
    folder = os.fsdecode(_arguments.path(path, "path") or b"")
    if not folder or is_url(folder):
        raise InvalidArgumentError(
            "path must be a local folder: the calls are push(path, url) and pull(url, path)"
        )
    address = os.fsdecode(_arguments.path(url, "url") or b"")
    # pathlib makes s3:/bucket of a URL, which fsspec would take for a local folder.
    if not address or re.match(r"(?!file:)[^/]*:/(?!/)", address):
        raise InvalidArgumentError("url must be a folder, or a URL in a str with both its slashes")
    if not isinstance(options, Mapping | None):
        raise InvalidArgumentError("storage_options must be a dict")
    return LocalPath(Path(folder).absolute()), Remote(address, options or {})


def check_numbers(step: int | None, keep: int | None) -> tuple[int | None, int | None]:
    return (
        None if step is None else _arguments.whole(step, "step", 0),
        None if keep is None else _arguments.whole(keep, "keep", 1),
    )


@contextlib.contextmanager
def disk_errors() -> Iterator[None]:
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


def move_all(
    verb: str, step: int, contents: Collection[Content], move: Callable[[Content], None]
) -> Transfer:
    """After a failure, the files that are under way are finished, and no others are begun."""
    total = sum(content.size for content in contents)
    pool = concurrent.futures.ThreadPoolExecutor(PARALLEL_FILES, f"ebbkv-{verb}")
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
