"""Embedding and EmbeddingBag."""

import numbers
from typing import Any, NoReturn

import torch

from .._errors import InvalidArgumentError, UnsupportedError
from .._store import Store
from ._module import ADVICE, StoreModule, refuse
from ._tensors import Bags, integers, per_id


class _OneFeature(StoreModule):
    def __init__(
        self,
        store: Store,
        feature: str,
        padding_idx: int | None,
        expose_parameter: bool,
        options: dict[str, Any],
    ) -> None:
        super().__init__(store, [feature], expose_parameter)
        self._feature = store.features[feature]
        self.embedding_dim = self._feature.dim
        self.padding_idx = _signed(padding_idx)
        as_here = {"mode": self._feature.pooling, "dtype": torch.float32, "device": self.device}
        for name, value in options.items():
            if name in ("sparse", "norm_type"):  # Updates are sparse, and there is no max_norm.
                continue
            if name not in ADVICE:
                raise InvalidArgumentError(f"{type(self).__name__} has no argument {name!r}")
            if value is None or value is False or str(value) == str(as_here.get(name)):
                continue
            if name == "mode" and value in ("sum", "mean"):
                raise UnsupportedError(
                    f"mode is {value!r}, but the feature {feature!r} has `pooling: "
                    f"{as_here[name]}`: give it `pooling: {value}` in the store's config"
                )
            refuse(name)

    @classmethod
    def from_pretrained(cls, *_: Any, **__: Any) -> NoReturn:
        refuse("from_pretrained")


def _signed(id: int | None) -> int | None:
    if id is None:
        return None
    if not isinstance(id, numbers.Integral) or not -(2**63) <= id < 2**64:
        raise InvalidArgumentError(f"padding_idx must be a 64-bit id, not {id!r}")
    return (int(id) + 2**63) % 2**64 - 2**63


def _is_jagged(input: Any) -> bool:
    return getattr(input, "layout", None) == torch.jagged


class Embedding(_OneFeature):
    """Gives each id its row, as torch.nn.Embedding does. The feature may have any pooling.

    Args:
        padding_idx: an id that gets no row, and reads as zeros.
        expose_parameter: whether `rows` is among the module's parameters. Without it, a parent's
            `requires_grad_` and `zero_grad` miss the rows, and so does PyTorch's clipping.
        options: PyTorch's other arguments. Each is honoured or refused.
    """

    def __init__(
        self,
        store: Store,
        feature: str,
        padding_idx: int | None = None,
        expose_parameter: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(store, feature, padding_idx, expose_parameter, options)

    def _bags(self, input: torch.Tensor, scores: Any) -> Bags:
        if _is_jagged(input):
            input, scores = input.values(), scores.values() if _is_jagged(scores) else scores
        ids = integers(input, "input", self.device)
        if self._selection.unpooled:
            offsets = torch.arange(2, device=self.device) * ids.numel()
        else:
            offsets = torch.arange(ids.numel() + 1, device=self.device)
        scores = per_id(scores, "scores", ids)
        return Bags(self._selection, ids.reshape(-1), offsets, None, scores, self.padding_idx)

    def forward(
        self, input: Any, *, scores: torch.Tensor | None = None, touch: bool = True
    ) -> torch.Tensor:
        """With `touch=False`, no row is created, counted or made recent."""
        rows = self._embed(lambda: self._bags(input, scores), touch, lambda: (input, scores))
        if not _is_jagged(input):
            return rows.view(*input.shape, self.embedding_dim)
        rows = rows.view(*input.values().shape, self.embedding_dim)
        return torch.nested.nested_tensor_from_jagged(rows, input.offsets(), input.lengths())

    def prefetch(self, input: torch.Tensor, *, scores: torch.Tensor | None = None) -> None:
        """Starts the disk reads of a future batch. Call it before the previous batch's forward."""
        self._prefetch(self._bags(input, scores), (input, scores))


class EmbeddingBag(_OneFeature):
    """Pools bags of ids, as torch.nn.EmbeddingBag does. The feature's `pooling` is the mode.

    Its arguments are those of `Embedding`. The padding id does not count in a mean.
    """

    def __init__(
        self,
        store: Store,
        feature: str,
        padding_idx: int | None = None,
        expose_parameter: bool = True,
        *,
        include_last_offset: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(store, feature, padding_idx, expose_parameter, options)
        if self._selection.unpooled:
            raise InvalidArgumentError(f"{feature!r} has `pooling: none`: use Embedding for it")
        self.include_last_offset = include_last_offset

    @property
    def mode(self) -> str:
        return self._feature.pooling

    def _offsets(self, ids: torch.Tensor, given: torch.Tensor | None) -> torch.Tensor:
        if ids.dim() == 2:
            if given is not None:
                raise InvalidArgumentError("each row of a 2-D input is a bag: give no offsets")
            return torch.arange(ids.shape[0] + 1, device=self.device) * ids.shape[1]
        if ids.dim() != 1:
            raise InvalidArgumentError(f"input must be 1-D or 2-D, not {ids.dim()}-D")
        if given is None:
            raise InvalidArgumentError("a 1-D input needs offsets")
        offsets = integers(given, "offsets", self.device)
        if offsets.dim() != 1:
            raise InvalidArgumentError(f"offsets must be 1-D, not {offsets.dim()}-D")
        if self.include_last_offset:
            return offsets
        return torch.cat((offsets, offsets.new_full((1,), ids.shape[0])))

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
        return Bags(self._selection, ids.reshape(-1), bounds, weights, scores, self.padding_idx)

    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
        *,
        scores: torch.Tensor | None = None,
        touch: bool = True,
    ) -> torch.Tensor:
        """With `touch=False`, no row is created, counted or made recent."""
        given = input, offsets, per_sample_weights, scores
        return self._embed(lambda: self._bags(*given), touch, lambda: given)

    def prefetch(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
        *,
        scores: torch.Tensor | None = None,
    ) -> None:
        """Starts the disk reads of a future batch. Call it before the previous batch's forward."""
        given = input, offsets, per_sample_weights, scores
        self._prefetch(self._bags(*given), given)
