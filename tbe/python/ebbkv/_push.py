"""push. A URL has no locks, and a push may stall or die at any point, so each one:

1. Announces itself in URL/pushes, under a serial above all that it sees. Then it looks again, and
   withdraws if another push has that serial or a higher one.
2. Sends the files that the URL lacks, under keys that start with its own name. No key is written
   twice, so a removal that comes late cannot hit another push's file.
3. Cancels the earlier pushes, by removing their announcements.
4. Writes its index, and then checks that it has not been cancelled. If it has, that index goes.
5. Prunes indexes, and ends its announcement. If no push is then announced, it removes the files
   that no index names.
"""

import concurrent.futures
import secrets
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from . import _arguments
from . import _checkpoint_files as files
from ._bucket import DRAFT
from ._checkpoint_files import Content, LocalPath
from ._errors import CorruptError, DiskError, IncompatibleError, LockedError
from ._moving import PARALLEL_FILES, Transfer, check_numbers, disk_errors, move_all, open_both
from ._remote import CHECKPOINTS, FILES, FOLDERS, PUSHES, Checkpoint, Index, Remote

_DEFAULT_KEEP = 2

_Indexes = Mapping[Checkpoint, Index]


def _serial(push: str) -> int:
    return int(push.partition("-")[0])


def _highest_serial(pushes: Collection[str], checkpoints: Collection[Checkpoint]) -> int:
    return max([0, *map(_serial, pushes), *(each.serial for each in checkpoints)])


class _Push:
    def __init__(self, remote: Remote, lineage: str | None, keep: int | None, replace: bool):
        self._remote, self._lineage, self._keep, self._replace = remote, lineage, keep, replace
        self._name = ""
        self._earlier: set[str] = set()

    def _check_lineage(self, indexes: _Indexes) -> None:
        theirs = next(
            (each.lineage for each in reversed([*indexes.values()]) if each.lineage), None
        )
        if theirs not in (None, self._lineage) and not self._replace:
            self._withdraw()
            raise IncompatibleError(
                f"{self._remote} holds another store's checkpoints: their lineage is {theirs}, and "
                f"this one's is {self._lineage or 'not recorded'}. Push to another URL, or pass "
                "replace=True to delete them. To go on training that store, first pull it"
            )

    def _withdraw(self) -> None:
        if self._name:
            self._remote.remove(f"{PUSHES}/{self._name}")

    def _overtaken(self) -> LockedError:
        return LockedError(
            f"a later push to {self._remote} has overtaken this one. Push again once it has ended"
        )

    def _write(self, path: str, data: bytes) -> None:
        self._remote.write(path, data, draft=f"{FILES}/{self._name}{DRAFT}")

    def announce(self) -> _Indexes:
        """Gives the checkpoints whose files stay for as long as this push is announced."""
        remote = self._remote
        # In this order, since a push writes its index before it ends its announcement.
        pushes, indexes = remote.pushes(), remote.indexes()
        self._check_lineage(indexes)
        self._name = f"{_highest_serial(pushes, indexes) + 1:06}-{secrets.token_hex(8)}"
        for folder in FOLDERS:
            remote.create_folder(folder)
        self._write(f"{PUSHES}/{self._name}", b"")
        self._earlier, listed = remote.pushes() - {self._name}, remote.checkpoints()
        if _highest_serial(self._earlier, listed) >= _serial(self._name):
            self._withdraw()
            raise self._overtaken()
        return {
            each: index for each in listed if (index := indexes.get(each) or remote.index(each))
        }

    def send(self, folder: Path, own: files.Summary, kept: _Indexes) -> tuple[Transfer, Index]:
        remote = self._remote
        sources = {content: folder / name for name, content in own.listing.items()}
        sizes = remote.file_sizes()
        # A file that nothing names may be about to be removed.
        offered = [(each, f"{push}-{each.key}") for push in self._earlier for each in sources]
        offered += [
            (ix.listing[path], key) for ix in kept.values() for path, key in ix.keys.items()
        ]
        keys = {content: key for content, key in offered if sizes.get(key) == content.size}
        absent = [content for content in sources if content not in keys]
        keys |= {content: f"{self._name}-{content.key}" for content in absent}

        def send_file(content: Content) -> None:
            if not files.has_content(sources[content], content):
                raise CorruptError(
                    f"{sources[content]} is missing or damaged. `ebbkv verify` names the steps "
                    "that are whole"
                )
            remote.upload(sources[content], f"{FILES}/{keys[content]}")

        moved = move_all("push", own.step, absent, send_file)
        recorded = [each.keep for each in kept.values() if each.keep]
        keep = self._keep or [_DEFAULT_KEEP, *recorded][-1]
        paths = {path: keys[content] for path, content in own.listing.items()}
        return moved, Index(own.listing, paths, self._lineage, keep)

    def _is_announced(self) -> bool:
        return self._name in self._remote.pushes()

    def commit(self, step: int, index: Index) -> tuple[Checkpoint, _Indexes]:
        """Gives the checkpoint, and those before it."""
        remote = self._remote
        for push in self._earlier:
            remote.remove(f"{PUSHES}/{push}")
        before = remote.indexes()
        self._check_lineage(before)
        sizes = remote.file_sizes()
        if not self._is_announced():
            raise self._overtaken()
        for path, key in index.keys.items():
            if sizes.get(key) != index.listing[path].size:
                raise DiskError(f"{remote}/{FILES}/{key} has not arrived whole: push again")
        own = Checkpoint(_serial(self._name), step)
        # The index of a push that was cancelled may still be removed.
        is_there = not self._earlier and [*before.values()][-1:] == [index]
        if is_there:
            own = max(before)
        else:
            self._write(own.path, index.encode())
        if not self._is_announced():
            if not is_there:
                remote.remove(own.path)
            raise self._overtaken()
        return own, {each: before[each] for each in before if each < own}

    def _surplus(self, own: Checkpoint, keep: int, before: _Indexes) -> list[Checkpoint]:
        sizes, cancelled = self._remote.file_sizes(), set(map(_serial, self._earlier))
        steps, surplus = {own.step}, []
        for checkpoint, index in reversed([*before.items()]):
            is_own = index.keep and index.lineage == self._lineage
            if index.lineage not in (None, self._lineage):
                surplus += [checkpoint] if self._replace else []
            elif not is_own and not self._keep:
                continue  # As in a path, only a count that is named prunes an older format.
            elif checkpoint.step in steps or len(steps) == keep:
                surplus.append(checkpoint)
            elif checkpoint.serial not in cancelled and sizes.keys() >= {*index.keys.values()}:
                steps.add(checkpoint.step)  # Only one that can be pulled takes a place.
        return surplus

    def prune(self, own: Checkpoint, index: Index, before: _Indexes) -> None:
        remote = self._remote
        for checkpoint in self._surplus(own, index.keep or _DEFAULT_KEEP, before):
            remote.remove(checkpoint.path)
        remote.settle(CHECKPOINTS)
        self._withdraw()
        unneeded = set(remote.file_sizes())
        indexes = remote.indexes()
        if remote.pushes() or remote.checkpoints() != [*indexes]:
            return  # The other push removes them.
        unneeded -= {key for each in indexes.values() for key in each.keys.values()}
        with concurrent.futures.ThreadPoolExecutor(PARALLEL_FILES, "ebbkv-push") as pool:
            list(pool.map(remote.remove, (f"{FILES}/{key}" for key in unneeded)))


def _lineage_of(local: LocalPath, own: files.Summary) -> str | None:
    """A checkpoint of an older format belongs to the store that has its path now."""
    if own.lineage:
        return own.lineage
    with local.pinned(None) as newest:
        return files.summarize(newest).lineage


def push(
    path: _arguments.Path,
    url: _arguments.Path,
    step: int | None = None,
    keep: int | None = None,
    *,
    replace: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Transfer:
    """Sends a checkpoint under `path`, by default the newest, to any fsspec URL.

    It sends only the files that are not there yet, and keeps the newest `keep` checkpoints there:
    by default as many as the last push did, or 2. It refuses a URL that holds another store's
    checkpoints, unless `replace` says to delete them. An interrupted push is ignored, and resumes
    when repeated. A trainer may go on meanwhile. `storage_options` are fsspec's.
    """
    step, keep = check_numbers(step, keep)
    local, remote = open_both(path, url, storage_options)
    with disk_errors(), local.pinned(step) as folder:
        own = files.summarize(folder)
        is_save = folder.parents[1] == local.path / "ebbkv"
        if is_save and not any(name.startswith(f"{files.ATTACHED}/") for name in own.listing):
            raise IncompatibleError(
                f"the newest rows in {local.path} have no dense part attached, as in a save of "
                "release 0.2. Load it and save it again, or push its folder ebbkv, the rows alone"
            )
        job = _Push(remote, _lineage_of(local, own), keep, replace)
        moved, index = job.send(folder, own, job.announce())
    checkpoint, before = job.commit(own.step, index)
    try:
        job.prune(checkpoint, index, before)
    except DiskError as error:
        raise DiskError(f"step {own.step} has been pushed, but older ones stay: {error}") from None
    return moved
