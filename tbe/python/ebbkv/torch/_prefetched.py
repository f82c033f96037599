"""Keeps a GPU's prefetched batches, so that a forward pass gives the library the very same arrays.

The library then neither sorts nor compares their ids. On the CPU it compares them itself, cheaply,
and so also sees a change that NumPy has made behind a tensor's back.
"""

import collections
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ._tensors import Bags, current_stream, take_from_stream

Given = tuple[Any, ...]  # a call's tensors, and in tuples all else that decides its Bags

_MOST_KEPT = 8  # by one module, which may be called several times in a step


def _has_version(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_nested and not value.is_inference()


def _marks(given: Given) -> list[Any] | None:
    """Equal marks mean equal contents, while the tensors live. None if that cannot be told."""
    marks: list[Any] = []
    for each in given:
        if isinstance(each, tuple | None):
            marks.append(each)
        # Weights that train need a place in the graph, which the prefetch may not have given them.
        elif _has_version(each) and not each.requires_grad:
            marks.append((each.data_ptr(), each.shape, each.stride(), each.dtype, each._version))
        else:
            return None
    return marks


@dataclass(eq=False)
class _Kept:
    given: Given
    marks: list[Any] | None
    bags: Bags
    stream: torch.cuda.Stream | None


class Prefetched:
    """One module's."""

    def __init__(self) -> None:
        self._kept: collections.deque[_Kept] = collections.deque(maxlen=_MOST_KEPT)

    def keep(self, given: Given | None, bags: Bags) -> None:
        """With nothing `given`, the batch only stays alive for the GPU to read."""
        marks = None if given is None else _marks(given)
        self._kept.append(_Kept(given or (), marks, bags, current_stream(bags.ids)))

    def take(self, given: Callable[[], Given]) -> Bags | None:
        if not self._kept or (marks := _marks(given())) is None:
            return None
        for kept in list(self._kept):
            if kept.marks == marks == _marks(kept.given):
                self._kept.remove(kept)
                for tensor in (*kept.bags.tensors(), kept.bags.kept):
                    if tensor is not None:
                        take_from_stream(tensor, kept.stream)
                return kept.bags
        return None
