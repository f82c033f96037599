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


class _Train(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, _anchor: torch.Tensor, _weights: torch.Tensor | None, tape: Tape, bags: Bags
    ) -> torch.Tensor:
        output, ticket = bags.empty_output(), ctypes.c_uint64()

        def record() -> None:
            ctx.tape, ctx.num_ids = tape, bags.ids.numel()
            ctx.batch = Pending(ticket.value, bags.selection, output.shape)
            tape.add(ctx.batch)
            weakref.finalize(ctx, tape.graph_dropped, ctx.batch)

        struct = _abi.Output(**output_fields(bags.selection, output))
        tape.handle.call(lib.ebb_forward, bags.struct(), struct, ticket, on_success=record)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        tape, batch = ctx.tape, ctx.batch
        if not batch.open:
            raise StateError("backward() reached a batch that Optimizer.step() has already applied")
        grad = grad.contiguous()
        # autograd.grad() and backward(inputs=) leave the rows alone, like any other parameter.
        if torch._C._will_engine_execute_node(tape.anchor.grad_fn):
            batch.accumulate(grad)
        needs_weights = ctx.needs_input_grad[1]
        weight_grads = tape.weight_grads(batch, grad, ctx.num_ids) if needs_weights else None
        return None, weight_grads, None, None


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
    output: torch.Tensor = _Train.apply(tape.anchor, bags.weights, tape, bags)
    return output
