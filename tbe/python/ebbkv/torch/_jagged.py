"""Turns a KeyedJaggedTensor into a call on a store, and the result into TorchRec's layouts."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from .._batch import Selection
from .._errors import ConfigError, InvalidArgumentError
from .._store import Store
from ._tape import tape_of
from ._tensors import Bags, integers, per_id
from ._torchrec import Input


def keyed_jagged(features: Any) -> Any:
    """TorchRec's collections also take a TensorDict of jagged tensors."""
    if hasattr(features, "variable_stride_per_key"):
        return features
    from torchrec.sparse.tensor_dict import maybe_td_to_kjt

    return maybe_td_to_kjt(features, None)


class JaggedLookup:
    """Some features of a collection, which one call serves."""

    def __init__(
        self, store: Store, inputs: Sequence[Input], pooled: bool, is_weighted: bool = False
    ) -> None:
        for wanted in inputs:
            found = store.features.get(wanted.feature)
            fits = found and (found.table, found.dim) == (wanted.table, wanted.dim)
            if not found or not fits or (found.pooling != "none") != pooled:
                store.close(checkpoint=False)
                raise ConfigError(
                    f"the config changes the dim or features of table {wanted.table!r}, which must "
                    f"{'pool' if pooled else 'not pool'} {wanted.feature!r} at dim {wanted.dim}"
                )
        self.inputs, self.pooled, self.is_weighted = list(inputs), pooled, is_weighted
        self.needs_weights = is_weighted
        self.device = tape_of(store).device
        self.selection = Selection(store.features, [source.feature for source in inputs])
        self.keys = [source.key for source in inputs]
        self._distinct_keys = list(dict.fromkeys(self.keys))
        self._positions_if_same = [self._distinct_keys.index(key) for key in self.keys]
        self.dims = [source.dim for source in inputs]
        self._singles = [Selection(store.features, [source.feature]) for source in inputs]
        tables = {source.table for source in inputs}
        self._ordered_by_score = any(
            table["name"] in tables and table["eviction"]["order"] == "score"
            for table in store.config["tables"]
        )
        means = (s.table for s in inputs if store.features[s.feature].pooling == "mean")
        self.weighted_means = frozenset(means if is_weighted else ())
        self._automatic_scores = any(source.score is not None for source in inputs)
        self._virtual = any(source.virtual for source in inputs)

    def positions(self, features: Any) -> list[int]:
        if not hasattr(features, "variable_stride_per_key"):
            raise InvalidArgumentError(
                f"features must be a KeyedJaggedTensor, not {type(features).__name__}"
            )
        if features.keys() == self._distinct_keys:
            return self._positions_if_same
        position = {key: index for index, key in enumerate(features.keys())}
        if missing := [key for key in self.keys if key not in position]:
            raise InvalidArgumentError(f"the input lacks {missing}; its keys are {list(position)}")
        if len(position) < len(keys := features.keys()):
            repeated = sorted({key for key in keys if keys.count(key) > 1})
            raise InvalidArgumentError(f"the input's keys must be unique, but {repeated} repeat")
        return [position[key] for key in self.keys]

    def is_laid_out(self, features: Any) -> bool:
        """Whether the input has just our keys, in our order and with one batch size."""
        in_order = self.positions(features) == list(range(len(features.keys())))
        return in_order and not features.variable_stride_per_key()

    def given(self, features: Any, scores: Any) -> tuple[Any, ...]:
        """All that `bags` reads."""
        layout = tuple(self.positions(features)), tuple(features.stride_per_key())
        return *layout, features.values(), features.offsets(), features.weights_or_none(), scores

    def lacks_weights(self, features: Any) -> bool:
        self.positions(features)
        return self.needs_weights and features.weights_or_none() is None

    def _weights_and_scores(self, weights: Any) -> tuple[Any, Any]:
        if self.needs_weights and weights is None:
            raise InvalidArgumentError("the collection is weighted, but the input has no weights")
        scores = None
        if self._virtual and weights is not None and weights.dtype == torch.float64:
            # TorchRec packs a float32 weight and a float32 score into each.
            weights, scores = weights.contiguous().view(torch.float32).view(-1, 2).unbind(1)
        elif self._ordered_by_score and not self.is_weighted:
            scores = weights  # where TorchRec's trainers put them
        return weights if self.is_weighted else None, scores

    def ids_only(self, features: Any, weights: Any = None, scores: Any = None) -> Bags:
        is_laid_out = self.is_laid_out(features)
        ids = integers(features.values(), "the input's values", self.device)
        offsets = integers(features.offsets(), "the input's offsets", self.device)
        weights, scores = per_id(weights, "weights", ids), per_id(scores, "scores", ids)
        bags = Bags(self.selection, ids, offsets, weights, scores)
        if is_laid_out:
            return bags
        return _rearranged(bags, features.stride_per_key(), self.positions(features))

    def bags(self, features: Any, scores: torch.Tensor | None = None) -> Bags:
        self.positions(features)
        weights, carried = self._weights_and_scores(features.weights_or_none())
        bags = self.ids_only(features, weights, carried if scores is None else scores)
        automatic = scores is None and self._automatic_scores
        if self.pooled and not automatic:
            return bags
        samples = self.selection.samples(bags.offsets.shape[0])
        starts = bags.offsets[torch.arange(len(self.inputs) + 1, device=self.device) * samples]
        if automatic:
            each = torch.tensor([s.score or 0.0 for s in self.inputs], device=self.device).float()
            count = bags.ids.shape[0]
            bags = replace(bags, scores=each.repeat_interleave(starts.diff(), output_size=count))
        return bags if self.pooled else replace(bags, starts=tuple(starts[:-1].tolist()))

    def bags_by_feature(self, features: Any) -> list[Bags]:
        """A call for each feature, which a compiler can follow whatever the input's layout."""
        self.positions(features)
        parts, calls = features.to_dict(), []
        for key, selection in zip(self.keys, self._singles, strict=True):
            ids = integers(parts[key].values(), "the input's values", self.device)
            offsets = integers(parts[key].offsets(), "the input's offsets", self.device)
            weights, _ = self._weights_and_scores(parts[key].weights_or_none())
            calls.append(Bags(selection, ids, offsets, per_id(weights, "weights", ids)))
        return calls

    def joined(self, parts: Sequence[torch.Tensor], features: Any) -> torch.Tensor:
        """The features side by side, with repeated samples put back."""
        if (inverse := features.inverse_indices_or_none()) is not None:
            rows = {key: inverse[1][index] for index, key in enumerate(inverse[0])}
            parts = [part[rows[key]] for key, part in zip(self.keys, parts, strict=True)]
        return torch.cat(list(parts), dim=1)

    def whole_batch(self, pooled: torch.Tensor, features: Any) -> torch.Tensor:
        if features.inverse_indices_or_none() is None:
            return pooled
        return self.joined(pooled.split(self.dims, dim=1), features)

    def split(self, rows: torch.Tensor, features: Any) -> Sequence[torch.Tensor]:
        """Each unpooled feature's rows."""
        lengths = features.length_per_key()
        return rows.split_with_sizes([lengths[position] for position in self.positions(features)])

    def sequences(
        self, parts: Sequence[torch.Tensor], features: Any, need_indices: bool
    ) -> list[Any]:
        from torchrec import JaggedTensor

        # Not to_dict(), which fails on an empty batch before TorchRec 1.9.
        lengths = features.lengths().split_with_sizes(features.stride_per_key())
        ids = features.values().split_with_sizes(features.length_per_key())
        return [
            JaggedTensor(rows, ids[at] if need_indices else None, lengths[at])
            for at, rows in zip(self.positions(features), parts, strict=True)
        ]


def _rearranged(bags: Bags, samples_per_key: list[int], positions: list[int]) -> Bags:
    """Keeps the keys at `positions`, in that order, and pads the short ones with empty bags."""
    first_bags = [0, *itertools.accumulate(samples_per_key)]
    if len(bags.offsets) != first_bags[-1] + 1:
        raise InvalidArgumentError(
            f"the input has {len(bags.offsets)} offsets for {first_bags[-1]} bags"
        )
    first_ids = bags.offsets[first_bags].tolist()
    if first_ids != sorted(first_ids) or (first_ids[0], first_ids[-1]) != (0, len(bags.ids)):
        raise InvalidArgumentError(
            f"the input's offsets must rise from 0 to {len(bags.ids)}, not {first_ids}"
        )
    lengths = bags.offsets.diff().split(samples_per_key)
    padded = torch.nn.utils.rnn.pad_sequence([lengths[p] for p in positions], batch_first=True)
    offsets = torch.cat((padded.new_zeros(1), padded.flatten().cumsum(0)))

    def picked(values: torch.Tensor) -> torch.Tensor:
        return torch.cat([values[first_ids[p] : first_ids[p + 1]] for p in positions])

    weights, scores = (v if v is None else picked(v) for v in (bags.weights, bags.scores))
    return Bags(bags.selection, picked(bags.ids), offsets, weights, scores)
