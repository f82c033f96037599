"""The batches of a store that wait for the optimizer, and the gradients that they have so far."""

import collections
import os
import uuid
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from .. import _abi
from .._abi import lib
from .._batch import Selection
from .._calls import logger
from .._errors import StateError, UnsupportedError
from .._store import Store
from ._tensors import current_stream, output_fields, stream, take_from_stream

DEFAULT_MAX_PENDING = 256

# Passes before a warning that no step has come: with no optimizer, and with one that never stepped.
_PATIENCE_WITHOUT_OPTIMIZER, _PATIENCE_WITH_OPTIMIZER = 2, 32


@dataclass(eq=False)
class Owner:
    """Stands for the module that opened a batch."""

    names: list[str]
    requires_grad: bool = True
    parameter: torch.nn.Parameter | None = None  # if set, it decides `trains`
    trains_in_eval: bool = False

    @property
    def trains(self) -> bool:
        return self.requires_grad if self.parameter is None else self.parameter.requires_grad


@dataclass(eq=False)
class Pending:
    """An open batch."""

    ticket: int
    owner: Owner
    selection: Selection
    starts: tuple[int, ...]
    shape: torch.Size
    grad: torch.Tensor | None = None
    grad_version: int = 0
    grad_stream: torch.cuda.Stream | None = None
    had_grad: bool = False
    graph_alive: bool = True
    open: bool = True

    def accumulate(self, grad: torch.Tensor) -> None:
        self.replace_grad(grad if self.grad is None else self.checked_grad() + grad)
        self.had_grad = True

    def replace_grad(self, grad: torch.Tensor) -> None:
        self.grad, self.grad_version, self.grad_stream = grad, grad._version, current_stream(grad)

    def checked_grad(self) -> torch.Tensor:
        """The gradient, ready for the current stream. It is no copy, so a change is refused."""
        assert self.grad is not None
        if self.grad._version != self.grad_version:
            raise StateError(
                "the gradient of an embedding output was changed in place between backward() and "
                "Optimizer.step(): give backward() a tensor of its own"
            )
        take_from_stream(self.grad, self.grad_stream)
        return self.grad

    def struct(self, grad: torch.Tensor, **fields: object) -> _abi.Gradient:
        return _abi.Gradient(
            batch=self.ticket,
            stream=stream(grad),
            **output_fields(self.selection, self.starts, grad),
            **fields,
        )


def _device_of(store: Store) -> torch.device:
    return torch.device(store.config["device"])


class Tape:
    """Shared by the modules and the optimizer of one store."""

    def __init__(self, store: Store) -> None:
        self.handle = store._handle
        self.device = _device_of(store)
        self.features = store.features
        # A compiled or exported program finds its store by the token and the path.
        self.token = uuid.uuid4().hex
        self.path = os.path.realpath(store._path) if store._path else ""
        # Routed ranks must keep the same batches open, so they release only in a step, by vote.
        self.routed = store.world_size > 1 and store.config["routing"] == "auto"
        # Stands for the rows in every graph. Not a leaf, so that autograd says if it will reach it.
        with torch.inference_mode(False), torch.enable_grad():
            self.anchor: Any = torch.zeros((), device="cpu", requires_grad=True).clone()
        self.max_pending = DEFAULT_MAX_PENDING
        self.patience: int | None = _PATIENCE_WITHOUT_OPTIMIZER
        self.pending: list[Pending] = []
        self.frozen: weakref.WeakSet[Pending] = weakref.WeakSet()  # open for weights' gradients
        self.passed_in_eval: set[Owner] = set()  # since the last step, with autograd on
        self.fused: weakref.WeakMethod[Callable[[], None]] | None = None
        self._since_step: collections.Counter[Owner] = collections.Counter()
        self._has_had_gradients = False
        self._warned: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        raise UnsupportedError(
            "a module whose rows are in a store cannot be pickled: use ebbkv.torch.save, or "
            "store.checkpoint()"
        )

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning("%s", message)

    def optimizer_made(self, max_pending: int) -> None:
        if self.fused:
            raise UnsupportedError(
                "these rows update during the backward pass: use the model's fused_optimizer"
            )
        self.max_pending = max_pending
        if self.patience:
            self.patience = _PATIENCE_WITH_OPTIMIZER if max_pending == DEFAULT_MAX_PENDING else None

    def in_backward(self) -> None:
        """Has a fused optimizer, if there is one, update at the end of this backward pass."""
        self._has_had_gradients = True
        if self.fused and (schedule := self.fused()):
            schedule()

    def make_room(self, owner: Owner) -> None:
        """Call before each training forward. Warns of, or refuses, too many passes with no step."""
        self.release_dropped()
        passes = self._since_step[owner]
        if self.patience and passes >= self.patience and self._has_had_gradients:
            self.patience = None
            self.warn_once(
                f"{passes} training passes over {owner.names} have had no "
                "ebbkv.torch.Optimizer.step(), so the rows have learned nothing yet"
            )
        if passes >= self.max_pending:
            raise StateError(
                f"{self.max_pending} training passes over {owner.names} have had no "
                "ebbkv.torch.Optimizer.step(). The rows are not among the model's parameters(): "
                "create ebbkv.torch.Optimizer(store), and call its step() after backward(). To "
                "evaluate, use eval() or torch.no_grad(). To accumulate more, raise the "
                "Optimizer's max_pending."
            )

    def add(self, batch: Pending) -> None:
        self.pending.append(batch)
        self._since_step[batch.owner] += 1

    def discard_grads(self, owner: Owner | None = None) -> None:
        for batch in self.pending:
            if owner in (None, batch.owner):
                batch.grad = None
        self.release_dropped()

    def release_dropped(self) -> None:
        if not self.routed:
            self.release([b for b in self.pending if not b.graph_alive and b.grad is None])

    def release(self, batches: list[Pending]) -> None:
        for batch in batches:
            self.handle.drop(batch.ticket)
            if not batch.had_grad and self._since_step[batch.owner] > 0:
                self._since_step[batch.owner] -= 1
        self.forget(batches)

    def forget(self, batches: list[Pending]) -> None:
        for batch in batches:
            batch.open, batch.grad = False, None
        if batches:
            self.pending = [batch for batch in self.pending if batch.open]

    def graph_dropped(self, batch: Pending) -> None:
        """Runs in a finalizer, on any thread, so it only sets a flag and queues a ticket."""
        batch.graph_alive = False
        if batch.open and batch.grad is None and (not self.routed or batch in self.frozen):
            self.handle.drop(batch.ticket)

    def step_ended(self) -> None:
        for owner in self.passed_in_eval:
            if owner not in self._since_step and owner.trains:
                self.warn_once(
                    f"the rows of {owner.names} were used in eval(), where they get no gradient. "
                    "To train them, call train(). To freeze them, call requires_grad_(False)"
                )
        self.passed_in_eval.clear()
        self.patience = None
        self._since_step = collections.Counter(batch.owner for batch in self.pending)

    def weight_grads(self, batch: Pending, grad: torch.Tensor, count: int) -> torch.Tensor:
        result = grad.new_empty(count)
        if count:
            struct = batch.struct(grad, weight_grads=result.data_ptr())
            self.handle.call(lib.ebb_weight_grads, struct)
        return result


_tapes: weakref.WeakKeyDictionary[Store, Tape] = weakref.WeakKeyDictionary()


def tape_of(store: Store) -> Tape:
    if not isinstance(store, Store):
        raise UnsupportedError(
            f"expected an ebbkv.Store, not {type(store).__name__}: the store's config has the "
            "table's dim, and there is no number of rows to give"
        )
    if store not in _tapes:
        _tapes[store] = Tape(store)
    return _tapes[store]


def open_tapes() -> list[Tape]:
    return [tape for tape in _tapes.values() if tape.handle.usable]
