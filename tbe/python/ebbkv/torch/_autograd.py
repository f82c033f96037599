"""Lookups as autograd functions. Backward passes only collect gradients on the tape."""

import ctypes
import weakref
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from .. import _abi
from .._abi import lib
from .._errors import StateError
from ._tape import Pending, Tape
from ._tensors import Bags, output_fields


class _Arrival:
    """Holds a gradient from our backward until autograd reaches the anchor.

    The anchor is a leaf that stands for the rows. `torch.autograd.grad` and `backward(inputs=)`
    do not accumulate into it, so they leave the rows alone, as they leave any other parameter.
    """

    def __init__(self) -> None:
        self.batch: Pending | None = None
        self.grad: torch.Tensor | None = None

    def commit(self, _anchor: torch.Tensor) -> None:
        assert self.batch is not None and self.grad is not None
        self.batch.accumulate(self.grad)
        self.grad = None


class _Train(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        _anchor: torch.Tensor,
        _weights: torch.Tensor | None,
        tape: Tape,
        bags: Bags,
        arrival: _Arrival,
    ) -> torch.Tensor:
        output, ticket = bags.empty_output(), ctypes.c_uint64()
        try:
            struct = _abi.Output(**output_fields(bags.selection, output))
            tape.handle.call(lib.ebb_forward, bags.struct(), struct, ticket)
        finally:
            # Ctrl-C raises even from a call that succeeded.
            if ticket.value:
                arrival.batch = Pending(ticket.value, bags.selection, output.shape)
                tape.add(arrival.batch)
                weakref.finalize(ctx, tape.graph_dropped, arrival.batch)
        ctx.tape, ctx.arrival, ctx.num_ids = tape, arrival, bags.ids.numel()
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        batch = ctx.arrival.batch
        if not batch.open:
            raise StateError("backward() reached a batch that Optimizer.step() has already applied")
        ctx.arrival.grad = grad = grad.contiguous()
        needs_weights = ctx.needs_input_grad[1]
        weight_grads = ctx.tape.weight_grads(batch, grad, ctx.num_ids) if needs_weights else None
        return torch.zeros((), dtype=torch.float32, device="cpu"), weight_grads, None, None, None


class _Frozen(torch.autograd.Function):
    """A lookup keeps no rows to give the weights a gradient. Better to say so than give none."""

    @staticmethod
    def forward(ctx: Any, _weights: torch.Tensor, tape: Tape, bags: Bags) -> torch.Tensor:
        return _read(tape, bags)

    @staticmethod
    def backward(ctx: Any, _grad: torch.Tensor) -> None:
        raise StateError(
            "per-sample weights get no gradient from a module in eval(). To train them over fixed "
            "rows, keep the module in train() and set the table's lr to 0"
        )


def _read(tape: Tape, bags: Bags) -> torch.Tensor:
    output = bags.empty_output()
    struct = _abi.Output(**output_fields(bags.selection, output))
    tape.handle.call(lib.ebb_lookup, bags.struct(), struct)
    return output


def lookup(tape: Tape, bags: Bags) -> torch.Tensor:
    if bags.weights is not None and bags.weights.requires_grad:
        output: torch.Tensor = _Frozen.apply(bags.weights, tape, bags)
        return output
    return _read(tape, bags)


def forward(tape: Tape, bags: Bags) -> torch.Tensor:
    arrival = _Arrival()
    anchor = torch.zeros((), dtype=torch.float32, device="cpu", requires_grad=True)
    anchor.register_post_accumulate_grad_hook(arrival.commit)
    output: torch.Tensor = _Train.apply(anchor, bags.weights, tape, bags, arrival)
    return output
