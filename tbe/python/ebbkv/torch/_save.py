"""dcp.save, with the rows. _saved.py has the layout of a folder.

A save writes beside the previous save, which it removes only after its own commit.
"""

import atexit
import contextlib
import dataclasses
import fcntl
import json
import os
import pickle
import shutil
import sys
import threading
import uuid
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, overload

import torch

from .. import _arguments
from .._calls import logger
from .._checkpoint_files import sync
from .._errors import DiskError, Error, InvalidArgumentError
from .._store import Store
from . import _state_dicts
from ._entry import Entry, Source, sources_by_store
from ._optimizer_state import left_out_by_wrappers, stand_in_keys
from ._ranks import Ranks
from ._saved import (
    ATTACHED_METADATA,
    KEY_ORDERS,
    METADATA,
    MODEL,
    ROWS,
    STATE_PREFIX,
    STATES,
    checkpoints,
    local_folder,
    named_by,
    serial,
    stock_key,
)
from ._tape import tape_of


@dataclasses.dataclass
class _Staged:
    """A save that is not committed.

    Attributes:
        keys_by_rows: for each store's folder in `data`, the keys of its entries.
    """

    data: Path
    keys_by_rows: dict[str, list[str]] = dataclasses.field(default_factory=dict)


def _write_synced(file: Path, data: bytes) -> None:
    with file.open("wb") as stream:
        stream.write(data)
        stream.flush()
        os.fsync(stream.fileno())


def _next_name(staged: Path, rows: Path) -> Path:
    """The name that makes the one checkpoint in `staged` the newest in `rows`."""
    (checkpoint,) = checkpoints(staged)
    newest = max(map(serial, checkpoints(rows)), default=0)
    return rows / "checkpoints" / f"{newest + 1:06}-{checkpoint.name.partition('-')[2]}"


def _move_in(staged: Path, name: Path) -> None:
    name.parent.mkdir(parents=True, exist_ok=True)
    checkpoints(staged)[0].rename(name)
    shutil.rmtree(staged)
    sync(name.parent)
    sync(name.parents[1])


def _move_out(checkpoint: Path, name: Path) -> bool:
    """False if a reader, a push or a conversion has pinned it, as the library's do by flock."""
    descriptor = os.open(checkpoint, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # The file system may have no such locks.
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
        checkpoint.rename(name)
        return True
    finally:
        os.close(descriptor)


def _remove_earlier(old: Path, current: Collection[Path]) -> None:
    """Removes a save, with the checkpoints that it names. An import's or a trainer's stay."""
    named = named_by(old)
    for checkpoint in sorted(old.parent.glob("ebbkv*/checkpoints/*")):
        is_own = checkpoint in named and checkpoint not in current
        # Moved out first, so that a reader never finds half a checkpoint.
        if is_own and not _move_out(checkpoint, old / _new_state_name()):
            return  # The next save removes it.
    shutil.rmtree(old, ignore_errors=True)


def _describe(data: Path, state: Mapping[str, Any], stores: list[dict[str, Source]]) -> list[str]:
    """Adds our files to those that DCP has written, and gives the names of all."""
    sources = {key: source for own in stores for key, source in own.items()}
    model = {
        "entries": list(stores[0]) if stores else [],
        "tables": {
            stock_key(key, name): table
            for key, source in sources.items()
            for table, name in source.stock_keys.items()
        },
        "stand_ins": stand_in_keys(state),
    }
    _write_synced(data / MODEL, json.dumps(model).encode())
    if orders := {key: order for key, s in sources.items() if (order := s.key_order())}:
        _write_synced(data / KEY_ORDERS, json.dumps(orders).encode())
    (data / METADATA).rename(data / ATTACHED_METADATA)
    return [file.name for file in data.iterdir() if not file.name.startswith(".")]


def _is_path_of(store: Store, rows: Path) -> bool:
    """A store may have been opened on a save's folder, which stands for the path in it."""
    own = Path(store._path or "")
    return (
        bool(store._path)
        and rows.resolve() == (own if (own / "LOCK").exists() else own / "ebbkv").resolve()
    )


def _commit(staged: _Staged) -> None:
    data, folder, keys_by_rows = staged.data, staged.data.parent, staged.keys_by_rows
    moved = {rows: _next_name(data / rows, folder / rows) for rows in keys_by_rows}
    names = {
        key: str(moved[rows].relative_to(folder))
        for rows, keys in keys_by_rows.items()
        for key in keys
    }
    # Written first, so that the next save can remove what a kill leaves of this one.
    _write_synced(data / ROWS, json.dumps(names).encode())
    for rows, name in moved.items():
        _move_in(data / rows, name)
    metadata = pickle.loads((data / ATTACHED_METADATA).read_bytes())
    metadata.storage_data = {
        index: dataclasses.replace(info, relative_path=f"{data.name}/{info.relative_path}")
        for index, info in metadata.storage_data.items()
    }
    _write_synced(data / METADATA, pickle.dumps(metadata))
    sync(data)
    sync(folder)
    os.replace(data / METADATA, folder / METADATA)
    sync(folder)

    for old in folder.glob(STATES):
        if old != data:
            _remove_earlier(old, moved.values())


def _new_state_name() -> str:
    return STATE_PREFIX + uuid.uuid4().hex


class PendingSave:
    """A save whose rows are still on their way. It completes during later steps."""

    def __init__(self, stores: list[Store], ranks: Ranks, staged: _Staged) -> None:
        self._stores, self._unfinished = stores, list(stores)
        self._ranks, self._staged = ranks, staged
        self._committer: threading.Thread | None = None
        self._failure: DiskError | None = None
        for store in stores:
            store._follow(self)
        if stores:
            atexit.register(self._finish_at_exit)

    def checkpoint_ended(self, store: Store) -> None:
        self._unfinished.remove(store)
        if self._unfinished:
            return
        atexit.unregister(self._finish_at_exit)
        if self._ranks.leads and threading.main_thread().is_alive():
            # Removing the last save takes a while. The interpreter waits for the thread at exit.
            self._committer = threading.Thread(
                target=self._commit_if_whole, name="ebbkv-save", daemon=False
            )
            self._committer.start()
        elif self._ranks.leads:
            self._commit_if_whole()

    def _commit_if_whole(self) -> None:
        data = self._staged.data
        try:
            for rows in self._staged.keys_by_rows:
                if not any((data / rows).glob("checkpoints/*/MANIFEST")):
                    shutil.rmtree(data, ignore_errors=True)
                    raise DiskError("the checkpoint of its rows failed, or was given up")
            _commit(self._staged)
        except Exception as error:
            self._failure = DiskError(f"the save in {data.parent} failed: {error}")
            logger.error("%s", self._failure)

    def _join(self) -> None:
        if self._committer:
            self._committer.join()
        if self._failure:
            raise self._failure

    def _finish_at_exit(self) -> None:
        """Uses only the stores' own groups, since the trainer's may be destroyed by now."""
        if not all(store._handle.usable for store in self._unfinished):
            return  # in a forked child
        try:
            if hasattr(sys, "last_value") and not self._ranks.alone:
                raise DiskError("this rank has failed, and cannot wait for the others")
            for store in list(self._unfinished):
                store.wait_checkpoint()
        except Error as error:
            logger.error("the save in %s failed: %s", self._staged.data.parent, error)

    def wait(self) -> None:
        """Returns once the save is complete, or raises its error. It is collective."""
        try:
            for store in list(self._unfinished):
                store.wait_checkpoint()
            self._ranks.first(self._join)
        finally:
            atexit.unregister(self._finish_at_exit)
            for store in self._stores:
                if store._follower is self:
                    store._follow(None)


def finish_earlier_saves(stores: Iterable[Store]) -> None:
    for store in stores:
        if store._follower:
            store._follower.wait()


@overload
def save(
    state: Mapping[str, Any], folder: _arguments.Path, *, wait: Literal[False]
) -> PendingSave: ...


@overload
def save(
    state: Mapping[str, Any], folder: _arguments.Path, *, wait: bool = True
) -> PendingSave | None: ...


def save(
    state: Mapping[str, Any], folder: _arguments.Path, *, wait: bool = True
) -> PendingSave | None:
    """As dcp.save, with the rows of every store that `state` has a module of. It is collective.

    `state` may hold the model and optimizers, or their state dicts. Until the save is complete,
    the one that was in `folder` stays loadable. The folder serves wherever a path does.

    With `wait=False` it writes only the dense state before it returns. The rows follow during later
    steps. The result's `wait`, the next save or load, closing the store and the end of the program
    each complete it.
    """
    root = local_folder(folder).absolute()
    flat = _state_dicts.flat(_state_dicts.of(state)) | left_out_by_wrappers(state)
    sources = sources_by_store(flat)
    ranks = Ranks(sources)
    finish_earlier_saves(sources)
    staged = _Staged(root / ranks.first(_new_state_name))
    # A store that nothing steps would make no progress in the background.
    is_behind = not wait and all(tape.has_optimizer or tape.fused for tape in map(tape_of, sources))
    for index, (store, own) in enumerate(sources.items()):
        rows = f"ebbkv-{index}" if index else "ebbkv"
        if _is_path_of(store, root / rows):
            raise InvalidArgumentError(f"{root / rows} is the store's own path: save elsewhere")
        staged.keys_by_rows[rows] = list(own)
        # No weight has this shape, so a plain dcp.load of the folder is refused.
        flat |= {key: torch.empty(0, dtype=torch.uint8) for key in own}
    flat |= {key: copy.packed() for key, copy in flat.items() if isinstance(copy, Entry)}
    ranks.run_dcp("save", flat, checkpoint_id=staged.data)
    names = ranks.first(lambda: _describe(staged.data, state, list(sources.values())))
    for store, rows in zip(sources, staged.keys_by_rows, strict=True):
        files = {name: staged.data / name for name in names if rows == "ebbkv"}
        store._checkpoint(staged.data / rows, files, link=True, link_files=True, no_wait=is_behind)
    following = list(sources) if is_behind else []
    if not following:
        ranks.first(lambda: _commit(staged))
    return None if wait else PendingSave(following, ranks, staged)
