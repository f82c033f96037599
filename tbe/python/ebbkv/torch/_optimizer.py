"""Applies the gradients that the modules have collected, and ends the store's step."""

import collections
import math
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch

from .._abi import lib
from .._arguments import real, whole
from .._errors import InvalidArgumentError, NotFiniteError, StateError, UnsupportedError
from .._store import Store
from ._parameter import RowsParameter
from ._scaling import ScaleProbe
from ._tape import DEFAULT_MAX_PENDING
from ._update import Updater


class _NoState(collections.defaultdict[torch.Tensor, Any]):
    """The rows' optimizer state is in the store."""

    def __bool__(self) -> bool:
        # get_state_dict and set_state_dict call only this before they would raise a KeyError.
        if sys._getframe(1).f_globals["__name__"] == "torch.distributed.checkpoint.state_dict":
            raise UnsupportedError(
                "get_state_dict and set_state_dict take only optimizers of a model's parameters. "
                "Leave this one out, and put it in the state for ebbkv.torch.save and load"
            )
        return False


def _inherited_rates(store: Store) -> list[str]:
    """Describes the tables whose rate is still a checkpoint's, and not the config's."""
    configured = {entry["name"]: entry["optimizer"]["lr"] for entry in store.config["tables"]}
    return [
        f"{name!r} at lr {table.lr:g}, not its config's {configured[name]:g}"
        for name, table in store.tables.items()
        if table.lr != configured[name] and table.lr == store._tables[name].lr
    ]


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
        self._updater = Updater(store)
        self._tape = self._updater.tape
        self._tape.optimizer_made(whole(max_pending, "max_pending", 1))
        self._table_count = len(store._tables)
        groups = [
            {
                "params": [torch.zeros((), dtype=torch.float32, device=self._tape.device)],
                "table": name,
                "lr": table.lr,
            }
            for name, table in store.tables.items()
        ]
        super().__init__(groups, {"lr": groups[0]["lr"]})
        self.state = _NoState(dict)
        self._attach_probe()
        self._clipped_as_given = False
        self._inherited_rates = _inherited_rates(store)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if len(self.param_groups) == self._table_count:
            raise InvalidArgumentError("this optimizer updates rows only: give parameters another")
        super().add_param_group(param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.state = _NoState(dict)
        self._inherited_rates = []

    def _attach_probe(self) -> None:
        self._probe = ScaleProbe.one(self._tape.device)
        self.param_groups[0]["params"][0].grad = self._probe

    def _scaled(self) -> bool:
        """Whether a GradScaler has unscaled or is running this step."""
        return hasattr(self, "found_inf") or self._probe.found_inf is not None

    def _grad_scale(self) -> float:
        # A scaler sets grad_scale, unless its unscale_() has already divided the probe.
        loss_scale = getattr(self, "grad_scale", None)
        return float(self._probe) / (1.0 if loss_scale is None else float(loss_scale))

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discards the gradients collected since the last step, as `step` itself does."""
        self._tape.discard_grads()
        self._clipped_as_given = False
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

    def _check_step(self) -> None:
        if self._inherited_rates:
            self._tape.warn_once(
                f"the checkpoint left table {'; '.join(self._inherited_rates)}. To go on with a "
                "schedule, load the optimizer's state_dict. To start a new one, call store.set_lr "
                "before creating the Optimizer"
            )
            self._inherited_rates = []
        clipped_as_given, self._clipped_as_given = self._clipped_as_given, False
        if clipped_as_given and self._scaled():
            raise StateError(
                "clip_grad_norm_ saw the rows' gradients while they were scaled: first call "
                "scaler.unscale_() on this optimizer too"
            )

    def _update(self) -> bool:
        """Returns whether the step counts. As in PyTorch's Adam, an overflowed step does not."""
        tape, updater, scaled = self._tape, self._updater, self._scaled()
        with tape.handle.failing_together(lib.ebb_all_reduce, None, 1):
            self._check_step()
            updater.send_learning_rates((group["table"], group) for group in self.param_groups)
            grads = updater.checked_grads()
            # On a GPU the store would report an overflow only in a later call.
            overflow = scaled and not all(torch.isfinite(grad.sum()) for grad in grads)
        batches, dropped, overflow = updater.agree(overflow, scaled)
        step_counts = not overflow
        try:
            if not overflow:
                updater.apply(batches, self._grad_scale() if scaled else 1.0)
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

    def _rows_norm(self) -> float:
        with self._tape.handle.failing_together(lib.ebb_all_reduce, None, 1):
            self._updater.checked_grads()
        self._clipped_as_given = not self._scaled()
        try:
            return self._updater.norm(self._updater.agree()[0]) * self._grad_scale()
        except NotFiniteError:
            return math.inf

    def _scale_rows(self, factor: float) -> None:
        for batch in self._tape.pending:
            if batch.grad is not None:
                batch.replace_grad(batch.grad * factor)


@torch.no_grad()
def clip_grad_norm_(
    parameters: torch.Tensor | Iterable[torch.Tensor],
    max_norm: float,
    *,
    optimizer: Optimizer | Iterable[Optimizer],
) -> torch.Tensor:
    """As PyTorch's, with one L2 norm over the gradients of `parameters` and of all ranks' rows.

    Every rank must call it. It returns that norm. With several stores, give each one's optimizer.
    """
    optimizers = list(optimizer) if isinstance(optimizer, Iterable) else [optimizer]
    if not all(isinstance(each, Optimizer) for each in optimizers):
        raise UnsupportedError(
            "optimizer must be an ebbkv.torch.Optimizer. The sharders' tables are updated during "
            "the backward pass, before any norm is known: clip in a hook on their output"
        )
    limit = real(max_norm, "max_norm")
    given = [parameters] if isinstance(parameters, torch.Tensor) else parameters
    dense = [p for p in given if not isinstance(p, RowsParameter)]
    dense_norm = torch.nn.utils.get_total_norm([p.grad for p in dense if p.grad is not None])
    rows_norm = math.hypot(*(each._rows_norm() for each in optimizers))
    total: torch.Tensor = (dense_norm.double().square() + rows_norm**2).sqrt().float()
    torch.nn.utils.clip_grads_with_norm_(dense, limit, total)
    factor = float(limit / (total + 1e-6))
    if not factor >= 1:
        for each in optimizers:
            each._scale_rows(factor)
    return total
