"""Applies the gradients on a tape to the store, alike on all ranks."""

import ctypes
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from .. import _abi
from .._abi import lib
from .._store import Store
from ._tape import Pending, tape_of


class Updater:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.tape = tape_of(store)
        self._lr_in_store = {name: table.lr for name, table in store.tables.items()}
        self._restores = store._restores

    def send_learning_rates(self, groups: Iterable[tuple[str, Mapping[str, Any]]]) -> None:
        """Takes each table's name and parameter group."""
        if self._restores != self.store._restores:  # The store now has its checkpoint's rates.
            self._restores, self._lr_in_store = self.store._restores, {}
        for table, group in groups:
            lr = float(group["lr"])
            if lr != self._lr_in_store.get(table):
                self.store.set_lr(lr, table)
                self._lr_in_store[table] = lr

    def checked_grads(self) -> list[torch.Tensor]:
        return [batch.checked_grad() for batch in self.tape.pending if batch.grad is not None]

    def agree(
        self, overflow: bool = False, scaled: bool = False
    ) -> tuple[list[Pending], list[Pending], bool]:
        """The batches with a gradient on any rank, those that can get none, and any overflow."""
        pending = self.tape.pending
        votes: list[list[int]] = [[overflow, 0]]
        votes += ([batch.grad is not None, batch.graph_alive] for batch in pending)
        if self.tape.routed:
            votes = self.store.all_reduce(np.array(votes, np.int64).ravel()).reshape(-1, 2).tolist()
        elif (
            scaled
            and self.store.world_size > 1
            and self.store.config["eviction"]["sync"] != "local"
        ):
            votes[0] = self.store.all_reduce(np.array(votes[0], np.int64)).tolist()
        ballots = list(zip(pending, votes[1:], strict=True))
        return (
            [batch for batch, (has_grad, _) in ballots if has_grad],
            [batch for batch, (has_grad, alive) in ballots if not has_grad and not alive],
            bool(votes[0][0]),
        )

    def _call(self, function: Any, batches: list[Pending], last: Any, **options: Any) -> None:
        grads = [
            torch.zeros(batch.shape, dtype=torch.float32, device=self.tape.device)
            if batch.grad is None
            else batch.grad
            for batch in batches
        ]
        structs = (_abi.Gradient * len(batches))(*map(Pending.struct, batches, grads))
        self.tape.handle.call(function, structs, len(batches), last, **options)

    def apply(self, batches: list[Pending], scale: float) -> None:
        if batches:
            self._call(
                lib.ebb_backward, batches, scale, on_success=lambda: self.tape.forget(batches)
            )

    def norm(self, batches: list[Pending]) -> float:
        norm = ctypes.c_double()
        self._call(lib.ebb_grad_norm, batches, norm)
        return norm.value
