"""dcp.load, with the rows."""

import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from .. import _arguments
from .._errors import IncompatibleError, InvalidArgumentError, StateError, UnsupportedError
from .._store import Store
from . import _state_dicts, _stock_order
from ._entry import Entry, sources_by_store
from ._groups import follow_groups
from ._matching import Matching, StorePlan
from ._optimizer_state import OptimizerState
from ._ranks import Ranks, quietly
from ._save import finish_earlier_saves
from ._saved import Saved, find_metadata, local_folder, split_key
from ._tape import tape_of


class Loaded(NamedTuple):
    """Each list has the names of tables, and then the keys of other values.

    Attributes:
        missing: what the state has and the save lacks. It has stayed as it was.
        skipped: what the save has for the state's models, and they lack.
    """

    missing: list[str]
    skipped: list[str]


def _check_no_gradients(stores: list[Store]) -> None:
    for tape in map(tape_of, stores):
        if not tape.fused and any(batch.grad is not None for batch in tape.pending):
            raise StateError("rows have gradients: call the Optimizer's step or zero_grad first")


class _Load:
    """Checks all that it can on creation, and changes nothing until `run`."""

    def __init__(
        self, state: Mapping[str, Any], saved: Saved, matching: Matching, strict: bool
    ) -> None:
        self._state, self._saved, self._matching, self._strict = state, saved, matching, strict
        self._dicts = _state_dicts.of(state)
        flat = _state_dicts.flat(self._dicts)
        sources = sources_by_store(flat)
        _check_no_gradients(list(sources))
        entries = [key for own in sources.values() for key in own]
        self._optimizers = OptimizerState(state, self._dicts, saved, entries, matching.old_names)
        self._plans = {s: matching.plan(s, own, self._optimizers) for s, own in sources.items()}
        self._plain = {
            key: weight
            for key, value in flat.items()
            if not isinstance(value, Entry) and (weight := matching.plain_weight(key, value))
        }
        moved = {split_key(key)[0] for key in entries}
        pooled = {split_key(key)[0]: key for key in self._plain if ".embedding_bags." in key}
        self._order_steps = [
            _stock_order.check(state, path, matching.key_order(key))
            for path, key in pooled.items()
            if path not in moved
        ]
        if unapplied := matching.unapplied_renames():
            raise IncompatibleError(
                f"rename has {unapplied[0]!r}, but {saved.folder} has no such table, or the state "
                "has none of its new name"
            )
        if strict and matching.missing:
            raise IncompatibleError(
                f"{saved.folder} has no rows for {min(matching.missing.values())}. With "
                "strict=False a new table stays as it is, and `rename` gives an old one its name"
            )
        self._missing = self._check_dense(flat)

    def _dense_keys(self, flat: Mapping[str, Any]) -> dict[str, str]:
        """For each value that DCP is to load, its key in the save."""
        keys = (k for k, v in flat.items() if not isinstance(v, Entry) and k not in self._plain)
        return {key: saved_key for key in keys if (saved_key := self._optimizers.saved_key(key))}

    def _check_dense(self, flat: Mapping[str, Any]) -> list[str]:
        """Gives the keys that the save lacks."""
        saved, missing = self._saved, []
        for key, value in flat.items():
            if isinstance(value, Entry) and not value.source:
                raise UnsupportedError(f"{key} is a copy of rows: load into the model's own state")
        for key, saved_key in self._dense_keys(flat).items():
            if self._optimizers.is_made_to_fit(key):
                continue
            if saved_key not in saved.entries and self._strict:
                raise IncompatibleError(f"{saved.folder} has no {saved_key}")
            if saved_key not in saved.entries:
                missing.append(key)
                continue
            size, value = getattr(saved.entries[saved_key], "size", None), flat[key]
            if saved_key in saved.rows:
                raise IncompatibleError(
                    f"{key} has rows of a store in {saved.folder}, but not here"
                )
            if isinstance(value, torch.Tensor) and size != value.size():
                raise IncompatibleError(
                    f"{key} has shape {size} in {saved.folder}, but {value.size()} here"
                )
        return missing

    def _load_rows(self, store: Store, plan: StorePlan) -> None:
        tape = tape_of(store)
        tape.release([*tape.pending, *tape.frozen])
        if not plan.checkpoint:
            return
        wanted = self._matching.summary(plan.checkpoint)
        if not store._handle.readonly:
            renamed = {old: new for old, new in plan.rename.items() if old != new}
            store.restore(dir=plan.checkpoint, strict=self._strict, rename=renamed)
            return
        # Routed ranks serve one checkpoint, so all refresh or none does.
        if store._attached()["origin"] != wanted.origin:
            store.refresh(wanted.step)
        if store._attached()["origin"] != wanted.origin:
            raise StateError(f"step {wanted.step} has just been replaced in the path: load again")

    def _load_dense(self, ranks: Ranks) -> set[str]:
        """Gives the keys of the save that it has read."""
        state, optimizers = self._state, self._optimizers
        self._dicts |= {name: state[name].state_dict() for name in optimizers.make_room()}
        flat = _state_dicts.flat(self._dicts)
        keys = self._dense_keys(flat)
        # The save has no state for a stock table's own optimizer if the table was in a store.
        if self._plain or not self._strict:
            keys = {key: at for key, at in keys.items() if at in self._saved.entries}
        loaded = {saved_key: flat[key] for key, saved_key in keys.items()}
        ranks.run_dcp("load", loaded, storage_reader=self._saved.reader())
        values = {key: loaded[saved_key] for key, saved_key in keys.items()}
        places = {id(state[name]): at for name, at in optimizers.groups.items() if name in state}
        for key, value in values.items():
            scheduled = getattr(state.get(key.partition(".")[0]), "optimizer", None)
            if id(scheduled) in places:
                values[key] = follow_groups(key, value, flat[key], places[id(scheduled)])
        _state_dicts.give_back(state, self._dicts, values)
        optimizers.load_wrappers()
        return set(loaded)

    def run(self, ranks: Ranks) -> Loaded:
        skipped = self._matching.skipped_tables()
        for store, plan in self._plans.items():
            self._load_rows(store, plan)
            for work in plan.steps:
                ranks.each(work)
        for weight in self._plain.values():
            ranks.each(weight.fill)
        for work in filter(None, self._order_steps):
            work()
        used = self._load_dense(ranks) | self._matching.used | self._saved.rows.keys()
        models = tuple(f"{name}." for name in self._state if name not in self._optimizers.groups)
        skipped += [
            key for key in self._saved.entries if key.startswith(models) and key not in used
        ]
        return Loaded([*self._matching.missing, *self._missing], skipped)


def _check_rename(rename: Mapping[str, str] | None) -> Mapping[str, str]:
    _arguments.pairs("rename", rename)
    if rename and len(set(rename.values())) < len(rename):
        raise InvalidArgumentError(f"rename gives two tables one name: {rename}")
    return rename or {}


def load(
    state: Mapping[str, Any],
    folder: _arguments.Path,
    *,
    strict: bool = True,
    rename: Mapping[str, str] | None = None,
) -> Loaded:
    """As dcp.load, with the rows. It is collective, on any number of ranks.

    It takes what `save` wrote, a path that such a save was pulled or converted to, or a checkpoint
    with PyTorch's or TorchRec's own weights, whose row numbers become the ids. Models and
    optimizers in `state` are loaded. State dicts are filled in place, for the caller to load.

    It skips the tables that the state lacks, converts dtypes, and starts the state of another
    optimizer anew. A readonly store turns to the save's checkpoint, and a plain weight is filled
    by id. Without `strict`, what the save lacks stays as it is. `rename` has the state's names for
    tables, by the save's.
    """
    root = local_folder(folder).absolute()
    stores = list(sources_by_store(_state_dicts.flat(_state_dicts.of(state))))
    ranks = Ranks(stores)
    finish_earlier_saves(stores)
    with contextlib.ExitStack() as opened:
        metadata = ranks.first(lambda: find_metadata(root, opened))
        checked: list[_Load] = []

        def check() -> None:
            saved = Saved(metadata)
            matching = Matching(saved, _check_rename(rename), opened)
            checked.append(_Load(state, saved, matching, bool(strict)))

        with quietly():
            ranks.each(check)
        return checked[0].run(ranks)
