"""The lookup as a custom operator, for torch.compile and torch.export."""

import torch

from .._abi import lib
from .._batch import Selection
from .._errors import StateError
from . import _autograd
from ._tape import Tape, open_tapes
from ._tensors import Bags, with_padding

_SEPARATOR = "\n"  # no feature's name has a control character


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


@torch.library.custom_op("ebbkv::lookup", mutates_args=())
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
        selection = Selection(tape.features, features.split(_SEPARATOR))
        if (
            selection.width if pooled else sum(f.dim for f in selection.unpooled.values())
        ) != width:
            raise StateError(f"the store's features {selection.names} are not the model's")
        weights = None if weights is None else weights.contiguous()
        given = Bags(selection, ids.contiguous(), offsets.contiguous(), weights, padding=padding)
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


def lookup(tape: Tape, bags: Bags) -> torch.Tensor:
    """Takes pooled features, or one that is not pooled."""
    selection = bags.selection
    pooled = not selection.unpooled
    width = selection.width if pooled else selection.unpooled[0].dim
    where = tape.token, tape.path, _SEPARATOR.join(selection.names)
    output: torch.Tensor = _lookup(
        bags.ids, bags.offsets, bags.weights, *where, bags.padding, width, pooled
    )
    return output
