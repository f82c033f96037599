"""Checks a call's tensors, and points the C structs at them."""

from dataclasses import dataclass

import torch

from .. import _abi
from .._batch import Selection
from .._errors import InvalidArgumentError


def _on_device(tensor: object, what: str, device: torch.device) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor):
        raise InvalidArgumentError(f"{what} must be a tensor, not {type(tensor).__name__}")
    if tensor.device != device:
        raise InvalidArgumentError(f"{what} is on {tensor.device}, but the store is on {device}")
    return tensor


def integers(tensor: object, what: str, device: torch.device) -> torch.Tensor:
    """Contiguous int64, in the same shape. Unsigned integers keep their bits."""
    values = _on_device(tensor, what, device)
    if values.dtype == torch.int64:
        return values.contiguous()
    if values.is_floating_point() or values.is_complex() or values.dtype == torch.bool:
        raise InvalidArgumentError(f"{what} must be integers, not {values.dtype}")
    if values.dtype == torch.uint64:
        values = values.view(torch.int64)
    return values.to(torch.int64).contiguous()


def per_id(tensor: object, what: str, ids: torch.Tensor) -> torch.Tensor | None:
    """Flat, contiguous float32, from a tensor that is shaped like `ids`."""
    if tensor is None:
        return None
    values = _on_device(tensor, what, ids.device)
    if values.shape != ids.shape:
        raise InvalidArgumentError(
            f"{what} must have the ids' shape {tuple(ids.shape)}, but has {tuple(values.shape)}"
        )
    return values.to(torch.float32).contiguous().view(-1)


def address(tensor: torch.Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def stream(tensor: torch.Tensor) -> int | None:
    return torch.cuda.current_stream(tensor.device).cuda_stream if tensor.is_cuda else None


@dataclass(frozen=True)
class Bags:
    """A call's input: pooled features, or one feature that is not pooled. All tensors are flat."""

    selection: Selection
    ids: torch.Tensor
    offsets: torch.Tensor
    weights: torch.Tensor | None = None
    scores: torch.Tensor | None = None

    def struct(self) -> _abi.Input:
        return self.selection.input(
            ids=address(self.ids),
            num_ids=self.ids.numel(),
            offsets=address(self.offsets),
            num_offsets=self.offsets.numel(),
            weights=address(self.weights),
            scores=address(self.scores),
            stream=stream(self.ids),
        )

    def empty_output(self) -> torch.Tensor:
        if self.selection.unpooled:
            shape = (self.ids.numel(), self.selection.unpooled[0].dim)
        else:
            shape = (self.selection.samples(self.offsets.numel()), self.selection.width)
        return torch.empty(shape, dtype=torch.float32, device=self.ids.device)


def output_fields(selection: Selection, tensor: torch.Tensor) -> dict[str, object]:
    """The fields that ebb_output and ebb_gradient share."""
    if selection.unpooled:
        return {"rows": selection.row_addresses({0: address(tensor)})}
    return {"pooled": address(tensor), "pooled_len": tensor.numel()}
