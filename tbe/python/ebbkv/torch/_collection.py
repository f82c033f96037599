"""A stand-in for TorchRec's EmbeddingBagCollection. TorchRec is imported only on use."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from .. import _arguments, _config
from .._comm import Communicator
from .._errors import ConfigError, InvalidArgumentError
from .._store import Store
from . import _torchrec
from ._comm import Comm
from ._modules import StoreModule
from ._tensors import Bags, integers, per_id


def _device_layer(device: torch.device | str | int | None) -> dict[str, str]:
    if device is None:
        return {}
    place = torch.device(device)
    if place.type == "cpu":
        return {"device": "cpu"}
    if place.type != "cuda":
        raise ConfigError(
            f"device must be cpu or cuda, not {place}. The collection allocates no table in "
            "advance and shards itself, so it needs neither `meta` nor DistributedModelParallel"
        )
    return {"device": f"cuda:{torch.cuda.current_device() if place.index is None else place.index}"}


def _check_agreement(store: Store, inputs: list[_torchrec.Input]) -> None:
    for wanted in inputs:
        found = store.features.get(wanted.feature)
        fits = found and (found.table, found.dim) == (wanted.table, wanted.dim)
        if not found or not fits or found.pooling == "none":
            store.close(checkpoint=False)
            raise ConfigError(
                f"the config changes the dim or features of table {wanted.table!r}, which must "
                f"pool {wanted.feature!r} at dim {wanted.dim}"
            )


class EmbeddingBagCollection(StoreModule):
    """Takes a KeyedJaggedTensor of raw ids and gives a KeyedTensor, as TorchRec's does.

    Args:
        tables: TorchRec's EmbeddingBagConfigs.
        is_weighted: whether the input's weights multiply the rows.
        device: cpu or cuda; by default the config's.
        config: as for `Store`. It overrides what `tables` say about initializers and eviction.
        path, step, readonly: as for `Store`.
        comm: by default a `Comm` over all ranks, if torch.distributed is initialized.

    Attributes:
        store: the store that it opened. Give it to the Optimizer, and close it at the end.
    """

    def __init__(
        self,
        tables: Sequence[Any],
        is_weighted: bool = False,
        device: torch.device | str | int | None = None,
        *,
        config: _config.Config = None,
        path: _arguments.Path | None = None,
        comm: Communicator | None = None,
        step: int | None = None,
        readonly: bool = False,
    ) -> None:
        configs = list(tables)
        inputs = _torchrec.inputs(configs)
        if comm is None and dist.is_initialized() and dist.get_world_size() > 1:
            comm = Comm()
        entries = [
            _torchrec.table_entry(
                table,
                [source.feature for source in inputs if source.table == table.name],
                getattr(comm, "world_size", 1),
            )
            for table in configs
        ]
        layers = [{"tables": entries}, *_config.layers(config), _device_layer(device)]
        store = Store(layers, path=path, comm=comm, step=step, readonly=readonly)
        _check_agreement(store, inputs)
        super().__init__(store, [source.feature for source in inputs])
        self._configs = configs
        self._inputs = inputs
        self._keys = [source.key for source in inputs]
        self._dims = [source.dim for source in inputs]
        self._is_weighted = is_weighted
        self._ordered_by_score = any(
            table["eviction"]["order"] == "score" for table in store.config["tables"]
        )

    def embedding_bag_configs(self) -> list[Any]:
        return self._configs

    def is_weighted(self) -> bool:
        return self._is_weighted

    def _positions(self, features: Any) -> list[int]:
        if not hasattr(features, "variable_stride_per_key"):
            raise InvalidArgumentError(
                f"features must be a KeyedJaggedTensor, not {type(features).__name__}"
            )
        position = {key: index for index, key in enumerate(features.keys())}
        if missing := [key for key in self._keys if key not in position]:
            raise InvalidArgumentError(f"the input lacks {missing}; its keys are {list(position)}")
        return [position[key] for key in self._keys]

    def _bags(self, features: Any, weights: Any = None, scores: Any = None) -> Bags:
        positions = self._positions(features)
        ids = integers(features.values(), "the input's values", self.device)
        offsets = integers(features.offsets(), "the input's offsets", self.device)
        weights, scores = per_id(weights, "weights", ids), per_id(scores, "scores", ids)
        bags = Bags(self._selection, ids, offsets, weights, scores)
        if (
            positions == list(range(len(features.keys())))
            and not features.variable_stride_per_key()
        ):
            return bags
        return _rearranged(bags, features.stride_per_key(), positions)

    def _training_bags(self, features: Any, scores: torch.Tensor | None) -> Bags:
        self._positions(features)
        weights = features.weights_or_none()
        if self._is_weighted and weights is None:
            raise InvalidArgumentError("the collection is weighted, but the input has no weights")
        automatic = scores is None and any(source.score is not None for source in self._inputs)
        if scores is None and self._ordered_by_score and not self._is_weighted:
            scores = weights  # where TorchRec's trainers put them
        bags = self._bags(features, weights if self._is_weighted else None, scores)
        if not automatic:
            return bags
        per_feature = torch.tensor([s.score or 0.0 for s in self._inputs], device=self.device)
        samples = self._selection.samples(len(bags.offsets))
        starts = bags.offsets[torch.arange(len(self._inputs) + 1, device=self.device) * samples]
        scores = per_feature.float().repeat_interleave(starts.diff(), output_size=len(bags.ids))
        return Bags(bags.selection, bags.ids, bags.offsets, bags.weights, scores)

    def forward(self, features: Any, *, scores: torch.Tensor | None = None) -> Any:
        """Matches the input's keys by name. `scores` is shaped like its values."""
        from torchrec import KeyedTensor

        pooled = self._embed(lambda: self._training_bags(features, scores))
        if (inverse := features.inverse_indices_or_none()) is not None:
            rows = dict(zip(*inverse, strict=True))
            parts = zip(self._keys, pooled.split(self._dims, dim=1), strict=True)
            pooled = torch.cat([part[rows[key]] for key, part in parts], dim=1)
        return KeyedTensor(keys=self._selection.names, length_per_key=self._dims, values=pooled)

    def prefetch(self, features: Any) -> None:
        """Starts the disk reads of a future batch. Call it before the forward of the one before."""
        self._prefetch(self._bags(features))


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
