"""Lookups as autograd functions. Backward passes only collect gradients on the tape."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from .. import _abi
from .._abi import lib
from .._errors import ConfigError, StateError, UnsupportedError
from ._tape import Owner, Pending, Tape
from ._tensors import Bags, output_fields, with_padding


def read(tape: Tape, bags: Bags) -> torch.Tensor:
    output = bags.empty_output()
    struct = _abi.Output(**output_fields(bags.selection, bags.starts, output))
    tape.handle.call(lib.ebb_lookup, bags.struct(), struct)
    return output


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def reaches(node: Any) -> bool:
    """autograd.grad() and backward(inputs=) leave the rows alone, like any other parameter."""
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:
        raise UnsupportedError(
            "autograd.grad() cannot return the rows' gradient: ask it for that of the output"
        ) from None


def open_in_backward(tape: Tape, owner: Owner, bags: Bags, creates: bool) -> Pending:
    """For a pass in eval(), and for a second backward pass after an update has closed the batch."""
    tape.open(owner, bags, False, tape.add)
    batch = tape.pending[-1]
    batch.graph_alive, batch.uncreated = False, bags.copy() if creates else None
    return batch


def collect(tape: Tape, batch: Pending, grad: torch.Tensor) -> None:
    if batch.owner.refusal:
        raise ConfigError(batch.owner.refusal)
    tape.in_backward()
    batch.accumulate(grad)


@dataclasses.dataclass
class _Call:
    tape: Tape
    owner: Owner
    bags: Bags
    training: bool
    touch: bool


@dataclasses.dataclass
class _GraphWatch:
    """Lives as long as its batch's node in the graph."""

    tape: Tape
    batch: Pending

    def __del__(self) -> None:
        self.tape.graph_dropped(self.batch)


class _Lookup(torch.autograd.Function):
    """In eval(), where a gradient is rare, the batch opens only if one comes."""

    @staticmethod
    def forward(
        ctx: Any, stand_in: torch.Tensor | None, _weights: torch.Tensor | None, call: _Call
    ) -> torch.Tensor:
        tape, bags = call.tape, call.bags
        ctx.call, ctx.batch = call, None
        ctx.versions = bags.versions()

        def keep(batch: Pending) -> None:
            ctx.batch = batch
            (tape.frozen if stand_in is None else tape).add(batch)
            ctx.watch = _GraphWatch(tape, batch)

        return tape.open(call.owner, bags, call.touch, keep) if call.training else read(tape, bags)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        # The wrapper is slow, and does something only under create_graph=True.
        return (once_differentiable(_backward) if torch.is_grad_enabled() else _backward)(ctx, grad)


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    call, batch, grad = ctx.call, ctx.batch, grad.contiguous()
    tape, owner, bags = call.tape, call.owner, call.bags
    trains = ctx.needs_input_grad[0] and owner.trains and reaches(ctx.next_functions[0][0])
    needs_weights = ctx.needs_input_grad[1]
    if not trains and not needs_weights:
        return None, None, None
    if trains:
        tape.in_backward()
    if batch is None or not batch.open:
        with tape.handle.failing_together(lib.ebb_forward, None, None, None):
            bags.check_versions(ctx.versions)
            if trains:
                tape.check_training(owner)
        batch = open_in_backward(tape, owner, bags, trains and call.touch and not call.training)
    if trains:
        collect(tape, batch, grad)
    # DDP waits for every parameter's gradient. A fused table's weight gets none.
    empty = grad.new_empty(0) if trains and not tape.fused else None
    weight_grads = tape.weight_grads(batch, grad, bags.ids.numel()) if needs_weights else None
    if batch is not ctx.batch and not trains:
        tape.release([batch])
    return empty, weight_grads, None


def _is_first_checkpointed_pass() -> bool:
    """Reentrant checkpointing first runs inside an autograd function, which is not `no_grad`."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def is_training_pass(training: bool) -> bool:
    return training and (torch.is_grad_enabled() or _is_first_checkpointed_pass())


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


@torch.compiler.disable  # type: ignore[untyped-decorator]
def embed(
    tape: Tape, owner: Owner, prepare: Callable[[], Bags], training: bool, touch: bool
) -> torch.Tensor:
    """Calls `prepare` itself, so that bad input on one rank is an error on all."""
    _refuse_tracers()
    training, stand_in = is_training_pass(training), owner.parameter if owner.trains else None
    if training and tape.handle.readonly:
        raise StateError(
            "the module is in training mode, which creates rows, but its store is readonly: call "
            "the model's eval()"
        )
    call = (lib.ebb_forward, None, None, None) if training else (lib.ebb_lookup, None, None)
    with tape.handle.failing_together(*call):
        bags = prepare() if training else dataclasses.replace(prepare(), scores=None)
        bags, kept = bags.without_padding()
        if training and stand_in is not None:
            tape.check_training(owner)
    if training and is_in_backward():  # Activation checkpointing runs the pass again.
        tape.in_backward()
        touch = False
    weights_train = bags.weights is not None and bags.weights.requires_grad
    if torch.is_grad_enabled() and (stand_in is not None or weights_train):
        output = _Lookup.apply(stand_in, bags.weights, _Call(tape, owner, bags, training, touch))
    elif training:
        output = tape.open(owner, bags, touch, lambda batch: tape.handle.drop(batch.ticket))
    else:
        output = read(tape, bags)
    return with_padding(output, kept)
