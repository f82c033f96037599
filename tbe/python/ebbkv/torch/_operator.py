"""The lookup as a custom operator, for torch.compile and torch.export."""

from typing import Any

import torch

from .._abi import lib
from .._batch import Selection
from .._errors import StateError
from . import _autograd
from ._tape import Tape, open_tapes
from ._tensors import Bags, with_padding

_SEPARATOR = "\n"  # no feature's name has a control character
# A call waits for the GPU and reads counts back, which a CUDA graph cannot capture.
_TAGS = (torch.Tag.cudagraph_unsafe,)


def _find(token: str, path: str) -> Tape:
    """A program that outlives its store goes on with another on the same path."""
    tapes = open_tapes()
    found = [t for t in tapes if t.token == token] or [t for t in tapes if path and t.path == path]
    if len(found) != 1:
        raise StateError(
            "the store of this compiled or exported model is not open in this process"
            + (f": open one store on {path}, and create any module on it" if path else "")
        )
    return found[0]


def _bags(tape: Tape, features: str, padding: int | None, *tensors: Any) -> Bags:
    contiguous: list[Any] = [t if t is None else t.contiguous() for t in tensors]
    ids, offsets, weights = contiguous
    selection = Selection(tape.features, features.split(_SEPARATOR))
    return Bags(selection, ids, offsets, weights, padding=padding)


@torch.library.custom_op("ebbkv::lookup", mutates_args=(), tags=_TAGS)
def _lookup(
    ids: torch.Tensor,
    offsets: torch.Tensor,
    weights: torch.Tensor | None,
    token: str,
    path: str,
    features: str,
    padding: int | None,
    width: int,
    pooled: bool,
) -> torch.Tensor:
    tape = _find(token, path)
    with tape.handle.failing_together(lib.ebb_lookup, None, None):
        given = _bags(tape, features, padding, ids, offsets, weights)
        selection = given.selection
        if (
            selection.width if pooled else sum(f.dim for f in selection.unpooled.values())
        ) != width:
            raise StateError(f"the store's features {selection.names} are not the model's")
        bags, kept = given.without_padding()
    return with_padding(_autograd.read(tape, bags), kept)


@_lookup.register_fake
def _(
    ids: torch.Tensor,
    offsets: torch.Tensor,
    weights: torch.Tensor | None,
    token: str,
    path: str,
    features: str,
    padding: int | None,
    width: int,
    pooled: bool,
) -> torch.Tensor:
    rows = (offsets.shape[0] - 1) // (features.count(_SEPARATOR) + 1) if pooled else ids.shape[0]
    return ids.new_empty((rows, width), dtype=torch.float32)


def _node_of(parameter: torch.Tensor) -> Any:
    with torch.inference_mode(False):  # An operator runs with autograd turned off.
        return torch.autograd.graph.get_gradient_edge(parameter).node


@torch.library.custom_op("ebbkv::collect", mutates_args=(), tags=_TAGS)
def _collect(
    grad: torch.Tensor,
    ids: torch.Tensor,
    offsets: torch.Tensor,
    weights: torch.Tensor | None,
    token: str,
    features: str,
    padding: int | None,
    owner_index: int,
    touch: bool,
) -> torch.Tensor:
    """Puts the gradient of a lookup on the tape, and returns that of the stand-in."""
    tape = _find(token, "")
    owner = tape.owners[owner_index]
    if owner.trains and _autograd.reaches(_node_of(owner.parameter)):
        with tape.handle.failing_together(lib.ebb_forward, None, None, None):
            tape.check_training(owner)
            bags, kept = _bags(tape, features, padding, ids, offsets, weights).without_padding()
        # The compiled graph may reuse the gradient's memory once this returns.
        own = grad.clone(memory_format=torch.contiguous_format) if kept is None else grad[kept]
        _autograd.collect(tape, _autograd.open_in_backward(tape, owner, bags, touch), own)
    return grad.new_zeros(())


@_collect.register_fake
def _(grad: torch.Tensor, *_: Any) -> torch.Tensor:
    return grad.new_zeros(())


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        _stand_in: Any,
        ids: Any,
        offsets: Any,
        weights: Any,
        reading: Any,
        collecting: Any,
    ) -> Any:
        ctx.save_for_backward(ids, offsets, weights)
        ctx.collecting = collecting
        return _lookup(ids, offsets, weights, *reading)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return _collect(grad, *ctx.saved_tensors, *ctx.collecting), None, None, None, None, None


def lookup(
    tape: Tape, bags: Bags, owner_index: int | None = None, touch: bool = True
) -> torch.Tensor:
    """Takes pooled features, or one that is not pooled. With an owner, its rows get a gradient."""
    selection = bags.selection
    pooled, features = not selection.unpooled, _SEPARATOR.join(selection.names)
    width = selection.width if pooled else selection.unpooled[0].dim
    tensors = bags.ids, bags.offsets, bags.weights
    reading = tape.token, tape.path, features, bags.padding, width, pooled
    output: torch.Tensor
    if owner_index is None:
        output = _lookup(*tensors, *reading)
    else:
        collecting = tape.token, features, bags.padding, owner_index, touch
        # A plain number, since a compiler may overlook a subclass and fold an empty tensor away.
        stand_in = tape.owners[owner_index].parameter.sum()
        output = _Differentiable.apply(stand_in, *tensors, reading, collecting)
    return output
