"""pull. It gathers a checkpoint in a folder of its own, and the library adds that to the path."""

import contextlib
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from . import _arguments
from . import _checkpoint_files as files
from ._checkpoint_files import Content, Listing, LocalPath
from ._errors import CorruptError, IncompatibleError, NotFoundError
from ._moving import Transfer, check_numbers, disk_errors, move_all, open_both
from ._remote import FILES, Checkpoint, Index, Remote, choose

_INCOMING = "ebbkv-incoming"

# By path, the state in which this process last found its newest checkpoint whole. So a server that
# polls does not read all its rows each time.
_checked: dict[Path, object] = {}


def _has_size(file: Path, content: Content) -> bool:
    try:
        return file.stat().st_size == content.size
    except FileNotFoundError:
        return False


def _listing_in(folder: Path) -> Listing:
    try:
        return files.summarize(folder).listing
    except CorruptError:
        return {}


def _state_of(folder: Path, listing: Listing) -> object:
    stats = [(folder / name).stat() for name in listing]
    return folder, [(each.st_ino, each.st_size, each.st_mtime_ns) for each in stats]


def _is_newest_and_whole(local: LocalPath, listing: Listing) -> bool:
    with contextlib.suppress(NotFoundError, FileNotFoundError), local.pinned(None) as folder:
        if _listing_in(folder) != listing:
            return False
        state = _state_of(folder, listing)
        if _checked.get(local.path) == state or all(
            files.has_content(folder / name, content) for name, content in listing.items()
        ):
            _checked[local.path] = state
            return True
    return False


class _Pull:
    def __init__(self, remote: Remote, local: LocalPath, checkpoint: Checkpoint, index: Index):
        self._remote, self._local, self._checkpoint = remote, local, checkpoint
        self._listing = index.listing
        self._keys = {index.listing[path]: key for path, key in index.keys.items()}
        self.incoming = local.path / _INCOMING
        self.moved: Transfer = {"step": checkpoint.step, "files": 0, "bytes": 0}

    def _fetch(self, content: Content) -> None:
        remote, path = self._remote, f"{FILES}/{self._keys[content]}"
        partial = self.incoming / f"{content.key}.partial"
        if not remote.download(path, partial):
            if self._checkpoint not in remote.checkpoints():
                raise _pruned(self._checkpoint, remote)
            raise CorruptError(f"{remote}/{path} is missing: push again")
        if not files.has_content(partial, content):
            raise CorruptError(f"{remote}/{path} is damaged: remove it, and push again")
        files.sync(partial)
        os.rename(partial, self.incoming / content.key)

    def gather(self, *, reading: bool) -> Path:
        """Lays the checkpoint out. A file that is at hand is known by its size, or by `reading`."""
        at_hand = [(content, self.incoming / content.key) for content in self._keys]
        for folder in reversed(self._local.folders()):
            at_hand += [(content, folder / name) for name, content in _listing_in(folder).items()]
        sources: dict[Content, Path] = {}
        for content, file in at_hand:
            is_good = files.has_content if reading or content.is_manifest else _has_size
            if content in self._keys and content not in sources and is_good(file, content):
                sources[content] = file
        absent = [content for content in self._keys if content not in sources]
        self.incoming.mkdir(exist_ok=True)
        moved = move_all("pull", self._checkpoint.step, absent, self._fetch)
        self.moved["files"] += moved["files"]
        self.moved["bytes"] += moved["bytes"]

        folder = self.incoming / "checkpoint"
        _clear(folder)
        sources |= {content: self.incoming / content.key for content in absent}
        files.lay_out(folder, self._listing, sources)
        return folder


def _clear(own_folder: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(own_folder)


def _pruned(checkpoint: Checkpoint, remote: Remote) -> NotFoundError:
    return NotFoundError(f"step {checkpoint.step} has just been pruned from {remote}: pull again")


def pull(
    url: _arguments.Path,
    path: _arguments.Path,
    step: int | None = None,
    keep: int | None = None,
    *,
    storage_options: Mapping[str, Any] | None = None,
) -> Transfer:
    """Fetches a checkpoint that was pushed to `url`, by default the newest, into `path`.

    It fetches only the files that are not there whole. Of the checkpoints that were pulled, it
    keeps the newest `keep`: by default as many as the last pull did, or 2. An interrupted pull is
    ignored, and resumes when repeated. Readonly stores may go on serving the path meanwhile.
    A trainer's path takes only that trainer's backups. `storage_options` are fsspec's.
    """
    step, keep = check_numbers(step, keep)
    local, remote = open_both(path, url, storage_options)
    checkpoint = choose(remote.checkpoints(), step, remote)
    if not (index := remote.index(checkpoint)):
        raise _pruned(checkpoint, remote)
    job = _Pull(remote, local, checkpoint, index)
    with disk_errors(), local.locked() as add:
        if _is_newest_and_whole(local, index.listing):
            add(None, keep)
        else:
            folder = job.gather(reading=False)
            try:
                add(folder, keep)
            except CorruptError:  # in a file that was at hand
                add(job.gather(reading=True), keep)
            except IncompatibleError:
                _clear(job.incoming)
                raise
            with local.pinned(None) as added:
                _checked[local.path] = _state_of(added, index.listing)
        _clear(job.incoming)
    return job.moved
