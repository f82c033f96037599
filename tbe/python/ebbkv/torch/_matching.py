"""Finds in a save the rows for each table of a state. Nothing here changes the state."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .._checkpoint_files import LocalPath, Summary, summarize
from .._errors import CorruptError, IncompatibleError, NotFoundError, StateError
from .._store import Store
from ._entry import Source
from ._holder import RELEASE_0_2_KEY
from ._optimizer_state import OptimizerState
from ._plain import PlainWeight
from ._saved import Saved, split_key, stock_key
from ._stock import WarmStart


@dataclass
class StorePlan:
    """How a store gets its rows: from a checkpoint of its own, and then table by table."""

    checkpoint: Path | None = None
    rename: dict[str, str] = field(default_factory=dict)
    steps: list[Callable[[], None]] = field(default_factory=list)


class Matching:
    """A module's key says which of the save's checkpoints has its rows, and tables go by name.

    Attributes:
        missing: the state's tables that have no rows in the save, each with its weight's key.
        used: the save's keys that stock weights or copies of rows are read from.
    """

    def __init__(
        self, saved: Saved, rename: Mapping[str, str], opened: contextlib.ExitStack
    ) -> None:
        self._saved, self._rename, self._opened = saved, rename, opened
        self.old_names = {new: old for old, new in rename.items()}
        self._entries = {split_key(key)[0]: key for key in saved.rows}
        self._summaries: dict[Path, Summary] = {}
        self._readers: dict[Path, Store] = {}
        self._taken: set[tuple[Path, str]] = set()
        self._applied: set[str] = set()
        self.missing: dict[str, str] = {}
        self.used: set[str] = set()

    def summary(self, checkpoint: Path) -> Summary:
        if checkpoint not in self._summaries:
            if not (checkpoint / "rank-0").is_dir():
                raise CorruptError(f"{checkpoint} is missing")
            self._summaries[checkpoint] = summarize(checkpoint)
        return self._summaries[checkpoint]

    def _old_key(self, key: str) -> str:
        """A table's name is a part of its key in a collection, and often in a ModuleDict."""
        return ".".join(self.old_names.get(part, part) for part in key.split("."))

    def _entry_for(self, key: str) -> str | None:
        modules = (split_key(each)[0] for each in (self._old_key(key), key))
        return next((self._entries[module] for module in modules if module in self._entries), None)

    def _take(self, checkpoint: Path, table: str) -> str | None:
        """The checkpoint's name for a table of the state, if it has the table."""
        old = self.old_names.get(table, table)
        is_given_away = old == table and self._rename.get(table, table) != table
        if old not in self.summary(checkpoint).dims or is_given_away:
            return None
        self._taken.add((checkpoint, old))
        self._applied.add(old)
        return old

    def _checkpoint_for(self, sources: Mapping[str, Source]) -> Path | None:
        found = {self._saved.rows[entry] for entry in map(self._entry_for, sources) if entry}
        if len(found) > 1:
            raise IncompatibleError(
                f"the tables of one store were saved from several: {min(found)} and {max(found)}"
            )
        return found.pop() if found else None

    def _check_served(self, store: Store, checkpoint: Path) -> None:
        """A readonly store can only turn to a checkpoint of its own path."""
        wanted = self.summary(checkpoint)
        if store._attached()["origin"] == wanted.origin:
            return
        with contextlib.suppress(NotFoundError):
            own = self._opened.enter_context(LocalPath(Path(store._path or "")).pinned(wanted.step))
            if summarize(own).origin == wanted.origin:
                return
        raise StateError(
            f"the store is readonly, and its path has neither the rows in {checkpoint} nor a "
            "conversion of them: open it on that save, or load into a store that is not readonly"
        )

    def _own_value(self, key: str) -> str | None:
        """The key of a copy of the rows, or of the step that release 0.2.0 gave to dcp.save."""
        for each in (key, stock_key(key, RELEASE_0_2_KEY)):
            if each in self._saved.entries and each not in self._saved.rows:
                size = getattr(self._saved.entries[each], "size", ())
                if size == (0,):
                    raise IncompatibleError(
                        f"the rows for {each} were in another store of the save, and are not in "
                        f"{self._saved.folder.parent}: load the folder that save wrote"
                    )
                return each if len(size) < 2 else None
        return None

    def plan(
        self, store: Store, sources: Mapping[str, Source], optimizers: OptimizerState
    ) -> StorePlan:
        saved, plan = self._saved, StorePlan()
        checkpoint = self._checkpoint_for(sources)
        for table in store._tables:
            if checkpoint and (old := self._take(checkpoint, table)):
                plan.checkpoint = checkpoint
                plan.rename[old] = table
                if (dim := self.summary(checkpoint).dims[old]) != store._tables[table].dim:
                    raise IncompatibleError(
                        f"table {old!r} has dim {dim} in {checkpoint}, but "
                        f"{store._tables[table].dim} here"
                    )
        if checkpoint and store._handle.readonly:
            self._check_served(store, checkpoint)
            plan.checkpoint, plan.rename = checkpoint, {table: table for table in store._tables}
        for key, source in sources.items():
            if whole := self._own_value(key):
                self.used.add(whole)
                plan.steps.append(functools.partial(source.load, saved.read(whole)))
                continue
            if entry := self._entry_for(key):
                plan.steps.append(functools.partial(source.note_order, saved.key_orders.get(entry)))
            for table, name in source.stock_keys.items():
                weight = self._stock_weight(stock_key(key, name))
                if weight:
                    state = optimizers.of_rows.get(id(source.parameter))
                    plan.steps.append(WarmStart(source, table, saved, weight, state).run)
                elif table not in plan.rename.values():
                    self.missing[table] = stock_key(key, name)
        return plan

    def _stock_weight(self, key: str) -> str | None:
        for each in (self._old_key(key), key):
            if each in self._saved.entries and each not in self._saved.rows:
                self.used.add(each)
                self._applied |= {*each.split(".")} - {*key.split(".")}
                return each
        return None

    def plain_weight(self, key: str, value: Any) -> PlainWeight | None:
        """For a weight of the state whose table was in a store."""
        entry = self._entry_for(key)
        is_dense = key in self._saved.entries and key not in self._saved.rows
        if not entry or is_dense or not key.endswith(".weight"):
            return None
        checkpoint = self._saved.rows[entry]
        known = list(self.summary(checkpoint).dims)
        named = split_key(key)[1]
        recorded = self._saved.tables.get(self._old_key(key), self._saved.tables.get(key))
        if recorded in known and named not in self.old_names:
            table = self._take(checkpoint, self._rename.get(recorded, recorded))
        elif named:
            table = self._take(checkpoint, named)
        elif not self._saved.tables and len(known) == 1:
            table = self._take(checkpoint, self._rename.get(known[0], known[0]))
        else:
            table = None
        if not table:
            return None
        if checkpoint not in self._readers:
            reader = Store({"threads": 1}, path=checkpoint, readonly=True)
            self._readers[checkpoint] = self._opened.enter_context(reader)
        return PlainWeight(key, value, self._readers[checkpoint], table)

    def key_order(self, key: str) -> list[str] | str | None:
        """What the save says of the collection that a weight of the state is in."""
        return self._saved.key_orders.get(self._entry_for(key) or "")

    def unapplied_renames(self) -> list[str]:
        return [old for old in self._rename if old not in self._applied]

    def skipped_tables(self) -> list[str]:
        return [
            table
            for checkpoint in dict.fromkeys(self._saved.rows.values())
            for table in self.summary(checkpoint).dims
            if (checkpoint, table) not in self._taken
        ]
