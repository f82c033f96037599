"""Lookups as autograd functions. Backward passes only collect gradients on the tape."""

import ctypes
import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from .. import _abi
from .._abi import lib
from .._errors import StateError, UnsupportedError
from ._parameter import RowsParameter
from ._tape import Owner, Pending, Tape
from ._tensors import Bags, output_fields, with_padding


def read(tape: Tape, bags: Bags) -> torch.Tensor:
    output = bags.empty_output()
    struct = _abi.Output(**output_fields(bags.selection, bags.starts, output))
    tape.handle.call(lib.ebb_lookup, bags.struct(), struct)
    return output


def _open(
    tape: Tape, owner: Owner, bags: Bags, touch: bool, keep: Callable[[Pending], None]
) -> torch.Tensor:
    output, ticket = bags.empty_output(), ctypes.c_uint64()
    struct = _abi.Output(**output_fields(bags.selection, bags.starts, output))

    def opened() -> None:
        keep(Pending(ticket.value, owner, bags.selection, bags.starts, output.shape))

    tape.handle.call(lib.ebb_forward, bags.struct(touch), struct, ticket, on_success=opened)
    return output


def _reaches_rows(ctx: Any, tape: Tape, owner: Owner) -> bool:
    """autograd.grad() and backward(inputs=) leave the rows alone, like any other parameter."""
    if not ctx.needs_input_grad[0] or not owner.trains:
        return False
    if not isinstance(owner.parameter, RowsParameter):
        return bool(torch._C._will_engine_execute_node(tape.anchor.grad_fn))
    try:
        return bool(torch._C._will_engine_execute_node(ctx.next_functions[0][0]))
    except RuntimeError:
        raise UnsupportedError(
            "autograd.grad() cannot return the rows' gradient: ask it for that of the output"
        ) from None


def _stand_in(tape: Tape, owner: Owner) -> torch.Tensor | None:
    """What takes the rows' place in the graph."""
    if not owner.trains:
        return None
    return owner.parameter if isinstance(owner.parameter, RowsParameter) else tape.anchor


def _collect(ctx: Any, batch: Pending, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    tape, owner = ctx.tape, batch.owner
    grad, empty = grad.contiguous(), None
    if _reaches_rows(ctx, tape, owner):
        tape.in_backward()
        batch.accumulate(grad)
        if isinstance(owner.parameter, RowsParameter):
            empty = owner.parameter.new_empty(0)  # DDP waits for every parameter's gradient
    needs_weights = ctx.needs_input_grad[1]
    return empty, tape.weight_grads(batch, grad, ctx.num_ids) if needs_weights else None, None


@dataclasses.dataclass
class _Call:
    tape: Tape
    owner: Owner
    bags: Bags
    touch: bool = False


class _Train(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, stand_in: torch.Tensor | None, _weights: torch.Tensor | None, call: _Call
    ) -> torch.Tensor:
        tape = call.tape

        def keep(batch: Pending) -> None:
            ctx.tape, ctx.batch, ctx.num_ids = tape, batch, call.bags.ids.numel()
            (tape.frozen if stand_in is None else tape).add(batch)
            weakref.finalize(ctx, tape.graph_dropped, batch)

        return _open(tape, call.owner, call.bags, call.touch, keep)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if not ctx.batch.open:
            raise StateError(
                "backward() reached a batch that an update has already applied, or that load() "
                "has closed: run the forward pass again"
            )
        return _collect(ctx, ctx.batch, grad)


class _Eval(torch.autograd.Function):
    """A lookup that opens its batch only if a gradient comes, which is rare in eval()."""

    @staticmethod
    def forward(
        ctx: Any, _stand_in: torch.Tensor | None, _weights: torch.Tensor | None, call: _Call
    ) -> torch.Tensor:
        bags = call.bags
        ctx.tape, ctx.call, ctx.num_ids = call.tape, call, bags.ids.numel()
        ctx.save_for_backward(bags.ids, bags.offsets, bags.weights)
        return read(call.tape, bags)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        call = ctx.call
        if not call.owner.trains_in_eval:
            raise StateError(
                "a module in eval() gives no gradient here. Call train(). To train per-sample "
                "weights over fixed rows, also call requires_grad_(False)"
            )
        ids, offsets, weights = ctx.saved_tensors
        bags = dataclasses.replace(call.bags, ids=ids, offsets=offsets, weights=weights)
        _open(call.tape, call.owner, bags, False, call.tape.add)
        batch = call.tape.pending[-1]
        batch.graph_alive = False
        return _collect(ctx, batch, grad)


def _is_first_checkpointed_pass() -> bool:
    """Reentrant checkpointing first runs inside an autograd function, which is not `no_grad`."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def _refuse_tracers() -> None:
    if (
        torch._C._is_tracing()
        or torch.fx._symbolic_trace.is_fx_symbolic_tracing()
        or torch.compiler.is_exporting()
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
    ):
        raise UnsupportedError(
            "a trace would hold its example's rows. Call eval(), and use torch.export or "
            "torch.compile"
        )
    if torch._C._are_functorch_transforms_active():
        raise UnsupportedError(
            "torch.func cannot transform a lookup: look the rows up first, and pass them in"
        )


def _train(tape: Tape, owner: Owner, prepare: Callable[[], Bags], touch: bool) -> torch.Tensor:
    with tape.handle.failing_together(lib.ebb_forward, None, None, None):
        bags, kept = prepare().without_padding()
        tape.make_room(owner)
    if torch._C._current_graph_task_id() != -1:
        # Activation checkpointing runs the pass again, inside the backward pass.
        tape.in_backward()
        touch = False
    stand_in = _stand_in(tape, owner)
    weights_train = bags.weights is not None and bags.weights.requires_grad
    if torch.is_grad_enabled() and (stand_in is not None or weights_train):
        output = _Train.apply(stand_in, bags.weights, _Call(tape, owner, bags, touch))
    else:
        output = _open(tape, owner, bags, touch, lambda batch: tape.handle.drop(batch.ticket))
    return with_padding(output, kept)


def _look_up(tape: Tape, owner: Owner, prepare: Callable[[], Bags]) -> torch.Tensor:
    with tape.handle.failing_together(lib.ebb_lookup, None, None):
        bags, kept = dataclasses.replace(prepare(), scores=None).without_padding()
    if not torch.is_grad_enabled():
        return with_padding(read(tape, bags), kept)
    if not owner.trains_in_eval:
        tape.passed_in_eval.add(owner)
    stand_in = _stand_in(tape, owner) if owner.trains_in_eval else None
    if stand_in is None and (bags.weights is None or not bags.weights.requires_grad):
        return with_padding(read(tape, bags), kept)
    return with_padding(_Eval.apply(stand_in, bags.weights, _Call(tape, owner, bags)), kept)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def embed(
    tape: Tape, owner: Owner, prepare: Callable[[], Bags], training: bool, touch: bool
) -> torch.Tensor:
    """Calls `prepare` itself, so that bad input on one rank is an error on all."""
    _refuse_tracers()
    if training and (torch.is_grad_enabled() or _is_first_checkpointed_pass()):
        return _train(tape, owner, prepare, touch)
    return _look_up(tape, owner, prepare)
