"""Applies the gradients on a tape to the store, alike on all ranks."""

from collections.abc import Mapping
from typing import Any

from .._abi import lib
from .._errors import NotFiniteError, UnsupportedError
from .._store import Store
from . import _gradients
from ._tape import tape_of

# The keys that check_unchanged looks at.
_FIXED = frozenset(("weight_decay", "eps", "betas", "beta1", "beta2"))


def optimizer_settings(store: Store) -> dict[str, dict[str, Any]]:
    return {table["name"]: table["optimizer"] for table in store.config["tables"]}


def check_unchanged(table: str, settings: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    """Refuses a hyperparameter that the table's optimizer uses, but with another value."""
    kind = settings["type"]
    wanted = {**wanted, **dict(zip(("beta1", "beta2"), wanted.get("betas", ()), strict=False))}
    used = {"weight_decay": True, "eps": "ada" in kind}
    used |= dict.fromkeys(("beta1", "beta2"), "adam" in kind)
    for name, is_used in used.items():
        if is_used and name in wanted and wanted[name] != settings[name]:
            raise UnsupportedError(
                f"table {table!r} has {name} {settings[name]}, which cannot change to "
                f"{wanted[name]}: only lr can. Set it in the config, and give a cyclic schedule "
                "cycle_momentum=False"
            )


class Updater:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.tape = tape_of(store)
        self.settings = optimizer_settings(store)
        self._adam_tables = {name for name, own in self.settings.items() if "adam" in own["type"]}
        self._lr_in_store = {name: table.lr for name, table in store.tables.items()}
        self._restores = store._restores

    def _send_learning_rates(self, groups: Mapping[str, Mapping[str, Any]]) -> None:
        if self._restores != self.store._restores:  # The store now has its checkpoint's rates.
            self._restores, self._lr_in_store = self.store._restores, {}
        for table, group in groups.items():
            if not _FIXED.isdisjoint(group):
                check_unchanged(table, self.settings[table], group)
            lr = float(group["lr"])
            if lr != self._lr_in_store.get(table):
                self.tape.handle.call(lib.ebb_set_lr, lr, table.encode())
                self._lr_in_store[table] = lr

    def update(self, groups: Mapping[str, Mapping[str, Any]], scale: float = 1.0) -> set[str]:
        """Takes each table's parameter group, and returns the tables that had a gradient.

        A gradient that is not finite, on any rank, discards all of them.
        """
        tape = self.tape
        with tape.handle.failing_together(lib.ebb_all_reduce, None, 1):
            self._send_learning_rates(groups)
            _gradients.check(tape)
        batches, dropped = _gradients.vote(tape)
        try:
            _gradients.apply(tape, batches, scale)
        except NotFiniteError:
            dropped += batches
            raise
        finally:
            tape.release(dropped)
            tape.step_ended()
        return {table for batch in batches for table in batch.owner.tables}

    def end_step(self, updated: set[str], now: float | None = None) -> bool:
        """As in PyTorch's Adam, a step counts for the bias correction only if it had a gradient."""
        idle = self._adam_tables - updated
        before = self.store.tables if idle else {}
        try:
            return self.store.step(now)
        finally:
            for table in idle:
                self.store.set_steps(before[table].steps, table)
