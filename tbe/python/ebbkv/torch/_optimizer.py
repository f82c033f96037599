"""Applies the gradients that the modules have collected, and ends the store's step."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .. import _abi
from .._abi import lib
from .._arguments import whole
from .._errors import InvalidArgumentError, NotFiniteError
from .._store import Store
from ._scaling import ScaleProbe
from ._tape import DEFAULT_MAX_PENDING, Pending, tape_of


class Optimizer(torch.optim.Optimizer):
    """Updates the rows of every module on `store`, with the optimizer in the store's config.

    It has a parameter group for each table, in config order, with the keys `table` and `lr`.

    Args:
        max_pending: how many training passes one module may make between two steps. One more is
            taken for a forgotten `step`, and raises.
    """

    # A GradScaler then calls step() on every rank, overflow or not, so the ranks stay together.
    _step_supports_amp_scaling = True

    def __init__(self, store: Store, *, max_pending: int = DEFAULT_MAX_PENDING) -> None:
        self.store = store
        self._tape = tape_of(store)
        self._tape.max_pending = whole(max_pending, "max_pending", 1)
        self._lr_in_store = {name: table.lr for name, table in store.tables.items()}
        groups = [
            {
                "params": [torch.zeros((), dtype=torch.float32, device="cpu")],
                "table": name,
                "lr": lr,
            }
            for name, lr in self._lr_in_store.items()
        ]
        super().__init__(groups, {"lr": groups[0]["lr"]})
        self._attach_probe()
        self._lockstep = store.world_size > 1 and store.config["eviction"]["sync"] != "local"

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if len(self.param_groups) == len(self._lr_in_store):
            raise InvalidArgumentError("this optimizer updates rows only: give parameters another")
        super().add_param_group(param_group)

    def _attach_probe(self) -> None:
        self._probe = ScaleProbe.one()
        self.param_groups[0]["params"][0].grad = self._probe

    def _scaled(self) -> bool:
        """Whether a GradScaler has had a hand in this step."""
        return hasattr(self, "found_inf") or self._probe.found_inf is not None

    def _grad_scale(self) -> float:
        # A scaler sets grad_scale, unless its unscale_() has already divided the probe.
        loss_scale = getattr(self, "grad_scale", None)
        return float(self._probe) / (1.0 if loss_scale is None else float(loss_scale))

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discards the gradients collected since the last step, as `step` itself does."""
        for batch in self._tape.pending:
            batch.grad = None
        self._tape.release_dropped()
        if self._scaled():
            self._attach_probe()

    def step(self, closure: Callable[[], Any] | None = None, *, now: float | None = None) -> Any:
        """Updates each row once, then calls `store.step(now)`. Every rank must call it.

        Returns whether an eviction round starts here or, given a closure, what that returns.
        A gradient that is not finite, on any rank, discards the step's gradients on all. That
        raises NotFiniteError, unless a GradScaler made the call.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        round_started = self._update() and self.store.step(now)
        return round_started if closure is None else loss

    def _update(self) -> bool:
        """Returns whether the step counts. As in PyTorch's Adam, one that overflowed does not."""
        tape, scaled = self._tape, self._scaled()
        with tape.handle.failing_together(lib.ebb_all_reduce, None, 1):
            self._send_learning_rates()
            grads = [batch.checked_grad() for batch in tape.pending if batch.grad is not None]
            # On a GPU the store would report it only in a later call.
            overflow = scaled and not all(torch.isfinite(grad.sum()) for grad in grads)
        batches, dropped, overflow = self._agree(overflow, scaled)
        step_counts = not overflow
        try:
            if not overflow:
                self._apply(batches, self._grad_scale() if scaled else 1.0)
        except NotFiniteError:
            overflow = True
            if not scaled:
                raise
        finally:
            if overflow:
                self._probe.report_overflow()
                dropped += batches
            tape.release(dropped)
            tape.step_ended()
            if scaled:
                self._attach_probe()
        return step_counts

    def _send_learning_rates(self) -> None:
        for group in self.param_groups:
            table, lr = group["table"], float(group["lr"])
            if lr != self._lr_in_store.get(table):
                self.store.set_lr(lr, table)
                self._lr_in_store[table] = lr

    def _agree(self, overflow: bool, scaled: bool) -> tuple[list[Pending], list[Pending], bool]:
        """The batches with a gradient on any rank, those that can get none, and any overflow."""
        pending = self._tape.pending
        votes: list[list[int]] = [[overflow, 0]]
        votes += ([batch.grad is not None, batch.graph_alive] for batch in pending)
        if self._tape.routed:
            votes = self.store.all_reduce(np.array(votes, np.int64).ravel()).reshape(-1, 2).tolist()
        elif scaled and self._lockstep:
            votes[0] = self.store.all_reduce(np.array(votes[0], np.int64)).tolist()
        ballots = list(zip(pending, votes[1:], strict=True))
        return (
            [batch for batch, (has_grad, _) in ballots if has_grad],
            [batch for batch, (has_grad, alive) in ballots if not has_grad and not alive],
            bool(votes[0][0]),
        )

    def _apply(self, batches: list[Pending], scale: float) -> None:
        if not batches:
            return
        tape = self._tape
        grads = [
            torch.zeros(batch.shape, dtype=torch.float32, device=tape.device)
            if batch.grad is None
            else batch.grad
            for batch in batches
        ]
        structs = (_abi.Gradient * len(batches))(*map(Pending.struct, batches, grads))
        tape.handle.call(
            lib.ebb_backward, structs, len(batches), scale, on_success=lambda: tape.forget(batches)
        )
