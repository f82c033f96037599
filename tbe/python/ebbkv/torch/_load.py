"""dcp.load, with the rows."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from .. import _arguments
from .._errors import CorruptError, IncompatibleError, StateError, UnsupportedError
from .._store import Store
from . import _state_dicts
from ._entry import Entry, Source, sources_by_store
from ._holder import RELEASE_0_2_KEY
from ._optimizer_state import OptimizerState
from ._ranks import Ranks, quietly
from ._save import finish_earlier_saves
from ._saved import Saved, local_folder
from ._stock import WarmStart
from ._tape import tape_of


@dataclass
class _Plan:
    """How a store gets its rows: from a checkpoint of its own, and then table by table."""

    checkpoint: Path | None = None
    steps: list[Callable[[], None]] = field(default_factory=list)


def _plan(saved: Saved, sources: Mapping[str, Source], optimizers: OptimizerState) -> _Plan:
    plan = _Plan()
    for key, source in sources.items():
        module, dot, _ = key.rpartition(".")
        whole = next((k for k in (key, module + dot + RELEASE_0_2_KEY) if k in saved.entries), None)
        if whole in saved.rows:
            checkpoint = saved.folder / saved.rows[whole]
            if plan.checkpoint not in (None, checkpoint):
                raise IncompatibleError(
                    f"the tables of one store were saved from several: {plan.checkpoint} and "
                    f"{checkpoint}"
                )
            if not (checkpoint / "rank-0").is_dir():
                raise CorruptError(f"{checkpoint} is missing")
            plan.checkpoint = checkpoint
            plan.steps.append(functools.partial(source.note_order, saved.key_orders.get(whole)))
        elif whole and len(getattr(saved.entries[whole], "size", ())) < 2:
            # It is a copy of the rows, or the step that release 0.2.0 gave to dcp.save.
            plan.steps.append(functools.partial(source.load, saved.read(whole)))
        else:
            for table, name in source.stock_keys.items():
                if (weight := module + dot + name) not in saved.entries:
                    raise IncompatibleError(f"{saved.folder} has no rows for {weight}")
                state = optimizers.of_rows.get(id(source.parameter))
                plan.steps.append(WarmStart(source, table, saved, weight, state).run)
    return plan


def _check_no_gradients(stores: list[Store]) -> None:
    for tape in map(tape_of, stores):
        if not tape.fused and any(batch.grad is not None for batch in tape.pending):
            raise StateError("rows have gradients: call the Optimizer's step or zero_grad first")


def _dense_keys(flat: Mapping[str, Any], optimizers: OptimizerState) -> dict[str, str]:
    """For each value that DCP is to load, its key in the save."""
    keys = {key: optimizers.saved_key(key) for key, v in flat.items() if not isinstance(v, Entry)}
    return {key: saved_key for key, saved_key in keys.items() if saved_key}


def _check_dense(flat: Mapping[str, Any], saved: Saved, optimizers: OptimizerState) -> None:
    for key, value in flat.items():
        if isinstance(value, Entry) and not value.source:
            raise UnsupportedError(f"{key} is a copy of rows: load into the model's own state")
    for key, saved_key in _dense_keys(flat, optimizers).items():
        if optimizers.is_made_to_fit(key):
            continue
        if saved_key not in saved.entries:
            raise IncompatibleError(f"{saved.folder} has no {saved_key}")
        size, value = getattr(saved.entries[saved_key], "size", None), flat[key]
        if saved_key in saved.rows:
            raise IncompatibleError(f"{key} has rows of a store in {saved.folder}, but not here")
        if isinstance(value, torch.Tensor) and size != value.size():
            raise IncompatibleError(
                f"{key} has shape {size} in {saved.folder}, but {value.size()} here"
            )


def load(state: Mapping[str, Any], folder: _arguments.Path) -> None:
    """As dcp.load, with the rows. It is collective, on any number of ranks.

    It takes what `save` wrote, or a checkpoint with PyTorch's or TorchRec's own weights, whose row
    numbers become the ids. Models and optimizers in `state` are loaded. State dicts are filled in
    place, for the caller to load.
    """
    root, dicts = local_folder(folder), _state_dicts.of(state)
    flat = _state_dicts.flat(dicts)
    sources = sources_by_store(flat)
    ranks = Ranks(sources)
    finish_earlier_saves(sources)
    checked: list[Any] = []

    def check() -> None:
        saved = Saved(root)
        _check_no_gradients(list(sources))
        keys = [key for own in sources.values() for key in own]
        optimizers = OptimizerState(state, dicts, saved, keys)
        _check_dense(flat, saved, optimizers)
        checked.extend((optimizers, [_plan(saved, own, optimizers) for own in sources.values()]))

    with quietly():
        ranks.each(check)
    optimizers, plans = checked
    for store, plan in zip(sources, plans, strict=True):
        tape = tape_of(store)
        tape.release([*tape.pending, *tape.frozen])
        if plan.checkpoint:
            store.restore(dir=plan.checkpoint)
        for work in plan.steps:
            ranks.each(work)

    dicts |= {name: state[name].state_dict() for name in optimizers.make_room()}
    flat = _state_dicts.flat(dicts)
    keys = _dense_keys(flat, optimizers)
    loaded = {saved_key: flat[key] for key, saved_key in keys.items()}
    ranks.run_dcp("load", loaded, root)
    _state_dicts.give_back(
        state, dicts, {key: loaded[saved_key] for key, saved_key in keys.items()}
    )
    optimizers.load_wrappers()
