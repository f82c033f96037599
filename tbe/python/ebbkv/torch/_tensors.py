"""Checks a call's tensors, and points the C structs at them."""

from dataclasses import dataclass, replace

import torch

from .. import _abi
from .._batch import Selection
from .._errors import InvalidArgumentError, StateError


def _on_device(tensor: object, what: str, device: torch.device) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor):
        raise InvalidArgumentError(f"{what} must be a tensor, not {type(tensor).__name__}")
    if tensor.is_nested:
        raise InvalidArgumentError(f"{what} may be nested only if the ids are, and jagged")
    if tensor.device != device:
        raise InvalidArgumentError(f"{what} is on {tensor.device}, but the store is on {device}")
    return tensor


def integers(tensor: object, what: str, device: torch.device) -> torch.Tensor:
    """Contiguous int64, in the same shape. Unsigned integers keep their bits."""
    values = _on_device(tensor, what, device)
    if values.dtype == torch.int64:
        return values.contiguous()
    is_whole = not (values.is_floating_point() or values.is_complex() or values.dtype == torch.bool)
    if not is_whole and values.numel():  # torch.tensor([]) is float32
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


def current_stream(tensor: torch.Tensor) -> torch.cuda.Stream | None:
    return torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None


def stream(tensor: torch.Tensor) -> int | None:
    current = current_stream(tensor)
    return None if current is None else current.cuda_stream


def take_from_stream(tensor: torch.Tensor, source: torch.cuda.Stream | None) -> None:
    """Has the current stream wait for the tensor, and keeps its memory while it is used."""
    current = current_stream(tensor)
    if current is not None and source is not None and current != source:
        current.wait_stream(source)
        tensor.record_stream(current)


@dataclass(frozen=True)
class Bags:
    """A call's input: features that are all pooled, or none. All tensors are flat.

    Features that are not pooled have one dim, and share one output with a row for each id.
    """

    selection: Selection
    ids: torch.Tensor
    offsets: torch.Tensor
    weights: torch.Tensor | None = None
    scores: torch.Tensor | None = None
    padding: int | None = None  # an id that is still to be left out
    starts: tuple[int, ...] = (0,)  # of each unpooled feature, among the ids
    kept: torch.Tensor | None = None  # the mask that `without_padding` has given
    prefetched_at: list[int] | None = None  # the tensors' versions at their prefetch

    def struct(self, touch: bool = True) -> _abi.Input:
        return self.selection.input(
            ids=address(self.ids),
            num_ids=self.ids.numel(),
            offsets=address(self.offsets),
            num_offsets=self.offsets.numel(),
            weights=address(self.weights),
            scores=address(self.scores),
            stream=stream(self.ids),
            no_touch=not touch,
            prefetched=self.prefetched_at is not None and self.prefetched_at == self.versions(),
        )

    def as_prefetched(self) -> "Bags":
        """A tensor from inference mode has no version, so a change of it would not show."""
        if any(tensor.is_inference() for tensor in self.tensors()):
            return self
        return replace(self, prefetched_at=self.versions())

    def tensors(self) -> list[torch.Tensor]:
        return [t for t in (self.ids, self.offsets, self.weights, self.scores) if t is not None]

    def copy(self) -> "Bags":
        weights, scores = (
            v if v is None else v.detach().clone() for v in (self.weights, self.scores)
        )
        ids, offsets = self.ids.clone(), self.offsets.clone()
        return replace(
            self, ids=ids, offsets=offsets, weights=weights, scores=scores, prefetched_at=None
        )

    def versions(self) -> list[int]:
        return [tensor._version for tensor in self.tensors() if not tensor.is_inference()]

    def check_versions(self, versions: list[int]) -> None:
        """Refuses tensors that were changed in place, or whose storage a pipeline has freed."""
        is_freed = self.ids.numel() and not self.ids.untyped_storage().nbytes()
        if is_freed or self.versions() != versions:
            raise StateError(
                "backward() needs the ids of its forward pass again, but they have been changed "
                "in place: give the module a tensor of its own"
            )

    def without_padding(self) -> tuple["Bags", torch.Tensor | None]:
        """Also gives the mask of the ids that stay, if `with_padding` needs it."""
        if self.padding is None:
            return self, self.kept
        kept = self.ids != self.padding
        count = len(kept)
        ends = torch.cat((self.offsets[:1], self.offsets[-1:])).tolist()
        if ends != [0, count] or (self.offsets.diff() < 0).any():
            raise InvalidArgumentError(f"offsets must rise from 0 to the number of ids, {count}")
        kept_before = torch.cat((self.offsets.new_zeros(1), kept.cumsum(0)))
        weights, scores = (v if v is None else v[kept] for v in (self.weights, self.scores))
        offsets, mask = kept_before[self.offsets], kept if self.selection.unpooled else None
        bags = Bags(
            self.selection, self.ids[kept], offsets, weights, scores, None, self.starts, mask
        )
        return bags, mask

    def empty_output(self) -> torch.Tensor:
        if self.selection.unpooled:
            shape = (self.ids.numel(), self.selection.unpooled[0].dim)
        else:
            shape = (self.selection.samples(self.offsets.numel()), self.selection.width)
        return torch.empty(shape, dtype=torch.float32, device=self.ids.device)


def with_padding(rows: torch.Tensor, kept: torch.Tensor | None) -> torch.Tensor:
    if kept is None:
        return rows
    return rows.new_zeros(len(kept), rows.shape[1]).index_put((kept,), rows)


def output_fields(
    selection: Selection, starts: tuple[int, ...], tensor: torch.Tensor
) -> dict[str, object]:
    """The fields that ebb_output and ebb_gradient share."""
    if selection.unpooled:
        first, row_bytes = tensor.data_ptr(), tensor.shape[1] * tensor.element_size()
        addresses = {index: first + start * row_bytes for index, start in enumerate(starts)}
        return {"rows": selection.row_addresses(addresses)}
    return {"pooled": address(tensor), "pooled_len": tensor.numel()}
