"""dcp.save and dcp.load, with the rows.

    FOLDER/.metadata        DCP's own. Renaming it into place commits the whole save
    FOLDER/state-ID/        DCP's data files, and rows.json, which names the rows' checkpoints
    FOLDER/ebbkv/           the first store's checkpoint; further stores are in ebbkv-1, ...

A save writes beside the previous save, which it removes only after its own commit.
"""

import contextlib
import dataclasses
import json
import os
import pickle
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal, TypeVar, overload

import torch
import torch.distributed as dist

from .. import _arguments
from .._calls import logger
from .._checkpoint_files import is_url, sync
from .._errors import (
    CorruptError,
    DiskError,
    Error,
    IncompatibleError,
    InvalidArgumentError,
    NotFoundError,
    StateError,
    UnsupportedError,
)
from .._store import Store
from . import _state_dicts
from ._marker import Marker
from ._stock import WarmStart
from ._tape import tape_of

Result = TypeVar("Result")

_METADATA, _ROWS, _STATE_PREFIX = ".metadata", "rows.json", "state-"


class _Ranks:
    """The ranks that save or load together: all, or each alone if its stores have one rank."""

    def __init__(self, stores: list[Store]) -> None:
        world_size = dist.get_world_size() if dist.is_initialized() else 1
        sizes = {store.world_size for store in stores} or {world_size}
        if sizes not in ({1}, {world_size}):
            raise UnsupportedError(
                "save and load need stores over the default process group: use store.checkpoint "
                "and store.restore"
            )
        self.alone = sizes == {1}
        self.leads = self.alone or dist.get_rank() == 0

    def each(self, work: Callable[[], Result]) -> Result:
        """Runs on every rank, and fails on all if it does on any. Returns rank 0's result."""
        outcome: tuple[Any, Exception | None]
        try:
            outcome = work(), None
        except Exception as error:
            is_io = isinstance(error, OSError) and not isinstance(error, Error)
            outcome = None, DiskError(str(error)) if is_io else error
        outcomes: list[Any] = [outcome]
        if not self.alone:
            outcomes *= dist.get_world_size()
            dist.all_gather_object(outcomes, outcome)
        for _, failure in (outcome, *outcomes):
            if failure:
                raise failure
        result: Result = outcomes[0][0]
        return result

    def first(self, work: Callable[[], Result]) -> Result:
        return self.each(work if self.leads else lambda: None)  # type: ignore[return-value]


def _local_folder(folder: _arguments.Path) -> Path:
    name = os.fsdecode(_arguments.path(folder, "folder") or b"")
    if not name or is_url(name):
        raise InvalidArgumentError(
            f"folder must be a local path, not {folder!r}. ebbkv.push sends rows to a URL"
        )
    return Path(name)


def _markers(flat: Mapping[str, Any]) -> dict[Store, dict[str, Marker]]:
    """Groups the markers by store, in an order that all ranks share."""
    found: dict[Store, dict[str, Marker]] = {}
    for key in sorted(flat):
        if isinstance(marker := flat[key], Marker):
            found.setdefault(marker.source.store, {})[key] = marker
    return found


def _serial(checkpoint: Path) -> int:
    return int(checkpoint.name.partition("-")[0])


def _checkpoints(rows: Path) -> list[Path]:
    """Oldest first. Their names are SERIAL-step-STEP."""
    return sorted(rows.glob("checkpoints/[0-9]*-step-*"), key=_serial)


# ---- Saving ----


def _write_synced(file: Path, data: bytes) -> None:
    with file.open("wb") as stream:
        stream.write(data)
        stream.flush()
        os.fsync(stream.fileno())


def _move_in(staged: Path, rows: Path) -> Path:
    """Makes the one checkpoint in `staged` the newest in `rows`."""
    (checkpoint,) = _checkpoints(staged)
    serial = 1 + max(map(_serial, _checkpoints(rows)), default=0)
    (rows / "checkpoints").mkdir(parents=True, exist_ok=True)
    name = f"{serial:06}-{checkpoint.name.partition('-')[2]}"
    moved = checkpoint.rename(rows / "checkpoints" / name)
    shutil.rmtree(staged)
    sync(moved.parent)
    sync(rows)
    return moved


def _commit(folder: Path, data: Path, keys_by_rows: dict[str, list[str]]) -> None:
    names: dict[str, str] = {}
    for rows, keys in keys_by_rows.items():
        names |= dict.fromkeys(keys, str(_move_in(data / rows, folder / rows).relative_to(folder)))
    _write_synced(data / _ROWS, json.dumps(names).encode())
    metadata = pickle.loads((data / _METADATA).read_bytes())
    metadata.storage_data = {
        index: dataclasses.replace(info, relative_path=f"{data.name}/{info.relative_path}")
        for index, info in metadata.storage_data.items()
    }
    _write_synced(data / _METADATA, pickle.dumps(metadata))
    sync(data)
    sync(folder)
    os.replace(data / _METADATA, folder / _METADATA)
    sync(folder)

    # Moved out first, so that a reader never finds half a checkpoint.
    for rows in keys_by_rows:
        for checkpoint in _checkpoints(folder / rows)[:-1]:
            checkpoint.rename(folder / _new_state_name())
    for old in folder.glob(_STATE_PREFIX + "[0-9a-f]" * 32):
        if old != data:
            shutil.rmtree(old, ignore_errors=True)


def _new_state_name() -> str:
    return _STATE_PREFIX + uuid.uuid4().hex


class PendingSave:
    """A save whose rows are still on their way. It completes during later steps."""

    def __init__(
        self, stores: list[Store], ranks: _Ranks, data: Path, keys_by_rows: dict[str, list[str]]
    ) -> None:
        self._stores, self._unfinished = stores, list(stores)
        self._ranks, self._data, self._keys_by_rows = ranks, data, keys_by_rows
        self._commit: Future[None] | None = None
        for store in stores:
            store._follow(self)

    def checkpoint_ended(self, store: Store) -> None:
        self._unfinished.remove(store)
        if self._ranks.leads and not self._unfinished:
            # Removing the last save takes a while. The interpreter waits for the thread at exit.
            pool = ThreadPoolExecutor(1, "ebbkv-save")
            self._commit = pool.submit(self._commit_if_whole)
            pool.shutdown(wait=False)

    def _commit_if_whole(self) -> None:
        folder = self._data.parent
        try:
            for rows in self._keys_by_rows:
                if not any((self._data / rows).glob("checkpoints/*/MANIFEST")):
                    shutil.rmtree(self._data, ignore_errors=True)
                    raise DiskError("the checkpoint of its rows failed, or was given up")
            _commit(folder, self._data, self._keys_by_rows)
        except OSError as error:
            logger.warning("the save in %s failed: %s", folder, error)
            raise DiskError(f"the save in {folder} failed: {error}") from error

    def wait(self) -> None:
        """Returns once the save is complete, or raises its error. It is collective."""
        try:
            for store in list(self._unfinished):
                store.wait_checkpoint()
            self._ranks.first(lambda: self._commit and self._commit.result())
        finally:
            for store in self._stores:
                if store._follower is self:
                    store._follow(None)


def _finish_earlier_saves(stores: Iterable[Store]) -> None:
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
    the one that was in `folder` stays loadable. `folder/ebbkv` opens as a readonly store.

    With `wait=False` it writes only the dense state before it returns. The rows follow during later
    steps. The result's `wait`, the next save or load, and closing the store each complete it.
    """
    import torch.distributed.checkpoint as dcp

    root = _local_folder(folder).absolute()
    flat = _state_dicts.flat(_state_dicts.of(state))
    markers = _markers(flat)
    ranks = _Ranks(list(markers))
    _finish_earlier_saves(markers)
    ranks.each(lambda: _check_current(markers))
    data = root / ranks.first(_new_state_name)
    keys_by_rows = {}
    for index, (store, own) in enumerate(markers.items()):
        rows = f"ebbkv-{index}" if index else "ebbkv"
        if store._path and (root / rows).resolve() == Path(store._path).resolve():
            raise InvalidArgumentError(f"{root / rows} is the store's own path: save elsewhere")
        store.checkpoint(data / rows, link=True, wait=wait)
        keys_by_rows[rows] = list(own)
        flat |= {key: marker.plain() for key, marker in own.items()}
    dcp.save(flat, checkpoint_id=data, no_dist=ranks.alone)  # type: ignore[attr-defined]
    if wait or not markers:
        ranks.first(lambda: _commit(root, data, keys_by_rows))
    return None if wait else PendingSave(list(markers), ranks, data, keys_by_rows)


def _check_current(markers: dict[Store, dict[str, Marker]]) -> None:
    for store, own in markers.items():
        step = store.stats()["step"]
        if stale := [key for key, marker in own.items() if int(marker) != step]:
            raise StateError(
                f"{stale[0]} is from step {int(own[stale[0]])}, but the store's rows are at step "
                f"{step}: call state_dict() again"
            )


# ---- Loading ----


class _Saved:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            self.metadata = pickle.loads((folder / _METADATA).read_bytes())
        except FileNotFoundError:
            raise NotFoundError(f"{folder} has no complete save") from None
        except (pickle.UnpicklingError, EOFError) as error:
            raise CorruptError(f"{folder / _METADATA} is damaged: {error}") from error
        self.entries = self.metadata.state_dict_metadata
        files = {folder / info.relative_path for info in self.metadata.storage_data.values()}
        if missing := sorted(file for file in files if not file.exists()):
            raise CorruptError(f"{missing[0]} is missing")
        self.rows: dict[str, str] = {}
        for listing in {file.with_name(_ROWS) for file in files}:
            if listing.exists():
                self.rows |= json.loads(listing.read_text())

    def plan(self, store: Store, markers: dict[str, Marker]) -> tuple[Path | None, list[WarmStart]]:
        """Finds the store's own checkpoint, and the tables that come from stock weights."""
        checkpoints = {self.folder / self.rows[key] for key in markers if key in self.rows}
        if len(checkpoints) > 1:
            raise IncompatibleError(
                f"the tables of one store were saved from several: {checkpoints}"
            )
        stock: dict[str, WarmStart] = {}
        for key, marker in markers.items():
            if key in self.rows:
                continue
            if key in self.entries and not getattr(self.entries[key], "size", ()):
                raise NotFoundError(
                    f"{self.folder} has no rows for {key}: it was not written by ebbkv.torch.save. "
                    "Call store.restore, and then dcp.load"
                )
            module, dot, _ = key.rpartition(".")
            for table, name in marker.source.stock_keys.items():
                if (weight := module + dot + name) not in self.entries:
                    raise IncompatibleError(f"{self.folder} has no rows for {weight}")
                stock[table] = WarmStart(store, table, self.folder, self.metadata, weight)
        return checkpoints.pop() if checkpoints else None, list(stock.values())


@contextlib.contextmanager
def _only(checkpoint: Path, ranks: _Ranks) -> Iterator[tuple[Path, int]]:
    """A path and a step that name `checkpoint`, even if a killed save left another of its step."""
    rows, step = checkpoint.parents[1], checkpoint.name.rpartition("-")[2]
    same_step = [other for other in _checkpoints(rows) if other.name.endswith(f"-{step}")]
    if checkpoint not in same_step:
        raise CorruptError(f"{checkpoint} is missing")
    if same_step[-1] == checkpoint:
        yield rows, int(step)
        return
    view = Path(ranks.first(lambda: _link_to(checkpoint)))
    try:
        yield view, int(step)
    finally:
        if ranks.leads:
            shutil.rmtree(view, ignore_errors=True)


def _link_to(checkpoint: Path) -> str:
    view = tempfile.mkdtemp(prefix="view-", dir=checkpoint.parents[1])
    Path(view, "checkpoints").mkdir()
    Path(view, "checkpoints", checkpoint.name).symlink_to(checkpoint.absolute())
    return view


def _check_no_gradients(stores: list[Store]) -> None:
    for tape in map(tape_of, stores):
        if not tape.fused and any(batch.grad is not None for batch in tape.pending):
            raise StateError("rows have gradients: call the Optimizer's step or zero_grad first")


def load(state: Mapping[str, Any], folder: _arguments.Path) -> None:
    """As dcp.load, with the rows. It is collective, on any number of ranks.

    It takes what `save` wrote, or a checkpoint with PyTorch's or TorchRec's own weights, whose row
    numbers become the ids. Models and optimizers in `state` are loaded. State dicts are filled in
    place, for the caller to load.
    """
    import torch.distributed.checkpoint as dcp

    root = _local_folder(folder)
    dicts = _state_dicts.of(state)
    markers = _markers(_state_dicts.flat(dicts))
    ranks = _Ranks(list(markers))
    _finish_earlier_saves(markers)
    checked: list[Any] = []

    def check() -> None:
        saved = _Saved(root)
        _check_no_gradients(list(markers))
        _state_dicts.check_present(state, dicts, saved.entries, root)
        checked.extend((saved, {store: saved.plan(store, own) for store, own in markers.items()}))

    ranks.each(check)
    saved, plans = checked
    for store, (checkpoint, warm_starts) in plans.items():
        tape = tape_of(store)
        tape.release([*tape.pending, *tape.frozen])
        if checkpoint:
            with _only(checkpoint, ranks) as (path, step):
                store.restore(step, path)
        for start in warm_starts:
            ranks.each(start.run)
        for marker in markers[store].values():
            marker.plain().fill_(store.stats()["step"])

    for name, value in state.items():
        if isinstance(value, torch.optim.Optimizer):
            dicts[name] = _state_dicts.fitted(value, name, saved.entries)
    flat = {k: v for k, v in _state_dicts.flat(dicts).items() if not isinstance(v, Marker)}
    flat = _state_dicts.without_placeholders(state, flat)
    dcp.load(flat, checkpoint_id=root, no_dist=ranks.alone)  # type: ignore[attr-defined]
    _state_dicts.give_back(state, dicts, flat)
