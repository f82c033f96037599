"""Embedding and EmbeddingBag, and what all our modules share."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._abi import lib
from .._batch import Selection
from .._errors import IncompatibleError, InvalidArgumentError
from .._store import Store
from . import _autograd
from ._tape import tape_of
from ._tensors import Bags, integers, per_id


class StoreModule(torch.nn.Module):
    """A module whose rows live in a store. It has no parameters."""

    def __init__(self, store: Store, features: Sequence[str]) -> None:
        super().__init__()
        self.store = store
        self._tape = tape_of(store)
        for name in features:
            if name not in store.features:
                known = ", ".join(store.features)
                raise InvalidArgumentError(f"there is no feature {name!r}; the store has {known}")
        self._selection = Selection(store.features, features)

    @property
    def device(self) -> torch.device:
        return self._tape.device

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _embed(self, prepare: Callable[[], Bags]) -> torch.Tensor:
        handle = self._tape.handle
        if self.training and torch.is_grad_enabled():
            with handle.failing_together(lib.ebb_forward, None, None, None):
                bags = prepare()
                self._tape.make_room(self._selection)
            return _autograd.forward(self._tape, bags)
        with handle.failing_together(lib.ebb_lookup, None, None):
            bags = dataclasses.replace(prepare(), scores=None)
        return _autograd.lookup(self._tape, bags)

    def _prefetch(self, bags: Bags) -> None:
        self._tape.handle.call(lib.ebb_prefetch, bags.struct())

    def get_extra_state(self) -> torch.Tensor:
        return torch.tensor(self.store.stats()["step"], dtype=torch.int64)

    def set_extra_state(self, state: Any) -> None:
        saved, current = int(state), self.store.stats()["step"]
        if saved != current:
            raise IncompatibleError(
                f"this state_dict was saved at step {saved}, but the store is at step {current}. "
                f"The rows are not in a state_dict: open the store's checkpoint with step={saved}"
            )

    def extra_repr(self) -> str:
        features = (self.store.features[name] for name in self._selection.names)
        return ", ".join(f"{f.name!r} (dim={f.dim}, pooling={f.pooling})" for f in features)


class Embedding(StoreModule):
    """Gives each id its row, as torch.nn.Embedding does. The feature may have any pooling."""

    def __init__(self, store: Store, feature: str) -> None:
        super().__init__(store, [feature])
        self.embedding_dim = store.features[feature].dim

    def _bags(self, input: torch.Tensor, scores: torch.Tensor | None) -> Bags:
        ids = integers(input, "input", self.device)
        if self._selection.unpooled:
            offsets = torch.arange(2, device=self.device) * ids.numel()
        else:
            offsets = torch.arange(ids.numel() + 1, device=self.device)
        return Bags(self._selection, ids.view(-1), offsets, scores=per_id(scores, "scores", ids))

    def forward(self, input: torch.Tensor, *, scores: torch.Tensor | None = None) -> torch.Tensor:
        rows: torch.Tensor = self._embed(lambda: self._bags(input, scores))
        return rows.view(*input.shape, self.embedding_dim)

    def prefetch(self, input: torch.Tensor) -> None:
        """Starts the disk reads of a future batch. Call it before the forward of the one before."""
        self._prefetch(self._bags(input, None))


class EmbeddingBag(StoreModule):
    """Pools bags of ids, as torch.nn.EmbeddingBag does. The feature's `pooling` is the mode."""

    def __init__(self, store: Store, feature: str, *, include_last_offset: bool = False) -> None:
        super().__init__(store, [feature])
        if self._selection.unpooled:
            raise InvalidArgumentError(f"{feature!r} has `pooling: none`: use Embedding for it")
        self.embedding_dim = store.features[feature].dim
        self.mode = store.features[feature].pooling
        self.include_last_offset = include_last_offset

    def _offsets(self, ids: torch.Tensor, given: torch.Tensor | None) -> torch.Tensor:
        if ids.dim() == 2:
            if given is not None:
                raise InvalidArgumentError("each row of a 2-D input is a bag: give no offsets")
            return torch.arange(len(ids) + 1, device=self.device) * ids.shape[1]
        if ids.dim() != 1:
            raise InvalidArgumentError(f"input must be 1-D or 2-D, not {ids.dim()}-D")
        if given is None:
            raise InvalidArgumentError("a 1-D input needs offsets")
        offsets = integers(given, "offsets", self.device)
        if offsets.dim() != 1:
            raise InvalidArgumentError(f"offsets must be 1-D, not {offsets.dim()}-D")
        if self.include_last_offset:
            return offsets
        return torch.cat((offsets, offsets.new_full((1,), len(ids))))

    def _bags(self, input: Any, offsets: Any, weights: Any = None, scores: Any = None) -> Bags:
        if getattr(input, "is_nested", False):
            if offsets is not None or input.layout != torch.jagged or input.dim() != 2:
                raise InvalidArgumentError("a nested input must be jagged and 2-D, with no offsets")
            input = input.contiguous()
            ids = integers(input.values(), "input", self.device)
            bounds = integers(input.offsets(), "offsets", self.device)
            weights, scores = (
                values.contiguous().values() if getattr(values, "is_nested", False) else values
                for values in (weights, scores)
            )
        else:
            ids = integers(input, "input", self.device)
            bounds = self._offsets(ids, offsets)
        weights, scores = per_id(weights, "per_sample_weights", ids), per_id(scores, "scores", ids)
        return Bags(self._selection, ids.view(-1), bounds, weights, scores)

    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
        *,
        scores: torch.Tensor | None = None,
    ) -> torch.Tensor:
        pooled: torch.Tensor = self._embed(
            lambda: self._bags(input, offsets, per_sample_weights, scores)
        )
        return pooled

    def prefetch(self, input: torch.Tensor, offsets: torch.Tensor | None = None) -> None:
        """Starts the disk reads of a future batch. Call it before the forward of the one before."""
        self._prefetch(self._bags(input, offsets))
