"""What the ranks do together with the gradients on a tape: vote, measure, scale and apply them."""

import ctypes
import functools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from .. import _abi
from .._abi import lib
from .._errors import NotFiniteError, StateError
from ._tape import Owner, Pending, Tape


def check(tape: Tape) -> None:
    """Call before `vote`, inside `tape.handle.failing_together` for an all_reduce."""
    for batch in tape.pending:
        if batch.grad is not None:
            batch.checked_grad()


def vote(tape: Tape) -> tuple[list[Pending], list[Pending]]:
    """The batches that have a gradient on any rank, and those that can get none."""
    votes: Any = [(batch.grad is not None, batch.graph_alive) for batch in tape.pending]
    if tape.routed:
        sums = tape.store.all_reduce(np.array([(0, 0), *votes], np.int64).ravel())
        votes = sums.reshape(-1, 2)[1:].tolist()
    ballots = list(zip(tape.pending, votes, strict=True))
    return (
        [batch for batch, (has_grad, _) in ballots if has_grad],
        [batch for batch, (has_grad, alive) in ballots if not has_grad and not alive],
    )


def _call(tape: Tape, function: Any, batches: list[Pending], last: Any, **options: Any) -> None:
    for batch in batches:
        tape.create_rows(batch)
    grads = [
        torch.zeros(batch.shape, dtype=torch.float32, device=tape.device)
        if batch.grad is None
        else batch.grad
        for batch in batches
    ]
    structs = (_abi.Gradient * len(batches))(*map(Pending.struct, batches, grads))
    tape.handle.call(function, structs, len(batches), last, **options)


def apply(tape: Tape, batches: list[Pending], scale: float) -> None:
    if batches:
        _call(tape, lib.ebb_backward, batches, scale, on_success=lambda: tape.forget(batches))


def _tied(owners: Collection[Owner], others: Sequence[Owner]) -> list[Owner]:
    """Those of `others` that share tables with `owners`, directly or through one another."""
    tables = {table for owner in owners for table in owner.tables}
    found = [other for other in others if tables.intersection(other.tables)]
    return found if len(found) == len(owners) else _tied(found, others)


class Norms:
    """The L2 norms of a tape's gradients as they are now, over all ranks. It is collective."""

    def __init__(self, tape: Tape) -> None:
        with tape.handle.failing_together(lib.ebb_all_reduce, None, 1):
            check(tape)
        self._tape, self._batches = tape, vote(tape)[0]
        self._owners = list(dict.fromkeys(batch.owner for batch in self._batches))
        self._summed = functools.cache(self._measure)

    def _measure(self, *owners: Owner) -> float:
        norm, batches = ctypes.c_double(), [b for b in self._batches if b.owner in owners]
        try:
            _call(self._tape, lib.ebb_grad_norm, batches, norm)
        except NotFiniteError:
            return math.inf
        return norm.value

    def of(self, covers: Callable[[Owner], bool]) -> float:
        """Modules on one table each get a share of its norm, so that the squares add up to it."""
        own = list(filter(covers, self._owners))
        tied = _tied(own, self._owners)
        whole = self._summed(*tied)
        if tied == own or not 0 < whole < math.inf:
            return whole
        shares = {owner: self._summed(owner) for owner in tied}
        return whole * math.hypot(*map(shares.__getitem__, own)) / math.hypot(*shares.values())


@dataclass(eq=False)
class Gradient:
    """The part of a tape that one parameter's `.grad` stands for."""

    tape: Tape
    covers: Callable[[Owner], bool]

    def batches(self) -> list[Pending]:
        return [b for b in self.tape.pending if b.grad is not None and self.covers(b.owner)]

    def exists_anywhere(self) -> bool:
        """A rank that has left its output unused must still take part in the norm."""
        return self.tape.routed and any(self.covers(batch.owner) for batch in self.tape.pending)

    def scale(self, factor: float) -> None:
        for batch in self.batches() if factor != 1 else ():
            batch.replace_grad(batch.checked_grad() * factor)

    def unscale(self, factor: torch.Tensor, found_inf: torch.Tensor) -> None:
        """A GradScaler may come by way of several optimizers, but only the first counts."""
        for batch in self.batches():
            if not batch.is_unscaled:
                batch.replace_grad(batch.checked_grad() * factor)
                batch.is_unscaled = True

    def discard(self, by_dense_optimizer: Callable[[], bool]) -> None:
        """`dense.step(); dense.zero_grad()` leaves the gradients to the rows' own optimizer."""
        batches = self.batches()
        if any(batch.dense_has_stepped for batch in batches) and by_dense_optimizer():
            batches = [batch for batch in batches if not batch.dense_has_stepped]
        self.tape.discard_grads(batches)

    def note_dense_step(self) -> None:
        for batch in self.batches():
            batch.dense_has_stepped = self.tape.dense_has_stepped = True


@dataclass(eq=False)
class OptimizersGradient(Gradient):
    """Tells a GradScaler of an overflow on any rank, so that all ranks skip the step together."""

    was_clipped: bool = False

    def exists_anywhere(self) -> bool:
        return True

    def unscale(self, factor: torch.Tensor, found_inf: torch.Tensor) -> None:
        tape, store = self.tape, self.tape.store
        whole = Gradient(tape, lambda _: True)
        with tape.handle.failing_together(lib.ebb_all_reduce, None, 1):
            if self.was_clipped and not all(batch.is_unscaled for batch in whole.batches()):
                raise StateError(
                    "clip_grad_norm_ saw the rows' gradients while they were scaled: first call "
                    "scaler.unscale_() on this optimizer too"
                )
            whole.unscale(factor, found_inf)
            overflow = not all(batch.checked_grad().sum().isfinite() for batch in whole.batches())
        if tape.routed or (store.world_size > 1 and store.config["eviction"]["sync"] != "local"):
            overflow = bool(store.all_reduce([int(overflow)])[0])
        if overflow:
            found_inf.fill_(1.0)
            self.was_clipped = False
            tape.discard_grads(tape.pending)
            tape.release(vote(tape)[1])
            tape.step_ended()
