"""The batches of a store that wait for the optimizer, and the gradients that they have so far."""

import collections
import ctypes
import os
import uuid
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from .. import _abi
from .._abi import lib
from .._batch import Selection
from .._errors import StateError, UnsupportedError
from .._store import Store
from ._tensors import Bags, current_stream, output_fields, stream, take_from_stream

DEFAULT_MAX_PENDING = 256

_MAKE_AN_OPTIMIZER = (
    "Only ebbkv.torch.Optimizer updates rows: create ebbkv.torch.Optimizer(store, dense=optimizer) "
    "and call its step() after backward(). To keep the rows fixed, call requires_grad_(False)."
)


@dataclass(eq=False)
class Owner:
    """Stands for the module that opened a batch.

    Attributes:
        parameter: takes the rows' place in the graph, and says whether they train.
        refusal: why the rows must get no gradient, if they must not.
    """

    tables: list[str]
    parameter: torch.nn.Parameter
    refusal: str | None = None

    @property
    def trains(self) -> bool:
        with torch._C.DisableTorchFunctionSubclass():  # A stand-in's checks are slow.
            return self.parameter.requires_grad


@dataclass(eq=False)
class Pending:
    """An open batch."""

    ticket: int
    owner: Owner
    selection: Selection
    starts: tuple[int, ...]
    shape: torch.Size
    # The input of a pass in eval(), whose missing rows are created only if an update follows.
    uncreated: Bags | None = None
    grad: torch.Tensor | None = None
    grad_version: int = 0
    grad_stream: torch.cuda.Stream | None = None
    had_grad: bool = False
    is_unscaled: bool = False
    dense_has_stepped: bool = False
    graph_alive: bool = True
    open: bool = True

    def accumulate(self, grad: torch.Tensor) -> None:
        self.replace_grad(grad if self.grad is None else self.checked_grad() + grad)
        self.had_grad, self.is_unscaled, self.dense_has_stepped = True, False, False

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
        self.store: Store = weakref.proxy(store)
        self.handle = store._handle
        self.device = _device_of(store)
        self.on_gpu: bool = store.config["device"] != "cpu"
        self.features = store.features
        # A compiled or exported program finds its store by the token and the path.
        self.token = uuid.uuid4().hex
        self.path = os.path.realpath(store._path) if store._path else ""
        self.owners: list[Owner] = []
        # Routed ranks must keep the same batches open, so they release only in a step, by vote.
        self.routed = store.world_size > 1 and store.config["routing"] == "auto"
        self._shuns_other_ranks = store.world_size == 1 and store.config["routing"] == "auto"
        self.max_pending = DEFAULT_MAX_PENDING
        self.pending: list[Pending] = []
        self.frozen: weakref.WeakSet[Pending] = weakref.WeakSet()  # open for weights' gradients
        self.fused: weakref.WeakMethod[Callable[[], None]] | None = None
        self.has_optimizer = False
        self.dense_has_stepped = False
        self._since_step: dict[Owner, int] = collections.defaultdict(int)

    def __reduce__(self) -> tuple[Any, ...]:
        raise UnsupportedError(
            "a module whose rows are in a store cannot be pickled: save its state_dict(), or use "
            "ebbkv.torch.save"
        )

    def optimizer_made(self, max_pending: int) -> None:
        if self.fused:
            raise UnsupportedError(
                "these rows update during the backward pass: use the model's fused_optimizer"
            )
        self.max_pending, self.has_optimizer = max_pending, True

    def in_backward(self) -> None:
        """Has a fused optimizer, if there is one, update at the end of this backward pass."""
        if self.fused and (schedule := self.fused()):
            schedule()

    def check_training(self, owner: Owner) -> None:
        """Call before opening a batch whose rows may train."""
        self.release_dropped()
        if self._shuns_other_ranks and (world := dist.group.WORLD) and world.size() > 1:
            raise StateError(
                f"the job has {world.size()} ranks, but this store has one, so each rank "
                "would train rows of its own. Open it with comm=ebbkv.torch.Comm(), after "
                "init_process_group. If private rows are meant, set `routing: caller`"
            )
        if self.dense_has_stepped and not self.has_optimizer:
            raise StateError(
                f"an optimizer has stepped, but not {owner.tables}. {_MAKE_AN_OPTIMIZER}"
            )
        if self._since_step[owner] >= self.max_pending:
            raise StateError(
                f"{self.max_pending} training passes over {owner.tables} have had no "
                f"ebbkv.torch.Optimizer.step(). {_MAKE_AN_OPTIMIZER} To evaluate, use "
                "torch.no_grad(). To accumulate more, raise the Optimizer's max_pending."
            )

    def prefetch(self, bags: Bags) -> Bags:
        """Gives what the forward pass should use. On a GPU, keep it alive until then."""
        self.handle.call(lib.ebb_prefetch, bags.struct())
        return bags.as_prefetched() if self.on_gpu else bags

    def open(
        self, owner: Owner, bags: Bags, touch: bool, keep: Callable[[Pending], None]
    ) -> torch.Tensor:
        """Opens a batch, and hands it to `keep` even if a signal comes meanwhile."""
        output, ticket = bags.empty_output(), ctypes.c_uint64()
        struct = _abi.Output(**output_fields(bags.selection, bags.starts, output))

        def opened() -> None:
            keep(Pending(ticket.value, owner, bags.selection, bags.starts, output.shape))

        self.handle.call(lib.ebb_forward, bags.struct(touch), struct, ticket, on_success=opened)
        return output

    def create_rows(self, batch: Pending) -> None:
        """Opens a batch from eval() anew, as a training pass would have."""

        def replace(opened: Pending) -> None:
            self.handle.drop(batch.ticket)
            batch.ticket, batch.uncreated = opened.ticket, None

        if batch.uncreated:
            self.open(batch.owner, batch.uncreated, True, replace)

    def add(self, batch: Pending) -> None:
        self.pending.append(batch)
        self._since_step[batch.owner] += 1

    def discard_grads(self, batches: Iterable[Pending]) -> None:
        for batch in batches:
            batch.grad = None
        self.release_dropped()

    def release_dropped(self) -> None:
        if self.pending and not self.routed:
            self.release([b for b in self.pending if not b.graph_alive and b.grad is None])

    def release(self, batches: list[Pending]) -> None:
        for batch in batches:
            self.handle.drop(batch.ticket)
            awaited_a_step = batch.had_grad and not batch.uncreated
            if not awaited_a_step and self._since_step[batch.owner] > 0:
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
        self._since_step.clear()
        for batch in self.pending:
            self._since_step[batch.owner] += 1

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
