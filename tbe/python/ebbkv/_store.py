"""The Store: a method for each call of the C library."""

import contextlib
import ctypes
import itertools
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Literal, Protocol, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _abi, _arguments, _comm, _config, _exit, _rows
from ._abi import lib
from ._arguments import Floats, address
from ._batch import Batch, Feature, Gradient, Lookup, Request, RowGrads, Selection, Selections
from ._calls import returned_text
from ._changes import Changes, Ids
from ._errors import InvalidArgumentError, UnsupportedError
from ._handle import Handle
from ._rows import Columns, Table

Found = NDArray[np.bool_]

_CHUNK_FLOATS = 1 << 20
_NO_STEP = 2**64 - 1
_POLL_STEPS = 8


def _chunk_rows(table: Table) -> int:
    return _CHUNK_FLOATS // max(table.dim, 16)


class Follower(Protocol):
    """Work that follows a background checkpoint: the commit of ebbkv.torch.save."""

    def checkpoint_ended(self, store: "Store") -> None:
        """Called once, when the checkpoint is complete or has failed."""

    def wait(self) -> None:
        """Collective."""


class Store:
    """Embedding tables in which any 64-bit id gets its own row.

    Opening is collective. It resumes from the newest checkpoint under the path, if there is one.

    Args:
        config: a YAML file's path, a dict, or a list of them in which later ones override.
        path: where checkpoints live; overrides the config's.
        tables: entries for the config's `tables`, merged with its own by name.
        comm: how to reach the other ranks. Without it there is one rank.
        step: the checkpoint to open.
        readonly: serve a checkpoint, while a trainer may go on writing to the same path.
        create: whether a path with no checkpoint starts a new store, or is refused.

    Attributes:
        features: each feature by name, in config order.
        config: every setting in force.
    """

    def __init__(
        self,
        config: _config.Config = None,
        *,
        path: _arguments.Path | None = None,
        tables: Sequence[Mapping[str, Any]] | None = None,
        comm: _comm.Communicator | None = None,
        step: int | None = None,
        readonly: bool = False,
        create: bool = True,
    ) -> None:
        options = _abi.OpenOptions(
            path=_arguments.path(path, "path"), readonly=bool(readonly), no_create=not create
        )
        if comm is not None:
            if not isinstance(comm, _comm.Communicator):
                raise InvalidArgumentError(
                    f"comm must be a Communicator, such as ebbkv.torch.Comm(), not {comm!r}"
                )
            options.comm = ctypes.pointer(_comm.callbacks(comm))
        options.step = _arguments.step(step)
        layers = _config.layers(config) + ([] if tables is None else [{"tables": tables}])
        if not readonly:
            _exit.make_way_for(path, layers, goes_back=step is not None)
        self._handle = Handle(layers, options)
        self.rank: int = 0 if comm is None else comm.rank
        self.world_size: int = 1 if comm is None else comm.world_size
        self.config: dict[str, Any] = json.loads(self._handle.text(lib.ebb_describe))
        self._path: _arguments.Path | None = path or self.config.get("path")
        self._restores = 0
        self._chosen_rates: dict[str, float] = {}  # by set_lr, where an Optimizer starts
        self._follower: Follower | None = None
        self._steps_followed: Iterator[int] | None = None
        saved_at = None if readonly or not self._path else os.fsdecode(self._path)
        _exit.watch(self, self._handle, saved_at, self.world_size)
        self.features: Mapping[str, Feature] = MappingProxyType(self._read_features())
        self._selections = Selections(self.features)
        self._tables = self.tables

    def __enter__(self) -> "Store":
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        if error and _exit.is_clean(error):
            _exit.close_for_exit(self.close)
        else:
            self.close(checkpoint=error is None)

    def __reduce__(self) -> tuple[Any, ...]:
        raise UnsupportedError(
            "a Store cannot be copied or pickled: call checkpoint(), and open its path elsewhere"
        )

    def _describe_each(self, count: Any, describe: Any, kind: type[_abi.Sized]) -> Iterator[Any]:
        with self._handle as pointer:
            for index in range(count(pointer)):
                info = kind()
                self._handle.call(describe, index, info)
                yield info

    def _read_features(self) -> dict[str, Feature]:
        features = (
            Feature(info.name.decode(), info.table.decode(), info.dim, _abi.POOLINGS[info.pooling])
            for info in self._describe_each(
                lib.ebb_feature_count, lib.ebb_feature_at, _abi.FeatureInfo
            )
        )
        return {feature.name: feature for feature in features}

    def _sums_by_default(self, table: str) -> bool:
        """Whether a feature of the table names no pooling, and none takes a mean."""
        every = self._describe_each(lib.ebb_feature_count, lib.ebb_feature_at, _abi.FeatureInfo)
        own = [info for info in every if info.table.decode() == table]
        return not self._takes_means(table) and not all(info.names_pooling for info in own)

    def _takes_means(self, table: str) -> bool:
        return any(f.table == table and f.pooling == "mean" for f in self.features.values())

    @property
    def tables(self) -> dict[str, Table]:
        """Each table by name, in config order, with its current learning rate and steps."""
        tables = (
            Table(t.name.decode(), t.dim, t.state_dim, _abi.DTYPES[t.dtype], t.lr, t.steps)
            for t in self._describe_each(lib.ebb_table_count, lib.ebb_table_at, _abi.TableInfo)
        )
        return {table.name: table for table in tables}

    # ---- Training and serving ----

    def _select(self, features: Sequence[str] | None) -> Selection:
        if self.config["device"] != "cpu":
            raise InvalidArgumentError(
                f"NumPy arrays are in host memory, but the store is on {self.config['device']}: "
                "use the modules of ebbkv.torch"
            )
        return self._selections(features)

    def forward(
        self,
        ids: ArrayLike,
        offsets: ArrayLike,
        *,
        weights: ArrayLike | None = None,
        scores: ArrayLike | None = None,
        features: Sequence[str] | None = None,
        out: Floats | None = None,
        touch: bool = True,
    ) -> Batch:
        """Pools each bag's rows, creating the missing ones, and opens a batch.

        With F features and B samples, `offsets` has F*B + 1 entries, and bag b of feature f is
        `ids[offsets[f*B + b] : offsets[f*B + b + 1]]`. `out` receives the pooled output.
        With `touch=False`, rows that exist are read and trained, but none is created, counted or
        made recent.
        """
        with self._handle.failing_together(lib.ebb_forward, None, None, None):
            request = Request(self._select(features), ids, offsets, weights, scores, touch)
            batch = Batch(self._handle, self.backward, request, out)
        self._handle.call(lib.ebb_forward, request.struct, batch._struct, batch._ticket)
        return batch

    def lookup(
        self,
        ids: ArrayLike,
        offsets: ArrayLike,
        *,
        weights: ArrayLike | None = None,
        features: Sequence[str] | None = None,
        out: Floats | None = None,
    ) -> Lookup:
        """As `forward`, but creates and counts nothing. An unknown id reads as zeros."""
        with self._handle.failing_together(lib.ebb_lookup, None, None):
            request = Request(self._select(features), ids, offsets, weights)
            result = Lookup(request, out)
        self._handle.call(lib.ebb_lookup, request.struct, result._struct)
        return result

    def prefetch(
        self, ids: ArrayLike, offsets: ArrayLike, *, features: Sequence[str] | None = None
    ) -> None:
        """Starts the disk reads of a future batch. Call it before the previous batch's forward."""
        request = Request(self._select(features), ids, offsets)
        self._handle.call(lib.ebb_prefetch, request.struct)

    def backward(
        self,
        batches: Sequence[Batch],
        grads: Sequence[ArrayLike | None],
        *,
        row_grads: Sequence[RowGrads | None] | None = None,
        grad_scale: float = 1.0,
    ) -> list[Floats | None]:
        """Updates each row once, with its gradients summed over the batches, and closes them.

        `grads` and `row_grads` have an entry for each batch, as has the result: the gradients of
        its weights, or None. Every gradient is multiplied by `grad_scale`.
        """
        with self._handle.failing_together(lib.ebb_backward, None, 1, 1.0):
            scale = _arguments.real(grad_scale, "grad_scale")
            gradients = self._gradients(batches, grads, row_grads)
        structs = (_abi.Gradient * len(gradients))(*(gradient.struct for gradient in gradients))

        def close_batches() -> None:
            for batch in batches:
                batch._open = False

        self._handle.call(lib.ebb_backward, structs, len(structs), scale, on_success=close_batches)
        return [gradient.weight_grads for gradient in gradients]

    def _gradients(
        self,
        batches: Sequence[Batch],
        grads: Sequence[ArrayLike | None],
        row_grads: Sequence[RowGrads | None] | None,
    ) -> list[Gradient]:
        if not isinstance(batches, Sequence) or not all(
            isinstance(batch, Batch) and batch._handle is self._handle for batch in batches
        ):
            raise InvalidArgumentError("batches must be a list of this store's batches")
        if row_grads is None:
            row_grads = [None] * len(batches)
        for what, given in (("grads", grads), ("row_grads", row_grads)):
            if not isinstance(given, Sequence | np.ndarray) or len(given) != len(batches):
                raise InvalidArgumentError(f"{what} must be a list with an entry for each batch")
        return [Gradient(*parts) for parts in zip(batches, grads, row_grads, strict=True)]

    def set_lr(self, lr: float, table: str | None = None) -> None:
        """Sets the learning rate of one table, or of all."""
        name = None if table is None else _arguments.name(table, "table")
        self._handle.call(lib.ebb_set_lr, _arguments.real(lr, "lr"), name)
        self._chosen_rates |= dict.fromkeys(self._tables if table is None else [table], float(lr))

    def set_steps(self, steps: int, table: str | None = None) -> None:
        """Sets the count of steps for Adam's bias correction, of one table or of all."""
        name = None if table is None else _arguments.name(table, "table")
        self._handle.call(lib.ebb_set_steps, _arguments.whole(steps, "steps", 0), name)

    def all_reduce(self, values: ArrayLike) -> NDArray[np.int64]:
        """Sums integers over the ranks, such as how many samples each has left."""
        with self._handle.failing_together(lib.ebb_all_reduce, None, 1):
            sums = _arguments.integers(values, "values").copy()
        self._handle.call(lib.ebb_all_reduce, address(sums), len(sums))
        return sums

    # ---- Eviction ----

    def step(self, now: float | None = None) -> bool:
        """Ends a step, at `now` seconds or the wall clock's time. True if a round starts here."""
        clock = None if now is None else ctypes.c_double(_arguments.real(now, "now"))
        round_started = ctypes.c_bool()
        # Polls by steps and not by time, so that all ranks tell their followers at once.
        is_due = self._steps_followed is not None and next(self._steps_followed) % _POLL_STEPS == 0
        self._handle.call(lib.ebb_step, clock, round_started)
        if is_due and not self.stats()["checkpoint_active"]:
            self._tell_follower()
        return round_started.value

    def evict(self) -> None:
        """Runs a whole round on all ranks: what `expire` names, and down to every target."""
        self._handle.call(lib.ebb_evict)

    def set_policy(self, config: _config.Config) -> None:
        """Lays `eviction`, the tables' `eviction`, `memory.limit` and `disk.limit` over the
        settings, on all ranks. Any other change is refused, and nothing is applied."""
        with contextlib.ExitStack() as stack:
            with self._handle.failing_together(lib.ebb_set_policy, None):
                policy = stack.enter_context(_config.built(_config.layers(config)))
            self._handle.call(lib.ebb_set_policy, policy)
        self.config = json.loads(self._handle.text(lib.ebb_describe))

    # ---- Rows by id ----

    def _table(self, name: str) -> tuple[Table, bytes]:
        encoded = _arguments.name(name, "table")
        if name not in self._tables:
            known = ", ".join(self._tables)
            raise InvalidArgumentError(f"there is no table {name!r}; the tables are {known}")
        return self._tables[name], encoded

    @overload
    def read(
        self, table: str, ids: ArrayLike, *, details: Literal[False] = False
    ) -> tuple[Floats, Found]: ...

    @overload
    def read(
        self, table: str, ids: ArrayLike, *, details: Literal[True]
    ) -> tuple[Floats, Found, Columns]: ...

    def read(self, table: str, ids: ArrayLike, *, details: bool = False) -> tuple[Any, ...]:
        """Gives `(rows, found)` from any tier of this rank, and changes nothing.

        `details` adds a dict of arrays: state, counts, scores, last_steps, last_times, admitted.
        """
        info, name = self._table(table)
        keys = _arguments.integers(ids, "ids")
        rows, found = np.empty((len(keys), info.dim), np.float32), np.empty(len(keys), np.bool_)
        extra = _rows.empty_details(info, len(keys)) if details else {}
        struct = _rows.struct(values=rows, found=found, **extra)
        self._handle.call(lib.ebb_read, name, address(keys), len(keys), struct)
        return (rows, found, extra) if details else (rows, found)

    def write(
        self, table: str, ids: ArrayLike, rows: ArrayLike, **details: ArrayLike | None
    ) -> None:
        """Creates or overwrites rows of this rank. `details` are any of those that `read` gives."""
        info, name = self._table(table)
        keys = _arguments.integers(ids, "ids")
        values = _arguments.shaped(rows, "rows", (len(keys), info.dim))
        extra = _rows.given_details(info, len(keys), details)
        struct = _rows.struct(values=values, **extra)
        self._handle.call(lib.ebb_write, name, address(keys), len(keys), struct)

    def erase(self, table: str, ids: ArrayLike, *, purge: bool = True) -> int:
        """Forgets rows of this rank, in every tier, and returns how many it found.

        With `purge`, their bytes are in no later checkpoint, copy or push.
        """
        keys, found = _arguments.integers(ids, "ids"), ctypes.c_uint64()
        name, options = _arguments.name(table, "table"), _abi.EraseOptions(no_purge=not purge)
        self._handle.call(lib.ebb_erase_with, name, address(keys), len(keys), options, found)
        return found.value

    @overload
    def items(
        self, table: str, *, details: Literal[False] = False
    ) -> Iterator[tuple[Ids, Floats]]: ...

    @overload
    def items(
        self, table: str, *, details: Literal[True]
    ) -> Iterator[tuple[Ids, Floats, Columns]]: ...

    def items(self, table: str, *, details: bool = False) -> Iterator[tuple[Any, ...]]:
        """Yields this rank's `(ids, rows)` in chunks, from every tier. `details` is as in read."""
        return self._chunks(*self._table(table), details)

    def _chunks(self, table: Table, name: bytes, details: bool) -> Iterator[tuple[Any, ...]]:
        capacity = _chunk_rows(table)
        cursor, count = _abi.Cursor(), ctypes.c_size_t()
        while not cursor.done:
            ids, rows = np.empty(capacity, np.uint64), np.empty((capacity, table.dim), np.float32)
            extra = _rows.empty_details(table, capacity) if details else {}
            struct = _rows.struct(values=rows, **extra)
            self._handle.call(lib.ebb_items, name, cursor, capacity, address(ids), struct, count)
            if size := count.value:
                extra = {key: column[:size] for key, column in extra.items()}
                yield (ids[:size], rows[:size], extra) if details else (ids[:size], rows[:size])

    def owner(self, ids: ArrayLike) -> NDArray[np.int32]:
        """The rank that owns each id under `routing: auto`."""
        keys = _arguments.integers(ids, "ids")
        ranks = np.empty(len(keys), np.int32)
        self._handle.call(lib.ebb_owner, address(keys), len(keys), address(ranks))
        return ranks

    # ---- Checkpoints ----

    def _tell_follower(self) -> None:
        if self._follower and self._steps_followed:
            self._steps_followed = None
            self._follower.checkpoint_ended(self)

    def _follow(self, follower: Follower | None) -> None:
        self._follower = follower
        self._steps_followed = itertools.count(1) if follower else None

    def checkpoint(
        self,
        dir: _arguments.Path | None = None,
        *,
        link: bool = False,
        wait: bool = True,
        files: Mapping[str, _arguments.Path] | None = None,
    ) -> int:
        """Saves all ranks' rows under the path, or as a whole copy in `dir`. Returns the step.

        With `link`, a new `dir` shares the row files by hard links where it can. With `wait=False`
        it returns at once, and the rows as of this step are saved during later steps.
        `files` has paths by name, such as that of the dense weights. Rank 0 copies them before the
        call returns, and they then go wherever the checkpoint goes.
        """
        return self._checkpoint(dir, files, link=bool(link), no_wait=not wait)

    def _checkpoint(
        self, dir: _arguments.Path | None, files: Mapping[str, Any] | None, **flags: bool
    ) -> int:
        with self._handle.failing_together(lib.ebb_checkpoint_with, None, None):
            attached = _arguments.pairs("files", files, _arguments.path)
            options = _abi.CheckpointOptions(dir=_arguments.path(dir, "dir"), **attached, **flags)
        step = ctypes.c_uint64()
        self._handle.call(lib.ebb_checkpoint_with, options, step)
        self._tell_follower()
        return step.value

    def wait_checkpoint(self) -> int | None:
        """Completes the last checkpoint that was started, and returns its step or raises its error.

        It is collective. The result is None if this store has started none.
        """
        step = ctypes.c_uint64()
        self._handle.call(lib.ebb_wait_checkpoint, step)
        self._tell_follower()
        return None if step.value == _NO_STEP else step.value

    def restore(
        self,
        step: int | None = None,
        dir: _arguments.Path | None = None,
        *,
        strict: bool = True,
        rename: Mapping[str, str] | None = None,
    ) -> int:
        """Takes the rows of a checkpoint in `dir` or under the path, by default the newest.

        It is collective, needs every batch closed, and returns the checkpoint's step. It skips the
        tables that the store lacks, converts dtypes, and starts the state of another optimizer
        anew. A table that the checkpoint lacks is emptied or, without `strict`, stays as it is.
        `rename` has the store's names for tables, by the checkpoint's.
        """
        with self._handle.failing_together(lib.ebb_restore_with, None, None):
            options = _abi.RestoreOptions(
                step=_arguments.step(step),
                dir=_arguments.path(dir, "dir"),
                no_strict=not strict,
                **_arguments.pairs("rename", rename),
            )
        restored = ctypes.c_uint64()
        self._handle.call(lib.ebb_restore_with, options, restored)
        self._tell_follower()
        self._restores += 1
        self._tables = self.tables
        return restored.value

    def _attached(self) -> dict[str, Any]:
        attached: dict[str, Any] = json.loads(
            os.fsdecode(returned_text(self._handle.call, lib.ebb_files))
        )
        return attached

    def files(self) -> dict[str, str]:
        """The paths of the attached files, by name, of the checkpoint that a readonly store serves,
        or that a trainer has opened or restored."""
        files: dict[str, str] = self._attached()["files"]
        return files

    def checkpoints(self) -> list[int]:
        """The steps of the complete checkpoints under the path, oldest first."""
        count = ctypes.c_size_t(16)
        while True:
            steps = (ctypes.c_uint64 * count.value)()
            self._handle.call(lib.ebb_checkpoints, steps, len(steps), count)
            if count.value <= len(steps):
                return list(steps[: count.value])

    def compact(self) -> None:
        """Removes erased and expired rows' bytes from this rank's disk and later checkpoints."""
        self._handle.call(lib.ebb_compact)

    def refresh(self, step: int | None = None) -> int:
        """Moves a readonly store to a checkpoint, by default the newest, and returns its step.

        Lookups go on meanwhile, and the cache stays warm.
        """
        options, served = _abi.RefreshOptions(), ctypes.c_uint64()
        with self._handle.failing_together(lib.ebb_refresh_with, None, None):
            options.step = _arguments.step(step)
        self._handle.call(lib.ebb_refresh_with, options, served)
        return served.value

    def changes(self, table: str, *, since: int) -> Iterator[tuple[Ids, Floats, Ids]]:
        """Yields `(ids, rows, removed)` in chunks: what has changed in this rank's rows, from the
        kept checkpoint at step `since` to the one that a readonly store serves now.

        `removed` holds ids. A row that has not changed may be given too, but no id is given twice.
        """
        info, name = self._table(table)
        options = _abi.ChangesOptions(table=name, since=_arguments.whole(since, "since", 0))
        return Changes(self._handle, options, (_chunk_rows(info), info.dim))

    # ---- Statistics, and the end ----

    def stats(self) -> dict[str, Any]:
        """This rank's counters, since open."""
        stats: dict[str, Any] = json.loads(self._handle.text(lib.ebb_stats_text, _abi.STATS_JSON))
        return stats

    def prometheus(self, store: str | None = None) -> str:
        """The counters of `stats`, in Prometheus's text format. `store` labels every series."""
        label = None if store is None else _arguments.name(store, "store")
        return self._handle.text(lib.ebb_prometheus, _abi.PrometheusOptions(store=label))

    def close(self, checkpoint: bool = True) -> None:
        """Takes a checkpoint if there is a path and anything changed, and frees the store.

        If the checkpoint fails, the store stays open. Closing again does nothing. A program that
        ends cleanly closes the stores that it has left open.
        """
        self._handle.close(bool(checkpoint))
        self._tell_follower()
