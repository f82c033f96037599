"""The batches of a store that wait for the optimizer, and the gradients that they have so far."""

import collections
import weakref
from dataclasses import dataclass

import torch

from .. import _abi
from .._abi import lib
from .._batch import Selection
from .._errors import StateError
from .._store import Store
from ._tensors import output_fields, stream

DEFAULT_MAX_PENDING = 256


@dataclass(eq=False)
class Pending:
    """An open batch. `selection` also stands for the module that opened it."""

    ticket: int
    selection: Selection
    shape: torch.Size
    grad: torch.Tensor | None = None
    grad_version: int = 0
    had_grad: bool = False
    graph_alive: bool = True
    open: bool = True

    def accumulate(self, grad: torch.Tensor) -> None:
        self.grad = grad if self.grad is None else self.checked_grad() + grad
        self.grad_version = self.grad._version
        self.had_grad = True

    def checked_grad(self) -> torch.Tensor:
        """The gradient is held, not copied, so its owner must have left it alone."""
        assert self.grad is not None
        if self.grad._version != self.grad_version:
            raise StateError(
                "the gradient of an embedding output was changed in place between backward() and "
                "Optimizer.step(): give backward() a tensor of its own"
            )
        return self.grad

    def struct(self, grad: torch.Tensor, **fields: object) -> _abi.Gradient:
        return _abi.Gradient(
            batch=self.ticket,
            stream=stream(grad),
            **output_fields(self.selection, grad),
            **fields,
        )


class Tape:
    """Shared by the modules and the optimizer of one store."""

    def __init__(self, store: Store) -> None:
        self.handle = store._handle
        self.device = torch.device(store.config["device"])
        # Routed ranks must keep the same batches open, so they release only in a step, by vote.
        self.routed = store.world_size > 1 and store.config["routing"] == "auto"
        # Stands for the rows in every graph. Not a leaf, so that autograd says if it will reach it.
        with torch.inference_mode(False), torch.enable_grad():
            self.anchor = torch.zeros((), device="cpu", requires_grad=True).clone()
        self.max_pending = DEFAULT_MAX_PENDING
        self.pending: list[Pending] = []
        self._since_step: collections.Counter[Selection] = collections.Counter()

    def make_room(self, selection: Selection) -> None:
        """Comes before each training forward."""
        self.release_dropped()
        if self._since_step[selection] >= self.max_pending:
            raise StateError(
                f"{self.max_pending} training passes over {selection.names} have had no "
                "ebbkv.torch.Optimizer.step(). The rows are not among the model's parameters(): "
                "create ebbkv.torch.Optimizer(store), and call its step() after backward(). To "
                "evaluate, use eval() or torch.no_grad(). To accumulate more, raise the "
                "Optimizer's max_pending."
            )

    def add(self, batch: Pending) -> None:
        self.pending.append(batch)
        self._since_step[batch.selection] += 1

    def release_dropped(self) -> None:
        if not self.routed:
            self.release([b for b in self.pending if not b.graph_alive and b.grad is None])

    def release(self, batches: list[Pending]) -> None:
        for batch in batches:
            self.handle.drop(batch.ticket)
            if not batch.had_grad and self._since_step[batch.selection] > 0:
                self._since_step[batch.selection] -= 1
        self.forget(batches)

    def forget(self, batches: list[Pending]) -> None:
        for batch in batches:
            batch.open, batch.grad = False, None
        if batches:
            self.pending = [batch for batch in self.pending if batch.open]

    def graph_dropped(self, batch: Pending) -> None:
        """Runs in a finalizer, on any thread, so it only sets a flag and queues a ticket."""
        batch.graph_alive = False
        if batch.open and batch.grad is None and not self.routed:
            self.handle.drop(batch.ticket)

    def step_ended(self) -> None:
        self._since_step = collections.Counter(batch.selection for batch in self.pending)

    def weight_grads(self, batch: Pending, grad: torch.Tensor, count: int) -> torch.Tensor:
        result = grad.new_empty(count)
        if count:
            struct = batch.struct(grad, weight_grads=result.data_ptr())
            self.handle.call(lib.ebb_weight_grads, struct)
        return result


_tapes: weakref.WeakKeyDictionary[Store, Tape] = weakref.WeakKeyDictionary()


def tape_of(store: Store) -> Tape:
    if not isinstance(store, Store):
        raise TypeError(f"expected an ebbkv.Store, not {type(store).__name__}")
    if store not in _tapes:
        _tapes[store] = Tape(store)
    return _tapes[store]
